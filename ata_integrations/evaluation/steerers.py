"""Steerers for comparison only: ablations of the paper's method, and two earlier methods."""

import re
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate
from random import Random

import numpy as np

from ata_integrations.steering.paper import PaperSteerer
from ata_integrations.steering.steerer import (
    ALL_POSITIONS,
    AttentionScores,
    BoolArray,
    FloatArray,
    HeadIndices,
    SpanBias,
    Steerer,
    TokenLayout,
    find_runs,
)


class NoMutualMask(PaperSteerer):
    """Sub-tasks attend to each other while the prompt is encoded."""

    def get_mutual_biases(self, queries: range) -> list[SpanBias]:
        return []


class NoDynamicMask(PaperSteerer):
    """The output attends to every sub-task."""

    def get_dynamic_biases(self) -> list[SpanBias]:
        return []


class NoActiveControl(PaperSteerer):
    """The top score always wins: there is no entropy gate, and any transition is allowed."""

    def select_subtask(self, scores: dict[int, float]) -> int | None:
        return max(scores, key=scores.__getitem__)


class MisguidedSteering(PaperSteerer):
    """Steers towards the sub-task with the least attention at the start of the output."""

    def select_subtask(self, scores: dict[int, float]) -> int | None:
        return min(scores, key=scores.__getitem__) if self.active_subtask is None else None


class RandomSteering(PaperSteerer):
    """Steers towards a random sub-task at each token."""

    def select_subtask(self, scores: dict[int, float]) -> int | None:
        return Random(sum(self.layout.token_ids) + len(self.subtask_trace)).choice(list(scores))


class NoStructure(PaperSteerer):
    """Given sentences instead of sub-tasks, it allows a transition between any two."""

    def __init__(self, layout: TokenLayout, strengths: FloatArray, heads: HeadIndices) -> None:
        super().__init__(layout, strengths, heads)
        self.transitions = {index: set(layout.spans) for index in self.transitions}


class PartialStructure(PaperSteerer):
    """The last sub-task is not identified, and so counts as shared text."""

    def __init__(self, layout: TokenLayout, strengths: FloatArray, heads: HeadIndices) -> None:
        spans = dict(list(layout.spans.items())[:-1])
        super().__init__(replace(layout, spans=spans), strengths, heads)


_CUE_PATTERN = re.compile(
    r"\b(?:if|otherwise|else|first(?:ly)?|second(?:ly)?|third(?:ly)?|then|next|last(?:ly)?|finally"
    r"|(?:problem|question|step) \d+)\b|^ *\(?(?:Q?\d+|[a-h])[.):]",
    re.IGNORECASE | re.MULTILINE,
)


class StaticEmphasis(Steerer):
    """PASTA-style: the steered heads attend less to all of the prompt except its cue words."""

    def __init__(
        self, layout: TokenLayout, strengths: FloatArray, decode_token: Callable[[int], str]
    ) -> None:
        super().__init__()
        pieces = [decode_token(token_id) for token_id in layout.token_ids]
        ends = np.array(list(accumulate(map(len, pieces))))
        starts = np.concatenate([[0], ends[:-1]])
        is_plain = np.ones(len(pieces), bool)
        for cue in _CUE_PATTERN.finditer("".join(pieces)):
            is_plain &= (ends <= cue.start()) | (starts >= cue.end())
        self._biases = [SpanBias(ALL_POSITIONS, run, head_scale=1.0) for run in find_runs(is_plain)]
        if not is_plain.all():
            self.strengths, self.first_steered_position = strengths, 0

    def get_span_biases(self, queries: range) -> list[SpanBias]:
        return self._biases


class SparseAttention(Steerer):
    """SampleAttention-style: the output sees the prompt's most attended keys and a local window.

    One set of keys serves all heads. It is chosen from a sample of the prompt's queries.
    """

    COVERAGE, STRIDE, WINDOW, STRENGTH = 0.95, 8, 16, 100.0

    def __init__(self, layout: TokenLayout) -> None:
        super().__init__()
        self.first_steered_position, self._prompt_length = 0, len(layout.token_ids)
        self._heads = layout.all_heads
        self._attention_mass = np.zeros(self._prompt_length)
        self._sampled_positions = np.arange(self._prompt_length - 1, -1, -self.STRIDE)
        self.is_dropped: BoolArray | None = None
        """[prompt] the keys that the output does not see, once they are chosen."""

    @property
    def is_recomputable(self) -> bool:
        return False

    def get_observed_heads(self) -> HeadIndices:
        return self._heads if self.is_dropped is None else ()

    def observe_attention(self, scores: AttentionScores) -> None:
        rows = np.flatnonzero(np.isin(scores.queries, self._sampled_positions)).tolist()
        mass = scores.logits[:, rows].softmax(-1).sum((0, 1)).cpu().numpy()
        self._attention_mass[: len(mass)] += mass
        if scores.queries.stop >= self._prompt_length:
            query_counts = (self._sampled_positions[:, None] >= np.arange(len(mass))).sum(0)
            mean = self._attention_mass / query_counts
            order = 1 + np.argsort(-mean[1:])  # The first token is a sink, and is always kept.
            preceding_mass = np.cumsum(mean[order]) - mean[order]
            self.is_dropped = np.zeros(self._prompt_length, bool)
            self.is_dropped[order[preceding_mass >= self.COVERAGE * mean[1:].sum()]] = True

    def get_span_biases(self, queries: range) -> list[SpanBias]:
        if self.is_dropped is None:
            return []
        return [
            SpanBias(range(query, query + 1), keys, all_heads=self.STRENGTH)
            for query in queries
            for keys in find_runs(self.is_dropped[: max(query - self.WINDOW, 0)])
        ]
