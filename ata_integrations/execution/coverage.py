"""Asking the model whether a reply skipped a sub-task, and detecting a repeated answer."""

from ata_integrations.execution.backend import Backend, Program
from ata_integrations.execution.conditions import classify_binary
from ata_integrations.execution.conversation import append_turn, create_probe
from ata_integrations.protocol.request import Message, Request
from ata_integrations.structure.segmenter import split_sentences

MAX_SKIPPED_PROBABILITY = 0.45
"""A sub-task counts as skipped if `estimate_coverage` is at most this."""
MIN_ANSWERED_PROBABILITY = 0.75
SHINGLE_LENGTH = 16
MAX_REPEATED_SHARE = 0.5


def estimate_coverage(backend: Backend, request: Request, reply: str, text: str) -> Program[float]:
    """Return the probability that ``reply`` to ``request`` answers the sub-task ``text``.

    The first probe reuses the reply's KV. Only if it leaves doubt is the reply read again as a
    bare text, which a model judges more strictly than its own turn.
    """
    question = f'True or False: the text above contains the answer to "{text}"'
    probe = create_probe(append_turn(request, reply, question))
    probability = yield from classify_binary(backend, probe, ("True", "False"))
    if probability >= MIN_ANSWERED_PROBABILITY:
        return probability
    question = f'Text: {reply}\n\nDoes the text answer "{text}"? Answer Yes or No.'
    probe = probe.model_copy(update={"messages": (Message(role="user", content=question),)})
    return (probability + (yield from classify_binary(backend, probe, ("Yes", "No")))) / 2


def find_repetition(text: str, reply: str) -> int:
    """Return the start of the first sentence of ``text`` that repeats ``reply``, or its length."""
    reply = _normalize_text(reply)
    for sentence in split_sentences(text):
        words = _normalize_text(text[sentence.start : sentence.end])
        starts = range(max(len(words) - SHINGLE_LENGTH, 0) + 1)
        repeated_count = sum(words[start : start + SHINGLE_LENGTH] in reply for start in starts)
        if repeated_count > MAX_REPEATED_SHARE * len(starts):
            return sentence.item.label[0] if sentence.item else sentence.start
    return len(text)


def _normalize_text(text: str) -> str:
    return " ".join(text.casefold().split())
