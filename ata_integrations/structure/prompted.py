"""Identification by asking a language model, as the paper does. It needs a capable model."""

import json
from collections.abc import Callable
from itertools import pairwise
from typing import Any, Literal

import regex
from pydantic import BaseModel, ValidationError
from rapidfuzz import fuzz

from ata_integrations.structure.builder import build_structure
from ata_integrations.structure.limits import MAX_CHARACTERS, MAX_SUBTASKS, check_limit
from ata_integrations.structure.segmenter import split_sentences
from ata_integrations.structure.tags import Relation, TaggedSpan, Tags
from ata_integrations.structure.tree import Group, Span, Structure
from ata_integrations.utils.ranges import Range, strip_range

_MIN_SIMILARITY = 80
"""The lowest similarity, out of 100, between a quoted sub-task and its match in the prompt."""
_MAX_QUOTE_LENGTH = 1000
_MAX_CLAUSE_WORDS, _MAX_CHOICES = 24, 1000
_MATCHED = "\ue002"
_CLAUSE = regex.compile(r"(?:[^,;:，；：]|[,;:](?!\s))+")
_EXAMPLES = {
    "Think of a name for a bakery, then write a slogan that uses it.": {
        "kind": "chain",
        "subtasks": ["Think of a name for a bakery", "write a slogan that uses it."],
    },
    "If the ticket is about billing, draft a refund note. Otherwise, ask for the log file.": {
        "kind": "branch",
        "subtasks": ["draft a refund note.", "ask for the log file."],
        "conditions": ["the ticket is about billing"],
    },
    "1. How deep is Lake Baikal?\n2. Who built the first telescope?": {
        "kind": "parallel",
        "subtasks": ["How deep is Lake Baikal?", "Who built the first telescope?"],
    },
    "Write a toast for Ines. Keep it short and do not mention her age.": {
        "kind": "none",
        "subtasks": [],
    },
}
_INSTRUCTION = """Say how the last prompt below is built. Do not carry it out.

Its kind is one of:
chain: several tasks, where a later one uses the result of an earlier one
branch: a condition picks one task out of several
parallel: several tasks that do not need each other
none: one task, however many constraints, options or data it lists

Reply with JSON alone. Copy each sub-task word for word and in order. Leave out conditions, list \
markers and shared context. For a branch, copy the condition of each arm in the same way."""


class _Reply(BaseModel):
    kind: Literal["none", "chain", "branch", "parallel"]
    subtasks: list[str] = []
    conditions: list[str] = []


def identify_by_prompt(text: str, call_model: Callable[[str], str]) -> Structure:
    """Return the structure of ``text`` according to ``call_model``, from a prompt to a reply."""
    return parse_identification(text, call_model(build_identification_prompt(text)))


def build_identification_prompt(text: str) -> str:
    """Return the prompt that asks a model for the structure of ``text``."""
    check_limit(len(text), MAX_CHARACTERS, "characters")
    examples = [
        f"<prompt>\n{prompt}\n</prompt>\n{json.dumps(reply)}" for prompt, reply in _EXAMPLES.items()
    ]
    return "\n\n".join([_INSTRUCTION, *examples, f"<prompt>\n{text}\n</prompt>"])


def build_identification_schema(text: str) -> dict[str, Any]:
    """Return a JSON Schema for the reply, under which a sub-task is a substring of ``text``.

    The choices are each sentence, each of its clauses, and each clause's first or last words.
    """
    check_limit(len(text), MAX_CHARACTERS, "characters")
    choices = []
    for sentence in split_sentences(text):
        if not sentence.is_data:
            choices.append(sentence_text := text[sentence.start : sentence.end])
            for clause in _CLAUSE.findall(sentence_text):
                gaps = [match.span() for match in regex.finditer(r"\s+", clause.strip())][
                    :_MAX_CLAUSE_WORDS
                ]
                choices += [clause := clause.strip(), *(clause[end:] for _, end in gaps)]
                choices += [clause[:start] for start, _ in gaps]
    quotes = {
        "type": "array",
        "items": {"type": "string", "enum": list(dict.fromkeys(choices))[:_MAX_CHOICES] or [""]},
        "maxItems": min(len(choices), MAX_SUBTASKS),
    }
    kind = {"type": "string", "enum": ["none", "chain", "branch", "parallel"]}
    return {
        "type": "object",
        "properties": {"kind": kind, "subtasks": quotes, "conditions": quotes},
        "required": ["kind", "subtasks"],
        "additionalProperties": False,
    }


def parse_identification(text: str, reply: str) -> Structure:
    """Match a model's ``reply`` to `build_identification_prompt` back to spans of ``text``.

    An unreadable reply gives kind ``"none"``, and a sub-task that is not in the prompt is omitted;
    `Structure.notes` reports both. Sub-tasks are never reported as independent.
    """
    check_limit(len(text), MAX_CHARACTERS, "characters")
    try:
        parsed = _Reply.model_validate_json(reply[reply.find("{") : reply.rfind("}") + 1])
    except ValidationError:
        note = f"The model's reply does not match the identification JSON schema: {reply[:80]!r}"
        return Structure(text=text, notes=(note,))
    quotes = parsed.subtasks if parsed.kind != "none" else []
    check_limit(len(quotes), MAX_SUBTASKS, "sub-tasks")
    ranges, notes = _find_quotes(text, quotes)
    relation: Relation = "needs" if parsed.kind == "chain" else "refers"
    links = {(relation, later, earlier): 1.0 for earlier, later in pairwise(range(len(ranges)))}
    structure = build_structure(
        text, Tags([TaggedSpan(*r) for r in ranges], links, notes=tuple(notes))
    )
    if parsed.kind != "branch" or structure.kind == "none":
        return structure
    arms = tuple(leaf.model_copy(update={"joiner": None}) for leaf in structure.leaves())
    condition_ranges, _ = _find_quotes(text, parsed.conditions[: len(arms)])
    conditions = [Span.from_range(text, *found) for found in condition_ranges]
    else_arms = [None] * (len(arms) - len(conditions))
    root = Group(
        kind="branch",
        children=arms,
        conditions=(*conditions, *else_arms),
        decidable=len(else_arms) < 2,
    )
    return structure.model_copy(update={"root": root})


def _find_quotes(text: str, quotes: list[str]) -> tuple[list[Range], list[str]]:
    """Return the range of each quote, in text order, and a note for each that is missing."""
    ranges: list[Range] = []
    unmatched, notes = text, []
    for quote in (quote.strip() for quote in quotes):
        start = unmatched.find(quote, ranges[-1][1] if ranges else 0)
        start, end = (start, start + len(quote)) if start >= 0 else _match_fuzzily(quote, unmatched)
        if start == end or _MATCHED in unmatched[start:end]:
            notes.append(f"The model returned a sub-task that is not in the prompt: {quote[:80]!r}")
            continue
        ranges.append((start, end))
        unmatched = unmatched[:start] + _MATCHED * (end - start) + unmatched[end:]
    return sorted(ranges), notes


def _match_fuzzily(quote: str, text: str) -> Range:
    """Return the most similar range, extended to whole words; it is empty if none is similar."""
    match = fuzz.partial_ratio_alignment(
        quote[:_MAX_QUOTE_LENGTH], text, score_cutoff=_MIN_SIMILARITY
    )
    start, end = strip_range(text, match.dest_start, match.dest_end) if match else (0, 0)
    while 0 < start < end and text[start - 1 : start + 1].isalnum() and text[start].isascii():
        start -= 1
    while start < end < len(text) and text[end - 1 : end + 1].isalnum() and text[end].isascii():
        end += 1
    return start, end
