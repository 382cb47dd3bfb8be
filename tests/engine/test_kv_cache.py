"""The KV cache under random allocation, growth and release."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ata_integrations.engine.kv_cache import MAX_CACHED_PREFIX_COUNT, PADDING_SLOT, KVCache
from ata_integrations.engine.kv_tensors import locate_slots

SLOT_COUNT = 1500
ACTIONS = st.lists(
    st.tuples(
        st.sampled_from(["open", "open", "grow", "release"]), st.integers(0, 3), st.integers(1, 500)
    ),
    max_size=25,
)


def create_cache(slot_count):
    """Return a cache with one layer, whose key and value are one number each."""
    kv_cache = KVCache(slot_count * 8)
    kv_cache.tensors.add_layer(0, torch.zeros(1, 1, 1), torch.zeros(1, 1, 1))
    return kv_cache


def append_tokens(kv_cache, token_ids):
    slots = kv_cache.allocate_slots(len(token_ids))
    kv_cache.tensors.ensure_capacity(kv_cache.slot_limit, kv_cache.max_slots + 1)
    values = torch.tensor(token_ids, dtype=torch.float32).view(1, -1, 1)
    kv_cache.tensors.write_slots(0, locate_slots(slots, torch.device("cpu")), values, values)
    return slots


def read_tokens(kv_cache, slots):
    keys, values = kv_cache.tensors.gather_slots(0, locate_slots(slots, torch.device("cpu")))
    assert torch.equal(keys, values)
    return keys.flatten().tolist()


@given(ACTIONS)
def test_live_and_cached_slots_keep_their_content_within_budget(actions):
    kv_cache, sequences = create_cache(SLOT_COUNT), []
    for action, index, length in actions:
        if action == "open":
            token_ids = [*range(20), *range(1000 * index, 1000 * index + length)]
            slots = kv_cache.reference_slots(kv_cache.find_prefix(token_ids))
            sequences.append((token_ids[: len(slots)], slots))
            index, new_ids = -1, token_ids[len(slots) :]
        elif not sequences:
            continue
        else:
            index, new_ids = index % len(sequences), [7] * length
        token_ids, slots = sequences[index]
        if action == "release":
            kv_cache.cache_prefix(*sequences.pop(index))
            kv_cache.release_slots(slots)
            assert kv_cache._count_evictable_slots() <= SLOT_COUNT // 4
        elif len(new_ids) <= kv_cache.free_slot_count:
            slots = np.concatenate([slots, append_tokens(kv_cache, new_ids)])
            sequences[index] = (token_ids + new_ids, slots)
            kv_cache.cache_prefix(*sequences[index])
        cached = [(np.frombuffer(k, np.int32).tolist(), s) for k, s in kv_cache._prefixes.items()]
        for token_ids, slots in sequences + cached:
            assert read_tokens(kv_cache, slots) == token_ids
        live_slots = {slot for _, slots in sequences for slot in slots}
        assert kv_cache.used_slot_count == len(live_slots) and PADDING_SLOT not in live_slots
        assert kv_cache.slot_limit <= SLOT_COUNT


def test_interleaved_growth_fills_every_slot():
    kv_cache = create_cache(801)
    tables = [[] for _ in range(25)]
    for position in range(32):
        for table in tables:
            table.extend(append_tokens(kv_cache, [position]))
    assert kv_cache.free_slot_count == 0
    assert all(read_tokens(kv_cache, np.array(table)) == list(range(32)) for table in tables)
    with pytest.raises(ValueError, match="cannot allocate 1 of 0"):
        kv_cache.allocate_slots(1)


def test_find_prefix_returns_longest_match_without_copying():
    kv_cache, tables = create_cache(SLOT_COUNT), []
    for token_ids in ([1, 2, 3, 4], [1, 2, 256, 5, 6], [1, 9]):
        tables.append(append_tokens(kv_cache, token_ids))
        kv_cache.cache_prefix(token_ids, tables[-1])
    assert kv_cache.find_prefix([1, 2, 256, 5, 7]).tolist() == tables[1][:4].tolist()
    assert kv_cache.find_prefix([1, 2, 3, 4, 5]).tolist() == tables[0].tolist()
    assert len(kv_cache.find_prefix([2, 1])) == 0


def test_least_recently_used_prefix_is_evicted():
    kv_cache = create_cache(SLOT_COUNT)
    for token_id in range(MAX_CACHED_PREFIX_COUNT + 1):
        kv_cache.cache_prefix([token_id], append_tokens(kv_cache, [token_id]))
        kv_cache.find_prefix([0])
    assert [len(kv_cache.find_prefix([token_id])) for token_id in range(3)] == [1, 0, 1]
