"""Loading models and tokenizers, and resolving their limits."""

import pytest
import torch
from transformers import AutoConfig

from ata_integrations import LocalModel
from ata_integrations.engine import model_loader
from ata_integrations.errors import ModelError
from tests.backends.models import create_llm, generate_reference_text, generate_text
from tests.tiny import make_model


def test_loaded_model_shares_weights_including_offloaded_ones():
    model = make_model()
    model.offloaded = {"weight": torch.ones(3)}
    model_copy = create_llm(torch.compile(model)).engine.loaded_model.runner.model
    assert model_copy.offloaded["weight"] is model.offloaded["weight"]
    assert all(a is b for a, b in zip(model_copy.parameters(), model.parameters(), strict=True))


def test_longrope_window_ends_at_original_length():
    factors = {"short_factor": [1.0] * 8, "long_factor": [2.0] * 8}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    model = make_model("phi3", rope_parameters=rope, original_max_position_embeddings=256)
    assert create_llm(model).engine.context_window == 256


@pytest.mark.parametrize("rope_type", ["yarn", "linear"])
def test_scaled_rope_matches_generate_past_original_length(rope_type):
    rope = {"rope_type": rope_type, "rope_theta": 1e4, "factor": 4.0}
    model = make_model(rope_parameters=rope, max_position_embeddings=32)
    llm = create_llm(model)
    assert generate_text(llm) == generate_reference_text(model)
    assert llm.engine.context_window == 128


ORIGINAL = "original_max_position_embeddings"
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    ("max_positions", "rope", "expected"),
    [
        (32_768, {"type": "yarn", "factor": 4.0}, 131_072),
        (40_960, {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 32_768}, 131_072),
        (131_072, {"rope_type": "yarn", "factor": 32.0, ORIGINAL: 4096}, 131_072),
        (131_072, LLAMA3 | {"factor": 32.0, ORIGINAL: 8192}, 131_072),
        (4096, {"rope_type": "linear", "factor": 4.0}, 16_384),
        (4096, {"rope_type": "dynamic", "factor": 4.0}, 4096),
        (4096, {"rope_type": "default"}, 4096),
    ],
)
def test_context_window_follows_rope_scaling(max_positions, rope, expected):
    config = AutoConfig.for_model(
        "llama", max_position_embeddings=max_positions, rope_parameters=rope
    )
    assert model_loader.get_context_window(config) == expected


@pytest.mark.parametrize(("rope_type", "expected"), [("linear", 4096), ("yarn", 32_768)])
def test_context_window_follows_full_attention_layers(rope_type, expected):
    rope = {
        "full_attention": {"rope_type": rope_type, "factor": 8.0},
        "sliding_attention": {"rope_type": "default"},
    }
    config = AutoConfig.for_model("gemma3_text", max_position_embeddings=4096, rope_parameters=rope)
    assert model_loader.get_context_window(config) == expected


def test_remote_code_is_not_run_by_default(tmp_path):
    (tmp_path / "config.json").write_text(
        '{"model_type": "x", "auto_map": {"AutoConfig": "own.C", "AutoModelForCausalLM": "own.M"}}'
    )
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(ModelError, match="trust_remote_code"):
        _ = LocalModel(model=tmp_path).engine
    assert not (tmp_path / "ran").exists()


def test_load_error_names_missing_model(tmp_path):
    with pytest.raises(ModelError, match=r"Cannot load the model .*missing"):
        LocalModel(model=str(tmp_path / "missing")).submit("Hello")


def test_directory_with_missing_weights_is_rejected(tmp_path):
    make_model().model.save_pretrained(tmp_path)
    with pytest.raises(ModelError, match=r"not a complete language model.*lm_head"):
        _ = create_llm(tmp_path).engine


def test_model_without_tokenizer_is_rejected(tmp_path):
    make_model("qwen2").save_pretrained(tmp_path)
    for model in (tmp_path, make_model()):
        with pytest.raises(ModelError, match="`tokenizer`"):
            _ = LocalModel(model=model).engine


def test_pickled_weights_are_rejected(tmp_path):
    model = make_model()
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(ModelError, match="safetensors"):
        _ = create_llm(tmp_path).engine


def test_kv_cache_budget_respects_cgroup_limit(monkeypatch, tmp_path):
    monkeypatch.delenv("ATA_KV_GB", raising=False)
    monkeypatch.setattr(model_loader, "CGROUP_DIRECTORY", tmp_path)
    (tmp_path / "memory.stat").write_text("anon 1000\nfile 3500\n")
    (tmp_path / "memory.max").write_text("5000\n")
    assert model_loader.get_kv_cache_budget(torch.device("cpu")) == 2000
    (tmp_path / "memory.max").write_text("max\n")
    assert model_loader.get_kv_cache_budget(torch.device("cpu")) > 5000


@pytest.mark.parametrize("setting", ["lots", "0", "-1", "nan"])
def test_invalid_kv_cache_budget_is_rejected(monkeypatch, setting):
    monkeypatch.setenv("ATA_KV_GB", setting)
    with pytest.raises(ModelError, match="ATA_KV_GB must be a positive number"):
        _ = create_llm(make_model()).engine


@pytest.mark.parametrize(
    ("family", "expected"), [("llama", "bfloat16"), ("gpt2", "float32"), ("mixtral", "float32")]
)
def test_auto_dtype_is_bfloat16_only_if_weights_can_be_packed(
    family, expected, tmp_path, monkeypatch
):
    monkeypatch.setattr(model_loader, "has_native_bfloat16", lambda: False)
    monkeypatch.setattr(model_loader, "has_half_weight_kernels", lambda: True)
    make_model(family).config.save_pretrained(tmp_path)
    assert model_loader.resolve_dtype("auto", "cpu", tmp_path) == expected
