"""The fused path on the CPU: Triton interprets the kernels, and a call stands in for a graph."""

from collections import defaultdict
from contextlib import contextmanager
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from ata_integrations import LocalModel
from ata_integrations.benchmark.random_models import create_random_model
from ata_integrations.engine import cuda_graphs, fused_self_test, kv_tensors
from ata_integrations.engine.kv_cache import KVCache
from ata_integrations.engine.model_runner import ModelRunner
from ata_integrations.engine.sequence import Sequence
from ata_integrations.errors import GenerationError
from ata_integrations.steering.steerer import SpanBias
from tests.engine.dispatch import OperationRecorder
from tests.engine.fused_models import count_fused_layers, create_family_model
from tests.prompts import BRANCH, CHAIN, PARALLEL, compute_logits
from tests.tiny import make_model, make_profile, make_tokenizer

pytest.importorskip("triton")
if torch.cuda.is_available():
    pytest.skip("tests/cuda runs the compiled kernels instead", allow_module_level=True)

from ata_integrations.engine import fused_layer
from ata_integrations.engine.cuda_layer import CUDALayer
from ata_integrations.engine.fused_runner import FusedRunner
from ata_integrations.engine.kernels import attention, linear

MODES = [(PARALLEL, "concurrent"), (BRANCH, "auto"), (CHAIN, "sequential"), (PARALLEL, "paper")]
TOKEN_IDS = list(range(3, 16))
ONE_KV_HEAD = {"num_attention_heads": 2, "num_key_value_heads": 1}
"""The interpreter is slow, and runs one program for each head."""


def create_llm(model=None):
    model = model or make_model("mistral", sliding_window=64, **ONE_KV_HEAD)
    llm = LocalModel(model=model, tokenizer=make_tokenizer())
    llm.engine.profile = make_profile(llm.engine)
    return llm


@torch.inference_mode()
def enable_fused_runner(llm, capture_step=None):
    runner = llm.engine.loaded_model.runner
    runner.kv_cache.tensors = tensors = runner.kv_cache.tensors.create_empty_copy()
    fused_layer.remove_fused_layers(runner.model)
    fused_layer.install_fused_layers(runner.model, CUDALayer)
    runner.fused_runner = FusedRunner(runner.model, tensors, runner.windows, capture_step)
    return llm


def capture_as_call(step):
    step()
    return step


@pytest.mark.parametrize("family", [*fused_layer.FUSED_FAMILIES, "gemma2"])
def test_logits_match_stock_model(family):
    model = create_family_model(family, **ONE_KV_HEAD)
    expected = model(torch.tensor([TOKEN_IDS])).logits[0, -2:].detach()
    llm = enable_fused_runner(create_llm(model))
    assert count_fused_layers(llm) == (0 if family == "gemma2" else 2)
    actual = compute_logits(llm.engine, TOKEN_IDS, len(TOKEN_IDS) - 1)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("customization", ["hook", "bias", "activation", "lora"])
def test_customized_layer_is_not_fused(customization):
    changes = {"bias": {"mlp_bias": True}, "activation": {"hidden_act": "gelu"}}
    model = make_model(**changes.get(customization, {}))
    if customization == "hook":
        for layer in model.model.layers:
            layer.mlp.up_proj.register_forward_hook(lambda _, inputs, output: output * 2)
    if customization == "lora":
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(target_modules=["v_proj"])).eval()
    assert count_fused_layers(enable_fused_runner(create_llm(model))) == 0


@pytest.mark.parametrize("token_count", [1, 17, 65])
@pytest.mark.parametrize("has_bias", [False, True])
@torch.no_grad()
def test_fused_projections_match_linear_layers(token_count, has_bias):
    torch.manual_seed(0)
    inputs = torch.randn(token_count, 512).half()
    layers = tuple(torch.nn.Linear(512, size, has_bias).half() for size in (128, 64, 64))
    for actual, layer in zip(linear.project_qkv(inputs, layers), layers, strict=True):
        torch.testing.assert_close(actual, layer(inputs), atol=2e-3, rtol=2e-3)
    gate, up = (torch.nn.Linear(512, 128, False).half() for _ in range(2))
    expected = torch.nn.functional.silu(gate(inputs)) * up(inputs)
    torch.testing.assert_close(
        linear.project_gated(inputs, gate, up), expected, atol=3e-3, rtol=3e-3
    )


@pytest.mark.slow
def test_padded_steps_match_portable_answers_in_every_mode():
    def generate_answers(llm):
        with llm.engine.scheduler._condition:
            streams = [llm.submit(s.text, structure=s, steering=m, max_tokens=12) for s, m in MODES]
        return [stream.result() for stream in streams]

    llm = enable_fused_runner(create_llm(), capture_as_call)
    assert generate_answers(llm) == generate_answers(create_llm())
    graphs = llm.engine.loaded_model.runner.fused_runner.graphs
    assert 1 < len(graphs) <= 8  # Answers and probes share a few padded shapes.


def test_captured_step_does_not_synchronize_with_host():
    recorder = OperationRecorder()

    def capture_step(step):
        with recorder:
            step()
        return step

    compute_logits(enable_fused_runner(create_llm(), capture_step).engine, TOKEN_IDS[:3], 2)
    assert recorder.peak_bytes and not recorder.synchronizing_operations


