"""Compiling the fused kernels in the background, and testing them before their first use."""

import logging
from threading import Thread

import numpy as np
import torch
from torch import Tensor

from ata_integrations.engine.attention.dense import DenseContext
from ata_integrations.engine.cuda_graphs import CUDAGraphRecorder
from ata_integrations.engine.forward import assign_rows, run_model
from ata_integrations.engine.fused_layer import install_fused_layers
from ata_integrations.engine.kv_tensors import KVTensors
from ata_integrations.engine.model_runner import ModelRunner
from ata_integrations.engine.sequence import ScheduledTokens, Sequence
from ata_integrations.errors import ModelError
from ata_integrations.steering.steerer import ALL_POSITIONS, SpanBias

FLOAT32_TOLERANCE, HALF_TOLERANCE = 1e-3, 0.15
"""The error of the logits relative to their spread. 16-bit sums depend on their order."""
_STEP_TOKEN_COUNTS = (72, 40, 20, 9, 4, 1)
"""Together these steps launch every variant of every kernel."""
_BIASES = [
    SpanBias(ALL_POSITIONS[112:], range(5, 50), all_heads=2.0),
    SpanBias(ALL_POSITIONS[112:], range(40, 90), head_scale=1.0),
]

logger = logging.getLogger(__name__)


def check_logits(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> None:
    """Raise ``ModelError`` unless ``actual`` equals ``expected`` within the dtype's tolerance."""
    error = float((actual - expected).std() / expected.std())
    if not error <= (FLOAT32_TOLERANCE if dtype == torch.float32 else HALF_TOLERANCE):
        raise ModelError(f"with our attention its logits are off by {error:.1%}")


def start_kernel_compilation(runner: ModelRunner) -> None:
    """Start ``runner.compile_thread``. Until it ends, requests run on the portable attention."""
    with torch.inference_mode():
        scratch_tensors = runner.kv_cache.tensors.create_empty_copy()

    @torch.inference_mode()
    def enable_fused_runner() -> None:
        try:
            from ata_integrations.engine.fused_runner import FusedRunner

            check_fused_kernels(runner, scratch_tensors)
            capture_step = CUDAGraphRecorder(runner.device).capture_step
            kv_tensors = runner.kv_cache.tensors
            runner.fused_runner = FusedRunner(
                runner.model, kv_tensors, runner.windows, capture_step
            )
        except Exception as error:
            logger.warning("Running without the fused CUDA kernels: %r", error)

    # Not a daemon: a thread that is inside CUDA when the interpreter exits aborts the process.
    runner.compile_thread = Thread(target=enable_fused_runner, name="ata-compile", daemon=False)
    runner.compile_thread.start()


def check_fused_kernels(runner: ModelRunner, kv_tensors: KVTensors) -> None:
    """Install the fused layers, and compare a steered sequence's logits with the dense ones."""
    from ata_integrations.engine.cuda_layer import CUDALayer
    from ata_integrations.engine.fused_runner import FusedRunner

    model, device, length = runner.model, runner.device, sum(_STEP_TOKEN_COUNTS)
    random, config = np.random.default_rng(0), model.config.get_text_config()
    vocab_size = min(model.get_input_embeddings().num_embeddings, 2000)
    sequence = Sequence(random.integers(vocab_size // 8, vocab_size, length).tolist())
    sequence.block_table = 1 + random.permutation(length).astype(np.int32)
    head_shape = (config.num_hidden_layers, config.num_attention_heads)
    sequence.steerer.strengths = strengths = 2 * random.random(head_shape, np.float32)

    context = DenseContext(runner.windows, _BIASES, torch.tensor(strengths, device=device))
    token_ids, positions = torch.tensor([sequence.token_ids, range(length)], device=device)
    expected = run_model(model, token_ids, positions, context, 0).float()

    install_fused_layers(model, CUDALayer)
    fused_runner, logits, start = FusedRunner(model, kv_tensors, runner.windows), [], 0
    for token_count in _STEP_TOKEN_COUNTS:
        step = range(start, start := start + token_count)
        step_ids = sequence.token_ids[step.start : step.stop]
        batch = [ScheduledTokens(sequence, step, step_ids, 0, token_count, _BIASES)]
        assign_rows(batch)
        logits.append(fused_runner.run_batch(batch)[0])
    for actual, reference in zip(logits, expected.split(_STEP_TOKEN_COUNTS), strict=True):
        check_logits(actual, reference, model.dtype)
