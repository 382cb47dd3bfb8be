"""Whole-reply constraints: IFEval's, with its names and arguments, and the `whole:` formats.

IFEval's language and sentence-count checks require external models and are not implemented.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any


def is_rule_satisfied(rule: str, arguments: Mapping[str, Any], reply: str) -> bool:
    """Whether `reply` satisfies `rule`. An empty reply satisfies no rule."""
    return bool(reply.strip() and RULES[rule](reply.strip(), **arguments))


def _compare_count(count: int, relation: str, limit: int) -> bool:
    return count < limit if relation == "less than" else count >= limit


def _count_matches(pattern: str, text: str) -> int:
    return len(re.findall(pattern, text, re.IGNORECASE | re.MULTILINE))


def _is_json(text: str) -> bool:
    try:
        json.loads(re.sub(r"^```(?:json)?|```$", "", text, flags=re.IGNORECASE))
    except ValueError, RecursionError:
        return False
    return True


def _split_nonempty(text: str, separator: str) -> list[str]:
    return [part.strip() for part in text.split(separator) if part.strip()]


def _has_paragraph_first_word(
    text: str, first_word: str, num_paragraphs: int, nth_paragraph: int
) -> bool:
    paragraphs = _split_nonempty(text, "\n\n")
    if not nth_paragraph <= len(paragraphs) == num_paragraphs:
        return False
    return re.findall(r"\w+", paragraphs[nth_paragraph - 1].lower())[:1] == [first_word.lower()]


RULES: dict[str, Callable[..., object]] = {
    "change_case:capital_word_frequency": lambda text, capital_relation, capital_frequency: (
        _compare_count(sum(map(str.isupper, text.split())), capital_relation, capital_frequency)
    ),
    "change_case:english_capital": str.isupper,
    "change_case:english_lowercase": str.islower,
    "combination:repeat_prompt": lambda text, prompt_to_repeat: text.lower().startswith(
        prompt_to_repeat.strip().lower()
    ),
    "combination:two_responses": lambda text: len(set(_split_nonempty(text, "******"))) == 2,
    "detectable_content:number_placeholders": lambda text, num_placeholders: (
        _count_matches(r"\[[^\[\]\n]*\]", text) >= num_placeholders
    ),
    "detectable_content:postscript": lambda text, postscript_marker: (
        postscript_marker.lower() in text.lower().replace(". ", ".")
    ),
    "detectable_format:constrained_response": lambda text: re.search(
        r"My answer is (?:yes|no|maybe)\.", text
    ),
    "detectable_format:json_format": _is_json,
    "detectable_format:multiple_sections": lambda text, section_spliter, num_sections: (
        _count_matches(rf"{re.escape(section_spliter)}\s?\d", text) >= num_sections
    ),
    "detectable_format:number_bullet_lists": lambda text, num_bullets: (
        _count_matches(r"^[ \t]*(?:\*[^*]|-)", text) == num_bullets
    ),
    "detectable_format:number_highlighted_sections": lambda text, num_highlights: (
        _count_matches(r"\*[^\s*][^\n*]*\*", text) >= num_highlights
    ),
    "detectable_format:title": lambda text: re.search(r"<<[^\n<>]*\w[^\n<>]*>>", text),
    "keywords:existence": lambda text, keywords: all(
        _count_matches(re.escape(word), text) for word in keywords
    ),
    "keywords:forbidden_words": lambda text, forbidden_words: (
        not any(_count_matches(rf"\b{re.escape(word)}\b", text) for word in forbidden_words)
    ),
    "keywords:frequency": lambda text, keyword, relation, frequency: _compare_count(
        _count_matches(re.escape(keyword), text), relation, frequency
    ),
    "keywords:letter_frequency": lambda text, letter, let_relation, let_frequency: _compare_count(
        _count_matches(re.escape(letter), text), let_relation, let_frequency
    ),
    "length_constraints:nth_paragraph_first_word": _has_paragraph_first_word,
    "length_constraints:number_paragraphs": lambda text, num_paragraphs: (
        len(_split_nonempty(text, "***")) == num_paragraphs
    ),
    "length_constraints:number_words": lambda text, relation, num_words: _compare_count(
        _count_matches(r"\w+", text), relation, num_words
    ),
    "punctuation:no_comma": lambda text: "," not in text,
    "startend:end_checker": lambda text, end_phrase: (
        text.strip('"').lower().endswith(end_phrase.strip().lower())
    ),
    "startend:quotation": lambda text: len(text) > 1 and text[0] == text[-1] == '"',
    "whole:one_line": lambda text: "\n" not in text,
    "whole:one_sentence": lambda text: not re.search(r"\n|[.?!]\s", text),
    "whole:no_list": lambda text: not _count_matches(r"^\s*(?:[-*•]|\(?\w[.)])\s", text),
    "whole:table": lambda text: _count_matches(r"^\s*\|.*\|\s*$", text) >= 3,
    "whole:starts_with": lambda text, words: text.lower().startswith(words.lower()),
}
