"""Decode attention on the CPU, which reads the paged KV cache in place.

Both products are ``embedding_bag`` calls, that is, weighted sums of table rows. A query weights
the rows of a transposed key page; the probabilities then weight the values. One call serves all
sequences of similar length, and accumulates in float32.
"""

from itertools import accumulate, groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ata_integrations.engine.attention.dense import (
    DenseBias,
    build_causal_mask,
    compute_probabilities,
    expand_biases,
)
from ata_integrations.engine.attention.interface import LayerOptions
from ata_integrations.engine.kv_tensors import PAGE_SIZE, KVTensors
from ata_integrations.engine.sequence import ScheduledTokens

MAX_DECODE_TOKEN_COUNT = 16
"""For a sequence with more tokens in a step, gathering its KV for SDPA is faster."""
MIN_LENGTH_CLASS = 256
_CPU = torch.device("cpu")


def batch_decode_tokens(batch: list[ScheduledTokens]) -> list[DecodeBatch]:
    """Group ``batch`` by context length, so that padding at most doubles the work."""

    def get_length_class(scheduled: ScheduledTokens) -> int:
        return (scheduled.positions.stop // MIN_LENGTH_CLASS).bit_length()

    groups = groupby(sorted(batch, key=get_length_class), get_length_class)
    return [DecodeBatch(list(group)) for _, group in groups]


class _Bags(NamedTuple):
    """Equally long lists of table rows, flattened."""

    rows: Tensor
    offsets: Tensor

    def sum_rows(self, table: Tensor, weights: Tensor) -> Tensor:
        """table [rows, width], weights like ``rows`` -> [bags, width]."""
        return torch.embedding_bag(
            table, *self, per_sample_weights=weights, include_last_offset=True
        )[0]


def _create_bags(rows: NDArray[Any]) -> _Bags:
    """rows [..., bag length]."""
    offsets = np.arange(0, rows.size + 1, rows.shape[-1], dtype=rows.dtype)
    return _Bags(torch.from_numpy(rows.ravel()), torch.from_numpy(offsets))


class _LayerPlan(NamedTuple):
    """The indices and buffers that all layers of one shape reuse."""

    key_bags: _Bags
    """For each head, query and page, ``dim`` rows of the flattened key tensor."""
    value_bags: _Bags
    """For each head and query, the rows of the flattened value tensor."""
    key_weights: Tensor
    queries_by_page: Tensor
    """A [pages, heads, queries, dim] view of ``key_weights``."""
    columns: Tensor
    """[heads, queries, keys] where each key is in the products of a query's pages."""


class DecodeBatch:
    """The queries of several sequences. Padding repeats a sequence's last key, masked."""

    def __init__(self, batch: list[ScheduledTokens]) -> None:
        token_counts = [len(s.token_ids) for s in batch]
        self.rows = torch.from_numpy(np.concatenate([np.r_[s.rows] for s in batch]))
        self._key_count = key_count = max(s.positions.stop for s in batch)
        slots = np.stack([s.key_slots.take(np.arange(key_count), mode="clip") for s in batch])
        pages, page_indices = zip(
            *(np.unique(row // PAGE_SIZE, return_inverse=True) for row in slots), strict=True
        )
        page_range = np.arange(max(map(len, pages)))
        padded_pages = np.stack([row.take(page_range, mode="clip") for row in pages])
        columns = np.stack(page_indices) * PAGE_SIZE + slots % PAGE_SIZE
        self._slots, self._pages, self._columns = (
            array.repeat(token_counts, 0) for array in (slots, padded_pages, columns)
        )
        self._positions = torch.tensor([position for s in batch for position in s.positions])
        self._biases = [
            (
                slice(*edges),
                expand_biases(s.biases, s.positions, key_count, _CPU),
                s.sequence.steerer.strengths,
            )
            for s, edges in zip(batch, pairwise(accumulate(token_counts, initial=0)), strict=True)
            if s.biases
        ]
        self._masks: dict[int, Tensor] = {}
        self._plans: dict[tuple[int, torch.Size, torch.Size], _LayerPlan] = {}

    def compute_attention(
        self, query: Tensor, kv_tensors: KVTensors, options: LayerOptions
    ) -> Tensor:
        """query [heads, queries, dim] -> [heads, queries, value dim]."""
        keys, values = kv_tensors.keys[options.layer_index], kv_tensors.values[options.layer_index]
        head_count, query_count, _ = query.shape
        if (plan := self._plans.get(shapes := (head_count, keys.shape, values.shape))) is None:
            plan = self._plans[shapes] = self._create_plan(head_count, keys, values)
        plan.queries_by_page.copy_(query)
        page_products = plan.key_bags.sum_rows(keys.mT.view(-1, PAGE_SIZE), plan.key_weights)
        # A page may also hold other sequences' keys, whose products are dropped here.
        products = page_products.view(head_count, query_count, -1).gather(-1, plan.columns)
        weights = compute_probabilities(products, self._get_mask(head_count, options), options)
        output = plan.value_bags.sum_rows(values.flatten(0, 1), weights.flatten())
        return output.view(head_count, query_count, -1)

    def _get_mask(self, head_count: int, options: LayerOptions) -> Tensor:
        """Return [queries, keys], or [heads, queries, keys] in a layer with steered heads."""
        window, layer_index = options.window, options.layer_index
        if window not in self._masks:
            mask = build_causal_mask(self._positions, self._key_count, window)
            for rows, bias, _ in self._biases:
                mask[rows] = bias.add_to_mask(mask[rows], None)
            self._masks[window] = mask
        mask = self._masks[window]
        for rows, bias, strengths in self._biases:
            if (
                bias.head_scale is not None
                and strengths is not None
                and strengths[layer_index].any()
            ):
                mask = mask.repeat(head_count, 1, 1) if mask.dim() == 2 else mask
                head_bias, row = (
                    DenseBias(None, bias.head_scale),
                    torch.from_numpy(strengths[layer_index]),
                )
                mask[:, rows] = head_bias.add_to_mask(mask[:, rows], row)
        return mask

    def _create_plan(self, head_count: int, keys: Tensor, values: Tensor) -> _LayerPlan:
        kv_head_count, page_count, _, head_dim = keys.shape
        dtype = np.int32 if kv_head_count * page_count * 512 < 2**31 else np.int64
        kv_heads = np.arange(kv_head_count, dtype=dtype)
        kv_heads = kv_heads.repeat(head_count // kv_head_count)[:, None, None]
        first_key_rows = (kv_heads * page_count + self._pages) * head_dim
        key_weights = keys.new_empty(*first_key_rows.shape, head_dim)
        return _LayerPlan(
            _create_bags(first_key_rows[..., None] + np.arange(head_dim, dtype=dtype)),
            _create_bags(kv_heads * values.shape[1] + self._slots),
            key_weights.flatten(),
            key_weights.permute(2, 0, 1, 3),
            torch.from_numpy(self._columns).expand(head_count, -1, -1),
        )
