"""The interface between the engine and a steering method. Positions index one sequence."""

import sys
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ata_integrations.structure import Structure

if TYPE_CHECKING:
    from torch import Tensor

type IntArray = NDArray[np.int64]
type BoolArray = NDArray[np.bool_]
type FloatArray = NDArray[np.float32]
type HeadIndices = tuple[tuple[int, int], ...]
"""(layer index, head index) pairs."""

ALL_POSITIONS = range(sys.maxsize)


@dataclass(frozen=True)
class TokenLayout:
    """The token positions of a structure's sub-tasks in a rendered prompt."""

    structure: Structure
    spans: dict[int, range]
    """The positions of each sub-task that this prompt contains, by sub-task index."""
    token_ids: list[int]
    head_shape: tuple[int, int]
    """The model's layer count and query head count."""

    @property
    def output_positions(self) -> range:
        """All positions after the prompt."""
        return ALL_POSITIONS[len(self.token_ids) :]

    @property
    def all_heads(self) -> HeadIndices:
        """Every head of the model."""
        return tuple(product(*map(range, self.head_shape)))  # type: ignore[arg-type]

    @cached_property
    def disjoint_spans(self) -> dict[int, range]:
        """``spans``, with a token that two sub-tasks share given to the later one."""
        indices = self.get_subtask_indices(len(self.token_ids))
        return {index: span for index in self.spans for span in find_runs(indices == index)}

    def find_spans(self, positions: range) -> list[tuple[int, range]]:
        """Return the items of ``disjoint_spans`` that overlap ``positions``."""
        return [
            item for item in self.disjoint_spans.items() if intersect_ranges(item[1], positions)
        ]

    def get_subtask_indices(self, length: int) -> IntArray:
        """Return [length] the sub-task index of each position, or -1 outside all sub-tasks."""
        indices = np.full(max(length, len(self.token_ids)), -1)
        for subtask_index, span in self.spans.items():
            indices[span.start : span.stop] = subtask_index
        return indices[:length]


class SpanBias(NamedTuple):
    """A constant subtracted from the attention logits of ``queries`` on ``keys``.

    For one head it is ``all_heads + head_scale * steerer.strengths[layer, head]``. Biases that
    overlap are summed, and a negative one raises attention.
    """

    queries: range
    keys: range
    all_heads: float = 0.0
    head_scale: float = 0.0


class AttentionScores(NamedTuple):
    """The attention logits of the observed heads, for consecutive query positions."""

    queries: range
    logits: "Tensor"
    """[heads, queries, keys] without steering; -inf where a key is not visible."""
    bias: "Tensor"
    """What steering adds to ``logits``; it broadcasts to their shape."""

    def compute_unsteered_probabilities(self) -> "Tensor":
        """Return [heads, queries, keys] attention probabilities without ``bias``."""
        return self.logits.softmax(-1)

    def compute_steered_probabilities(self) -> "Tensor":
        """Return [heads, queries, keys] attention probabilities with ``bias``."""
        return (self.logits + self.bias).softmax(-1)


class Steerer:
    """The steering state of one sequence. This base class steers nothing.

    Before a forward pass the engine calls ``get_span_biases`` and ``get_observed_heads``. After
    it, the engine calls ``observe_attention``, then ``append_text`` for each generated token.
    """

    strengths: FloatArray | None = None
    """[layers, heads] the factors of ``SpanBias.head_scale``."""
    first_steered_position: int = sys.maxsize
    """The first query that is biased or observed. Only the KV before it is ever shared."""
    active_subtask: int | None = None
    """The index of the sub-task that is being answered."""
    is_reasoning: bool = False
    """Set by the backend while the output is reasoning, which answers no sub-task."""

    def __init__(self) -> None:
        self.subtask_trace: list[int | None] = []
        """``active_subtask`` after each generated token."""
        self.text = ""

    @property
    def is_recomputable(self) -> bool:
        """Whether each position keeps its biases, so that its KV can be computed again."""
        return self.strengths is None

    def get_span_biases(self, queries: range) -> list[SpanBias]:
        """Return the biases for ``queries``. Those on other queries are ignored."""
        return []

    def get_observed_heads(self) -> HeadIndices:
        """Return the heads whose scores ``observe_attention`` needs for the next queries."""
        return ()

    def observe_attention(self, scores: AttentionScores) -> None:
        """Update the state from ``scores``. Each query is passed once, in order."""

    def append_text(self, text: str) -> None:
        """Record one generated token, whose ``text`` may be empty."""
        self.text += text
        self.subtask_trace.append(self.active_subtask)


def find_runs(flags: BoolArray) -> list[range]:
    """Return the maximal ranges of indices over which ``flags`` is true."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).tolist()
    return [range(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True)]


def intersect_ranges(first: range, second: range) -> range:
    """Return the positions in both ``first`` and ``second``."""
    return range(max(first.start, second.start), min(first.stop, second.stop))
