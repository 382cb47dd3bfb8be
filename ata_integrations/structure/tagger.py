"""The trained tagger: it decodes the network's output into spans and links."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np
import regex
import torch

from ata_integrations.structure.encoder import Encoder
from ata_integrations.structure.limits import MAX_SPANS, check_limit
from ata_integrations.structure.network import Tag, TaggerNetwork, TokenOutput, TokenSpan
from ata_integrations.structure.segmenter import Sentence
from ata_integrations.structure.tags import RELATIONS, Role, TaggedSpan, Tags, Turn
from ata_integrations.structure.tokens import Feature, Tokenizer, Tokens, encode_conversation
from ata_integrations.utils.ranges import Range, strip_range

WEIGHTS_PATH = Path(__file__).with_name("tagger.safetensors")
MIN_SPLIT_PROBABILITY = 0.4
_START_TAGS = [Tag.SUBTASK_START, Tag.CONDITION_START, Tag.ELSE_START]
_CONTINUATION_TAGS = [tag + 1 for tag in _START_TAGS]
_SWITCH_PENALTY = 1.0
_WORD_INTERIOR = regex.compile(r"[[\w'’]--[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]]{2}", regex.V1)


class StructureTagger:
    """Tags conversations. It holds no state between calls."""

    def __init__(self, network: TaggerNetwork, tokenizer: Tokenizer) -> None:
        self.network, self.tokenizer = network.eval(), tokenizer

    @classmethod
    def load(cls, encoder: Encoder, weights_path: Path = WEIGHTS_PATH) -> Self:
        """Apply the trained weights to ``encoder``."""
        with torch.device("cpu"), torch.random.fork_rng(devices=[]):
            network = TaggerNetwork(encoder.weights).float()
            network.load_delta(weights_path)
        return cls(network, encoder.tokenizer)

    @torch.inference_mode()
    def tag_conversation(
        self, text: str, sentences: list[Sentence], history: Sequence[Turn], history_budget: int
    ) -> Tags:
        """Tag ``text``, reading up to ``history_budget`` tokens of ``history``."""
        tokens = encode_conversation(history, text, sentences, self.tokenizer, history_budget)
        with torch.device("cpu"):
            [output] = self.network([tokens])
            path = _decode_tags(text, tokens, output.tag_logits.log_softmax(-1).numpy())
            spans = _find_spans(text, tokens, path, output.split_logits.sigmoid().tolist())
            check_limit(len(spans), MAX_SPANS, "sub-tasks and conditions")
            tags = self._link_spans(text, tokens, output, spans) if len(spans) > 1 else Tags()
        structure_probability, constraint_probability = (
            output.conversation_logits.sigmoid().tolist()
        )
        token_probabilities = output.tag_logits.softmax(-1)[:, Tag.CONSTRAINT]
        constraint_probability = max(constraint_probability, token_probabilities.max().item())
        return replace(
            tags,
            structure_probability=structure_probability,
            constraint_probability=constraint_probability if tokens.is_message_complete else 1.0,
            constraint_range=_find_constraint(text, tokens, path),
            is_history_complete=tokens.is_history_complete,
        )

    def _link_spans(
        self, text: str, tokens: Tokens, output: TokenOutput, spans: list[TokenSpan]
    ) -> Tags:
        link_logits, flag_logits = self.network.classify_spans(tokens, output.states, spans)
        # [tokens, roles]: a role's start tag and continuation tag are adjacent.
        roles = output.tag_logits.softmax(-1).unflatten(1, (-1, 2)).sum(-1).clamp(max=1)
        tagged = []
        for (start, end, role), flags in zip(spans, flag_logits.sigmoid().tolist(), strict=True):
            probability = roles[start:end, role].max().item()
            tagged.append(
                TaggedSpan(*_get_range(text, tokens, start, end), role, probability, *flags)
            )
        links = {
            (RELATIONS[index], source, target): float(value)
            for (source, target, index), value in np.ndenumerate(link_logits.sigmoid().numpy())
            if source > target or RELATIONS[index] != "refers"
        }
        return Tags(tagged, links)


def _decode_tags(text: str, tokens: Tokens, log_probabilities: np.ndarray) -> list[int]:
    """Return the best valid tag sequence, by the Viterbi algorithm.

    The history and data are context. A span never starts or ends inside a word, and
    never continues into the next list item.
    """
    continuation = np.full((len(Tag), len(Tag)), -np.inf)
    for tag in Tag:
        continuation[tag, tag + (tag in _START_TAGS)] = 0
    transition = np.maximum(continuation, -_SWITCH_PENALTY)
    transition[:, _CONTINUATION_TAGS] = continuation[:, _CONTINUATION_TAGS]
    scores = context_only = np.where(np.arange(len(Tag)) == Tag.CONTEXT, 0.0, -np.inf)
    pointers = []
    for index in range(tokens.message_start, len(tokens.ids)):
        start, features = tokens.ranges[index][0], tokens.features[index]
        is_inside_word = start > 0 and _WORD_INTERIOR.match(text, start - 1)
        is_joined = is_inside_word and not features & (Feature.SENTENCE_START | Feature.DATA)
        candidates = scores[:, None] + (continuation if is_joined else transition)
        pointers.append(candidates.argmax(0))
        scores = candidates.max(0) + (
            context_only if features & Feature.DATA else log_probabilities[index]
        )
        if features & Feature.ITEM_START:
            scores[_CONTINUATION_TAGS] = -np.inf
    path = [int(Tag.CONTEXT)]
    for pointer in pointers[:0:-1]:
        path.append(int(pointer[path[-1]]))
    return [int(Tag.CONTEXT)] * tokens.message_start + path[::-1]


def _find_spans(
    text: str, tokens: Tokens, path: list[int], split_probabilities: list[float]
) -> list[TokenSpan]:
    """Return the spans of ``path``. Sub-tasks in one sentence merge unless a split is probable."""
    spans: list[TokenSpan] = []
    for start in (index for index, tag in enumerate(path) if tag in _START_TAGS):
        # The last token is a separator, which is context.
        end = next(index for index in range(start + 1, len(path)) if path[index] != path[start] + 1)
        role = Role(path[start] // 2)
        is_adjacent = bool(spans) and role is spans[-1][2] is Role.SUBTASK
        if is_adjacent and tokens.is_one_sentence(spans[-1][1] - 1, start):
            is_split = sum(split_probabilities[spans[-1][1] : start + 3]) > MIN_SPLIT_PROBABILITY
            start = start if is_split else spans.pop()[0]
        if text[slice(*_get_range(text, tokens, start, end))]:
            spans.append((start, end, role))
    return spans


def _find_constraint(text: str, tokens: Tokens, path: list[int]) -> Range | None:
    if Tag.CONSTRAINT not in path:
        return None
    start = path.index(Tag.CONSTRAINT)
    end = next(index for index in range(start, len(path)) if path[index] != Tag.CONSTRAINT)
    start, end = _get_range(text, tokens, start, end)
    return (start, end) if start < end else None


def _get_range(text: str, tokens: Tokens, start: int, end: int) -> Range:
    return strip_range(text, tokens.ranges[start][0], tokens.ranges[end - 1][1])
