"""Packing a step into the one int32 array that the CUDA kernels read.

A *work item* is a tile of queries and a run of keys, which one program attends to for one KV
head. Its keys are a list of *segments*, each with a constant bias. Long runs are split to occupy
all multiprocessors, and the partial outputs of a query are then merged by their log-sum-exp.

    header | TOKEN_FIELD_COUNT arrays over the padded tokens | block tables and strengths
           | work items | segments
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ata_integrations.engine.kv_cache import PADDING_SLOT, count_common_prefix
from ata_integrations.engine.sequence import ScheduledTokens
from ata_integrations.steering.steerer import SpanBias, intersect_ranges

HEADER_SIZE = 4
"""The work item count, the offsets of the work items and of the segments, and a spare."""
TOKEN_FIELD_COUNT = 5
"""Token ids, positions, slots, and the first row and the number of the partial outputs."""
ITEM_SIZE = 7
"""First row, query count, split index, table offset, strengths offset, and a segment range."""
SEGMENT_SIZE = 4
"""First key, end key, and the two terms of the bias as float32."""
TILE_SIZES = (16, 64, 128)
"""The choices of rows in a tile; a row is one query head of one token."""
SPLIT_ALIGNMENT = 64
MIN_SHARED_LENGTH = 256
"""A shorter common prefix is read by each sequence, as it stays in the L2 cache."""
MAX_SHARING_TOKEN_COUNT = 16

type Segment = tuple[int, int, float, float]


class AttentionMetadata(NamedTuple):
    """A packed step and its dimensions."""

    array: NDArray[np.int32]
    padded_token_count: int
    tile_size: int
    item_count: int
    partial_count: int


class _QueryRun(NamedTuple):
    """Consecutive rows of the batch that attend to the same keys with the same biases."""

    first_row: int
    query_count: int
    scheduled: ScheduledTokens
    keys: range
    biases: list[SpanBias]
    is_causal: bool = True


def get_prefix_id(scheduled: ScheduledTokens) -> int:
    """Return a number that is equal for decoding sequences with a long shared prefix, else -1."""
    is_decoding = len(scheduled.token_ids) <= MAX_SHARING_TOKEN_COUNT
    if is_decoding and scheduled.positions.start >= MIN_SHARED_LENGTH:
        return int(scheduled.sequence.block_table[MIN_SHARED_LENGTH - 1])
    return -1


def build_metadata(
    batch: list[ScheduledTokens], padded_token_count: int, group_size: int, target_item_count: int
) -> AttentionMetadata:
    """Pack ``batch``, which is sorted by ``get_prefix_id``.

    ``group_size`` is the number of query heads for each KV head. Key runs are split until there
    are about ``target_item_count`` work items.
    """
    runs = list(_find_query_runs(batch))
    row_count = max(run.query_count for run in runs) * group_size
    tile_size = next((size for size in TILE_SIZES if size >= row_count), TILE_SIZES[-1])
    tiles = [tile for run in runs for tile in _split_queries(run, tile_size // group_size)]
    total_key_count = sum(len(tile.keys) for tile in tiles)
    split_length = _align_length(total_key_count // target_item_count + 1)

    offset = HEADER_SIZE + TOKEN_FIELD_COUNT * padded_token_count
    tables, offsets = [], {}
    for scheduled in batch:
        tables.append(scheduled.key_slots)
        offsets[scheduled] = [offset, -1]
        offset += scheduled.positions.stop
        if scheduled.biases and (strengths := scheduled.sequence.steerer.strengths) is not None:
            tables.append(strengths.astype(np.float32).view(np.int32).ravel())
            offsets[scheduled][1] = offset
            offset += strengths.size

    items: list[int] = []
    segments: list[Segment] = []
    partial_counts = [0] * padded_token_count
    for first_row, query_count, scheduled, keys, biases, _ in tiles:
        # The rows of a shared prefix's tile come first, so all have the same count so far.
        split_index = partial_counts[first_row]
        step = _align_length(-(-len(keys) // -(-len(keys) // split_length)))
        for start in range(0, len(keys), step):
            first_segment = len(segments)
            segments += _build_segments(keys[start : start + step], biases)
            items += (first_row, query_count, split_index, *offsets[scheduled])
            items += (first_segment, len(segments))
            split_index += 1
        partial_counts[first_row : first_row + query_count] = [split_index] * query_count

    token_fields = np.zeros((TOKEN_FIELD_COUNT, padded_token_count), np.int32)
    token_count = batch[-1].rows.stop
    token_fields[0, :token_count] = [token_id for s in batch for token_id in s.token_ids]
    token_fields[1, :token_count] = [position for s in batch for position in s.positions]
    token_fields[2] = PADDING_SLOT
    token_fields[2, :token_count] = np.concatenate(
        [s.key_slots[s.positions.start :] for s in batch]
    )
    token_fields[4] = partial_counts
    token_fields[3] = token_fields[4].cumsum() - token_fields[4]
    segment_values = np.array(segments)
    segment_array = segment_values.astype(np.int32)
    segment_array[:, 2:] = segment_values[:, 2:].astype(np.float32).view(np.int32)
    item_count = len(items) // ITEM_SIZE
    header = [item_count, offset, offset + len(items), 0]
    parts: list[Any] = [header, token_fields.ravel(), *tables, items, segment_array.ravel()]
    array = np.concatenate(parts, dtype=np.int32, casting="same_kind")
    return AttentionMetadata(array, padded_token_count, tile_size, item_count, sum(partial_counts))


def _align_length(length: int) -> int:
    return -(-length // SPLIT_ALIGNMENT) * SPLIT_ALIGNMENT


def _find_query_runs(batch: list[ScheduledTokens]) -> Iterator[_QueryRun]:
    """Yield one run for each shared prefix, so that it is read once, then the sequences' own."""
    for prefix_id, members in groupby(batch, get_prefix_id):
        group = list(members)
        shared_length = _get_shared_length(group) if prefix_id >= 0 and len(group) > 1 else 0
        if shared_length:
            query_count = group[-1].rows.stop - group[0].first_row
            yield _QueryRun(
                group[0].first_row, query_count, group[0], range(shared_length), [], False
            )
        for scheduled in group:
            positions = scheduled.positions
            for queries, biases in _split_by_bias(positions, scheduled.biases):
                first_row = scheduled.first_row + queries.start - positions.start
                keys = range(shared_length, queries.stop)
                yield _QueryRun(first_row, len(queries), scheduled, keys, biases)


