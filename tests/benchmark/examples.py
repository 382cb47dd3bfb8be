"""Inputs that the benchmark's tests share."""

from ata_integrations.benchmark.results import Timing
from ata_integrations.benchmark.setup import Setup
from ata_integrations.benchmark.tasks import PromptGenerator, Task, create_message
from ata_integrations.benchmark.workloads import WORKLOADS

SETUP = Setup("random-tiny", "float32", "cpu", "float32")
HELLO = Task([[create_message("Hello there.")]], 200)
BATCH = Task([*HELLO.chats, [create_message("A rather longer greeting.")]], 5)


def build_tasks(row, repeat_count=1):
    prompts = PromptGenerator(repeat_count, None, SETUP.load_tokenizer(), includes_structure=True)
    return WORKLOADS[row].build_tasks(prompts)


def create_timing(contestant, task, seconds, row="four", measure="total time", **fields):
    fields = {"setup": "m", "limit": 20, "tokens": 100, "first": 1} | fields
    key = {"row": row, "measure": measure, "task": str(task), "contestant": contestant}
    return Timing(seconds=seconds, **key, **fields)


def assert_counts_tokens_and_truncation(measure_task, name):
    complete = measure_task(name, HELLO)
    truncated = measure_task(name, Task(HELLO.chats, 9))
    assert (complete.tokens, complete.cut, truncated.tokens, truncated.cut) == (96, False, 9, True)
    assert "batch" in name or 0 < complete.first < complete.seconds
    if name in WORKLOADS["mixed"].contestants:
        assert measure_task(name, BATCH).tokens == 10
