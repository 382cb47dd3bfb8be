"""The tagger's input: an abridged conversation as tokens with layout features.

Text is lowercased and list labels are replaced by a feature, so neither can change a result.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntFlag, auto

from ata_integrations.structure.segmenter import (
    Boundary,
    Sentence,
    find_enclosed_ranges,
    is_question,
    split_sentences,
)
from ata_integrations.structure.tags import Turn
from ata_integrations.utils.ranges import Range

type Piece = tuple[int, int, int]
"""A token id and its character range."""
type Tokenizer = Callable[[str], list[Piece]]

MAX_TOKEN_COUNT = 3072
"""The most that is read of the last message, and of the history; it bounds the tagger's time."""
CONTEXT_TOKEN_COUNT = 384
"""Beyond this many tokens of the last message, only list items and questions are added."""
HISTORY_TOKEN_COUNT = 192
"""What the first pass reads of the history."""
_REPLY_TOKEN_COUNT = 40
_DATA_TOKEN_COUNT = 12
_HEAD_TOKEN_COUNT, _TAIL_TOKEN_COUNT = 96, 32
_MAX_TOKEN_LENGTH = 8
_SEPARATOR_TOKEN_ID = 2


class Feature(IntFlag):
    """The layout of one token. The order of the members is fixed by the trained weights."""

    LAST_MESSAGE = auto()
    SYSTEM = auto()
    USER = auto()
    ASSISTANT = auto()
    SENTENCE_START = auto()
    LINE_START = auto()
    PARAGRAPH_START = auto()
    ITEM_START = auto()
    IN_ITEM = auto()
    ENCLOSED = auto()
    DATA = auto()


_ROLE_FEATURES = {"system": Feature.SYSTEM, "user": Feature.USER}
_BOUNDARY_FEATURES = {
    Boundary.SENTENCE: Feature.SENTENCE_START,
    Boundary.LINE: Feature.SENTENCE_START | Feature.LINE_START,
    Boundary.PARAGRAPH: Feature.SENTENCE_START | Feature.LINE_START | Feature.PARAGRAPH_START,
}


@dataclass
class Tokens:
    """Parallel lists for the history and then, from ``message_start``, the last message."""

    ids: list[int] = field(default_factory=list)
    features: list[int] = field(default_factory=list)
    ranges: list[Range] = field(default_factory=list)
    """The characters of each token within its own turn."""
    turn_indices: list[int] = field(default_factory=list)
    message_start: int = 0
    is_history_complete: bool = True
    """Whether every sentence of the earlier system and user turns was read."""
    is_message_complete: bool = True
    """Whether every list item and question of the last message was read."""

    def is_one_sentence(self, first: int, last: int) -> bool:
        """Whether the tokens at the indices ``first`` and ``last`` lie in the same sentence."""
        return not any(f & Feature.SENTENCE_START for f in self.features[first + 1 : last + 1])


def encode_conversation(
    history: Sequence[Turn],
    text: str,
    sentences: list[Sentence],
    tokenizer: Tokenizer,
    history_budget: int = HISTORY_TOKEN_COUNT,
) -> Tokens:
    """Tokenize ``history`` and ``text``, whose ``sentences`` are given, within the budgets."""
    tokens, turns = Tokens(), {}
    order = sorted(range(len(history)), key=lambda n: (history[n][0] != "system", -n))
    for index in order:
        role, content = history[index]
        is_reply = role not in _ROLE_FEATURES
        if is_reply and index < len(history) - 4:
            continue
        if history_budget <= 0:
            tokens.is_history_complete &= is_reply
            continue
        turn = turns[index] = _TurnReader(content, split_sentences(content), tokenizer)
        budget = min(history_budget, _REPLY_TOKEN_COUNT) if is_reply else history_budget
        is_complete = turn.read_sentences(_order_from_ends(len(turn.sentences)), budget)
        tokens.is_history_complete &= is_complete or is_reply
        history_budget -= turn.token_count
    for index in sorted(turns):
        turns[index].append_to(
            tokens, index, _ROLE_FEATURES.get(history[index][0], Feature.ASSISTANT)
        )
    tokens.message_start = len(tokens.ids)

    message = _TurnReader(text, sentences, tokenizer)
    anchors = {0, len(sentences) - 1}
    anchors |= {
        index
        for index, sentence in enumerate(sentences)
        if message.is_in_item[index] or is_question(text[sentence.start : sentence.end])
    }
    order = _order_from_ends(len(sentences))
    tokens.is_message_complete = message.read_sentences(
        (n for n in order if n in anchors), MAX_TOKEN_COUNT
    )
    neighbours = (n for n in order if not anchors.isdisjoint((n - 1, n + 1)))
    message.read_sentences(
        neighbours, min(message.token_count + CONTEXT_TOKEN_COUNT, MAX_TOKEN_COUNT)
    )
    message.read_sentences(order, CONTEXT_TOKEN_COUNT)
    message.append_to(tokens, len(history), Feature.LAST_MESSAGE)
    return tokens


