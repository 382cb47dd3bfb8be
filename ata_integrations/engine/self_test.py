"""Installing our attention in a model, after checking that it computes the same logits."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from ata_integrations.engine.attention.interface import BACKEND_NAME, run_attention
from ata_integrations.engine.cpu_linear import pack_linear_layers, widen_activations
from ata_integrations.engine.fused_layer import (
    find_qkv_groups,
    install_fused_layers,
    remove_fused_layers,
)
from ata_integrations.engine.fused_self_test import check_logits, start_kernel_compilation
from ata_integrations.engine.hybrid_runner import RECURRENT_LAYER_TYPES, HybridRunner
from ata_integrations.engine.kv_cache import KVCache
from ata_integrations.engine.model_loader import get_kv_cache_budget
from ata_integrations.engine.model_runner import ModelRunner
from ata_integrations.engine.recurrent_states import HybridCache
from ata_integrations.engine.sequence import Sequence
from ata_integrations.errors import ModelError

_CHECKED_POSITION_COUNT = 2
_CHECKING_BACKEND_NAME = "ata_checking"
_KNOWN_TENSOR_INPUTS = {"position_ids", "cache_position", "s_aux"}

_ATTENTION_LAYER_TYPES = {"full_attention", "sliding_attention", "hybrid"}
_KNOWN_LAYER_TYPES = _ATTENTION_LAYER_TYPES | RECURRENT_LAYER_TYPES | {"mlp", "moe"}

logger = logging.getLogger(__name__)


class SelfTestError(ModelError):
    """Our attention would compute wrong logits for a model. The message is the reason."""


def install_attention_backend(
    model: Any, token_ids: list[int], *, pack: bool
) -> tuple[ModelRunner, Tensor]:
    """Return a tested runner for ``model``, and the logits that follow ``token_ids``.

    ``pack`` allows replacing the linear layers with faster ones that hold their own weights.
    """
    layer_types = set(_get_layer_types(model))
    if others := layer_types - _KNOWN_LAYER_TYPES:
        raise SelfTestError(f"it has layers of type {', '.join(sorted(others))}")
    if not layer_types & _ATTENTION_LAYER_TYPES:
        raise SelfTestError("it has no attention")
    kv_dtype, is_hybrid = None, bool(layer_types & RECURRENT_LAYER_TYPES)
    if pack:
        pack_linear_layers(model, find_qkv_groups(model))
        kv_dtype = model.dtype if widen_activations(model) else None
    device = model.get_input_embeddings().weight.device
    budget_bytes = get_kv_cache_budget(device)
    try:
        model.set_attn_implementation("eager")
        expected = compute_stock_logits(model, token_ids)[-_CHECKED_POSITION_COUNT:]
        model.set_attn_implementation(_CHECKING_BACKEND_NAME)
        if all(weight.is_cpu for weight in model.parameters()):
            install_fused_layers(model)
        create_cache = partial(HybridCache if is_hybrid else KVCache, budget_bytes, kv_dtype)
        runner = _create_tested_runner(model, create_cache, token_ids, expected)
        model.set_attn_implementation(BACKEND_NAME)
    except Exception as error:
        reason = error if isinstance(error, ModelError) else f"its self-test failed: {error!r}"
        raise SelfTestError(str(reason)) from error
    if (max_slots := runner.kv_cache.max_slots) < len(token_ids):
        raise ModelError(
            f"ATA cannot allocate {len(token_ids)} KV cache slots "
            f"(max_slots={max(max_slots, 0)}); increase ATA_KV_GB."
        )
    if device.type == "cuda" and runner.is_on_one_device and not is_hybrid:
        start_kernel_compilation(runner)
    return runner, expected[-1]


def _create_tested_runner(
    model: Any, create_cache: Callable[[], KVCache], token_ids: list[int], expected: Tensor
) -> ModelRunner:
    """Return a runner whose logits are ``expected``, removing the fused layers if they fail."""
    cache = create_cache()
    runner = (
        HybridRunner(model, cache) if isinstance(cache, HybridCache) else ModelRunner(model, cache)
    )
    try:
        check_logits(_compute_paged_logits(runner, token_ids), expected, model.dtype)
    except Exception as error:
        if not remove_fused_layers(model):
            raise
        runner = _create_tested_runner(model, create_cache, token_ids, expected)
        logger.warning("Running without the fused layers: %r", error)
    return runner


def _get_layer_types(model: Any) -> list[str]:
    config = model.config.get_text_config()
    layer_types = getattr(config, "layer_types", None)
    return layer_types or ["full_attention"] * getattr(config, "num_hidden_layers", 0)


@torch.inference_mode()
def compute_stock_logits(model: Any, token_ids: list[int]) -> Tensor:
    """Return [tokens, vocabulary] float32 logits from a plain forward pass."""
    input_ids = torch.tensor([token_ids], device=model.get_input_embeddings().weight.device)
    logits = model(input_ids=input_ids, use_cache=False).logits[0]
    if not logits[-_CHECKED_POSITION_COUNT:].isfinite().all():
        raise ModelError(f"its logits overflow in {model.dtype}; choose another dtype")
    return logits.float().cpu()


@torch.inference_mode()
def _compute_paged_logits(runner: ModelRunner, token_ids: list[int]) -> Tensor:
    """Prefill ``token_ids``, packed behind an unrelated prompt, and decode the last token."""
    kv_cache = runner.kv_cache
    unrelated, tested = Sequence(token_ids[:-5:-1]), Sequence(token_ids[:-1])
    unrelated.block_table = kv_cache.allocate_slots(len(unrelated.token_ids))
    tested.block_table = kv_cache.allocate_slots(len(token_ids))
    batch = [s.schedule_tokens(len(s.token_ids), []) for s in (unrelated, tested)]
    prefill_logits = runner.compute_logits(batch)[batch[1].first_logit_row].cpu()
    tested.token_ids, tested.computed_token_count = token_ids, len(token_ids) - 1
    decode_logits = runner.compute_logits([tested.schedule_tokens(1, [])])[0].cpu()
    kv_cache.release_slots(unrelated.block_table)
    kv_cache.release_slots(tested.block_table)
    attention_count = sum(kind in _ATTENTION_LAYER_TYPES for kind in _get_layer_types(runner.model))
    if len(kv_cache.tensors.keys) != attention_count:
        raise ModelError("its layers do not all use transformers' attention interface")
    return torch.stack([prefill_logits, decode_logits])


def _run_checked_attention(module: Any, *inputs: Any, **keywords: Any) -> tuple[Tensor, None]:
    """Reject what ``run_attention`` would ignore, as 16-bit rounding could hide the error."""
    arguments = {"mask": inputs[3] if len(inputs) > 3 else None} | keywords
    tensor_names = {name for name, value in arguments.items() if isinstance(value, Tensor)}
    if unknown := tensor_names - _KNOWN_TENSOR_INPUTS:
        raise ModelError(f"its attention takes inputs of its own: {', '.join(sorted(unknown))}")
    if not getattr(module, "is_causal", True):
        raise ModelError("its attention is not causal")
    if (context := keywords.get("ata")) is not None:
        visited_layers = vars(context).setdefault("visited_layers", set())
        if module.layer_idx in visited_layers:
            raise ModelError("a layer attends more than once for each token")
        visited_layers.add(module.layer_idx)
    return run_attention(module, *inputs, **keywords)


AttentionInterface.register(_CHECKING_BACKEND_NAME, _run_checked_attention)
