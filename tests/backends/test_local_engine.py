"""Adapters, training, default token limits and stored profiles in the engine."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

from ata_integrations import LocalModel, Steering
from ata_integrations.errors import ProfileError
from tests.backends.models import (
    MESSAGES,
    create_llm,
    create_lora_config,
    generate_reference_text,
    generate_text,
    merge_low_rank_update,
)
from tests.prompts import PARALLEL, generate_answer
from tests.tiny import make_model, make_profile


@pytest.fixture(autouse=True)
def _isolate_profile_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("ATA_HOME", str(tmp_path))


def test_peft_adapter_is_applied_from_memory_or_directory(tiny_model_directory, tmp_path):
    base_text, config = generate_reference_text(make_model()), create_lora_config()
    model = get_peft_model(make_model(), config).eval()
    expected, llm = generate_reference_text(model), create_llm(model)
    assert generate_text(llm) == expected != base_text
    config.base_model_name_or_path = tiny_model_directory
    model.save_pretrained(tmp_path)
    assert generate_text(LocalModel(model=tmp_path, dtype="float32")) == expected
    model.add_adapter("identity", LoraConfig(target_modules=["q_proj"]))
    model.set_adapter("identity")
    assert generate_text(llm) == base_text


@pytest.mark.parametrize("fused", [False, True])
def test_training_invalidates_prefix_cache_and_profile(fused):
    model, token_ids = make_model(), torch.tensor([[5, 6, 7]])
    llm = create_llm(model)
    llm.engine.profile = make_profile(llm.engine)
    original_text = generate_text(llm)
    model(token_ids, labels=token_ids).loss.backward()
    torch.optim.AdamW(model.parameters(), lr=0.05, fused=fused).step()
    model.zero_grad()
    assert generate_text(llm) == generate_reference_text(model) != original_text
    assert llm.engine.profile is None


def test_max_new_tokens_of_generation_config_is_default_limit():
    model = make_model()
    model.generation_config.update(max_new_tokens=5, min_new_tokens=5, suppress_tokens=[2])
    llm = create_llm(model)
    answer = llm.submit(MESSAGES).result()
    assert (answer.output_tokens, answer.finish_reason) == (5, "length")
    assert llm.submit(MESSAGES, max_tokens=9).result().output_tokens == 9


@pytest.mark.parametrize("setting", ["max_length", "max_time"])
def test_unapplied_length_limit_is_logged_at_load(caplog, setting):
    model = make_model()
    model.generation_config.update(**{setting: 60})
    _ = create_llm(model).engine
    assert f"does not apply {setting} of" in caplog.text


def test_profile_is_rejected_for_edited_weights():
    base_llm, edited_llm = create_llm(make_model()), create_llm(merge_low_rank_update(make_model()))
    (profile := make_profile(base_llm.engine)).save()
    assert base_llm.engine.profile == profile and edited_llm.engine.profile is None
    with pytest.raises(ProfileError, match="other weights"):
        generate_answer(edited_llm, PARALLEL, steering=Steering(mode="sequential", profile=profile))


@pytest.mark.parametrize("mode", ["off", "auto", "concurrent", "sequential", "paper"])
def test_truncated_profile_fails_only_modes_that_require_it(mode):
    llm = create_llm(make_model())
    expected = (
        None
        if mode in ("sequential", "paper")
        else generate_answer(llm, PARALLEL, steering=mode).text
    )
    path = make_profile(llm.engine).save()
    path.write_bytes(path.read_bytes()[:50])
    if expected is None:
        with pytest.raises(ProfileError, match=path.name):
            generate_answer(llm, PARALLEL, steering=mode)
    else:
        answer = generate_answer(llm, PARALLEL, steering=mode)
        assert answer.text == expected
        assert mode == "off" or any("unreadable" in note for note in answer.report["notes"])
