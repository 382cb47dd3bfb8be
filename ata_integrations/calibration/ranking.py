"""The paper's choice of heads: those that most often attend to the active sub-task alone."""

from collections.abc import Iterable

import numpy as np
import torch

from ata_integrations.backends.local_engine import Engine
from ata_integrations.calibration.samples import Sample
from ata_integrations.calibration.transcript import Transcript
from ata_integrations.steering.profile import Head
from ata_integrations.steering.steerer import AttentionScores, HeadIndices, Steerer

MIN_ACTIVE_SHARE = 0.1
"""A head is focused on a token if the active sub-task has at least this share of its attention."""
MIN_ACTIVE_RATIO = 2.0
"""The share must also be this many times that of all other sub-tasks."""


class _FocusObserver(Steerer):
    """Steers nothing, and records for every head on which output tokens it is focused."""

    def __init__(self, transcript: Transcript) -> None:
        super().__init__()
        layout, length = transcript.layout, len(transcript.tokens)
        self._active_indices, self._heads = transcript.leaf_indices, layout.all_heads
        self._subtask_indices = layout.get_subtask_indices(length)
        self.first_steered_position = len(layout.token_ids)
        self.is_focused = np.zeros((len(self._heads), length), bool)

    def get_observed_heads(self) -> HeadIndices:
        return self._heads

    def observe_attention(self, scores: AttentionScores) -> None:
        attention = scores.compute_unsteered_probabilities()
        key_indices = self._subtask_indices[: attention.shape[-1]]
        is_active = self._active_indices[scores.queries, None] == key_indices
        active_share, subtask_share = (
            (attention * torch.tensor(mask, device=attention.device)).sum(-1).cpu().numpy()
            for mask in (is_active, key_indices >= 0)
        )
        min_share = np.maximum(MIN_ACTIVE_SHARE, MIN_ACTIVE_RATIO * (subtask_share - active_share))
        self.is_focused[:, scores.queries] = active_share >= min_share


def rank_heads(engine: Engine, samples: Iterable[Sample]) -> list[Head]:
    """Return all heads, best first, by teacher-forcing the samples' ideal answers."""
    focus_rates = []
    for sample in samples:
        transcript = Transcript.from_answers(
            engine.loaded_model, sample.structure, sample.get_ideal_answers()
        )
        observer = _FocusObserver(transcript)
        engine.prefill_tokens(transcript.tokens, observer)
        rates = observer.is_focused[:, transcript.leaf_indices >= 0].mean(-1)
        focus_rates.append(rates.reshape(transcript.layout.head_shape))
    heads = [
        Head(layer=layer, head=head, score=round(float(score), 4))
        for (layer, head), score in np.ndenumerate(np.mean(focus_rates, axis=0))
    ]
    return sorted(heads, key=lambda head: -head.score)
