"""Checkpoints in a vision wrapper, in a quantized format, and at a hub revision."""

import json
from unittest.mock import Mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMultimodalLM

from ata_integrations import LocalModel
from ata_integrations.errors import ModelError
from tests.backends.models import create_llm, generate_reference_text, generate_text
from tests.engine.family_configs import make_family_model
from tests.tiny import CHATML, make_model, make_tokenizer

VISION_SIZES = {"hidden_size": 16, "intermediate_size": 8}


def assert_engine_matches_generate(source, reference_model):
    llm = create_llm(source, dtype="float32", device="cpu")
    assert generate_text(llm) == generate_reference_text(reference_model)
    assert llm.engine.loaded_model.fallback_reason is None


@pytest.mark.parametrize(
    ("wrapper", "family", "vision_config"),
    [
        ("mistral3", "mistral", {"num_hidden_layers": 1, "num_attention_heads": 2}),
        ("qwen3_5", "qwen3_5_text", {"depth": 1, "num_heads": 2, "out_hidden_size": 64}),
    ],
)
def test_text_model_in_vision_wrapper_matches_generate(wrapper, family, vision_config, tmp_path):
    text_config = make_family_model(family).config.to_dict()
    config = AutoConfig.for_model(
        wrapper,
        text_config=text_config,
        vision_config=VISION_SIZES | vision_config,
        image_token_id=300,
    )
    model = AutoModelForMultimodalLM.from_config(config).eval()
    model.save_pretrained(tmp_path)
    assert_engine_matches_generate(tmp_path, model)
    assert generate_text(create_llm(model)) == generate_reference_text(model)


def test_fp8_checkpoint_matches_generate(tmp_path):
    make_model().save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        weights[f"{name}_scale_inv"] = torch.full([size // 32 for size in weights[name].shape], 0.5)
        weights[name] = (2 * weights[name]).to(torch.float8_e4m3fn)
    save_file(weights, tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    reference = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert_engine_matches_generate(tmp_path, reference)


def test_4_bit_checkpoint_matches_generate(tiny_model_directory, tmp_path):
    pytest.importorskip("bitsandbytes")
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = AutoModelForCausalLM.from_pretrained(
        tiny_model_directory, quantization_config=config, device_map="cpu"
    )
    model.save_pretrained(tmp_path)
    assert_engine_matches_generate(tmp_path, model)
    assert generate_text(create_llm(model)) == generate_reference_text(model)


def write_gguf_file(path, gguf):
    """Write the tiny Qwen2 with Q8_0 matrices and its tokenizer."""
    model, writer = make_model("qwen2"), gguf.GGUFWriter(path, "qwen2")
    for name, value in {
        "block_count": 2,
        "context_length": 4096,
        "embedding_length": 64,
        "feed_forward_length": 96,
        "head_count": 4,
        "head_count_kv": 2,
        "vocab_size": 259,
        "tokenizer_model": "gpt2",
        "token_list": make_tokenizer().convert_ids_to_tokens(range(259)),
        "token_types": [gguf.TokenType.CONTROL] * 3 + [gguf.TokenType.NORMAL] * 256,
        "token_scores": [0.0] * 259,
        "eos_token_id": 2,
        "chat_template": CHATML,
    }.items():
        getattr(writer, f"add_{name}")(value)
    names, q8 = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2, 2), gguf.GGMLQuantizationType.Q8_0
    for name, weight in model.state_dict().items():
        name = names.get_name(name, (".weight", ".bias"))
        if weight.dim() == 2:
            writer.add_tensor(name, gguf.quantize(weight.numpy(), q8), raw_dtype=q8)
        else:
            writer.add_tensor(name, weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_gguf_file_matches_generate(tmp_path):
    write_gguf_file(tmp_path / "tiny.gguf", pytest.importorskip("gguf"))
    reference = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file="tiny.gguf")
    llm = LocalModel(model=tmp_path / "tiny.gguf", dtype="float32", device="cpu")
    assert generate_text(llm) == generate_reference_text(reference)


def test_revision_applies_to_model_and_its_tokenizer(tiny_model_directory, monkeypatch):
    loaders = {}
    for auto_class in (AutoModelForCausalLM, transformers.AutoTokenizer):
        loaders[auto_class] = Mock(wraps=auto_class.from_pretrained)
        monkeypatch.setattr(auto_class, "from_pretrained", loaders[auto_class])
    first, second = (LocalModel(model=tiny_model_directory, revision=name) for name in ("v1", "v2"))
    assert first.engine is not second.engine
    for loader in loaders.values():
        assert [call.kwargs["revision"] for call in loader.call_args_list] == ["v1", "v2"]
    with pytest.raises(ModelError, match="revision='v1'"):
        _ = create_llm(make_model(), revision="v1").engine
