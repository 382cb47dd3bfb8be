"""Prefix reuse, and preemption of requests that each fit the KV cache but outgrow it together."""

import numpy as np
import pytest
import torch

from ata_integrations.engine.scheduler import SchedulerConfig
from ata_integrations.engine.sequence_group import SequenceGroup
from ata_integrations.errors import BusyError
from ata_integrations.evaluation.steerers import SparseAttention
from ata_integrations.protocol.stream import Channel, Stream
from ata_integrations.steering.sequential import SequentialConfig, SequentialSteerer
from ata_integrations.steering.steerer import TokenLayout
from tests.engine.test_scheduler import create_model, record_token_counts, wait_until_idle
from tests.prompts import PARALLEL, create_forced_sequence, run_sequences

SLOT_COUNT, PROMPT_LENGTH, LENGTH = 400, 40, 260
MAX_GROUP_LENGTH = 300


def create_token_ids(seed):
    return [5] * 8 + np.random.default_rng(seed).integers(3, 259, LENGTH - 8).tolist()


def create_layout(token_ids):
    spans = {0: range(10, 20), 1: range(20, 30), 2: range(30, 36)}
    return TokenLayout(PARALLEL, spans, token_ids[:PROMPT_LENGTH], (2, 4))


class RecordingSteerer(SequentialSteerer):
    """Masks an arm, and records the output queries that it observes."""

    def __init__(self, token_ids, strengths=None):
        super().__init__(create_layout(token_ids), SequentialConfig([0, 2], [1], 8.0, strengths))
        self.queries = []

    def get_observed_heads(self):
        return ((1, 0),)

    def observe_attention(self, scores):
        self.queries += [query for query in scores.queries if query >= PROMPT_LENGTH]


def create_plain_group(seed):
    return [create_forced_sequence(create_token_ids(seed), PROMPT_LENGTH)]


def create_masked_group(seed, strengths=None):
    token_ids = create_token_ids(seed)
    return [
        create_forced_sequence(token_ids, PROMPT_LENGTH, RecordingSteerer(token_ids, strengths))
    ]


def create_steered_group(seed):
    return create_masked_group(seed, np.full((2, 4), 4, np.float32))


def create_isolated_group(seed):
    """Three sequences, of which one has finished by the time that the cache is full."""
    first, second, third = (create_token_ids(seed + offset) for offset in (10, 20, 30))
    return [
        create_forced_sequence(first[:21], 20),
        create_forced_sequence(second[:150], 20),
        create_forced_sequence(third[:150], PROMPT_LENGTH, RecordingSteerer(third)),
    ]


def run_groups(llm, groups):
    """Return each group's error, if any, when all arrive before the first step."""
    scheduler, channels = llm.engine.scheduler, [Channel() for _ in groups]
    streams, errors = [Stream(channel) for channel in channels], []
    with scheduler._condition:
        for group, channel in zip(groups, channels, strict=True):
            scheduler.submit((sequences for sequences in [[s for s, _ in group]]), channel)
    for stream in streams:
        try:
            errors.append(list(stream) or None)
        except BusyError as error:
            errors.append(error)
    return errors


@pytest.mark.parametrize(
    "group_factories",
    [
        (create_plain_group, create_plain_group),
        (create_plain_group, create_masked_group),
        (create_plain_group, create_isolated_group),
        (create_masked_group, create_steered_group),
    ],
)
def test_preempted_group_logits_match_unbatched_run(group_factories):
    llm, reference = create_model(slots=SLOT_COUNT + 50), create_model()
    llm.engine.scheduler.config = SchedulerConfig(32, 16, 1)
    groups = [create_group(seed) for seed, create_group in enumerate(group_factories)]
    token_counts, reference_counts = record_token_counts(llm), record_token_counts(reference)
    assert run_groups(llm, groups) == [None, None]
    for seed, (create_group, group) in enumerate(zip(group_factories, groups, strict=True)):
        reference_group = create_group(seed)
        run_sequences(reference.engine, [sequence for sequence, _ in reference_group])
        for (sequence, actual), (unbatched, expected) in zip(group, reference_group, strict=True):
            torch.testing.assert_close(
                torch.stack(actual), torch.stack(expected), atol=1e-3, rtol=0
            )
            assert vars(sequence.steerer).get("queries") == vars(unbatched.steerer).get("queries")
    assert 100 < sum(token_counts) - sum(reference_counts) < MAX_GROUP_LENGTH  # One more prefill.


def test_recomputed_group_caches_only_unsteered_prefix():
    llm = create_model(slots=SLOT_COUNT)
    assert run_groups(llm, [create_plain_group(0), create_masked_group(1)]) == [None, None]
    assert len(llm.engine.loaded_model.runner.kv_cache.find_prefix(create_token_ids(1))) == 20


def test_preempted_sampled_requests_match_unpreempted_answers():
    def submit_request(llm, seed):
        return llm.submit(f"Hi {seed}", max_tokens=250, steering="off", temperature=0.8, seed=seed)

    llm, reference = create_model(slots=700), create_model()
    with llm.engine.scheduler._condition:
        streams = [submit_request(llm, seed) for seed in range(5)]
    answers = [stream.result() for stream in streams]
    assert answers == [s.result() for s in [submit_request(reference, seed) for seed in range(5)]]
    wait_until_idle(llm)
    assert not llm.engine.loaded_model.runner.kv_cache.used_slot_count


def test_newest_group_fails_if_none_is_recomputable():
    groups = [create_steered_group(0), create_steered_group(1)]
    first_error, second_error = run_groups(create_model(slots=SLOT_COUNT), groups)
    assert first_error is None
    assert isinstance(second_error, BusyError)


def test_group_with_varying_biases_is_not_recomputable():
    token_ids = create_token_ids(0)
    steerer = SparseAttention(create_layout(token_ids))
    sequence, _ = create_forced_sequence(token_ids, PROMPT_LENGTH, steerer)
    assert not SequenceGroup([sequence], None).is_recomputable


def test_each_sequence_of_a_group_reuses_its_own_cached_prefix():
    llm = create_model()
    llm.engine.scheduler.config = SchedulerConfig(512, 512, 1)
    token_counts, forks, runs = record_token_counts(llm), list(map(create_token_ids, (1, 2))), []
    for _ in range(2):
        token_counts.clear()
        sequences, logits = zip(*(create_forced_sequence(i[:50], 50) for i in forks), strict=True)
        run_sequences(llm.engine, list(sequences))
        runs.append((sum(token_counts), logits))
    assert [token_count for token_count, _ in runs] == [8 + 2 * 42, 2]
    torch.testing.assert_close(runs[1][1], runs[0][1])
    assert llm.engine.scheduler.runner.kv_cache.used_slot_count == 0
