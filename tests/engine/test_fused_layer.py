"""The fused decoder layer on the CPU."""

import pytest
import torch

from ata_integrations import LocalModel
from ata_integrations.engine import fused_layer
from ata_integrations.engine.attention.dense import DenseContext
from ata_integrations.engine.forward import run_model
from ata_integrations.engine.sequence import Sequence
from ata_integrations.steering.steerer import SpanBias
from tests.engine.dispatch import OperationRecorder
from tests.engine.fused_models import count_fused_layers, create_family_model
from tests.prompts import compute_logits
from tests.tiny import make_model, make_tokenizer

TOKEN_IDS = list(range(3, 40))


@pytest.fixture(params=["loaded", "packed"])
def create_llm(request, tmp_path):
    def create_llm(model):
        if request.param == "loaded":
            return LocalModel(model=model, tokenizer=make_tokenizer())
        model.save_pretrained(tmp_path)
        return LocalModel(model=tmp_path, tokenizer=make_tokenizer(), dtype="float32", device="cpu")

    return create_llm


def assert_stock_logits(llm, model):
    expected = model(torch.tensor([TOKEN_IDS])).logits[0, 29:].detach()
    actual = compute_logits(llm.engine, TOKEN_IDS, 30)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", fused_layer.FUSED_FAMILIES)
def test_logits_match_stock_model(family, create_llm):
    llm = create_llm(model := create_family_model(family))
    assert count_fused_layers(llm) == 2
    assert_stock_logits(llm, model)


def test_strength_gradients_match_stock_layers(create_llm):
    def compute_gradient():
        strengths = torch.ones(2, 4, requires_grad=True)
        biases = [SpanBias(range(20, 37), range(5, 15), head_scale=1.0)]
        context = DenseContext(runner.windows, biases, strengths)
        logits = run_model(runner.model, torch.tensor(TOKEN_IDS), torch.arange(37), context, 1)
        return torch.autograd.grad(logits[0, 5], strengths)[0]

    runner = create_llm(create_family_model("qwen2")).engine.loaded_model.runner
    actual = compute_gradient()
    assert fused_layer.remove_fused_layers(runner.model) == 2
    assert actual.all()
    torch.testing.assert_close(actual, compute_gradient(), atol=1e-4, rtol=1e-4)


def test_layer_that_fails_self_test_is_removed(create_llm, monkeypatch, caplog):
    monkeypatch.setattr(fused_layer.FusedLayer, "_add_projection", lambda _, states, *__: states)
    llm = create_llm(model := make_model())
    assert count_fused_layers(llm) == 0
    assert "Running without the fused layers" in caplog.text
    assert_stock_logits(llm, model)


@torch.inference_mode()
def test_decode_step_needs_30_percent_fewer_operations_than_stock_layers():
    def count_operations():
        with OperationRecorder() as recorder:
            runner.compute_logits([sequence.schedule_tokens(1, [])])
        return recorder.operation_count

    llm = LocalModel(model=make_model(num_hidden_layers=12), tokenizer=make_tokenizer())
    runner = llm.engine.loaded_model.runner
    sequence = Sequence([5], block_table=runner.kv_cache.allocate_slots(1))
    fused_count = count_operations()
    fused_layer.remove_fused_layers(runner.model)
    assert fused_count < 0.7 * count_operations()
