"""Creating a head profile."""

import pytest

from ata_integrations import HeadProfile, LocalModel, calibration
from ata_integrations.errors import ProfileError
from tests.prompts import PARALLEL, generate_answer
from tests.tiny import make_model, make_tokenizer


@pytest.fixture
def uncalibrated_llm(tmp_path, monkeypatch):
    monkeypatch.setenv("ATA_HOME", str(tmp_path))
    monkeypatch.setattr(calibration, "MAX_TOKENS_PER_SUBTASK", 4)
    return LocalModel(model=make_model(), tokenizer=make_tokenizer())


def test_uncalibrated_model_supports_only_profile_free_modes(uncalibrated_llm):
    report = generate_answer(uncalibrated_llm, PARALLEL).report
    assert report["mode"] == "concurrent" and "ata calibrate" in report["notes"][0]
    with pytest.raises(ProfileError, match="ata calibrate"):
        generate_answer(uncalibrated_llm, PARALLEL, steering="sequential")


def test_calibration_stores_ranked_and_checked_profile(uncalibrated_llm):
    profile = uncalibrated_llm.calibrate()
    scores = [head.score for head in profile.heads]
    assert len(set(scores)) > 1 and scores == sorted(scores, reverse=True)
    assert profile.check.subtasks > 0 and not profile.helps  # Random weights answer nothing.
    assert profile.format == 2 and profile.magnitudes
    assert HeadProfile.find(uncalibrated_llm.engine.loaded_model.weight_signature) == profile
    assert (
        generate_answer(uncalibrated_llm, PARALLEL, steering="sequential").report["mode"]
        == "sequential"
    )


def test_learning_updates_strengths_but_not_weights(uncalibrated_llm):
    original_text = generate_answer(uncalibrated_llm, PARALLEL, steering="off").text
    strengths = [
        head.strength
        for head in calibration.calibrate_model(
            uncalibrated_llm.engine, learn=True, prompt_count=2
        ).heads
    ]
    assert len(set(strengths)) > 1 and all(0 <= strength <= 9 for strength in strengths)
    assert generate_answer(uncalibrated_llm, PARALLEL, steering="off").text == original_text


@pytest.mark.slow
@pytest.mark.parametrize("size", ["135M", "360M", "1.7B"])
def test_each_smollm2_model_has_shipped_profile(size):
    name = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
    profile = LocalModel(model=name).engine.profile
    assert profile.model == name and profile.check.subtasks
