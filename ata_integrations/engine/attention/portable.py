"""Paged attention in plain torch operations, for where the CUDA kernels are not in use."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ata_integrations.engine.attention.cpu import (
    MAX_DECODE_TOKEN_COUNT,
    DecodeBatch,
    batch_decode_tokens,
)
from ata_integrations.engine.attention.dense import (
    build_causal_mask,
    compute_dense_attention,
    expand_biases,
)
from ata_integrations.engine.attention.interface import ForwardContext, LayerOptions
from ata_integrations.engine.kv_tensors import KVTensors, locate_slots
from ata_integrations.engine.sequence import ScheduledTokens, get_observed_layers
from ata_integrations.engine.transfer import copy_to_device

MAX_MASK_ELEMENT_COUNT = 2**23
"""Queries are processed in chunks, so that no mask or score matrix is larger than this."""
MAX_CPU_GATHER_ELEMENT_COUNT = 2**20
"""On the CPU, KV heads are processed in chunks whose float32 values are no larger than this."""


@dataclass
class PortableContext(ForwardContext):
    """Gathers each sequence's KV for SDPA. On the CPU, decoding reads the cache in place."""

    batch: list[ScheduledTokens]
    kv_tensors: KVTensors
    _plans: dict[torch.device, _DevicePlan] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._observed_layers = get_observed_layers(self.batch)

    def compute_attention(
        self, query: Tensor, key: Tensor, value: Tensor, options: LayerOptions
    ) -> Tensor:
        if (plan := self._plans.get(device := query.device)) is None:
            plan = self._plans[device] = _DevicePlan(self.batch, device)
        if options.layer_index in self._observed_layers:
            self.saved_queries[options.layer_index] = query, options
        self.kv_tensors.write_slots(options.layer_index, plan.slots, key, value)
        if len(plan.parts) == 1:  # It has every row, in order.
            output = plan.parts[0].compute_attention(query, self.kv_tensors, options)
            return output.transpose(0, 1).to(query.dtype)
        output = query.new_empty(query.shape[1], len(query), value.shape[-1])
        for part in plan.parts:
            result = part.compute_attention(query[:, part.rows], self.kv_tensors, options)
            output[part.rows] = result.transpose(0, 1).to(output.dtype)
        return output


class _DevicePlan:
    """The index tensors of a batch on one device, which all its layers reuse."""

    def __init__(self, batch: list[ScheduledTokens], device: torch.device) -> None:
        slots = np.concatenate([s.key_slots[s.positions.start :] for s in batch])
        self.slots = locate_slots(slots, device)
        max_count = MAX_DECODE_TOKEN_COUNT if device.type == "cpu" else 0
        decoding = batch_decode_tokens([s for s in batch if len(s.token_ids) <= max_count])
        gathered = [_GatheredSequence(s, device) for s in batch if len(s.token_ids) > max_count]
        self.parts: list[DecodeBatch | _GatheredSequence] = [*decoding, *gathered]


class _GatheredSequence:
    """Attention for one sequence, on a contiguous copy of at most one layer's KV."""

    def __init__(self, scheduled: ScheduledTokens, device: torch.device) -> None:
        self.rows, self._scheduled = scheduled.rows, scheduled
        self._slots = locate_slots(scheduled.key_slots, device)

    def compute_attention(
        self, query: Tensor, kv_tensors: KVTensors, options: LayerOptions
    ) -> Tensor:
        """query [heads, queries, dim] -> [heads, queries, value dim]."""
        kv_head_count, _, value_dim = kv_tensors.values[options.layer_index].shape
        step, group_size = kv_head_count, len(query) // kv_head_count
        if query.is_cpu:
            step = max(1, MAX_CPU_GATHER_ELEMENT_COUNT // (len(self._slots.slots) * value_dim))
        strengths, outputs = self._get_strengths(options.layer_index, query.device), []
        for start in range(0, kv_head_count, step):
            heads = slice(start * group_size, (start + step) * group_size)
            kv = kv_tensors.gather_slots(
                options.layer_index, self._slots, slice(start, start + step)
            )
            head_strengths, sinks = (
                t if t is None else t[heads] for t in (strengths, options.sinks)
            )
            outputs.append(
                self._attend_heads(query[heads], *kv, head_strengths, options._replace(sinks=sinks))
            )
        return torch.cat(outputs)

    def _attend_heads(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        strengths: Tensor | None,
        options: LayerOptions,
    ) -> Tensor:
        if query.is_cpu:  # 16-bit matrix products are emulated on most processors.
            query, key, value = query.float(), key.float(), value.float()
        positions, biases, device = self._scheduled.positions, self._scheduled.biases, query.device
        needs_dense = bool(options.softcap) or options.sinks is not None
        mask_count = len(query) if needs_dense or strengths is not None else len(query) // len(key)
        chunk_size = max(1, MAX_MASK_ELEMENT_COUNT // (mask_count * positions.stop))
        attend = compute_dense_attention if needs_dense else _compute_sdpa
        outputs = []
        for start in range(0, len(positions), chunk_size):
            queries = positions[start : start + chunk_size]
            query_positions = torch.arange(queries.start, queries.stop, device=device)
            mask = build_causal_mask(query_positions, queries.stop, options.window)
            mask = expand_biases(biases, queries, queries.stop, device).add_to_mask(mask, strengths)
            visible_kv = key[:, : queries.stop], value[:, : queries.stop]
            outputs.append(attend(query[:, start : start + chunk_size], *visible_kv, mask, options))
        return torch.cat(outputs, dim=1)

    def _get_strengths(self, layer_index: int, device: torch.device) -> Tensor | None:
        strengths = self._scheduled.sequence.steerer.strengths
        if strengths is None or not self._scheduled.biases or not strengths[layer_index].any():
            return None
        return copy_to_device(strengths[layer_index], device)


def _compute_sdpa(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, options: LayerOptions
) -> Tensor:
    """Query heads that share a KV head are folded into the query axis, so that it is read once."""
    (head_count, query_count, head_dim), (kv_head_count, key_count, _) = query.shape, key.shape
    mask = mask.to(query.dtype)
    if mask.dim() == 3:
        mask = mask.view(1, kv_head_count, -1, key_count)
    elif head_count > kv_head_count:
        mask = mask.repeat(head_count // kv_head_count, 1)
    folded_query = query.reshape(1, kv_head_count, -1, head_dim)
    output = scaled_dot_product_attention(
        folded_query, key[None], value[None], attn_mask=mask, scale=options.scale
    )
    return output.reshape(head_count, query_count, -1)