def _get_shared_length(group: list[ScheduledTokens]) -> int:
    """Return the number of leading keys that all of ``group`` have, with no bias on them."""
    slots = group[0].key_slots
    return min(
        min(
            count_common_prefix(s.key_slots, slots),
            s.positions.start,
            *(bias.keys.start for bias in s.biases),
        )
        for s in group
    )


def _split_by_bias(queries: range, biases: list[SpanBias]) -> list[tuple[range, list[SpanBias]]]:
    """Return runs of ``queries``, each with the biases that apply to all of it."""
    if not biases or len(queries) == 1:
        return [(queries, [bias for bias in biases if queries.start in bias.queries])]
    edges = {edge for bias in biases for edge in (bias.queries.start, bias.queries.stop)}
    cuts = sorted({queries.start, queries.stop} | {edge for edge in edges if edge in queries})
    return [
        (range(start, stop), [bias for bias in biases if start in bias.queries])
        for start, stop in pairwise(cuts)
    ]


def _split_queries(run: _QueryRun, max_query_count: int) -> list[_QueryRun]:
    """Return the tiles of ``run``, the one with the most keys first to balance the load."""
    if run.query_count <= max_query_count:
        return [run]
    tiles = []
    for start in reversed(range(0, run.query_count, max_query_count)):
        query_count = min(max_query_count, run.query_count - start)
        later_count = run.query_count - start - query_count if run.is_causal else 0
        keys = range(run.keys.start, run.keys.stop - later_count)
        tiles.append(
            run._replace(first_row=run.first_row + start, query_count=query_count, keys=keys)
        )
    return tiles


def _build_segments(keys: range, biases: list[SpanBias]) -> list[Segment]:
    """Return ``keys`` split wherever the sum of ``biases`` changes."""
    if not biases:
        return [(keys.start, keys.stop, 0.0, 0.0)]
    changes: dict[int, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for bias in biases:
        if span := intersect_ranges(bias.keys, keys):
            for edge, sign in ((span.start, 1), (span.stop, -1)):
                changes[edge][0] += sign * bias.all_heads
                changes[edge][1] += sign * bias.head_scale
    segments, all_heads, head_scale = [], 0.0, 0.0
    for start, stop in pairwise(sorted({keys.start, keys.stop, *changes})):
        all_heads, head_scale = all_heads + changes[start][0], head_scale + changes[start][1]
        segments.append((start, stop, all_heads, head_scale))
    return segments
