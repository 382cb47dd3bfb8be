"""The sequences of one request, which share the KV of their common prefix."""

import numpy as np

from ata_integrations.engine.kv_cache import (
    EMPTY_BLOCK_TABLE,
    BlockTable,
    KVCache,
    count_common_prefix,
)
from ata_integrations.engine.sequence import ScheduledTokens, Sequence

ADMISSION_HEADROOM = 128
"""The slots that must stay free for a group to be admitted beside others."""
GROWTH_SLOT_COUNT = 64
"""A growing sequence takes up to this many slots at once, which keeps its KV contiguous."""


class SequenceGroup:
    """Owns the block tables of ``sequences`` and of their ``shared_prefix``."""

    def __init__(self, sequences: list[Sequence], kv_cache: KVCache) -> None:
        self.sequences, self._kv_cache = sequences, kv_cache
        first_token_ids = sequences[0].token_ids
        shared_count = min(
            min(
                count_common_prefix(sequence.token_ids, first_token_ids),
                len(sequence.token_ids) - 1,
                sequence.steerer.first_steered_position,
            )
            for sequence in sequences
        )
        self.shared_prefix = Sequence(first_token_ids[:shared_count])
        for sequence in sequences:
            sequence.computed_token_count = shared_count
        self.token_count = shared_count + sum(s.pending_token_count for s in sequences)
        """The slots that admission needs."""
        self.is_admitted = False
        self.is_stalled = False
        """Whether the last ``schedule_tokens`` call found no free slot for a sequence."""
        self._is_cacheable = True

    @property
    def is_finished(self) -> bool:
        """Whether every sequence has finished."""
        return all(sequence.is_finished for sequence in self.sequences)

    @property
    def is_recomputable(self) -> bool:
        """Whether the KV of the unfinished sequences can be computed again, exactly."""
        return all(s.is_finished or s.steerer.is_recomputable for s in self.sequences)

    @property
    def decoding_count(self) -> int:
        """The number of sequences that are past their prompt."""
        if self.shared_prefix.pending_token_count:
            return 0
        return sum(not s.is_finished and s.pending_token_count == 1 for s in self.sequences)

    def allocate_slots(self) -> bool:
        """Admit the group, reusing each longest cached prefix. Return False if it does not fit."""
        kv_cache, prefix = self._kv_cache, self.shared_prefix
        headroom = ADMISSION_HEADROOM if kv_cache.used_slot_count else 0
        prefix_slots = kv_cache.reference_slots(kv_cache.find_prefix(prefix.token_ids))
        suffix_slots = [
            kv_cache.reference_slots(self._find_suffix_slots(s)) for s in self.sequences
        ]
        cached_count = len(prefix_slots) + sum(map(len, suffix_slots))
        if self.token_count - cached_count + headroom > kv_cache.free_slot_count:
            for slots in (prefix_slots, *suffix_slots):
                kv_cache.release_slots(slots)
            return False
        self.is_admitted = True
        prefix.block_table, prefix.computed_token_count = prefix_slots, len(prefix_slots)
        self._append_slots(prefix, prefix.pending_token_count)
        for sequence, slots in zip(self.sequences, suffix_slots, strict=True):
            shared_slots = kv_cache.reference_slots(prefix.block_table)
            sequence.block_table = np.concatenate([shared_slots, slots])
            sequence.computed_token_count += len(slots)
            self._append_slots(sequence, sequence.pending_token_count)
        return True

    def release_slots(self) -> None:
        """Free every slot, keeping the unsteered KV in the prefix cache."""
        if self.is_admitted:
            self.cache_prefix()
            if not self.shared_prefix.pending_token_count:
                for sequence in self.sequences:
                    self._cache_sequence(sequence)
            for sequence in [self.shared_prefix, *self.sequences]:
                self._kv_cache.release_slots(sequence.block_table)
                sequence.block_table = EMPTY_BLOCK_TABLE
        self.is_admitted = False

    def cache_prefix(self) -> None:
        """Publish the computed part of the shared prefix to the prefix cache."""
        self._cache_sequence(self.shared_prefix)

    def disable_prefix_caching(self) -> None:
        """Keep this group's KV out of the prefix cache."""
        self._is_cacheable = False

    def preempt_sequences(self) -> SequenceGroup:
        """Free every slot, and return a group that recomputes the unfinished sequences."""
        self.release_slots()
        for sequence in self.sequences:
            counts = (sequence.observed_token_count, sequence.computed_token_count)
            sequence.observed_token_count = max(counts)
        return SequenceGroup([s for s in self.sequences if not s.is_finished], self._kv_cache)

    def schedule_tokens(
        self, prefill_budget: int, max_draft_count: int
    ) -> tuple[list[ScheduledTokens], int]:
        """Return the next step's tokens, and what is left of ``prefill_budget``."""
        scheduled, prefix, self.is_stalled = [], self.shared_prefix, False
        if token_count := min(prefix.pending_token_count, prefill_budget):
            scheduled.append(prefix.schedule_tokens(token_count, []))
            scheduled[0].logit_count = 0
            prefill_budget -= token_count
        if token_count < prefix.pending_token_count:
            return scheduled, prefill_budget
        for sequence in self.sequences:
            pending_count = sequence.pending_token_count
            token_count = 1 if pending_count == 1 else min(pending_count, prefill_budget)
            recompute_count = sequence.observed_token_count - sequence.computed_token_count
            if recompute_count > 0:  # These must not share a step with tokens to observe.
                token_count = min(token_count, recompute_count)
            if sequence.is_finished or not token_count:
                continue
            if not self._reserve_slots(sequence, sequence.computed_token_count + token_count):
                self.is_stalled = True
                continue
            draft_ids = sequence.propose_draft_tokens(max_draft_count, self.sequences)
            length = len(sequence.token_ids) + len(draft_ids)
            if draft_ids and not self._reserve_slots(sequence, length):
                draft_ids = []
            scheduled.append(sequence.schedule_tokens(token_count, draft_ids))
            prefill_budget -= token_count if pending_count > 1 else 0
        return scheduled, prefill_budget

    def _find_suffix_slots(self, sequence: Sequence) -> BlockTable:
        """Return the cached slots of the unsteered tokens that follow the shared prefix."""
        start = len(self.shared_prefix.token_ids)
        end = min(len(sequence.token_ids) - 1, sequence.steerer.first_steered_position)
        if end <= start:
            return EMPTY_BLOCK_TABLE
        return self._kv_cache.find_prefix(sequence.token_ids[:end])[start:]

    def _cache_sequence(self, sequence: Sequence) -> None:
        length = min(sequence.computed_token_count, sequence.steerer.first_steered_position)
        if self._is_cacheable:
            self._kv_cache.cache_prefix(sequence.token_ids[:length], sequence.block_table)

    def _reserve_slots(self, sequence: Sequence, length: int) -> bool:
        """Extend the block table to ``length`` slots. Return False if too few are free."""
        if (missing_count := length - len(sequence.block_table)) <= 0:
            return True
        if (spare_count := self._kv_cache.free_slot_count - missing_count) < 0:
            return False
        extra_count = min(GROWTH_SLOT_COUNT - 1, spare_count // GROWTH_SLOT_COUNT)
        self._append_slots(sequence, missing_count + extra_count)
        return True

    def _append_slots(self, sequence: Sequence, slot_count: int) -> None:
        new_slots = self._kv_cache.allocate_slots(slot_count)
        sequence.block_table = np.concatenate([sequence.block_table, new_slots])
