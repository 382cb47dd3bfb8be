import pytest
from transformers import MistralConfig

from ata_integrations.benchmark import setup
from ata_integrations.benchmark.setup import Setup

LLAMA_8B = Setup("random-8b", "bfloat16", "cpu", "bfloat16")


def test_weight_bytes_exclude_the_input_embeddings():
    assert LLAMA_8B.compute_weight_bytes() == 2 * (8_030_261_248 - 525_336_576)


def test_kv_bytes_grow_with_the_context_up_to_a_sliding_window():
    assert LLAMA_8B.compute_kv_bytes(LLAMA_8B.load_config(), 60_000) == 60_000 * 128 * 1024
    assert LLAMA_8B.compute_kv_bytes(MistralConfig(sliding_window=4096), 60_000) == 2**29


@pytest.mark.parametrize(
    ("dtype", "is_native", "expected"),
    [("auto", False, "float32"), ("auto", True, "bfloat16"), ("bfloat16", False, "bfloat16")],
)
def test_transformers_peers_use_their_fastest_dtype(monkeypatch, dtype, is_native, expected):
    monkeypatch.setattr(setup, "has_native_bfloat16", lambda: is_native)
    monkeypatch.setattr(setup.model_loader, "resolve_dtype", lambda *_: "bfloat16")
    resolved = Setup.resolve_options("random-tiny", dtype, "cpu")
    assert (resolved.dtype, resolved.transformers_dtype) == ("bfloat16", expected)
    assert ("transformers peers: float32" in resolved.description) == (expected == "float32")
