"""Triton kernels for paged attention. ``attention.metadata`` describes their input.

The cache tensors are found through a table of offsets on the device, not through arguments, so a
captured CUDA graph stays valid when the cache grows.
"""

# Triton compiles these functions, and reads an annotation as a type of its own.
# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from ata_integrations.engine.attention import metadata as layout

OFFSET_UNIT = tl.constexpr(16)
"""Cache offsets count this many elements, which tells the compiler their alignment."""
_HEADER_SIZE = tl.constexpr(layout.HEADER_SIZE)
_ITEM_SIZE = tl.constexpr(layout.ITEM_SIZE)
_SEGMENT_SIZE = tl.constexpr(layout.SEGMENT_SIZE)
_LOG2_E = tl.constexpr(1.4426950408889634)
_MIN_LOGIT = tl.constexpr(-1e30)
"""The initial running maximum. It is finite, so that a fully masked row gives no NaN."""


@triton.jit
def _locate_cache(offsets, origin, layer_index, kv_head, KEY_DIM, VALUE_DIM):
    """Return pointers to slot 0 of one KV head's keys and values."""
    entry = offsets + layer_index * 3
    first_slot = tl.load(entry + 2) * OFFSET_UNIT * kv_head
    keys = origin + tl.load(entry) * OFFSET_UNIT + first_slot * KEY_DIM
    return keys, origin + tl.load(entry + 1) * OFFSET_UNIT + first_slot * VALUE_DIM