def _order_from_ends(count: int) -> list[int]:
    return sorted(range(count), key=lambda index: min(index, count - 1 - index))


class _TurnReader:
    """Tokenizes the selected sentences of one turn."""

    def __init__(self, text: str, sentences: list[Sentence], tokenizer: Tokenizer) -> None:
        self.text, self.sentences, self._tokenizer = text, sentences, tokenizer
        self.token_count = 0
        self._pieces: dict[int, list[Piece]] = {}
        self.is_in_item: list[bool] = []
        for index, sentence in enumerate(sentences):
            continues = sentence.boundary is Boundary.SENTENCE and self.is_in_item[index - 1]
            self.is_in_item.append(sentence.item is not None or continues)

    def read_sentences(self, indices: Iterable[int], budget: int) -> bool:
        """Read until ``token_count`` reaches ``budget``; return whether all were read."""
        for index in indices:
            if index not in self._pieces:
                if self.token_count >= budget:
                    return False
                self._pieces[index] = self._tokenize_sentence(self.sentences[index])
                self.token_count += max(len(self._pieces[index]), 1)
        return True

    def append_to(self, tokens: Tokens, turn_index: int, role: Feature) -> None:
        """Append the sentences that were read, and a separator, to ``tokens``."""
        edges = [edge for enclosed in find_enclosed_ranges(self.text) for edge in enclosed]
        for index, pieces in sorted(self._pieces.items()):
            sentence = self.sentences[index]
            shared = (
                role | Feature.DATA * sentence.is_data | Feature.IN_ITEM * self.is_in_item[index]
            )
            opening = _BOUNDARY_FEATURES[sentence.boundary] | Feature.ITEM_START * bool(
                sentence.item
            )
            for token_id, start, end in pieces:
                tokens.ids.append(token_id)
                tokens.ranges.append((start, end))
                is_enclosed = bisect_right(edges, end - 1) % 2
                tokens.features.append(shared | opening | Feature.ENCLOSED * is_enclosed)
                opening = Feature(0)
        tokens.ids.append(_SEPARATOR_TOKEN_ID)
        tokens.ranges.append((len(self.text), len(self.text)))
        tokens.features.append(role | Feature.DATA)
        tokens.turn_indices += [turn_index] * (len(tokens.ids) - len(tokens.turn_indices))

    def _tokenize_sentence(self, sentence: Sentence) -> list[Piece]:
        """Of data, return only the first tokens; of a long sentence, the first and last."""
        head_count = _DATA_TOKEN_COUNT if sentence.is_data else _HEAD_TOKEN_COUNT
        head_end = sentence.start + (head_count + _TAIL_TOKEN_COUNT) * _MAX_TOKEN_LENGTH
        head = self._tokenize_range(sentence.start, min(head_end, sentence.end))[:head_count]
        if sentence.is_data or not head or head[-1][2] == sentence.end:
            return head
        tail_start = max(head[-1][2], sentence.end - _TAIL_TOKEN_COUNT * _MAX_TOKEN_LENGTH)
        return head + self._tokenize_range(tail_start, sentence.end)[-_TAIL_TOKEN_COUNT:]

    def _tokenize_range(self, start: int, end: int) -> list[Piece]:
        # "İ" is the only character whose lowercase form is longer.
        lowercase = self.text[start:end].replace("İ", "i").lower()
        encodable = lowercase.encode(errors="replace").decode()  # Lone surrogates become "?".
        return [(n, start + first, start + last) for n, first, last in self._tokenizer(encodable)]
