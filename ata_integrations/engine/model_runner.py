"""One forward pass over a batch, on the fused kernels where they are available."""

from collections.abc import Iterator
from threading import Thread
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ata_integrations.engine.attention.interface import ForwardContext, get_sliding_windows
from ata_integrations.engine.attention.portable import PortableContext
from ata_integrations.engine.attention.scores import compute_attention_scores
from ata_integrations.engine.forward import assign_rows, get_logit_rows, run_model
from ata_integrations.engine.host_memory import trim_heap
from ata_integrations.engine.kv_cache import KVCache
from ata_integrations.engine.sequence import ScheduledTokens
from ata_integrations.engine.transfer import copy_to_device
from ata_integrations.steering.steerer import AttentionScores

if TYPE_CHECKING:
    from ata_integrations.engine.fused_runner import FusedRunner

MIN_TRIMMING_TOKEN_COUNT = 120
"""Each prefill chunk needs larger buffers than the last, so the freed ones would accumulate."""


class ModelRunner:
    """Holds a model with our attention backend installed, and its KV cache."""

    def __init__(self, model: Any, kv_cache: KVCache) -> None:
        self.model, self.kv_cache = model, kv_cache
        self.device: torch.device = model.get_input_embeddings().weight.device
        self.windows = get_sliding_windows(model.config.get_text_config())
        self.is_on_one_device = len({weight.device for weight in model.parameters()}) == 1
        self.fused_runner: FusedRunner | None = None
        """Set by ``compile_thread`` once the kernels have passed their self-test."""
        self.compile_thread: Thread | None = None
        self._context: ForwardContext | None = None

    def wait_until_optimized(self) -> None:
        """Block until the fused kernels are in use, or have been rejected."""
        if self.compile_thread:
            self.compile_thread.join()

    def compute_logits(self, batch: list[ScheduledTokens]) -> Tensor:
        """Write the KV of ``batch``, and return float32 logits, indexed by ``first_logit_row``."""
        assign_rows(batch)
        self._context = None
        self._ensure_capacity(batch)
        if self.fused_runner:
            logits, self._context = self.fused_runner.run_batch(batch)
            return logits
        if self.device.type == "cpu" and batch[-1].rows.stop >= MIN_TRIMMING_TOKEN_COUNT:
            trim_heap()
        self._context = self._create_context(batch)
        token_ids = [token_id for scheduled in batch for token_id in scheduled.token_ids]
        positions = [position for scheduled in batch for position in scheduled.positions]
        token_tensor, position_tensor = copy_to_device([token_ids, positions], self.device)
        rows = get_logit_rows(batch)
        # accelerate moves a tensor to the first device, but it indexes states on the last.
        indices = copy_to_device(rows, self.device) if self.is_on_one_device else rows
        return run_model(self.model, token_tensor, position_tensor, self._context, indices).float()

    def compute_scores(
        self, scheduled: ScheduledTokens, queries: range
    ) -> Iterator[AttentionScores]:
        """Yield the observed heads' scores for ``queries`` of the last ``compute_logits`` call."""
        assert self._context is not None
        return compute_attention_scores(self._context, self.kv_cache.tensors, scheduled, queries)

    def _create_context(self, batch: list[ScheduledTokens]) -> ForwardContext:
        return PortableContext(self.windows, batch, self.kv_cache.tensors)

    def _ensure_capacity(self, batch: list[ScheduledTokens]) -> None:
        """Grow the cache tensors for all slots of the sequences in ``batch``."""
        kv_cache = self.kv_cache
        if kv_cache.slot_limit > kv_cache.tensors.capacity:
            slot_count = 1 + max(int(s.sequence.block_table.max()) for s in batch)
            kv_cache.tensors.ensure_capacity(slot_count, kv_cache.max_slots + 1)
