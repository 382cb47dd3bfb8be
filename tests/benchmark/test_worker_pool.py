from contextlib import contextmanager
from dataclasses import replace

import pytest

from ata_integrations.benchmark import worker_pool
from ata_integrations.benchmark.openai_server import OpenAIServer
from ata_integrations.benchmark.results import Measurement
from ata_integrations.benchmark.worker_pool import SHORT_WARM_UP, WorkerPool
from ata_integrations.errors import GenerationError
from tests.benchmark.examples import BATCH, HELLO, SETUP

OVERSIZED_TASK = replace(HELLO, max_tokens=10**6)


@pytest.fixture
def events(monkeypatch):
    """The starts, tasks and stops of fake workers, which fail on `OVERSIZED_TASK`."""
    log = []

    def measure_task(name, task):
        log.append(task)
        if task == OVERSIZED_TASK:
            raise GenerationError("OutOfMemoryError:\nCUDA out of memory")
        return Measurement(seconds=1)

    @contextmanager
    def start_worker(library, setup):
        log.append("start")
        yield measure_task
        log.append("stop")

    monkeypatch.setattr(worker_pool, "start_worker", start_worker)
    return log


def create_pool(device, server=None):
    return WorkerPool(replace(SETUP, device=device), SETUP.load_tokenizer(), None, server)


@pytest.mark.parametrize(
    ("device", "expected"),
    [("cpu", [SHORT_WARM_UP, HELLO, HELLO, BATCH]), ("cuda", [HELLO, HELLO, HELLO, BATCH, BATCH])],
)
def test_gpu_warms_up_each_shape_once(events, device, expected):
    pool = create_pool(device)
    for task in (HELLO, HELLO, BATCH):
        pool.measure_task("generate", task)
    assert events == ["start", *expected]


def test_first_call_runs_in_a_new_process_without_warm_up(events):
    task = replace(HELLO, is_first_call=True)
    create_pool("cuda").measure_task("ChatATA", task)
    assert events == ["start", task, "stop"]


def test_failure_is_returned_and_the_worker_is_replaced(events):
    pool = create_pool("cpu")
    assert (
        pool.measure_task("generate", OVERSIZED_TASK).error
        == "OutOfMemoryError: CUDA out of memory"
    )
    assert pool.measure_task("generate", HELLO).error is None
    assert events == ["start", SHORT_WARM_UP, OVERSIZED_TASK, "stop", "start", SHORT_WARM_UP, HELLO]


def test_warm_up_does_not_fill_a_servers_prefix_cache(mock_server):
    create_pool("cuda", OpenAIServer(mock_server.url, "m")).measure_task("url", HELLO)
    prompts = [body["messages"][0]["content"] for _, _, body in mock_server.requests]
    assert prompts == ["Warm-up. Hello there.", "Hello there."]
