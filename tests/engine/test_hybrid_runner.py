"""Recurrent states are shared, reused and freed, and the attention layers are steered."""

import pytest
import torch

from ata_integrations.calibration import calibrate_model
from ata_integrations.engine.scheduler import SchedulerConfig
from ata_integrations.steering.steerer import SpanBias, Steerer
from tests.backends.models import create_llm, generate_reference_text, generate_text
from tests.engine.family_configs import make_family_model
from tests.prompts import (
    CHAIN,
    compute_logits,
    create_forced_sequence,
    generate_answer,
    run_sequences,
)

TOKEN_IDS = torch.randint(3, 259, (90,), generator=torch.Generator().manual_seed(1)).tolist()


@pytest.fixture
def model():
    return make_family_model("qwen3_5_text")


@pytest.fixture
def llm(model):
    return create_llm(model)


@pytest.fixture
def token_counts(llm):
    """The number of tokens in each forward pass."""
    counts, embeddings = [], llm.engine.loaded_model.runner.model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0].numel()))
    return counts


@torch.no_grad()
def assert_stock_logits(model, token_ids, logits):
    expected = model(torch.tensor([token_ids])).logits[0, -len(logits) :]
    torch.testing.assert_close(torch.stack(list(logits)), expected, atol=5e-5, rtol=1e-4)


def test_sequences_fork_state_of_shared_prefix(llm, model, token_counts):
    forks = [TOKEN_IDS[:50] + TOKEN_IDS[start : start + 9] for start in (50, 60, 70)]
    sequences, logits = zip(*(create_forced_sequence(ids, 55) for ids in forks), strict=True)
    run_sequences(llm.engine, list(sequences))
    assert sum(token_counts) == 50 + 3 * 9
    for token_ids, sequence_logits in zip(forks, logits, strict=True):
        assert_stock_logits(model, token_ids, sequence_logits)


def test_each_sequence_of_a_group_continues_from_its_own_cached_state(llm, model, token_counts):
    forks = [TOKEN_IDS[:20] + TOKEN_IDS[start : start + 19] for start in (40, 60)]
    run_sequences(llm.engine, [create_forced_sequence(ids[:30], 30)[0] for ids in forks])
    token_counts.clear()
    sequences, logits = zip(*(create_forced_sequence(ids, 35) for ids in forks), strict=True)
    run_sequences(llm.engine, list(sequences))
    assert sum(token_counts) == 2 * 9
    for token_ids, sequence_logits in zip(forks, logits, strict=True):
        assert_stock_logits(model, token_ids, sequence_logits)


@pytest.mark.parametrize(("common_count", "reused_count"), [(60, 60), (55, 49), (45, 40), (30, 0)])
def test_cached_prefix_is_reused_up_to_stored_state(
    llm, model, token_counts, common_count, reused_count
):
    llm.engine.scheduler.config = SchedulerConfig(20, 20, 1)
    compute_logits(llm.engine, TOKEN_IDS[:60], 50)
    token_counts.clear()
    token_ids = TOKEN_IDS[:common_count] + TOKEN_IDS[70:]
    logits = compute_logits(llm.engine, token_ids, len(token_ids) - 2)
    assert sum(token_counts) == len(token_ids) - reused_count
    assert_stock_logits(model, token_ids, logits)


def test_idle_states_are_evicted(llm, monkeypatch):
    monkeypatch.setattr("ata_integrations.engine.recurrent_states.MAX_CACHED_STATE_COUNT", 3)
    for start in range(5):
        compute_logits(llm.engine, TOKEN_IDS[start : start + 20], 10)
    assert len(llm.engine.loaded_model.runner.kv_cache.states) == 3


def test_preempted_request_matches_generate(llm, model, monkeypatch):
    monkeypatch.setattr("ata_integrations.engine.sequence_group.ADMISSION_HEADROOM", 0)
    kv_cache = llm.engine.loaded_model.runner.kv_cache
    kv_cache.max_bytes = 80 * kv_cache.tensors.slot_bytes
    settings = {"max_tokens": 25, "logit_bias": {2: -100}}
    expected = [llm.submit(prompt, **settings).result().text for prompt in "abc"]
    streams = [llm.submit(prompt, **settings) for prompt in "abc"]
    assert [stream.result().text for stream in streams] == expected


def test_failed_step_does_not_corrupt_state(llm, model):
    runner_model, step_count = llm.engine.loaded_model.runner.model, 0

    def fail_once_in_batch(_, inputs):
        nonlocal step_count
        step_count += inputs[0].shape[1] == 2
        if step_count == 3:
            step_count += 1
            raise RuntimeError("out of memory")

    runner_model.lm_head.register_forward_pre_hook(fail_once_in_batch)
    with llm.submit("Other", max_tokens=2000, logit_bias={2: -100}):
        assert generate_text(llm) == generate_reference_text(model)
    assert step_count > 3


def test_calibration_scores_only_attention_heads(llm, monkeypatch):
    monkeypatch.setattr("ata_integrations.calibration.MAX_TOKENS_PER_SUBTASK", 2)
    monkeypatch.setattr("ata_integrations.calibration.ranking.MIN_ACTIVE_SHARE", 0.01)
    monkeypatch.setattr("ata_integrations.calibration.ranking.MIN_ACTIVE_RATIO", 0)
    profile = calibrate_model(llm.engine, learn=True, prompt_count=1)
    assert {head.layer for head in profile.heads if head.score} == {1}
    answer = generate_answer(llm, CHAIN, steering={"mode": "paper", "profile": profile})
    assert answer.report["mode"] == "paper"


@torch.no_grad()
def test_span_bias_matches_stock_attention_mask(llm, model):
    steerer, mask = Steerer(), torch.full((60, 60), -torch.inf).triu(1)
    steerer.first_steered_position = 30
    steerer.get_span_biases = lambda _: [SpanBias(range(30, 60), range(5, 25), all_heads=4.0)]
    mask[30:, 5:25] = -4
    masks = {"full_attention": mask[None, None], "linear_attention": None}
    expected = model(torch.tensor([TOKEN_IDS[:60]]), attention_mask=masks).logits[0, 39:]
    actual = compute_logits(llm.engine, TOKEN_IDS[:60], 40, steerer)
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)
