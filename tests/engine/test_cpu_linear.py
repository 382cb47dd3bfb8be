import pytest
import torch
from torch import nn

from ata_integrations import LocalModel
from ata_integrations.engine import cpu_linear
from tests.prompts import compute_logits
from tests.tiny import make_model, make_tokenizer


@pytest.mark.parametrize("token_count", [1, 5, cpu_linear.MAX_INT8_TOKEN_COUNT + 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_int8", [False, True])
def test_packed_layer_matches_linear_outputs_and_gradients(
    is_int8, dtype, token_count, monkeypatch
):
    monkeypatch.setattr(cpu_linear, "MAX_PACKED_ELEMENT_COUNT", 64 * 20)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 30, dtype=dtype))
    weight, bias = model[0].weight.detach(), model[0].bias.detach()
    if is_int8:
        from torchao.quantization import Int8WeightOnlyConfig, quantize_

        quantize_(model, Int8WeightOnlyConfig())
    cpu_linear.pack_linear_layers(model)
    inputs = torch.randn(1, token_count, 64, dtype=dtype, requires_grad=True)
    outputs = model(inputs)
    outputs.sum().backward()
    tolerance = {"atol": 0.03, "rtol": 0.02} if is_int8 or dtype == torch.bfloat16 else {}
    torch.testing.assert_close(outputs, inputs @ weight.T + bias, **tolerance)
    torch.testing.assert_close(inputs.grad[0, 0], weight.sum(0), **tolerance)


def test_unpacked_float32_weights_disable_draft_tokens():
    llm = LocalModel(model=make_model(), tokenizer=make_tokenizer())
    assert llm.engine.scheduler.config.memory_bound_token_count == 1


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen2", "gpt2", "mixtral"])
def test_packed_bfloat16_model_has_16_bit_kv_and_close_logits(family, tmp_path):
    model, token_ids = make_model(family, initializer_range=0.02), list(range(3, 60))
    model.save_pretrained(tmp_path)
    engine = LocalModel(
        model=tmp_path, tokenizer=make_tokenizer(), dtype="bfloat16", device="cpu"
    ).engine
    expected = model(torch.tensor([token_ids])).logits[0, 39:]
    torch.testing.assert_close(compute_logits(engine, token_ids, 40), expected, atol=0.02, rtol=0)
    assert engine.scheduler.runner.kv_cache.tensors.keys[0].dtype == torch.bfloat16
