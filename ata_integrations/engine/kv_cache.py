"""The paged KV cache: slot allocation, reference counts and the prefix cache.

A slot holds the keys and values of one token in every layer. A sequence's block table lists one
slot for each position, so sequences share a prefix of any length without copying it.
"""

import bisect
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ata_integrations.engine.kv_tensors import KVTensors

type BlockTable = NDArray[np.int32]

PADDING_SLOT = 0
"""The slot that the padding tokens of a CUDA graph write to. It is never allocated."""
MAX_CACHED_PREFIX_COUNT = 256
EMPTY_BLOCK_TABLE: BlockTable = np.zeros(0, np.int32)


def count_common_prefix(first: Any, second: Any) -> int:
    """Return how many leading items the lists or arrays ``first`` and ``second`` share."""
    length = min(len(first), len(second))
    differs = np.not_equal(first[:length], second[:length])
    return int(differs.argmax()) if differs.any() else length


class KVCache:
    """Allocates slots within ``max_bytes``. Prefixes that no sequence uses get a quarter."""

    def __init__(self, max_bytes: int, dtype: torch.dtype | None = None) -> None:
        self.max_bytes = max_bytes
        self.tensors = KVTensors(dtype)
        self.used_slot_count = 0
        """The number of slots that at least one sequence references."""
        self.slot_limit = 0
        """One more than the highest slot that has ever been allocated."""
        self._sequence_refs = np.zeros(PADDING_SLOT + 1, np.int32)
        self._prefix_refs = np.zeros_like(self._sequence_refs)
        self._prefixes: dict[bytes, BlockTable] = {}
        """Block tables by their packed token ids, least recently used first."""
        self._sorted_keys: list[bytes] = []

    @property
    def max_slots(self) -> int:
        """The number of tokens that fit in ``max_bytes``."""
        slot_bytes = self.tensors.slot_bytes
        return (self.max_bytes // slot_bytes if slot_bytes else self.tensors.capacity) - 1

    @property
    def free_slot_count(self) -> int:
        """The number of slots that can be allocated, counting evictable prefixes."""
        return self.max_slots - self.used_slot_count

    def allocate_slots(self, slot_count: int) -> BlockTable:
        """Reference the ``slot_count`` lowest unused slots, at most ``free_slot_count``."""
        if slot_count > self.free_slot_count:
            raise ValueError(f"cannot allocate {slot_count} of {self.free_slot_count} free slots")
        while len(slots := self._find_unused_slots()) < slot_count:
            missing_count = slot_count - len(slots)
            if (spare_count := self.max_slots + 1 - len(self._sequence_refs)) > 0:
                padding = (0, min(spare_count, max(missing_count, len(self._sequence_refs) // 4)))
                self._sequence_refs = np.pad(self._sequence_refs, padding)
                self._prefix_refs = np.pad(self._prefix_refs, padding)
            else:
                self._remove_prefix(next(iter(self._prefixes)))
        slots = slots[:slot_count]
        self.slot_limit = max(self.slot_limit, 1 + int(slots.max(initial=0)))
        return self.reference_slots(slots.astype(np.int32))

    def reference_slots(self, slots: BlockTable) -> BlockTable:
        """Add a sequence's reference to each of ``slots``, and return them."""
        self.used_slot_count += int(np.count_nonzero(self._sequence_refs[slots] == 0))
        self._sequence_refs[slots] += 1
        return slots

    def release_slots(self, slots: BlockTable) -> None:
        """Remove a sequence's reference from each of ``slots``."""
        self._sequence_refs[slots] -= 1
        self.used_slot_count -= int(np.count_nonzero(self._sequence_refs[slots] == 0))
        while self._count_evictable_slots() > self.max_slots // 4:
            self._remove_prefix(next(iter(self._prefixes)))

    def find_prefix(self, token_ids: list[int]) -> BlockTable:
        """Return the slots of the longest cached prefix of ``token_ids``, unreferenced."""
        key, length = self._find_closest_key(_pack_tokens(token_ids))
        if not length:
            return EMPTY_BLOCK_TABLE
        self._prefixes[key] = self._prefixes.pop(key)
        return self._prefixes[key][:length]

    def cache_prefix(self, token_ids: list[int], slots: BlockTable) -> None:
        """Record that ``slots`` start with the unsteered KV of ``token_ids``."""
        token_ids = token_ids[: self.max_slots // 4]
        key = _pack_tokens(token_ids)
        if self._find_closest_key(key)[1] == len(token_ids):
            return
        index = bisect.bisect(self._sorted_keys, key)
        if index and key.startswith(self._sorted_keys[index - 1]):
            self._remove_prefix(self._sorted_keys[index - 1])
        bisect.insort(self._sorted_keys, key)
        self._prefixes[key] = slots[: len(token_ids)].copy()
        self._prefix_refs[self._prefixes[key]] += 1
        if len(self._prefixes) > MAX_CACHED_PREFIX_COUNT:
            self._remove_prefix(next(iter(self._prefixes)))

    def clear_prefixes(self) -> None:
        """Empty the prefix cache."""
        for key in list(self._prefixes):
            self._remove_prefix(key)

    def _find_closest_key(self, key: bytes) -> tuple[bytes, int]:
        """Return the cached key that shares the most tokens with ``key``, and their count."""
        index, token_ids = bisect.bisect(self._sorted_keys, key), np.frombuffer(key, np.int32)
        matches = [
            (neighbor, count_common_prefix(np.frombuffer(neighbor, np.int32), token_ids))
            for neighbor in self._sorted_keys[max(index - 1, 0) : index + 1]
        ]
        return max(matches, key=lambda match: match[1], default=(b"", 0))

    def _remove_prefix(self, key: bytes) -> None:
        self._sorted_keys.remove(key)
        self._prefix_refs[self._prefixes.pop(key)] -= 1

    def _find_unused_slots(self) -> NDArray[np.intp]:
        return np.flatnonzero((self._sequence_refs | self._prefix_refs) == 0)[PADDING_SLOT + 1 :]

    def _count_evictable_slots(self) -> int:
        return int(np.count_nonzero((self._sequence_refs == 0) & (self._prefix_refs > 0)))


def _pack_tokens(token_ids: list[int]) -> bytes:
    return np.array(token_ids, np.int32).tobytes()
