"""The published method, exactly: mutual mask, entropy-gated tracker, dynamic mask."""

import math

import numpy as np

from ata_integrations.steering.masks import (
    build_exclusive_matrix,
    build_subtask_biases,
    build_transitions,
)
from ata_integrations.steering.steerer import (
    AttentionScores,
    FloatArray,
    HeadIndices,
    SpanBias,
    Steerer,
    TokenLayout,
)

ENTROPY_THRESHOLD = 0.5
"""The top sub-task is accepted when the scores' entropy is under this share of its maximum."""


class PaperSteerer(Steerer):
    """Scores are post-mask probabilities, averaged over the steered heads.

    No sub-task is active until the gate first opens. The scores of step t take effect at t + 1.
    """

    def __init__(self, layout: TokenLayout, strengths: FloatArray, heads: HeadIndices) -> None:
        super().__init__()
        self.layout, self.strengths, self.heads = layout, strengths, heads
        self.mask_matrix = build_exclusive_matrix(layout.structure)
        self.transitions = build_transitions(layout.structure)
        self.first_steered_position = min(span.start for span in layout.spans.values())
        self.received_attention = np.zeros(len(layout.token_ids))
        """The attention that each prompt token has had from all queries so far."""

    def get_span_biases(self, queries: range) -> list[SpanBias]:
        return self.get_mutual_biases(queries) + self.get_dynamic_biases()

    def get_mutual_biases(self, queries: range) -> list[SpanBias]:
        """Return the mask between the sub-tasks of the prompt."""
        return build_subtask_biases(self.layout, self.mask_matrix, self.layout.find_spans(queries))

    def get_dynamic_biases(self) -> list[SpanBias]:
        """Return the mask from the output to the inactive sub-tasks."""
        if self.active_subtask is None:
            return []
        query_span = self.active_subtask, self.layout.output_positions
        return build_subtask_biases(self.layout, self.mask_matrix, [query_span])

    def get_observed_heads(self) -> HeadIndices:
        return self.heads

    def observe_attention(self, scores: AttentionScores) -> None:
        prompt_length = len(self.received_attention)
        total = scores.compute_steered_probabilities()[..., :prompt_length].sum((0, 1))
        self.received_attention[: len(total)] += total.cpu().numpy() / len(self.heads)
        if scores.queries.stop >= prompt_length:
            winner = self.select_subtask(self.compute_scores(scores.queries[-1]))
            if winner is not None:
                self.active_subtask = winner

    def compute_scores(self, position: int) -> dict[int, float]:
        """Return each sub-task's mean, over its tokens k, of received attention / (t - k)."""
        distances = np.maximum(position - np.arange(len(self.received_attention)), 1)
        rates = self.received_attention / distances
        return {index: rates[s.start : s.stop].mean() for index, s in self.layout.spans.items()}

    def select_subtask(self, scores: dict[int, float]) -> int | None:
        """Return the top sub-task, if the gate is open and the structure allows the transition."""
        total, top_index = sum(scores.values()), max(scores, key=scores.__getitem__)
        entropy = -sum(s / total * math.log(s / total) for s in scores.values() if s > 0)
        is_confident = total > 0 and entropy < ENTROPY_THRESHOLD * math.log(len(scores))
        is_allowed = top_index in self.transitions[self.active_subtask]
        return top_index if is_confident and is_allowed else None
