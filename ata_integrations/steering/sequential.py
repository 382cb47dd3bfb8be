"""Steering a single sequence through the sub-tasks in order. When unsure, it masks less."""

import re
from dataclasses import dataclass, field

import numpy as np

from ata_integrations.steering.labels import LabelTracker
from ata_integrations.steering.masks import build_dependency_matrix, build_subtask_biases
from ata_integrations.steering.steerer import (
    AttentionScores,
    FloatArray,
    HeadIndices,
    SpanBias,
    Steerer,
    TokenLayout,
    find_runs,
)

TRANSITION_WINDOW = 6
"""For this many tokens after a sentence ends, the next sub-task is unmasked and heads observed."""
_SENTENCE_END = re.compile(r"(?:\n|[。！？]|[^\W\d][.!?]|\d\d[.!?])$")


@dataclass(frozen=True)
class SequentialConfig:
    """The sub-tasks that one sequence answers, and the steering that it may use."""

    order: list[int]
    """The sub-task indices in answering order; empty if that order is unknown."""
    skipped_subtasks: list[int] = field(default_factory=list)
    """The arms not taken, which are masked by ``alpha`` on every head."""
    alpha: float = 0.0
    strengths: FloatArray | None = None
    tracked_heads: HeadIndices = ()


class SequentialSteerer(Steerer):
    """Switches sub-task on the output's labels if it has any, and else on pre-mask attention."""

    def __init__(self, layout: TokenLayout, config: SequentialConfig) -> None:
        super().__init__()
        self.layout, self.config, self.strengths = layout, config, config.strengths
        prompt_length, order = len(layout.token_ids), config.order
        self._mask_matrix = build_dependency_matrix(layout.structure)
        self._subtask_indices = layout.get_subtask_indices(prompt_length)
        self._skipped_biases = self._build_skipped_biases()
        masked = [*config.skipped_subtasks, *(order if config.strengths is not None else ())]
        starts = [layout.spans[index].start for index in masked if index in layout.spans]
        self._tracks_attention = bool(config.tracked_heads) and len(order) > 1
        if starts or self._tracks_attention:
            self.first_steered_position = min([*starts, prompt_length])
        leaves = layout.structure.leaves()
        labels = {index: span.text for index in order if (span := leaves[index].label)}
        if len(labels) < len(order):
            labels = {index: f"{number}." for number, index in enumerate(order, 1)}
        self._labels = LabelTracker.from_labels(labels, layout.structure.text)
        self._window_remaining = TRANSITION_WINDOW
        self._attention_mass = np.zeros(prompt_length)
        if len(order) == 1:
            self.active_subtask = order[0]

    @property
    def _has_label(self) -> bool:
        return bool(self._labels and self._labels.last_label)

    def get_span_biases(self, queries: range) -> list[SpanBias]:
        layout = self.layout
        if self.strengths is None or not self.config.order:
            return self._skipped_biases
        biases = build_subtask_biases(layout, self._mask_matrix, layout.find_spans(queries))
        is_certain = (not self._labels or self._labels.is_consistent) and not self.is_reasoning
        if is_certain and self.active_subtask is not None:
            next_index = self._get_next_subtask() if self._window_remaining else None
            unmasked = None if next_index is None else layout.disjoint_spans.get(next_index)
            query_span = self.active_subtask, layout.output_positions
            dynamic_biases = build_subtask_biases(layout, self._mask_matrix, [query_span])
            biases += [bias for bias in dynamic_biases if bias.keys != unmasked]
        return self._skipped_biases + biases

    def get_observed_heads(self) -> HeadIndices:
        is_unlabelled = not (self._has_label or self.is_reasoning)
        is_in_window = self._window_remaining and self._get_next_subtask() is not None
        is_needed = self._tracks_attention and is_unlabelled and is_in_window
        return self.config.tracked_heads if is_needed and self.subtask_trace else ()

    def observe_attention(self, scores: AttentionScores) -> None:
        """Add the attention of the latest generated token to ``_attention_mass``."""
        prompt_length = len(self._attention_mass)
        if scores.queries.stop == prompt_length + len(self.subtask_trace):
            probabilities = scores.compute_unsteered_probabilities()
            self._attention_mass += probabilities[:, -1, :prompt_length].sum(0).cpu().numpy()

    def append_text(self, text: str) -> None:
        self.text += text
        if self.is_reasoning:
            self.subtask_trace.append(self.active_subtask)
            return
        if self._window_remaining:
            self._window_remaining -= 1
            if not self._window_remaining:
                self._switch_by_attention()
        for piece in self._labels.add_text(text) if self._labels else ():
            if piece.is_label:
                self.active_subtask, self._window_remaining = piece.subtask_index, 0
        is_sentence_end = text and _SENTENCE_END.search(self.text[-3:])
        if is_sentence_end and (not self._has_label or "\n" in text):
            if self._window_remaining < TRANSITION_WINDOW - 2:
                self._switch_by_attention()
            self._window_remaining = TRANSITION_WINDOW
        self.subtask_trace.append(self.active_subtask)

    def _build_skipped_biases(self) -> list[SpanBias]:
        """Mask the skipped sub-tasks from every position outside them."""
        if not self.config.skipped_subtasks:
            return []
        is_skipped = np.isin(self._subtask_indices, self.config.skipped_subtasks)
        return [
            SpanBias(queries, keys, all_heads=self.config.alpha)
            for keys in find_runs(is_skipped)
            for queries in (*find_runs(~is_skipped), self.layout.output_positions)
            if keys.start < queries.start
        ]

    def _get_next_subtask(self) -> int | None:
        order, active = self.config.order, self.active_subtask
        return next(iter(order if active is None else order[order.index(active) + 1 :]), None)

    def _switch_by_attention(self) -> None:
        mass, self._attention_mass = self._attention_mass, np.zeros_like(self._attention_mass)
        next_index = self._get_next_subtask()
        if next_index is None or self._has_label or not mass.any():
            return
        shares = {index: mass[self._subtask_indices == index].sum() for index in self.config.order}
        if max(shares, key=shares.__getitem__) == next_index:
            self.active_subtask = next_index
