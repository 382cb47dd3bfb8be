"""The one path from a conversation to its `Structure`: segment, tag, and build the tree."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from threading import Lock
from typing import TYPE_CHECKING, Literal

from ata_integrations.errors import StructureError
from ata_integrations.structure.builder import MAX_CONSTRAINT_PROBABILITY, build_structure
from ata_integrations.structure.layout_tagger import has_combined_reply, tag_layout
from ata_integrations.structure.limits import MAX_CHARACTERS, check_limit
from ata_integrations.structure.segmenter import Sentence, split_sentences
from ata_integrations.structure.tags import Tags, Turn
from ata_integrations.structure.tokens import HISTORY_TOKEN_COUNT, MAX_TOKEN_COUNT
from ata_integrations.structure.tree import Structure
from ata_integrations.utils.locks import LOADING_LOCK
from ata_integrations.utils.ranges import Range

if TYPE_CHECKING:
    from ata_integrations.structure.tagger import StructureTagger

type Method = Literal["auto", "rules"]

_TAGGER_LOCK = Lock()


def identify(
    text: str,
    *,
    history: Sequence[Turn] = (),
    data_spans: Sequence[str] = (),
    method: Method = "auto",
) -> Structure:
    """Return the structure of the user message ``text``. Safe to call from several threads.

    ``history`` is the (role, content) of each earlier turn. ``data_spans`` are substrings that
    hold no sub-task. ``"auto"`` runs the trained tagger, whose encoder is downloaded on first use;
    if that fails, the result is that of ``"rules"``, with a note. ``"rules"`` reads only the
    layout and never imports torch; the environment variable ``ATA_IDENTIFY=rules`` selects it
    everywhere. Raises `StructureLimitError` past the limits in `limits`.
    """
    methods = {"method": method, "ATA_IDENTIFY": os.environ.get("ATA_IDENTIFY") or "auto"}
    for source, name in methods.items():
        if name not in ("auto", "rules"):
            raise StructureError(f"{source} must be 'auto' or 'rules', not {name!r}.")
    check_limit(len(text), MAX_CHARACTERS, "characters")
    validate_data_spans(data_spans, [text, *(content for _, content in history)])
    sentences = split_sentences(text, _find_data_ranges(text, data_spans))
    method = "rules" if "rules" in methods.values() else "auto"
    return build_structure(text, tag_conversation(text, history, sentences, method), sentences)


def tag_conversation(
    text: str, history: Sequence[Turn], sentences: list[Sentence], method: Method
) -> Tags:
    """Tag ``text``. A long ``history`` is read in full only if ``text`` has several sub-tasks."""
    if method == "rules" or not sentences:
        return tag_layout(text, sentences)
    with _TAGGER_LOCK:
        tagger = _load_tagger()
    if isinstance(tagger, str):
        return replace(tag_layout(text, sentences), notes=(tagger,))
    tags = tagger.tag_conversation(text, sentences, history, HISTORY_TOKEN_COUNT)
    if len(tags.spans) > 1 and has_combined_reply(history):
        return replace(tags, constraint_probability=1.0)
    is_constrained = tags.constraint_probability > MAX_CONSTRAINT_PROBABILITY
    if tags.is_history_complete or is_constrained or len(tags.spans) < 2:
        return tags
    full = tagger.tag_conversation(text, sentences, history, MAX_TOKEN_COUNT)
    # Text that was not read may hold a constraint.
    probability = full.constraint_probability if full.is_history_complete else 1.0
    return replace(tags, constraint_probability=probability)


def validate_data_spans(data_spans: Sequence[str], message_texts: Sequence[str]) -> None:
    """Raise `StructureError` unless each of ``data_spans`` is in one of ``message_texts``."""
    if isinstance(data_spans, str) or not all(isinstance(span, str) for span in data_spans):
        raise StructureError("data_spans must be a list of strings.")
    for span in data_spans:
        if not any(span in text for text in message_texts):
            raise StructureError(f"data_spans has {span[:60]!r}, which is in no message.")


def _find_data_ranges(text: str, data_spans: Sequence[str]) -> Iterator[Range]:
    """Yield every occurrence in ``text`` of each of ``data_spans``."""
    for span in dict.fromkeys(filter(None, data_spans)):
        start = text.find(span)
        while start >= 0:
            yield start, start + len(span)
            start = text.find(span, start + len(span))


@cache
def _load_tagger() -> StructureTagger | str:
    """Return the tagger, or a note on why it is missing. A process tries once."""
    with LOADING_LOCK:
        from ata_integrations.structure.encoder import NAME, load_encoder
        from ata_integrations.structure.tagger import StructureTagger

        try:
            encoder = load_encoder()
        except Exception as error:  # The hub's client has many kinds; none may fail an answer.
            return f"Identified by layout only: cannot load {NAME} ({type(error).__name__})."
        return StructureTagger.load(encoder)
