import pytest

from ata_integrations.benchmark.tasks import encode_chats
from ata_integrations.benchmark.workloads import WORKLOADS
from tests.benchmark.examples import SETUP, build_tasks


@pytest.mark.parametrize("row", list(WORKLOADS)[1:])
def test_repeats_differ_and_more_repeats_only_append_tasks(row):
    two, three = build_tasks(row, 2), build_tasks(row, 3)
    assert two == three[:2]
    assert len({repr(task.chats) for task in three}) == 3


@pytest.mark.parametrize(
    ("row", "request_count", "token_count"),
    [("context-60k", 1, 60_000), ("many", 128, 50), ("many-long", 32, 2000), ("sampled", 32, 50)],
)
def test_prompts_have_the_stated_count_and_length(row, request_count, token_count):
    prompts = encode_chats(SETUP.load_tokenizer(), build_tasks(row)[0].chats)
    assert len(set(map(tuple, prompts))) == request_count
    assert all(token_count < len(prompt) < token_count + 40 for prompt in prompts)
