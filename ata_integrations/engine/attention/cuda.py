"""Fused paged attention on CUDA: the host side of ``kernels.attention``."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from ata_integrations.engine.attention.interface import ForwardContext, LayerOptions
from ata_integrations.engine.attention.metadata import HEADER_SIZE, TILE_SIZES, AttentionMetadata
from ata_integrations.engine.kernels import attention as kernels
from ata_integrations.engine.kv_tensors import KVTensors
from ata_integrations.engine.transfer import copy_to_device

MAX_GRAPH_TOKEN_COUNT = 512
"""A larger step runs without a CUDA graph, as its kernels outlast their launches."""
_NO_WINDOW = 2**30
_LAUNCH_CONFIGS = {
    16: {"STEP": 64, "num_stages": 5, "num_warps": 4},
    64: {"STEP": 64, "num_stages": 3, "num_warps": 4},
    128: {"STEP": 64, "num_stages": 3, "num_warps": 8},
}
"""By tile size."""


class CacheOffsets:
    """A table on the device of where each layer's cache tensors are, relative to the table."""

    def __init__(self, kv_tensors: KVTensors) -> None:
        self._kv_tensors, self._version = kv_tensors, -1
        first_values = kv_tensors.values[0]
        self.table = first_values.new_zeros(len(kv_tensors.values), 3, dtype=torch.int64)
        """[layers, 3] the keys, the values and the slot count, in ``OFFSET_UNIT`` elements."""
        self.origin = self.table.view(first_values.dtype)

    def update_table(self) -> None:
        """Follow the cache tensors, if they have been replaced."""
        tensors, unit = self._kv_tensors, kernels.OFFSET_UNIT.value
        if self._version == tensors.version:
            return

        def get_offset(tensor: Tensor) -> int:
            return (tensor.data_ptr() - self.table.data_ptr()) // (unit * tensor.element_size())

        rows = []
        for layer_index in range(len(self.table)):
            keys, values = tensors.keys[layer_index], tensors.values[layer_index]
            rows.append((get_offset(keys), get_offset(values), values.shape[1] // unit))
        self.table.copy_(copy_to_device(rows, self.table.device))
        self._version = tensors.version


@dataclass
class CUDAContext(ForwardContext):
    """Launches three kernels for each layer, and never waits for the device."""

    offsets: CacheOffsets
    metadata: Tensor
    """``AttentionMetadata.array`` on the device."""
    dimensions: AttentionMetadata
    """Gives the launch sizes. Under a CUDA graph they are upper bounds."""
    observed_layers: set[int]
    query_buffers: dict[int, Tensor] | None = None
    """[tokens, heads, dim] by layer: where every CUDA graph leaves its queries."""

    def get_token_fields(self) -> Tensor:
        """Return [2, tokens] the token ids and their positions."""
        token_count = self.dimensions.padded_token_count
        return self.metadata[HEADER_SIZE : HEADER_SIZE + 2 * token_count].view(2, -1).long()

    def compute_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        options: LayerOptions,
        rotary_embedding: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """As in the base class, after applying ``rotary_embedding`` (cos, sin) [tokens, dim]."""
        query, key, value = (t if t.stride(2) == 1 else t.contiguous() for t in (query, key, value))
        cos, sin = map(Tensor.contiguous, rotary_embedding) if rotary_embedding else (None, None)
        (head_count, token_count, key_dim), (kv_head_count, _, value_dim) = query.shape, value.shape
        group_size, tile_size = head_count // kv_head_count, self.dimensions.tile_size
        key_block, value_block = _get_block_size(key_dim), _get_block_size(value_dim)
        cache_args = (self.metadata, self.offsets.table, self.offsets.origin, options.layer_index)

        queries = self._get_query_buffer(query, options.layer_index)
        if options.layer_index in self.observed_layers:
            self.saved_queries[options.layer_index] = queries.transpose(0, 1), options
        kernels.write_cache_kernel[token_count, kv_head_count](
            query, key, value, cos, sin, queries, *cache_args, token_count,
            *query.stride()[:2], *key.stride()[:2], *value.stride()[:2],
            group_size, key_dim, value_dim, 1 << (group_size - 1).bit_length(),
            key_block, value_block, num_warps=1,
        )  # fmt: skip

        partial_shape = (self.dimensions.partial_count, head_count)
        partial_outputs = query.new_empty(*partial_shape, value_dim, dtype=torch.float32)
        partial_log_sums = query.new_empty(partial_shape, dtype=torch.float32)
        row_bytes = max(key_block, value_block) * query.element_size()
        kernels.attention_kernel[self.dimensions.item_count, kv_head_count](
            queries, partial_outputs, partial_log_sums, *cache_args, token_count,
            options.scale, options.window or _NO_WINDOW, options.softcap or 0.0,
            group_size, key_dim, value_dim, key_block, value_block, tile_size,
            **_get_launch_config(tile_size, row_bytes, query.device),
        )  # fmt: skip

        # Decoding has few tokens with many splits each, and prefill the reverse.
        head_block, split_block = (8, 2) if tile_size == TILE_SIZES[-1] else (1, 32)
        outputs = query.new_empty(token_count, head_count, value_dim)
        kernels.merge_kernel[token_count, -(-head_count // head_block)](
            partial_outputs, partial_log_sums, options.sinks, outputs, self.metadata, token_count,
            head_count, value_dim, value_block, head_block, split_block,
        )  # fmt: skip
        return outputs

    def _get_query_buffer(self, query: Tensor, layer_index: int) -> Tensor:
        head_count, token_count, head_dim = query.shape
        if self.query_buffers is None:
            return query.new_empty(token_count, head_count, head_dim)
        if layer_index not in self.query_buffers:
            shape = (MAX_GRAPH_TOKEN_COUNT, head_count, head_dim)
            self.query_buffers[layer_index] = query.new_empty(shape)
        return self.query_buffers[layer_index][:token_count]


def _get_block_size(dim: int) -> int:
    return max(16, 1 << (dim - 1).bit_length())


@cache
def _get_launch_config(tile_size: int, row_bytes: int, device: torch.device) -> dict[str, int]:
    """Return the tile's launch config, reduced until it fits the device's shared memory."""
    config = _LAUNCH_CONFIGS[tile_size].copy()
    if device.type != "cuda":
        return config
    max_bytes = torch.cuda.get_device_properties(device).shared_memory_per_block_optin
    while config["STEP"] > 16:
        # Keys are loaded through the block table, so one buffer takes two pipeline stages.
        buffer_count = (config["num_stages"] + 1) // 2
        if (tile_size + 2 * config["STEP"] * buffer_count) * row_bytes + 2**13 <= max_bytes:
            break
        config |= {"num_stages": 3} if buffer_count > 2 else {"STEP": config["STEP"] // 2}
    return config
