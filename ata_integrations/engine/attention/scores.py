"""The attention scores of observed heads, computed on the device after the forward pass.

They come from the saved queries and the cached keys, so the attention kernels and the CUDA graphs
are the same whether or not a steerer observes.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import groupby

import torch
from torch import Tensor

from ata_integrations.engine.attention.dense import build_causal_mask, expand_biases, scale_logits
from ata_integrations.engine.attention.interface import ForwardContext, LayerOptions
from ata_integrations.engine.kv_tensors import KVTensors, locate_slots
from ata_integrations.engine.sequence import ScheduledTokens
from ata_integrations.engine.transfer import copy_to_device
from ata_integrations.steering.steerer import AttentionScores, HeadIndices

MAX_SCORE_COUNT = 2**24
"""Queries are processed in chunks of at most this many scores."""
MAX_KEY_ELEMENT_COUNT = 2**25
"""The keys of several layers are multiplied together, up to this many elements."""


def compute_attention_scores(
    context: ForwardContext, kv_tensors: KVTensors, scheduled: ScheduledTokens, queries: range
) -> Iterator[AttentionScores]:
    """Yield the scores of ``scheduled.observed_heads`` for ``queries``, in order."""
    heads, strengths = scheduled.observed_heads, scheduled.sequence.steerer.strengths
    chunk_size = max(1, MAX_SCORE_COUNT // (len(heads) * queries.stop))
    for start in range(0, len(queries), chunk_size):
        chunk = queries[start : start + chunk_size]
        logits = _compute_logits(context, kv_tensors, scheduled, chunk)
        bias = expand_biases(scheduled.biases, chunk, chunk.stop, logits.device)
        head_strengths = None
        if strengths is not None and bias.head_scale is not None:
            head_strengths = copy_to_device(
                strengths[tuple(zip(*heads, strict=True))], logits.device
            )
        yield AttentionScores(chunk, logits, bias.add_to_mask(logits.new_zeros(()), head_strengths))


def _compute_logits(
    context: ForwardContext, kv_tensors: KVTensors, scheduled: ScheduledTokens, queries: range
) -> Tensor:
    """Return [heads, queries, keys] unsteered logits, with few kernel launches for each layer."""

    def get_batch_key(layer: tuple[int, tuple[int, ...]]) -> object:
        query, options = context.saved_queries[layer[0]]
        return query.device, query.shape, options.scale, options.window, options.softcap

    first_row = scheduled.first_row + queries.start - scheduled.positions.start
    rows, slots = slice(first_row, first_row + len(queries)), scheduled.key_slots[: queries.stop]
    outputs = []
    for _, layers in groupby(_group_by_layer(scheduled.observed_heads), get_batch_key):
        query_parts: list[Tensor] = []
        key_parts: list[Tensor] = []
        locations = None
        for layer_index, head_indices in layers:
            (query, options), keys = (
                context.saved_queries[layer_index],
                kv_tensors.keys[layer_index],
            )
            if locations is None:
                locations = locate_slots(slots, keys.device)
            heads, kv_heads = _get_head_tensors(head_indices, len(query) // len(keys), keys.device)
            if sum(map(Tensor.numel, key_parts)) > MAX_KEY_ELEMENT_COUNT:
                outputs.append(_multiply_heads(query_parts, key_parts, queries, options))
                query_parts, key_parts = [], []
            query_parts.append(query[heads, rows])
            key_parts.append(keys[kv_heads, locations.pages, locations.page_offsets])
        outputs.append(_multiply_heads(query_parts, key_parts, queries, options))
    return torch.cat([output.to(outputs[0].device) for output in outputs])


def _multiply_heads(
    query_parts: list[Tensor], key_parts: list[Tensor], queries: range, options: LayerOptions
) -> Tensor:
    products = torch.cat(query_parts).float() @ torch.cat(key_parts).float().mT
    positions = torch.arange(queries.start, queries.stop, device=products.device)
    return scale_logits(products, options) + build_causal_mask(
        positions, queries.stop, options.window
    )


@lru_cache(maxsize=64)
def _group_by_layer(heads: HeadIndices) -> list[tuple[int, tuple[int, ...]]]:
    groups = groupby(heads, lambda pair: pair[0])
    return [(layer_index, tuple(head for _, head in pairs)) for layer_index, pairs in groups]


@lru_cache(maxsize=1024)
def _get_head_tensors(
    head_indices: tuple[int, ...], group_size: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return the query heads [heads], and their KV heads [heads, 1]."""
    heads = copy_to_device(head_indices, device)
    return heads, (heads // group_size)[:, None]
