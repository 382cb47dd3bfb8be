"""Running a model that has recurrent or convolutional layers between its attention layers.

Attention runs as in any other model. Each other token mixer runs transformers' own code, once for
each set of sequences that have equally many tokens in the step.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, LinearAttentionLayer

from ata_integrations.engine.attention.interface import ForwardContext
from ata_integrations.engine.model_runner import ModelRunner
from ata_integrations.engine.recurrent_states import (
    HybridCache,
    RecurrentState,
    concatenate_layers,
    select_row,
)
from ata_integrations.engine.sequence import ScheduledTokens
from ata_integrations.errors import ModelError
from ata_integrations.steering.steerer import AttentionScores

RECURRENT_LAYER_TYPES = frozenset({"linear_attention", "conv", "hybrid"})
"""A ``hybrid`` layer also has attention."""
STATES_PER_REQUEST = 5
"""For the memory estimate: two states of the prompt, the old and the new one, and a copy."""


class _RecurrentStep:
    """Computes the recurrent layers of one forward pass, without modifying a stored state."""

    def __init__(self, batch: list[ScheduledTokens], states: dict[int, RecurrentState]) -> None:
        self._stored_states = states
        self.new_states = {_get_last_slot(s): RecurrentState({}) for s in batch}
        groups: dict[tuple[bool, bool, int], list[ScheduledTokens]] = defaultdict(list)
        for scheduled in batch:
            slot = _get_previous_slot(scheduled)
            # A sequence that continues from a shared prefix in this same step runs after it.
            groups[slot in self.new_states, slot is None, len(scheduled.token_ids)] += [scheduled]
        self._groups = [groups[key] for key in sorted(groups)]

    def compute_layer(self, mixer: _RecurrentMixer, hidden_states: Tensor) -> Tensor:
        """hidden_states [1, tokens, width] -> the same shape."""
        outputs: dict[int, Tensor] = {}
        for group in self._groups:
            layer_cache = self._gather_caches(group, mixer)
            inputs = torch.cat([hidden_states[:, scheduled.rows] for scheduled in group])
            cache = Cache(layers=[layer_cache] * (mixer.layer_index + 1))
            output = mixer.stock_forward(inputs, cache=cache)
            for row, scheduled in enumerate(group):
                outputs[scheduled.first_row] = output[row]
                state = self.new_states[_get_last_slot(scheduled)]
                state.layers[mixer.layer_index] = select_row(layer_cache, row)
        return torch.cat([outputs[first_row] for first_row in sorted(outputs)])[None]

    def _gather_caches(
        self, group: list[ScheduledTokens], mixer: _RecurrentMixer
    ) -> LinearAttentionLayer:
        slots = [slot for slot in map(_get_previous_slot, group) if slot is not None]
        if not slots:
            return LinearAttentionLayer(number_of_states=mixer.state_count)
        states = [self.new_states.get(slot) or self._stored_states[slot] for slot in slots]
        return concatenate_layers([state.layers[mixer.layer_index] for state in states])


class _RecurrentMixer:
    """Replaces the ``forward`` of a recurrent or convolutional token mixer."""

    def __init__(self, module: Any, state_count: int) -> None:
        self.stock_forward, self.layer_index = module.forward, module.layer_idx
        self.state_count = state_count

    def __call__(self, hidden_states: Tensor, *, ata: Any = None, **keywords: Any) -> Tensor:
        """Without a step, as in calibration, ``hidden_states`` is one whole sequence."""
        if step := getattr(ata, "recurrent_step", None):
            return step.compute_layer(self, hidden_states)
        return self.stock_forward(hidden_states, **keywords)


class HybridRunner(ModelRunner):
    """It runs no draft tokens, as a recurrent state cannot be rolled back, and no CUDA graphs."""

    kv_cache: HybridCache

    def __init__(self, model: Any, kv_cache: HybridCache) -> None:
        super().__init__(model, kv_cache)
        config = model.config.get_text_config()
        self._recurrent_indices = {
            index for index, kind in enumerate(config.layer_types) if kind in RECURRENT_LAYER_TYPES
        }
        self._step: _RecurrentStep | None = None
        for module in model.modules():
            if _is_mixer(module) and not isinstance(module.forward, _RecurrentMixer):
                module.forward = _RecurrentMixer(
                    module, getattr(config, "number_of_conv_states", 1)
                )

    @property
    def max_request_count(self) -> int:
        """How many requests' states take half as much memory as the KV cache may."""
        request_bytes = STATES_PER_REQUEST * self.kv_cache.state_bytes
        return max(1, self.kv_cache.max_bytes // (2 * request_bytes))

    def compute_logits(self, batch: list[ScheduledTokens]) -> Tensor:
        for scheduled in batch:
            _remove_drafts(scheduled)
        step = self._step = _RecurrentStep(batch, self.kv_cache.states)
        try:
            logits = super().compute_logits(batch)
        finally:
            self._step = None
        if any(s.layers.keys() != self._recurrent_indices for s in step.new_states.values()):
            raise ModelError("its recurrent layers do not all take keywords and a cache")
        self._commit_states(batch, step.new_states)
        return logits

    def compute_scores(
        self, scheduled: ScheduledTokens, queries: range
    ) -> Iterator[AttentionScores]:
        """A head of a layer without attention is reported as attending only to position 0."""
        heads, layer_indices = scheduled.observed_heads, self.kv_cache.tensors.keys.keys()
        rows = [row for row, (layer_index, _) in enumerate(heads) if layer_index in layer_indices]
        if not rows:
            return
        observed = replace(scheduled, observed_heads=tuple(heads[row] for row in rows))
        for scores in super().compute_scores(observed, queries):
            logits = scores.logits.new_full((len(heads), *scores.logits.shape[1:]), -torch.inf)
            logits[..., 0], bias = 0, torch.zeros_like(logits)
            logits[rows], bias[rows] = scores.logits, scores.bias
            yield AttentionScores(scores.queries, logits, bias)

    def _create_context(self, batch: list[ScheduledTokens]) -> ForwardContext:
        context = super()._create_context(batch)
        vars(context)["recurrent_step"] = self._step
        return context

    def _commit_states(
        self, batch: list[ScheduledTokens], states: dict[int, RecurrentState]
    ) -> None:
        stored_states = self.kv_cache.states
        for scheduled in batch:
            state = states[slot := _get_last_slot(scheduled)]
            is_last_chunk = scheduled.positions.stop == len(scheduled.sequence.token_ids)
            state.is_shared = is_last_chunk and not scheduled.logit_count  # A shared prefix.
            self.kv_cache.store_state(slot, state)
            if state.is_shared and (previous_slot := _get_previous_slot(scheduled)) is not None:
                # The next turn's prompt may differ from this one in its last few tokens.
                stored_states[previous_slot].is_shared = True
        for previous_slot in set(map(_get_previous_slot, batch)):
            if previous_slot is not None and not stored_states[previous_slot].is_shared:
                del stored_states[previous_slot]


def remove_recurrent_mixers(model: nn.Module) -> None:
    """Restore transformers' code in each token mixer."""
    for module in model.modules():
        if isinstance(module.forward, _RecurrentMixer):
            module.forward = module.forward.stock_forward


def _is_mixer(module: nn.Module) -> bool:
    """Every recurrent mixer in transformers starts with a short convolution."""
    has_convolution = any(isinstance(child, nn.Conv1d) for child in module.children())
    return has_convolution and hasattr(module, "layer_idx")


def _remove_drafts(scheduled: ScheduledTokens) -> None:
    if draft_count := scheduled.draft_count:
        scheduled.token_ids = scheduled.token_ids[:-draft_count]
        scheduled.positions = scheduled.positions[:-draft_count]
        scheduled.draft_count, scheduled.logit_count = 0, 1


def _get_last_slot(scheduled: ScheduledTokens) -> int:
    return int(scheduled.key_slots[-1])


def _get_previous_slot(scheduled: ScheduledTokens) -> int | None:
    start = scheduled.positions.start
    return int(scheduled.key_slots[start - 1]) if start else None
