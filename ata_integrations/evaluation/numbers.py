"""Extraction of numbers, and of the final numeric answer, from a reply."""

import re
from collections.abc import Sequence
from decimal import Decimal

from ata_integrations.evaluation.attribution import CONCLUSION, Clause

_NUMBER = re.compile(
    r"(?:(?<![\dA-Za-zÀ-ӿ_)])-(?:\\?[$€£¥])?)?(?<![\d.])"
    r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?"
)
"""A hyphen after a digit or an alphabetic letter is an infix; after kana or Han it is a sign."""
_MINUS_SIGNS = str.maketrans(dict.fromkeys("−–‐‑－", "-"))
_BELOW_TWENTY = re.findall(
    r"\w+",
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen",
)
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
_WORD_VALUES = {word: value for value, word in enumerate(_BELOW_TWENTY)} | {
    f"{tens}{separator}{_BELOW_TWENTY[unit]}" if unit else tens: 10 * value + unit
    for value, tens in enumerate(_TENS, 2)
    for unit in range(10)
    for separator in "- "
}
_NUMBER_WORD = re.compile(
    rf"\b(?:{'|'.join(sorted(_WORD_VALUES, key=len, reverse=True))})\b(?!-)", re.I | re.ASCII
)
_PRONOUN_ONE = re.compile(r"(?<!ty[- ])\bone\b", re.IGNORECASE)
_OPERAND = r"\$?(?:\d+(?:,\d{3})*(?:\.\d+)?)"
_NON_ANSWER = re.compile(
    rf"""(?<![\d.]){_OPERAND}(?:\)?\ ?(?:[-+*/×÷x^]|\\times|\\div|\\cdot|or)\ ?\(?{_OPERAND})+
      | \\d?frac\{{[^{{}}]*\}}\{{[^{{}}]*\}}
      | \b(?:step|problem|question|task)s?\ \#?\d\b(?![.,]\d)
      | \b(?:these|all|the)\ \d\ (?:answers|problems|questions|steps|tasks)\b""",
    re.IGNORECASE | re.VERBOSE,
)
"""Unevaluated expressions, alternatives joined by "or", and sub-task numbers and counts."""
_CLOSING_REMARK = re.compile(
    r"\W*(?:(?:to |let's |let me |we can )?(?:check|verify)\b|(?:i )?hope\b|let me know|feel free)",
    re.IGNORECASE,
)
_ANSWER_MARKER = re.compile(r"answer is:?|answer:|\\boxed|####", re.IGNORECASE)


def normalize_minus_signs(text: str) -> str:
    """Replace Unicode minus signs, hyphens and en dashes with `-`."""
    return text.translate(_MINUS_SIGNS)


def replace_number_words(text: str) -> str:
    """Replace the English words for 0 to 99 with digits."""
    return _NUMBER_WORD.sub(lambda match: str(_WORD_VALUES[match[0].lower()]), text)


def extract_numbers(text: str) -> list[Decimal]:
    """Return the numbers that are written in digits in `text`."""
    literals = _NUMBER.findall(normalize_minus_signs(text))
    return [Decimal(re.sub(r"[^-.\d]", "", literal)) for literal in literals]


def is_number(text: str) -> bool:
    """Whether `text` is exactly one number."""
    return bool(_NUMBER.fullmatch(text))


def find_final_number(section: Sequence[Clause], task: str, prompt: str = "") -> Decimal | None:
    """Return the final numeric answer in `section`; earlier numbers are intermediate results.

    Numbers that occur in neither `task` nor `prompt` are preferred.
    """
    task_numbers, prompt_numbers = set(extract_numbers(task)), set(extract_numbers(prompt))
    fallback = None
    answer_clauses = [clause for clause in section if not _CLOSING_REMARK.match(clause.text)]
    for clause in reversed(answer_clauses or section):
        text = _NON_ANSWER.sub(" ", normalize_minus_signs(clause.text))
        if "=" in text and (right_hand_side := extract_numbers(text.rpartition("=")[2])):
            return right_hand_side[0]
        if marked_numbers := extract_numbers("".join(_ANSWER_MARKER.split(text)[1:][-1:])):
            return marked_numbers[0]
        numbers = extract_numbers(text) or extract_numbers(
            replace_number_words(_PRONOUN_ONE.sub("", text))
        )
        if new_numbers := [number for number in numbers if number not in task_numbers]:
            return ([n for n in new_numbers if n not in prompt_numbers] or new_numbers)[-1]
        if numbers and CONCLUSION.match(text):
            return numbers[-1]
        if numbers and fallback is None:
            fallback = numbers[-1]
    return fallback