@triton.jit
def _load_rotated(heads, mask, cos, sin, dims, DIM: tl.constexpr):
    """Load heads, applying the rotary embedding if ``cos`` is given."""
    values = tl.load(heads + dims, mask)
    if cos is not None:
        partners = tl.load(heads + (dims + DIM // 2) % DIM, mask).to(tl.float32)
        rotated = tl.where(dims < DIM // 2, -partners, partners)
        values = (values.to(tl.float32) * cos + rotated * sin).to(values.dtype)
    return values


@triton.jit(do_not_specialize=["layer_index", "token_count"])
def write_cache_kernel(
    query, key, value, cos, sin, query_output, metadata, offsets, origin, layer_index, token_count,
    query_head_stride, query_token_stride, key_head_stride, key_token_stride,
    value_head_stride, value_token_stride,
    GROUP_SIZE: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    GROUP_BLOCK: tl.constexpr, KEY_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr,
):  # fmt: skip
    """Grid (tokens, KV heads): rotate queries and keys, pack the queries, cache the KV."""
    token, kv_head = tl.program_id(0), tl.program_id(1)
    slot = tl.load(metadata + _HEADER_SIZE + 2 * token_count + token).to(tl.int64)
    keys, values = _locate_cache(offsets, origin, layer_index, kv_head, KEY_DIM, VALUE_DIM)
    dims = tl.arange(0, KEY_BLOCK)[None, :]
    if cos is not None:
        cos = tl.load(cos + token * KEY_DIM + dims, dims < KEY_DIM).to(tl.float32)
        sin = tl.load(sin + token * KEY_DIM + dims, dims < KEY_DIM).to(tl.float32)

    members = tl.arange(0, GROUP_BLOCK)[:, None]
    heads, mask = kv_head * GROUP_SIZE + members, (members < GROUP_SIZE) & (dims < KEY_DIM)
    source = query + token * query_token_stride + heads * query_head_stride
    target = query_output + (token * tl.num_programs(1) * GROUP_SIZE + heads) * KEY_DIM + dims
    tl.store(target, _load_rotated(source, mask, cos, sin, dims, KEY_DIM), mask)

    source = key + token * key_token_stride + kv_head * key_head_stride
    new_key = _load_rotated(source, dims < KEY_DIM, cos, sin, dims, KEY_DIM)
    tl.store(keys + slot * KEY_DIM + dims, new_key, dims < KEY_DIM)

    value_dims = tl.arange(0, VALUE_BLOCK)
    source = value + token * value_token_stride + kv_head * value_head_stride
    new_value = tl.load(source + value_dims, value_dims < VALUE_DIM)
    tl.store(values + slot * VALUE_DIM + value_dims, new_value, value_dims < VALUE_DIM)


@triton.jit
def _load_slots(
    cache, slots, is_valid, DIM: tl.constexpr, BLOCK: tl.constexpr, MASKED: tl.constexpr
):
    dims = tl.arange(0, BLOCK)[None, :]
    pointers = cache + slots[:, None].to(tl.int64) * DIM + dims
    if MASKED:
        rows = tl.load(pointers, is_valid[:, None] & (dims < DIM), 0.0)
    elif DIM < BLOCK:
        rows = tl.load(pointers, dims < DIM, 0.0)
    else:
        rows = tl.load(pointers)
    return rows


@triton.jit
def _attend_keys(
    output, total, maximum, query, positions, bias, keys, values, block_table, start, stop,
    scale, window,
    SOFTCAP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    KEY_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr, STEP: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """Continue the online softmax, in base 2, over the keys from ``start`` to ``stop``."""
    for first in range(start, stop, STEP):
        indices = first + tl.arange(0, STEP)
        is_valid = indices < stop
        slots = tl.load(block_table + indices, is_valid, 0)
        key = _load_slots(keys, slots, is_valid, KEY_DIM, KEY_BLOCK, MASKED)
        logits = tl.dot(query, tl.trans(key), input_precision="ieee")
        factor = scale * _LOG2_E
        if SOFTCAP > 0:
            logits = 2.0 * tl.sigmoid(logits * (2.0 * scale / SOFTCAP)) - 1.0  # tanh
            factor = SOFTCAP * _LOG2_E
        if MASKED:
            distances = positions[:, None] - indices[None, :]
            is_visible = is_valid[None, :] & (distances >= 0) & (distances < window)
            logits = tl.where(is_visible, logits, float("-inf"))
        new_maximum = tl.maximum(maximum, tl.max(logits, 1) * factor + bias)
        weights = tl.exp2(logits * factor - (new_maximum - bias)[:, None])
        decay = tl.exp2(maximum - new_maximum)
        total, maximum = total * decay + tl.sum(weights, 1), new_maximum
        value = _load_slots(values, slots, is_valid, VALUE_DIM, VALUE_BLOCK, MASKED)
        output = tl.dot(weights.to(value.dtype), value, output * decay[:, None], "ieee")
    return output, total, maximum


@triton.jit(do_not_specialize=["layer_index", "token_count", "window"])
def attention_kernel(
    queries, partial_outputs, partial_log_sums, metadata, offsets, origin,
    layer_index, token_count, scale, window,
    SOFTCAP: tl.constexpr, GROUP_SIZE: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, KEY_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr,
    TILE_SIZE: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Grid (work items, KV heads): write each query's partial output and its log-sum-exp."""
    if tl.program_id(0) >= tl.load(metadata):
        return
    item = metadata + tl.load(metadata + 1) + tl.program_id(0) * _ITEM_SIZE
    kv_head, head_count = tl.program_id(1), tl.num_programs(1) * GROUP_SIZE
    keys, values = _locate_cache(offsets, origin, layer_index, kv_head, KEY_DIM, VALUE_DIM)
    block_table, strengths_offset = metadata + tl.load(item + 3), tl.load(item + 4)

    rows, query_count = tl.arange(0, TILE_SIZE), tl.load(item + 1)
    is_row = rows // GROUP_SIZE < query_count
    tokens = tl.load(item) + tl.minimum(rows // GROUP_SIZE, query_count - 1)
    heads = kv_head * GROUP_SIZE + rows % GROUP_SIZE
    positions = tl.load(metadata + _HEADER_SIZE + token_count + tokens)
    first_partials = tl.load(metadata + _HEADER_SIZE + 3 * token_count + tokens)
    dims = tl.arange(0, KEY_BLOCK)[None, :]
    query_rows = queries + (tokens * head_count + heads)[:, None] * KEY_DIM
    query = tl.load(query_rows + dims, dims < KEY_DIM, 0.0)
    strengths_row = metadata + strengths_offset + layer_index * head_count
    has_strengths = tl.zeros_like(heads) <= strengths_offset
    strength_bits = tl.load(strengths_row + heads, has_strengths, 0)
    strengths = strength_bits.to(tl.float32, bitcast=True)
    min_position, max_position = tl.min(positions), tl.max(positions)

    output = tl.zeros((TILE_SIZE, VALUE_BLOCK), tl.float32)
    total = tl.zeros((TILE_SIZE,), tl.float32)
    maximum = tl.full((TILE_SIZE,), _MIN_LOGIT, tl.float32)
    segments = metadata + tl.load(metadata + 2)
    for segment_index in range(tl.load(item + 5), tl.load(item + 6)):
        segment = segments + segment_index * _SEGMENT_SIZE
        start, stop = tl.maximum(tl.load(segment), min_position - window + 1), tl.load(segment + 1)
        all_heads = tl.load(segment + 2).to(tl.float32, bitcast=True)
        head_scale = tl.load(segment + 3).to(tl.float32, bitcast=True)
        bias = -(all_heads + head_scale * strengths) * _LOG2_E
        if TILE_SIZE > 16:  # Large tiles are compute-bound, so they mask only where they must.
            visible_count = tl.maximum(tl.minimum(stop, min_position + 1) - start, 0)
            visible_count = tl.where(max_position - start < window, visible_count, 0)
            masked_start = start + visible_count // STEP * STEP
            output, total, maximum = _attend_keys(
                output, total, maximum, query, positions, bias, keys, values, block_table,
                start, masked_start, scale, window,
                SOFTCAP, KEY_DIM, VALUE_DIM, KEY_BLOCK, VALUE_BLOCK, STEP, False,
            )  # fmt: skip
            start = masked_start
        output, total, maximum = _attend_keys(
            output, total, maximum, query, positions, bias, keys, values, block_table,
            start, stop, scale, window,
            SOFTCAP, KEY_DIM, VALUE_DIM, KEY_BLOCK, VALUE_BLOCK, STEP, True,
        )  # fmt: skip

    total = tl.where(total == 0.0, 1.0, total)
    partials = (first_partials + tl.load(item + 2)) * head_count + heads
    tl.store(partial_log_sums + partials, maximum + tl.log2(total), is_row)
    value_dims = tl.arange(0, VALUE_BLOCK)[None, :]
    targets = partial_outputs + partials[:, None].to(tl.int64) * VALUE_DIM + value_dims
    tl.store(targets, output / total[:, None], is_row[:, None] & (value_dims < VALUE_DIM))


@triton.jit(do_not_specialize=["token_count"])
def merge_kernel(
    partial_outputs, partial_log_sums, sinks, outputs, metadata, token_count,
    HEAD_COUNT: tl.constexpr, VALUE_DIM: tl.constexpr, VALUE_BLOCK: tl.constexpr,
    HEAD_BLOCK: tl.constexpr, SPLIT_BLOCK: tl.constexpr,
):  # fmt: skip
    """Grid (tokens, head blocks): weight each partial output by its share of the attention."""
    token = tl.program_id(0)
    first_partial = tl.load(metadata + _HEADER_SIZE + 3 * token_count + token)
    partial_count = tl.load(metadata + _HEADER_SIZE + 4 * token_count + token)
    heads, dims = (
        tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK),
        tl.arange(0, VALUE_BLOCK),
    )
    is_head = heads < HEAD_COUNT
    output = tl.zeros((HEAD_BLOCK, VALUE_BLOCK), tl.float32)
    if sinks is not None:
        maximum = tl.load(sinks + heads, is_head, 0.0).to(tl.float32) * _LOG2_E
        total = tl.full((HEAD_BLOCK,), 1.0, tl.float32)
    else:
        maximum = tl.full((HEAD_BLOCK,), _MIN_LOGIT, tl.float32)
        total = tl.zeros((HEAD_BLOCK,), tl.float32)
    for first in range(0, partial_count, SPLIT_BLOCK):
        splits = first + tl.arange(0, SPLIT_BLOCK)[:, None]
        partials = (first_partial + splits) * HEAD_COUNT + heads[None, :]
        mask = (splits < partial_count) & is_head[None, :]
        log_sums = tl.load(partial_log_sums + partials, mask, float("-inf"))
        sources = partial_outputs + partials[:, :, None].to(tl.int64) * VALUE_DIM
        is_element = mask[:, :, None] & (dims < VALUE_DIM)[None, None, :]
        parts = tl.load(sources + dims[None, None, :], is_element, 0.0)
        new_maximum = tl.maximum(maximum, tl.max(log_sums, 0))
        weights, decay = tl.exp2(log_sums - new_maximum[None, :]), tl.exp2(maximum - new_maximum)
        output = output * decay[:, None] + tl.sum(parts * weights[:, :, None], 0)
        total, maximum = total * decay + tl.sum(weights, 0), new_maximum
    output /= tl.where(total == 0.0, 1.0, total)[:, None]
    targets = outputs + (token * HEAD_COUNT + heads)[:, None] * VALUE_DIM + dims[None, :]
    tl.store(targets, output, is_head[:, None] & (dims < VALUE_DIM)[None, :])
