"""The tensors behind the KV cache's slots."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ata_integrations.engine.transfer import copy_to_device

PAGE_SIZE = 64
INITIAL_CAPACITY = 1024


class SlotIndices(NamedTuple):
    """[tokens] slots, and where their keys are."""

    slots: Tensor
    pages: Tensor
    page_offsets: Tensor


def locate_slots(slots: ArrayLike, device: torch.device) -> SlotIndices:
    """Return the index tensors of ``slots`` on ``device``."""
    array = np.asarray(slots, np.int64)
    return SlotIndices(*copy_to_device([array, *np.divmod(array, PAGE_SIZE)], device))


class KVTensors:
    """Each layer's keys [KV heads, pages, PAGE_SIZE, dim] and values [KV heads, slots, dim].

    A layer's tensors are created at its first write, and grow on demand. On the CPU a page of
    keys is stored transposed, which lets ``attention.cpu`` score it in place.
    """

    def __init__(
        self, dtype: torch.dtype | None = None, *, transposes_cpu_keys: bool = True
    ) -> None:
        self._dtype = dtype
        """The dtype to store, if not that of the first write."""
        self._transposes_cpu_keys = transposes_cpu_keys
        self.keys: dict[int, Tensor] = {}
        self.values: dict[int, Tensor] = {}
        self.capacity = INITIAL_CAPACITY
        self.slot_bytes = 0
        """The bytes of one slot, over all layers that have been written."""
        self.version = 0
        """Incremented whenever a tensor is replaced, even by a resize that then fails."""

    def add_layer(self, layer_index: int, keys: Tensor, values: Tensor) -> None:
        """Create a layer's tensors, if missing, like [heads, tokens, dim] keys and values."""
        if layer_index not in self.keys:
            self.keys[layer_index] = self._allocate_keys(keys, self.capacity)
            self.values[layer_index] = _allocate_values(values, self.capacity)
            self.slot_bytes += keys[:, 0].nbytes + values[:, 0].nbytes
            self.version += 1

    def write_slots(
        self, layer_index: int, slots: SlotIndices, keys: Tensor, values: Tensor
    ) -> None:
        """Store [heads, tokens, dim] ``keys`` and ``values`` in ``slots`` [tokens]."""
        if self._dtype:
            keys, values = keys.to(self._dtype), values.to(self._dtype)
        self.add_layer(layer_index, keys, values)
        self.keys[layer_index][:, slots.pages, slots.page_offsets] = keys
        self.values[layer_index][:, slots.slots] = values

    def gather_slots(
        self, layer_index: int, slots: SlotIndices, heads: slice = slice(None)
    ) -> tuple[Tensor, Tensor]:
        """Return a copy of the [heads, tokens, dim] keys and values in ``slots``."""
        keys = self.keys[layer_index][heads, slots.pages, slots.page_offsets]
        return keys, self.values[layer_index][heads].index_select(1, slots.slots)

    def ensure_capacity(self, slot_count: int, max_slot_count: int) -> None:
        """Grow every tensor to at least ``slot_count`` slots, one layer at a time."""
        if slot_count <= self.capacity:
            return
        # On the CPU, slots take no memory until they are written, so it can grow faster.
        is_on_cpu = all(values.is_cpu for values in self.values.values())
        capacity = min(max_slot_count, slot_count * 4 if is_on_cpu else slot_count * 9 // 8 + 1024)
        capacity = -(-capacity // PAGE_SIZE) * PAGE_SIZE
        self.version += 1
        for layer_index in self.keys:
            old_keys, old_values = self.keys[layer_index], self.values[layer_index]
            # The kernels need a layer's two tensors to be of one size, even if an allocation fails.
            keys = self._allocate_keys(old_keys, capacity)
            values = _allocate_values(old_values, capacity)
            for new, old in ((keys, old_keys), (values, old_values)):
                length = min(old.shape[1], new.shape[1])
                new[:, :length] = old[:, :length]
            self.keys[layer_index], self.values[layer_index] = keys, values
        self.capacity = capacity
        if any(values.is_cuda for values in self.values.values()):
            torch.cuda.empty_cache()  # The old tensors are too small to be reused.

    def create_empty_copy(self) -> KVTensors:
        """Return new, small tensors for the same layers, in the layout of the CUDA kernels."""
        copy = KVTensors(transposes_cpu_keys=False)
        for layer_index, keys in self.keys.items():
            copy.add_layer(layer_index, keys[:, 0], self.values[layer_index])
        return copy

    def _allocate_keys(self, like: Tensor, capacity: int) -> Tensor:
        head_count, page_count, head_dim = len(like), capacity // PAGE_SIZE, like.shape[-1]
        if like.is_cpu and self._transposes_cpu_keys:
            return like.new_empty(head_count, page_count, head_dim, PAGE_SIZE).mT
        return like.new_empty(head_count, page_count, PAGE_SIZE, head_dim)


def _allocate_values(like: Tensor, capacity: int) -> Tensor:
    return like.new_empty(len(like), capacity, like.shape[-1])
