"""Each model gets a runner that gives stock transformers' logits."""

import pytest
import torch

from ata_integrations.engine.generate_runner import GenerateRunner
from ata_integrations.engine.hybrid_runner import HybridRunner
from ata_integrations.engine.model_runner import ModelRunner
from ata_integrations.engine.scheduler import SchedulerConfig
from ata_integrations.errors import ModelError
from tests.backends.models import create_llm, generate_reference_text, generate_text
from tests.engine import family_configs
from tests.prompts import create_forced_sequence, run_sequences
from tests.tiny import make_model

RUNNER_CLASSES = {
    **dict.fromkeys(family_configs.ATTENTION_FAMILIES, ModelRunner),
    **dict.fromkeys(family_configs.HYBRID_FAMILIES, HybridRunner),
    **dict.fromkeys(family_configs.GENERATE_FAMILIES, GenerateRunner),
}


@pytest.mark.parametrize("family", RUNNER_CLASSES)
def test_batched_logits_match_stock_across_prefill_chunks_and_sliding_window(family):
    model = family_configs.make_family_model(family)
    token_ids = torch.randint(3, 259, (60,), generator=torch.Generator().manual_seed(1)).tolist()
    engine = create_llm(model).engine
    assert type(engine.loaded_model.runner) is RUNNER_CLASSES[family]
    engine.scheduler.config = SchedulerConfig(11, 11, 1)
    with torch.no_grad():
        expected = model(torch.tensor([token_ids])).logits[0, 39:]
    other, _ = create_forced_sequence(token_ids[::-1], 50)
    sequence, logits = create_forced_sequence(token_ids, 40)
    run_sequences(engine, [other, sequence])
    torch.testing.assert_close(torch.stack(logits), expected, atol=5e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "reason"),
    [
        ("bloom", "attention interface"),
        ("stablelm", "do not pass keywords"),
        ("doge", "inputs of its own"),
        ("diffllama", "more than once"),
        ("mamba", "no attention"),
    ],
)
def test_unsupported_checkpoint_runs_on_generate(family, reason, tmp_path, caplog):
    (model := make_model(family)).save_pretrained(tmp_path)
    llm = create_llm(tmp_path, dtype="float32", device="cpu")
    assert generate_text(llm) == generate_reference_text(model)
    assert reason in llm.engine.loaded_model.fallback_reason and reason in caplog.text


def test_model_with_wrong_logits_runs_on_generate(monkeypatch):
    monkeypatch.setattr(
        "ata_integrations.engine.model_runner.get_sliding_windows", lambda _: (2, 2)
    )
    llm = create_llm(model := make_model())
    assert "logits are off by" in llm.engine.loaded_model.fallback_reason
    assert generate_text(llm) == generate_reference_text(model)


def test_bidirectional_model_is_rejected():
    with pytest.raises(ModelError, match="cannot run this bert model: it is not causal"):
        _ = create_llm(make_model("bert")).engine
