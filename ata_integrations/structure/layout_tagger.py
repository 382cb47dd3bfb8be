"""Tagging from layout alone, for ``method="rules"``.

Layout cannot tell requests from data, nor whether they depend on each other, so its groups are
never ``independent``.
"""

from collections.abc import Sequence
from itertools import pairwise

from ata_integrations.structure.builder import MIN_STRUCTURE_PROBABILITY
from ata_integrations.structure.segmenter import (
    Sentence,
    find_enclosed_ranges,
    is_question,
    split_sentences,
)
from ata_integrations.structure.tags import TaggedSpan, Tags, Turn

SPAN_PROBABILITY = 0.5
"""A nominal value that is too low to isolate a sub-task."""
_MAX_EXAMPLE_TURNS, _MAX_EXAMPLE_LENGTH = 16, 4000


def tag_layout(text: str, sentences: list[Sentence]) -> Tags:
    """Tag the list items that are sentences, or else the questions that end ``text``."""
    enclosed = iter(find_enclosed_ranges(text))
    start, end, visible = 0, 0, []
    for sentence in sentences:
        while end <= sentence.start:
            start, end = next(enclosed, (len(text), len(text)))
        if not sentence.is_data and not (start <= sentence.start and sentence.end <= end):
            visible.append(sentence)
    selected = [
        s for s in visible if s.item and text[s.start : s.end].rstrip("*")[-1:] in ".?!。？！"
    ]
    if len(selected) < 2:
        selected = []
        while visible and is_question(text[visible[-1].start : visible[-1].end]):
            selected.append(visible.pop())
        selected.reverse()
    spans = [TaggedSpan(s.start, s.end, probability=SPAN_PROBABILITY) for s in selected]
    return Tags(spans, structure_probability=MIN_STRUCTURE_PROBABILITY)


def has_combined_reply(history: Sequence[Turn]) -> bool:
    """Whether a recent reply has fewer sentences than its prompt has requests.

    Such an exchange may be a few-shot example of a format for the combined reply.
    """
    return any(
        (role, reply_role) == ("user", "assistant")
        and max(len(prompt), len(reply)) <= _MAX_EXAMPLE_LENGTH
        and len(tag_layout(prompt, split_sentences(prompt)).spans) > len(split_sentences(reply))
        for (role, prompt), (reply_role, reply) in pairwise(history[-_MAX_EXAMPLE_TURNS:])
    )
