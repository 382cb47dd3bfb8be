import numpy as np
import pytest
import torch
from transformers import GenerationConfig

from ata_integrations.engine.sampler import Sampler, SamplingRequest, sample_tokens
from ata_integrations.errors import GenerationError
from ata_integrations.protocol.request import Sampling
from tests.engine.dispatch import OperationRecorder

SETTINGS = [
    {},
    {"temperature": 0.7, "seed": 1},
    {"temperature": 0.7, "seed": 2},
    {"temperature": 1.3, "top_p": 0.6, "seed": 3},
    {"temperature": 1.0, "top_k": 0, "repetition_penalty": 2.0, "seed": 4},
]


def create_requests(get_allowed_mask=None):
    samplers = [Sampler(Sampling(**s), GenerationConfig(), 0, get_allowed_mask) for s in SETTINGS]
    return [SamplingRequest(row, sampler, [1, 2, 3]) for row, sampler in enumerate(samplers)]


@pytest.fixture
def logits():
    return torch.randn(len(SETTINGS), 300, generator=torch.Generator().manual_seed(0))


def test_batched_tokens_match_unbatched(logits):
    expected = [sample_tokens(logits.clone(), [request])[0] for request in create_requests()]
    assert sample_tokens(logits, create_requests()) == expected


def test_grammar_mask_applies_without_host_synchronization(logits):
    requests = create_requests(lambda: np.arange(300) % 100 == 7)
    with OperationRecorder() as recorder:
        token_ids = sample_tokens(logits, requests)
    assert set(token_ids) <= {7, 107, 207}
    assert not recorder.synchronizing_operations


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_non_finite_logit_fails_only_its_row(logits, value):
    expected = sample_tokens(logits.clone(), create_requests())
    logits[1, 5] = value
    results = sample_tokens(logits, create_requests())
    assert isinstance(results.pop(1), GenerationError)
    assert results == expected[:1] + expected[2:]


def test_unseeded_samples_follow_top_k_distribution():
    torch.manual_seed(0)
    logits = torch.tensor([0.1, 0.5, 0.05, 0.25, 0.1]).log().repeat(3000, 1)
    sampler = Sampler(Sampling(temperature=1, top_k=2), GenerationConfig())
    token_ids = sample_tokens(logits, [SamplingRequest(row, sampler, []) for row in range(3000)])
    frequencies = np.bincount(token_ids, minlength=5) / 3000
    np.testing.assert_allclose(frequencies, [0, 2 / 3, 0, 1 / 3, 0], atol=0.03)


def test_top_k_keeps_tokens_tied_with_kth():
    logits = torch.tensor([1.0, 2.0, 1.0, 0.5, 0.0]).repeat(200, 1)
    samplers = [
        Sampler(Sampling(temperature=1, top_k=2, seed=n), GenerationConfig()) for n in range(200)
    ]
    requests = [SamplingRequest(row, sampler, []) for row, sampler in enumerate(samplers)]
    assert set(sample_tokens(logits, requests)) == {0, 1, 2}


def test_penalties_count_only_generated_tokens():
    settings = Sampling(presence_penalty=0.5, frequency_penalty=0.25, logit_bias={2: 1, 3: -3})
    sampler, logits = Sampler(settings, GenerationConfig()), torch.zeros(2, 5)
    sample_tokens(logits.clone(), [SamplingRequest(1, sampler, [0])])
    sample_tokens(logits.clone(), [SamplingRequest(1, sampler, [0, 1])])
    assert sample_tokens(logits, [SamplingRequest(1, sampler, [0, 1, 1, 2])]) == [2]
    assert logits.tolist() == [[0] * 5, [0, -1, 0.25, -3, 0]]


@pytest.mark.parametrize(("window", "expected"), [(None, [2, 2, 2]), (2, [4, 2, 2]), (0, [4] * 3)])
def test_repetition_penalty_covers_window(window, expected):
    sampler = Sampler(Sampling(repetition_penalty=2, repetition_window=window), GenerationConfig())
    logits = torch.full((1, 3), 4.0)
    sample_tokens(logits, [SamplingRequest(0, sampler, [0, 1, 2])])
    assert logits[0].tolist() == expected


def test_min_p_removes_improbable_tokens():
    logits = torch.tensor([0.5, 0.3, 0.1, 0.1]).log().repeat(200, 1)
    sampler = Sampler(Sampling(temperature=1, min_p=0.5), GenerationConfig())
    requests = [SamplingRequest(row, sampler, []) for row in range(200)]
    assert set(sample_tokens(logits, requests)) == {0, 1}


def test_logprobs_precede_bias_and_need_no_synchronization_per_sequence(logits):
    expected = logits.log_softmax(-1)
    samplers = [
        Sampler(Sampling(logprobs=True, top_logprobs=row, logit_bias={7: 100}), GenerationConfig())
        for row in range(len(logits))
    ]
    requests = [SamplingRequest(row, sampler, [1]) for row, sampler in enumerate(samplers)]
    with OperationRecorder() as recorder:
        assert set(sample_tokens(logits, requests)) == {7}
    assert not recorder.synchronizing_operations
    for row, sampler in enumerate(samplers):
        values, token_ids = expected[row].topk(row)
        top_logprobs = list(zip(token_ids.tolist(), values.tolist(), strict=True))
        assert sampler.logprobs == (expected[row, 7].item(), top_logprobs)


@pytest.mark.parametrize("penalty", [1e-309, 1e300, float("nan")])
def test_repetition_penalty_that_overflows_logits_is_rejected(penalty):
    with pytest.raises(ValueError, match="repetition_penalty"):
        Sampling(repetition_penalty=penalty)
