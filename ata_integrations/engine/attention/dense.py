"""Dense attention: the reference for the other implementations, and the differentiable one."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ata_integrations.engine.attention.interface import ForwardContext, LayerOptions
from ata_integrations.engine.transfer import copy_to_device
from ata_integrations.steering.steerer import SpanBias, intersect_ranges


class DenseBias(NamedTuple):
    """The two terms of some span biases, each [queries, keys] or ``None`` where all zero."""

    all_heads: Tensor | None
    head_scale: Tensor | None

    def add_to_mask(self, mask: Tensor, strengths: Tensor | None) -> Tensor:
        """Return ``mask`` [queries, keys] with the biases; [heads, ...] given ``strengths``."""
        if self.all_heads is not None:
            mask = mask - self.all_heads
        if self.head_scale is not None and strengths is not None:
            mask = mask - strengths[:, None, None] * self.head_scale
        return mask


def expand_biases(
    biases: list[SpanBias], queries: range, key_count: int, device: torch.device
) -> DenseBias:
    """Return ``biases`` as matrices over ``queries`` and the first ``key_count`` keys."""
    terms: list[Tensor | None] = []
    for name in DenseBias._fields:
        matrix = None
        for bias in biases:
            if (value := getattr(bias, name)) and (rows := intersect_ranges(bias.queries, queries)):
                if matrix is None:
                    matrix = np.zeros((len(queries), key_count), np.float32)
                row_slice = slice(rows.start - queries.start, rows.stop - queries.start)
                matrix[row_slice, bias.keys.start : bias.keys.stop] += value
        terms.append(None if matrix is None else copy_to_device(matrix, device))
    return DenseBias(*terms)


def build_causal_mask(positions: Tensor, key_count: int, window: int) -> Tensor:
    """positions [queries] -> [queries, key_count]: 0 where a key is visible, else -inf."""
    keys, queries = torch.arange(key_count, device=positions.device), positions[:, None]
    is_hidden = (keys > queries) | (keys <= queries - window) if window else keys > queries
    return torch.where(is_hidden, -torch.inf, 0.0)


def scale_logits(products: Tensor, options: LayerOptions) -> Tensor:
    """Return query-key ``products`` as float32 logits, scaled and soft-capped."""
    logits, softcap = products.float() * options.scale, options.softcap
    return (logits / softcap).tanh() * softcap if softcap else logits


def compute_probabilities(products: Tensor, mask: Tensor, options: LayerOptions) -> Tensor:
    """products [heads, queries, keys] -> attention probabilities of that shape and dtype."""
    if options.softcap:
        logits = scale_logits(products, options) + mask
    else:
        logits = mask.add(products, alpha=options.scale)
    if options.sinks is None:
        return logits.softmax(-1).to(products.dtype)
    sinks = options.sinks.float().view(-1, 1, 1).expand(-1, products.shape[1], 1)
    return torch.cat([logits, sinks], dim=-1).softmax(-1)[..., :-1].to(products.dtype)


def compute_dense_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, options: LayerOptions
) -> Tensor:
    """query [heads, queries, dim], key and value [KV heads, keys, dim] -> [heads, queries, dim]."""
    (head_count, query_count, head_dim), (kv_head_count, key_count, _) = query.shape, key.shape
    products = query.reshape(kv_head_count, -1, head_dim) @ key.mT
    probabilities = compute_probabilities(products.view(head_count, -1, key_count), mask, options)
    output = probabilities.reshape(kv_head_count, -1, key_count) @ value
    return output.view(head_count, query_count, -1)


@dataclass
class DenseContext(ForwardContext):
    """Attention over one whole sequence, without a KV cache. Gradients reach ``strengths``."""

    biases: list[SpanBias]
    strengths: Tensor | None = None
    """[layers, heads]"""

    def compute_attention(
        self, query: Tensor, key: Tensor, value: Tensor, options: LayerOptions
    ) -> Tensor:
        length, device = query.shape[1], query.device
        mask = build_causal_mask(torch.arange(length, device=device), length, options.window)
        strengths = (
            None if self.strengths is None else self.strengths[options.layer_index].to(device)
        )
        mask = expand_biases(self.biases, range(length), length, device).add_to_mask(
            mask, strengths
        )
        return compute_dense_attention(query, key, value, mask, options).transpose(0, 1)
