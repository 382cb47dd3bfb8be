"""Forward passes on the fused kernels, replayed as CUDA graphs up to 512 tokens a step."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ata_integrations.engine.attention.cuda import MAX_GRAPH_TOKEN_COUNT, CacheOffsets, CUDAContext
from ata_integrations.engine.attention.interface import ForwardContext
from ata_integrations.engine.attention.metadata import AttentionMetadata, build_metadata
from ata_integrations.engine.cuda_graphs import Step
from ata_integrations.engine.forward import get_logit_rows, run_model
from ata_integrations.engine.kv_tensors import KVTensors
from ata_integrations.engine.sequence import ScheduledTokens, get_observed_layers
from ata_integrations.engine.transfer import copy_to_device, create_host_tensor

GRAPH_TOKEN_COUNTS = (1, 4, 8, 16, 32, 64, 96, 128, 192, 256, 384, MAX_GRAPH_TOKEN_COUNT)
GRAPH_METADATA_SIZE = 2**22
PROGRAMS_PER_MULTIPROCESSOR = 2

logger = logging.getLogger(__name__)


class _Graph(NamedTuple):
    replay: Step
    context: CUDAContext


class FusedRunner:
    """Runs ``model`` on one device. With ``capture_step``, it captures each size at first use."""

    def __init__(
        self,
        model: Any,
        kv_tensors: KVTensors,
        windows: tuple[int, ...],
        capture_step: Callable[[Step], Step] | None = None,
    ) -> None:
        self._model, self._windows, self.capture_step = model, windows, capture_step
        self._offsets = CacheOffsets(kv_tensors)
        self._device = device = self._offsets.table.device
        kv_head_count = min(len(values) for values in kv_tensors.values.values())
        self._group_size = model.config.get_text_config().num_attention_heads // kv_head_count
        multiprocessor_count = 8
        if device.type == "cuda":
            multiprocessor_count = torch.cuda.get_device_properties(device).multi_processor_count
        program_count = PROGRAMS_PER_MULTIPROCESSOR * multiprocessor_count
        self._target_item_count = max(1, program_count // kv_head_count)
        self.graphs: dict[tuple[int, int], _Graph] = {}
        """By padded token count and tile size."""
        self._metadata = torch.zeros(GRAPH_METADATA_SIZE, dtype=torch.int32, device=device)
        self._query_buffers: dict[int, Tensor] = {}
        self._logits: Tensor | None = None

    def run_batch(self, batch: list[ScheduledTokens]) -> tuple[Tensor, ForwardContext]:
        """Return the logits of ``get_logit_rows(batch)``, and the context with the queries."""
        with torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext():
            self._offsets.update_table()
            token_count, logit_rows = batch[-1].rows.stop, get_logit_rows(batch)
            uses_graph = self.capture_step and token_count <= MAX_GRAPH_TOKEN_COUNT
            padded_count = token_count
            if uses_graph:
                padded_count = next(count for count in GRAPH_TOKEN_COUNTS if count >= token_count)
            metadata = build_metadata(
                batch, padded_count, self._group_size, self._target_item_count
            )
            if uses_graph and (context := self._replay_graph(metadata)):
                assert self._logits is not None
                if len(logit_rows) == token_count:
                    return self._logits[:token_count].float(), context
                return self._logits[copy_to_device(logit_rows, self._device)].float(), context
            observed_layers = get_observed_layers(batch)
            array = copy_to_device(metadata.array, self._device)
            context = CUDAContext(self._windows, self._offsets, array, metadata, observed_layers)
            token_ids, positions = context.get_token_fields()
            rows = copy_to_device(logit_rows, self._device)
            return run_model(self._model, token_ids, positions, context, rows).float(), context

    def _replay_graph(self, metadata: AttentionMetadata) -> CUDAContext | None:
        """Run the step as a graph, and return its context; ``None`` if no graph can run it."""
        token_count, tile_size = key = metadata.padded_token_count, metadata.tile_size
        tile_query_count = min(token_count, tile_size // self._group_size)
        bounds = metadata._replace(
            item_count=2 * token_count + self._target_item_count,
            partial_count=2 * token_count + self._target_item_count * tile_query_count,
        )
        if (
            metadata.item_count > bounds.item_count
            or metadata.partial_count > bounds.partial_count
            or len(metadata.array) > GRAPH_METADATA_SIZE
        ):
            return None
        source = create_host_tensor(metadata.array, self._device)
        self._metadata[: len(source)].copy_(source, non_blocking=True)
        if key not in self.graphs:
            try:
                self.graphs[key] = self._capture_graph(bounds)
            except torch.OutOfMemoryError:
                return None
            except RuntimeError as error:  # For example, expert routing that waits for the host.
                logger.warning("Running without CUDA graphs: %s", error)
                self.capture_step = None
                return None
        self.graphs[key].replay()
        return self.graphs[key].context

    def _capture_graph(self, bounds: AttentionMetadata) -> _Graph:
        all_layers = set(range(len(self._windows)))
        context = CUDAContext(
            self._windows, self._offsets, self._metadata, bounds, all_layers, self._query_buffers
        )

        def run_step() -> None:
            token_ids, positions = context.get_token_fields()
            logits = run_model(self._model, token_ids, positions, context, 0)
            if self._logits is None:
                self._logits = logits.new_empty(MAX_GRAPH_TOKEN_COUNT, logits.shape[1])
            self._logits[: len(logits)] = logits

        assert self.capture_step is not None
        replay = self.capture_step(run_step)
        if not self.graphs:
            self._check_replay(replay, bounds.padded_token_count)
        return _Graph(replay, context)

    def _check_replay(self, replay: Step, token_count: int) -> None:
        """Raise unless ``replay`` gives the logits of the eager run that preceded its capture."""
        assert self._logits is not None
        expected = self._logits[:token_count].clone()
        self._logits[:token_count] = 0
        replay()
        if not self._logits[:token_count].allclose(expected, 0.02, 0.1, equal_nan=True):
            raise RuntimeError("a replayed step gives other logits than an eager one")
