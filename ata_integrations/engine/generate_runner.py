"""Batched decoding on transformers' own ``generate``, for a model that our attention cannot run."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from ata_integrations.engine.kv_cache import KVCache
from ata_integrations.engine.model_loader import get_context_window
from ata_integrations.engine.model_runner import ModelRunner
from ata_integrations.engine.transfer import copy_to_device

type SelectTokens = Callable[[Tensor], list[int] | None]
"""From float32 logits [rows, vocabulary] to each row's next token, or ``None`` to stop."""


class _UnlimitedCache(KVCache):
    """Stores nothing, since ``generate`` allocates a cache of its own."""

    @property
    def max_slots(self) -> int:
        return sys.maxsize


class GenerateRunner(ModelRunner):
    """Holds a stock model. ``reason`` says why it does not run on our attention."""

    def __init__(self, model: Any, reason: str) -> None:
        super().__init__(model, _UnlimitedCache(0))
        self.reason = reason
        self.is_batching_exact = False
        """Whether a left-padded batch gives the logits of single calls."""
        config = model.config.get_text_config()
        self._context_window = get_context_window(config)
        self.pad_token_id: int = max(getattr(config, "pad_token_id", None) or 0, 0)

    def generate_tokens(self, prompts: list[list[int]], select_tokens: SelectTokens) -> None:
        """Decode until ``select_tokens`` stops, or the longest row fills the context window."""
        width, is_stopped = max(map(len, prompts)), False
        input_ids = [[self.pad_token_id] * (width - len(prompt)) + prompt for prompt in prompts]
        mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]

        def force_tokens(_: Tensor, logits: Tensor) -> Tensor:
            nonlocal is_stopped
            if (token_ids := select_tokens(logits)) is None:
                is_stopped = True
                return logits
            indices = copy_to_device(token_ids, logits.device)[:, None]
            return torch.zeros_like(logits).scatter_(1, indices, 1)

        def get_finished_rows(token_ids: Tensor, *_: Any, **__: Any) -> Tensor:
            return torch.full((len(token_ids),), is_stopped, device=token_ids.device)

        # Our sampler applies the model's settings, so `generate` must apply none.
        model, model_settings = self.model, self.model.generation_config
        model.generation_config = GenerationConfig(disable_compile=True)
        try:
            model.generate(
                input_ids=copy_to_device(input_ids, self.device),
                attention_mask=copy_to_device(mask, self.device),
                max_new_tokens=max(self._context_window - width, 1),
                logits_processor=LogitsProcessorList([force_tokens]),
                stopping_criteria=StoppingCriteriaList([get_finished_rows]),
            )
        finally:
            model.generation_config = model_settings