def test_graphs_follow_cache_tensors_after_failed_growth(monkeypatch):
    llm = enable_fused_runner(create_llm(make_model()), capture_as_call)
    runner = llm.engine.loaded_model.runner
    expected = llm.submit("Hi", max_tokens=3).result()
    graphs, tensors = dict(runner.fused_runner.graphs), runner.kv_cache.tensors
    old_keys, allocate_values = tensors.keys[0], kv_tensors._allocate_values

    def allocate_first_layer_only(like, capacity):
        if like is tensors.values[1]:
            raise torch.OutOfMemoryError
        return allocate_values(like, capacity)

    monkeypatch.setattr(kv_tensors, "_allocate_values", allocate_first_layer_only)
    with pytest.raises(GenerationError, match="OutOfMemory"):
        llm.submit("x" * 2000).result()
    with torch.inference_mode():
        old_keys.fill_(torch.nan)
    assert tensors.values[0].shape[1] > tensors.capacity == tensors.values[1].shape[1]
    assert llm.submit("Hi", max_tokens=3).result() == expected
    assert graphs and graphs.items() <= runner.fused_runner.graphs.items()


@torch.inference_mode()
def test_8b_prefill_of_32000_tokens_needs_under_2_gib_beyond_weights_and_kv(monkeypatch):
    """Meta tensors give the sizes of all allocations. The kernels allocate nothing."""
    no_op_kernel = defaultdict(lambda: lambda *args, **kwargs: None)
    for name in ("write_cache_kernel", "attention_kernel", "merge_kernel"):
        monkeypatch.setattr(attention, name, no_op_kernel)
    monkeypatch.setattr(linear, "_activation_kernel", no_op_kernel)
    model = create_random_model("random-8b", torch.bfloat16, "meta")
    model.set_attn_implementation("ata")
    fused_layer.install_fused_layers(model, CUDALayer)
    runner, kv = ModelRunner(model, KVCache(2**35)), model.lm_head.weight.new_empty(8, 1, 128)
    for layer_index in range(32):
        runner.kv_cache.tensors.add_layer(layer_index, kv, kv)
    runner.fused_runner = FusedRunner(model, runner.kv_cache.tensors, runner.windows)
    sequence = Sequence([5] * 32_000, block_table=runner.kv_cache.allocate_slots(32_000))
    sequence.steerer.strengths = np.ones((32, 32), np.float32)
    with OperationRecorder() as recorder:
        for sequence.computed_token_count in (0, 32_000 - 4096):
            scheduled = sequence.schedule_tokens(4096, [])
            scheduled.biases = [SpanBias(scheduled.positions, range(100, 900), 1.0, 1.0)]
            runner.compute_logits([scheduled])
    kv_bytes = 32_000 * runner.kv_cache.tensors.slot_bytes
    assert kv_bytes < recorder.peak_bytes < kv_bytes + 2**31


@pytest.mark.parametrize(
    "side_effect",
    [RuntimeError("capture failed"), lambda step: step() or Mock(name="no-op replay")],
)
def test_failed_capture_falls_back_to_eager_steps(side_effect, caplog):
    capture_step = Mock(side_effect=side_effect)
    llm = enable_fused_runner(create_llm(), capture_step)
    assert (
        llm.submit("Hi", max_tokens=3).result() == create_llm().submit("Hi", max_tokens=3).result()
    )
    assert capture_step.call_count == 1
    assert "without CUDA graphs" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("is_correct", [True, False])
def test_fused_runner_is_enabled_only_after_self_test(is_correct, monkeypatch, caplog):
    monkeypatch.setattr(fused_self_test, "CUDAGraphRecorder", Mock())
    if not is_correct:
        monkeypatch.setattr(CUDALayer, "_add_projection", lambda _, states, *__: states)
    runner = create_llm().engine.loaded_model.runner
    fused_layer.remove_fused_layers(runner.model)
    fused_self_test.start_kernel_compilation(runner)
    runner.wait_until_optimized()
    assert (runner.fused_runner is not None) == is_correct
    assert ("logits are off by" in caplog.text) != is_correct


def test_failed_capture_restores_device_and_stream(monkeypatch):
    cuda, current = Mock(), {"device": "cuda:0", "stream": "default"}

    @contextmanager
    def set_current(name, value):
        previous, current[name] = current[name], value
        try:
            yield
        finally:
            current[name] = previous

    def fail_capture():
        assert current == {"device": "cuda:1", "stream": cuda.Stream.return_value}
        assert cuda_graphs._CAPTURE_LOCK.locked()
        raise RuntimeError("capture failed")

    cuda.device = lambda device: set_current("device", device)
    cuda.stream = lambda stream: set_current("stream", stream)
    cuda.CUDAGraph.return_value.capture_end = fail_capture
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="capture failed"):
        patch.setattr(torch, "cuda", cuda)
        patch.setattr(torch, "zeros", Mock())
        for name in ("_cuda_clearCublasWorkspaces", "_cuda_endAllocateToPool"):
            patch.setattr(torch._C, name, Mock(), raising=False)
        cuda_graphs.CUDAGraphRecorder("cuda:1").capture_step(lambda: None)
    assert current == {"device": "cuda:0", "stream": "default"}
    assert not cuda_graphs._CAPTURE_LOCK.locked()
