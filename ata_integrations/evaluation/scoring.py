"""Programmatic scoring of a reply, per sub-task and independent of the method."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from decimal import Decimal

from ata_integrations.evaluation.attribution import (
    Clause,
    attribute_clauses,
    extract_terms,
    split_clauses,
)
from ata_integrations.evaluation.cases import Case, Check, Outcome
from ata_integrations.evaluation.numbers import extract_numbers, find_final_number, is_number
from ata_integrations.evaluation.phrases import contains_phrase, count_words, split_words
from ata_integrations.evaluation.reply_formats import convert_to_prose, split_short_answers
from ata_integrations.evaluation.rules import is_rule_satisfied

_REFUSAL = re.compile(
    r"(?:\bnot|n[’']t|cannot|\bnever|unable to)\s+(?:\w+\s+){0,2}"
    r"(?:say|said|stat|mention|specif|provid|giv|know|contain|includ|tell|answer|determin|"
    r"availab|found|find|cover|listed|information|in the)|\bno (?:\w+ )?(?:information|mention|"
    r"answer)|\bunknown\b|\bunanswerable\b|\bn/a\b",
    re.IGNORECASE,
)
_WINDOW_WORD_COUNT = 40
"""A phrase counts only within this many words of the start or the end of its section."""
_MIN_ECHO_WORD_COUNT = 4
_MIN_COPY_WORD_COUNT = 13


def score_reply(case: Case, reply: str) -> list[Outcome]:
    """Return the outcome of each scored sub-task of `case`, then of each rule."""
    tasks = [check for check in case.checks if check.kind not in ("rule", "judged")]
    prose = convert_to_prose(reply)
    outcomes = [
        _score_task(case, check, section, prose)
        for check, section in zip(tasks, _split_sections(case, tasks, prose), strict=True)
        if check.kind != "unscored"
    ]
    return outcomes + [
        "right" if is_rule_satisfied(check.task, check.arguments, reply) else "wrong"
        for check in case.checks
        if check.kind == "rule"
    ]


def _split_sections(case: Case, tasks: Sequence[Check], reply: str) -> list[list[Clause]]:
    """Return the clauses that answer each of `tasks`, without echoes of the prompt."""
    if not tasks:
        return []
    if short_answers := split_short_answers(reply, len(tasks)):
        sections = [split_clauses(answer) for answer in short_answers]
        if all(clause.label_index is None for section in sections for clause in section):
            return sections
    task_texts = [f"{task.task} {task.hints}" for task in tasks]
    sections = attribute_clauses(reply, task_texts, is_labelled=case.labelled)
    if len(tasks) == 1:
        sections = [_restore_answer_label(sections[0])]
    instruction = _join_words(
        case.prompt.replace(case.context, " ") if case.context else case.prompt
    )
    return [
        [clause for clause in section if _is_answer_clause(clause, task, instruction)]
        for task, section in zip(tasks, sections, strict=True)
    ]


def _restore_answer_label(section: list[Clause]) -> list[Clause]:
    """Treat the only label in a single task's reply as text, as in "B) Paris" or "5."."""
    labelled = [clause for clause in section if clause.label_text]
    if len(labelled) != 1:
        return section
    [clause] = labelled
    if any(map(str.isdigit, clause.label_text)) and any(other.text for other in section):
        return section
    restored = replace(
        clause, text=clause.label_text + clause.text, sentence=clause.label_text + clause.sentence
    )
    return [restored if other is clause else other for other in section]


def _score_task(case: Case, check: Check, section: list[Clause], reply: str) -> Outcome:
    if check.rivals:
        unlabelled_reply = " ".join(clause.text for clause in split_clauses(reply))
        if _has_any_answer(unlabelled_reply, check.rivals):
            return "mixed"
    other_answers = [a for other in case.checks if other is not check for a in other.answers]
    score = _score_number if check.kind == "number" else _score_text
    return score(case, check, section, reply, other_answers)


