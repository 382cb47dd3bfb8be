"""Choose how a model runs: on our attention if it passes the self-test, else on ``generate``."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ata_integrations.engine.fused_layer import remove_fused_layers
from ata_integrations.engine.fused_self_test import check_logits
from ata_integrations.engine.generate_runner import GenerateRunner
from ata_integrations.engine.generate_scheduler import GenerateScheduler
from ata_integrations.engine.hybrid_runner import HybridRunner, remove_recurrent_mixers
from ata_integrations.engine.model_runner import ModelRunner
from ata_integrations.engine.sampler import find_unsupported_settings
from ata_integrations.engine.scheduler import Scheduler
from ata_integrations.engine.self_test import (
    SelfTestError,
    compute_stock_logits,
    install_attention_backend,
)
from ata_integrations.errors import ModelError

_TESTED_STEP_COUNT = 3
_SHORT_PROMPT_LENGTH = 4

logger = logging.getLogger(__name__)


def create_runner(
    model: Any, token_ids: list[int], reload_model: Callable[[], Any] | None
) -> tuple[ModelRunner, Tensor]:
    """Return a tested runner for ``model``, and the logits that follow ``token_ids``.

    With ``reload_model``, the linear layers may be replaced with faster ones.
    """
    if ignored := find_unsupported_settings(model.generation_config):
        logger.warning("ATA does not apply %s of the generation config.", ", ".join(ignored))
    stock_attention = model.config.get_text_config()._attn_implementation
    try:
        return install_attention_backend(model, token_ids, pack=reload_model is not None)
    except SelfTestError as error:
        reason = str(error)
    remove_fused_layers(model)
    remove_recurrent_mixers(model)
    model.set_attn_implementation(stock_attention)
    try:
        result = _create_generate_runner(model, token_ids, reason)
    except ModelError:
        if reload_model is None or model.device.type != "cpu":
            raise
        # The model's code may read the weight of a linear layer that has been replaced.
        result = _create_generate_runner(reload_model(), token_ids, reason)
    logger.warning("This model runs on its own `generate`, without masks: %s.", reason)
    return result


def create_scheduler(runner: ModelRunner) -> Scheduler:
    """Return a scheduler of the kind that ``runner`` needs."""
    scheduler = (GenerateScheduler if isinstance(runner, GenerateRunner) else Scheduler)(runner)
    if isinstance(runner, HybridRunner):
        max_count = min(scheduler.config.max_running_count, runner.max_request_count)
        scheduler.config = replace(scheduler.config, max_running_count=max_count)
    return scheduler


@torch.inference_mode()
def _create_generate_runner(
    model: Any, token_ids: list[int], reason: str
) -> tuple[GenerateRunner, Tensor]:
    short_ids = token_ids[-_SHORT_PROMPT_LENGTH:]
    try:
        runner = GenerateRunner(model, reason)
        logits = _check_causality(runner, token_ids)
        expected = _collect_logits(runner, [short_ids])
    except Exception as error:
        cause = error if isinstance(error, ModelError) else f"its `generate` failed: {error!r}"
        model_type = model.config.get_text_config().model_type
        raise ModelError(f"ATA cannot run this {model_type} model: {cause}.") from error
    with suppress(Exception):  # Some recurrent models ignore the attention mask.
        check_logits(_collect_logits(runner, [short_ids, token_ids]), expected, model.dtype)
        runner.is_batching_exact = True
    return runner, logits


def _check_causality(runner: GenerateRunner, token_ids: list[int]) -> Tensor:
    """Return the logits after ``token_ids``. Earlier ones must not depend on later tokens."""
    changed_ids = token_ids[:1] * len(token_ids)
    if runner.model.config.is_encoder_decoder:
        raise ModelError("it is not causal")
    logits, changed_logits = (
        compute_stock_logits(runner.model, ids) for ids in (token_ids, changed_ids)
    )
    try:
        check_logits(changed_logits[0], logits[0], runner.model.dtype)
    except ModelError:
        raise ModelError("it is not causal") from None
    return logits[-1]


def _collect_logits(runner: GenerateRunner, prompts: list[list[int]]) -> Tensor:
    """Return [steps, vocabulary] logits of the first prompt, which repeats its last token."""
    step_logits: list[Tensor] = []

    def select_tokens(logits: Tensor) -> list[int] | None:
        step_logits.append(logits[0].cpu())
        return [ids[-1] for ids in prompts] if len(step_logits) < _TESTED_STEP_COUNT else None

    runner.generate_tokens(prompts, select_tokens)
    return torch.stack(step_logits)
