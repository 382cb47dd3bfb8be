"""Recording the attention that each sub-task receives during generation."""

from dataclasses import dataclass
from typing import Any, Literal, cast

import numpy as np
import torch

from ata_integrations.errors import RequestError
from ata_integrations.execution.identification import identify_request
from ata_integrations.model import LocalModel, Messages
from ata_integrations.protocol.outputs import Answer
from ata_integrations.steering import masks
from ata_integrations.steering.steerer import (
    AttentionScores,
    FloatArray,
    HeadIndices,
    Steerer,
    TokenLayout,
)


@dataclass(frozen=True)
class AttentionTrace:
    """One answer, and its attention as a mean over the profile's best heads."""

    answer: Answer
    before: FloatArray
    """[tokens, sub-tasks] the share that each would have had without that layer's mask."""
    after: FloatArray
    """[tokens, sub-tasks] the share that each had."""
    active: list[int | None]
    """The active sub-task at each token."""


def trace_attention(
    llm: LocalModel,
    prompt: Messages,
    steering: Literal["sequential", "paper"] = "sequential",
    **settings: Any,
) -> AttentionTrace:
    """Answer ``prompt`` in a single sequence, as a call with ``steering`` would, and record it.

    The model needs a head profile. ``settings`` are those of a call, such as ``max_tokens``.
    """
    if steering not in ("sequential", "paper"):
        raise RequestError('Attention is traced with steering "sequential" or "paper".')
    request, engine = llm.build_request(prompt, **settings), llm.engine
    steering_settings = request.steering.model_copy(update={"mode": steering})
    request = request.model_copy(update={"steering": steering_settings})
    structure, recorders = identify_request(request), list[Recorder]()
    if structure.kind == "none":
        raise RequestError("The prompt has no sub-tasks, so there is no attention to divide.")

    def wrap_steerer(steerer: Steerer, layout: TokenLayout) -> Steerer:
        profile = steering_settings.profile or engine.profile
        assert profile is not None  # Both modes reject a model without one.
        heads = masks.get_best_heads(profile, masks.DEFAULT_HEAD_COUNT)
        recorders.append(Recorder(steerer, layout, heads))
        return cast(Steerer, recorders[-1])

    request = request.model_copy(update={"structure": structure})
    answer = engine.submit(request, wrap_steerer=wrap_steerer).result()
    if not recorders:
        raise RequestError("The chat template omits or repeats the user message.")
    return AttentionTrace(answer, *recorders[-1].get_trace_fields())


class Recorder:
    """Wraps a steerer and observes more heads. The steerer sees only the heads it requested."""

    def __init__(self, steerer: Steerer, layout: TokenLayout, heads: HeadIndices) -> None:
        self._steerer, self._heads, self._prompt_length = steerer, heads, len(layout.token_ids)
        key_indices = layout.get_subtask_indices(self._prompt_length)
        subtask_indices = np.arange(len(layout.structure.leaves()))
        self._membership = (key_indices[:, None] == subtask_indices).astype(np.float32)
        self._shares = [np.zeros((2, 0, len(subtask_indices)), np.float32)]
        """[2, tokens, sub-tasks] before and after steering, for each observed step."""
        self.first_steered_position = min(steerer.first_steered_position, self._prompt_length)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._steerer, name)

    def get_observed_heads(self) -> HeadIndices:
        """Return the recorded heads, then the steerer's."""
        return self._heads + self._steerer.get_observed_heads()

    def observe_attention(self, scores: AttentionScores) -> None:
        """Record the shares of our heads, and pass the other heads to the steerer."""
        head_count, bias = len(self._heads), scores.bias.expand_as(scores.logits)
        recorded, requested = (
            AttentionScores(scores.queries, scores.logits[heads], bias[heads])
            for heads in (slice(head_count), slice(head_count, None))
        )
        if len(requested.logits):
            self._steerer.observe_attention(requested)
        if (output_count := scores.queries.stop - self._prompt_length) > 0:
            both = (
                recorded.compute_unsteered_probabilities(),
                recorded.compute_steered_probabilities(),
            )
            mean = torch.stack(both)[:, :, -output_count:, : self._prompt_length].mean(1)
            self._shares.append(mean.cpu().numpy() @ self._membership)

    def get_trace_fields(self) -> tuple[FloatArray, FloatArray, list[int | None]]:
        """Return ``before``, ``after`` and ``active`` for an ``AttentionTrace``."""
        trace = self._steerer.subtask_trace[:-1]  # The last token is never a query.
        before, after = np.concatenate(self._shares, axis=1)[:, : len(trace)]
        return before, after, trace[: len(before)]