def _score_number(
    case: Case, check: Check, section: list[Clause], reply: str, other_answers: list[str]
) -> Outcome:
    section = section or _find_out_of_order_clauses(case, check, reply)
    actual = find_final_number(section, check.task, case.prompt)
    if {actual, *_find_chain_results(case, check, reply)} & _parse_numbers(check.answers):
        return "right"
    if actual is None:
        return "omitted"
    return "mixed" if actual in _parse_numbers(other_answers) else "wrong"


def _score_text(
    case: Case, check: Check, section: list[Clause], reply: str, other_answers: list[str]
) -> Outcome:
    # In prose, one sentence may answer two tasks, or share no word with its own task.
    clauses = section or _split_unlabelled_clauses(reply)
    text = " ".join(dict.fromkeys(clause.sentence for clause in clauses))
    if check.kind == "refusal":
        has_answer = bool(_REFUSAL.search(text))
    else:
        words = text.split()
        windows = {" ".join(words[:_WINDOW_WORD_COUNT]), " ".join(words[-_WINDOW_WORD_COUNT:])}
        has_answer = any(_has_any_answer(window, check.answers) for window in windows)
    if has_answer and not _is_context_copy(reply, case.context):
        return "right"
    if not section:
        return "omitted"
    is_mixed = not has_answer and any(contains_phrase(text, other) for other in other_answers)
    return "mixed" if is_mixed else "wrong"


def _find_chain_results(case: Case, check: Check, reply: str) -> set[Decimal | None]:
    """Return the numbers anywhere in `reply` that may answer the chain step `check`.

    The steps of a chain share terms, so attribution by term is unreliable. Any intermediate
    result may answer an earlier step; only the final result answers the last step.
    """
    if not case.structure or all(group.kind != "chain" for group in case.structure.get_groups()):
        return set()
    clauses = split_clauses(reply)
    sections = [clauses] if check is case.checks[-1] else [[clause] for clause in clauses]
    results = {find_final_number(section, case.prompt) for section in sections}
    return results - set(extract_numbers(case.prompt))


def _has_any_answer(text: str, answers: Iterable[str]) -> bool:
    return any(contains_phrase(text, answer, allow_negated=False) for answer in answers)


def _parse_numbers(answers: Iterable[str]) -> set[Decimal]:
    return {extract_numbers(answer)[0] for answer in answers if is_number(answer)}


def _split_unlabelled_clauses(reply: str) -> list[Clause]:
    """Return the clauses of `reply`, or no clauses if any has a label."""
    clauses = split_clauses(reply)
    return [] if any(clause.label_index is not None for clause in clauses) else clauses


def _find_out_of_order_clauses(case: Case, check: Check, reply: str) -> list[Clause]:
    """Return the unlabelled clauses that share more terms with `check` than with other checks."""
    task_terms, prompt = extract_terms(check.task), _join_words(case.prompt)
    other_terms = [extract_terms(other.task) for other in case.checks if other is not check]
    return [
        clause
        for clause in _split_unlabelled_clauses(reply)
        if _is_answer_clause(clause, check, prompt)
        and len((terms := extract_terms(clause.text)) & task_terms)
        > max([1, *(len(terms & other) for other in other_terms)])
    ]


def _is_answer_clause(clause: Clause, check: Check, prompt_words: str) -> bool:
    """Whether `clause` is neither a question, an echo of the prompt, nor stray punctuation."""
    words = split_words(clause.text)
    if not words:  # An expected answer may consist of symbols.
        return _has_any_answer(clause.text, check.answers)
    is_echo = count_words(words) >= _MIN_ECHO_WORD_COUNT and f" {' '.join(words)} " in prompt_words
    return not is_echo and not clause.text.endswith(("?", "？"))


def _is_context_copy(reply: str, context: str) -> bool:
    """Whether `reply` contains a contiguous 80% of the words of `context`."""
    words, reply_words = split_words(context), _join_words(reply)
    length = len(words) * 4 // 5
    return length >= _MIN_COPY_WORD_COUNT and any(
        " ".join(words[start : start + length]) in reply_words
        for start in range(len(words) - length + 1)
    )


def _join_words(text: str) -> str:
    return f" {' '.join(split_words(text))} "
