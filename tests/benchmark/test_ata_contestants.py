from dataclasses import replace

import pytest

from ata_integrations.benchmark.ata_contestants import ATAContestants
from ata_integrations.benchmark.tasks import Task, create_message
from ata_integrations.engine.model_runner import ModelRunner
from ata_integrations.engine.scheduler import Scheduler
from ata_integrations.langchain import ChatATA
from tests.benchmark.examples import (
    HELLO,
    SETUP,
    assert_counts_tokens_and_truncation,
    build_tasks,
)


@pytest.fixture(scope="module")
def contestants():
    return ATAContestants(SETUP)


@pytest.fixture
def events(monkeypatch):
    """The names of the calls that precede and make up a timed call, in order."""
    names = []

    def record_calls(owner, name):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: names.append(name) or method(*a, **k))

    record_calls(ModelRunner, "wait_until_optimized")
    record_calls(Scheduler, "clear_prefix_cache")
    record_calls(ChatATA, "invoke")
    record_calls(ChatATA, "stream")
    return names


@pytest.mark.parametrize("name", ["ChatATA", "ATA"])
def test_counts_tokens_and_truncation(contestants, name):
    assert_counts_tokens_and_truncation(contestants.measure_task, name)


def test_prefix_cache_holds_only_the_previous_turn(contestants, events):
    previous_turn = [create_message("Some notes.", "system"), create_message("Hi")]
    chat = [*previous_turn, create_message("Hello", "assistant"), create_message("And?")]
    contestants.measure_task("ChatATA", Task([chat], 1))
    contestants.measure_task("ChatATA", Task([chat], 1, previous_turn))
    wait, clear = "wait_until_optimized", "clear_prefix_cache"
    assert events == [wait, clear, "stream", wait, wait, clear, "invoke", "stream", wait]


def test_first_call_does_not_wait_for_compilation(events):
    task = replace(HELLO, max_tokens=2, is_first_call=True)
    assert ATAContestants(SETUP, is_first_call=True).measure_task("ChatATA", task).tokens == 2
    assert events == ["stream"]


@pytest.mark.parametrize(("row", "subtask_count"), [("four", 4), ("eight", 8)])
def test_maths_problems_are_answered_concurrently(contestants, row, subtask_count):
    measurement = contestants.measure_task("ChatATA", build_tasks(row)[0])
    assert (measurement.note, measurement.tokens // 96) == ("concurrent", subtask_count)


@pytest.mark.parametrize("mode", ["sequential", "paper", "off"])
def test_steering_modes_run_on_a_random_profile(contestants, mode):
    task = replace(build_tasks("steering")[0], forced_answer=None, max_tokens=8)
    measurement = contestants.measure_task(mode, task)
    assert (measurement.note, measurement.tokens) == (mode, 8)


@pytest.mark.parametrize("name", ["ChatATA", "ATA"])
def test_schema_ends_the_answer_before_the_token_limit(contestants, name):
    measurement = contestants.measure_task(name, build_tasks("schema")[0])
    assert 60 < measurement.tokens < 96
    assert not measurement.cut
