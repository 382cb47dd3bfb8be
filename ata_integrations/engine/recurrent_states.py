"""The states of a hybrid model's recurrent and convolutional layers, stored beside its KV.

The state after a token is keyed by that token's KV slot. Sequences share a slot exactly when they
share the tokens up to it, so isolated sub-tasks and the prefix cache also share the state.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import LinearAttentionLayer

from ata_integrations.engine.kv_cache import BlockTable, KVCache

MAX_CACHED_STATE_COUNT = 64


@dataclass
class RecurrentState:
    """The caches of all recurrent layers after one token. Its tensors are never modified."""

    layers: dict[int, LinearAttentionLayer]
    """By layer index, each with a batch size of 1."""
    is_shared: bool = False
    """Whether it must outlive the step that continues from it."""
    is_compact: bool = False
    """Whether its tensors are copies, rather than views of a whole batch's."""


def concatenate_layers(layers: Sequence[LinearAttentionLayer]) -> LinearAttentionLayer:
    """Return a new cache whose batch is ``layers``."""
    return _map_tensors(layers, torch.cat)


def select_row(layer: LinearAttentionLayer, row: int) -> LinearAttentionLayer:
    """Return a view of one row of a batched cache."""
    return _map_tensors([layer], lambda tensors: tensors[0][row : row + 1])


def _map_tensors(
    layers: Sequence[LinearAttentionLayer], combine: Callable[[list[Tensor]], Tensor]
) -> LinearAttentionLayer:
    result: Any = copy.copy(layers[0])
    vars(result).update({name: dict(v) for name, v in vars(result).items() if isinstance(v, dict)})
    for name in ("conv_states", "recurrent_states"):
        states = getattr(result, name)
        for index in [index for index, state in states.items() if state is not None]:
            states[index] = combine([getattr(layer, name)[index] for layer in layers])
    return result


class HybridCache(KVCache):
    """A KV cache that also holds ``states``. A cached prefix is usable only up to a state."""

    def __init__(self, max_bytes: int, dtype: torch.dtype | None = None) -> None:
        super().__init__(max_bytes, dtype)
        self.states: dict[int, RecurrentState] = {}
        """By slot, least recently used first."""
        self.state_bytes = 0
        """The size of one state."""

    def store_state(self, slot: int, state: RecurrentState) -> None:
        """Record ``state`` as the one that follows the token in ``slot``."""
        self.states[slot] = state
        self.state_bytes = self.state_bytes or sum(
            tensor.nbytes
            for layer in state.layers.values()
            for tensor in (*layer.conv_states.values(), *layer.recurrent_states.values())
            if tensor is not None
        )

    def allocate_slots(self, slot_count: int) -> BlockTable:
        slots = super().allocate_slots(slot_count)
        for slot in self.states.keys() & slots.tolist():
            del self.states[slot]
        return slots

    def release_slots(self, slots: BlockTable) -> None:
        """Also evict the states that no sequence uses, down to a quarter of ``max_bytes``."""
        super().release_slots(slots)
        idle_slots = [slot for slot in self.states if not self._sequence_refs[slot]]
        max_count = min(MAX_CACHED_STATE_COUNT, self.max_bytes // max(4 * self.state_bytes, 1))
        kept_slots = [slot for slot in idle_slots if self._prefix_refs[slot]][::-1][:max_count]
        for slot in idle_slots:
            if slot not in kept_slots:
                del self.states[slot]
            elif not (state := self.states[slot]).is_compact:
                layers = {index: concatenate_layers([s]) for index, s in state.layers.items()}
                self.states[slot] = RecurrentState(layers, is_shared=True, is_compact=True)

    def find_prefix(self, token_ids: list[int]) -> BlockTable:
        slots = super().find_prefix(token_ids)
        ends = (end for end, slot in enumerate(slots.tolist(), 1) if slot in self.states)
        if length := max(ends, default=0):
            slot = int(slots[length - 1])
            state = self.states[slot] = self.states.pop(slot)
            state.is_shared = True
        return slots[:length]
