"""A benchmark run: the contestants alternate on each task, and each timing is stored at once."""

import hashlib
from collections.abc import Callable, Collection, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from ata_integrations.benchmark.llama_cpp import LlamaCpp
from ata_integrations.benchmark.openai_server import OpenAIServer
from ata_integrations.benchmark.results import Timing, open_timing_store
from ata_integrations.benchmark.selection import select_contestants
from ata_integrations.benchmark.setup import Setup
from ata_integrations.benchmark.tasks import PromptGenerator, Task, encode_chats
from ata_integrations.benchmark.worker_pool import WorkerPool
from ata_integrations.benchmark.workloads import ANSWER_TOKEN_COUNT, WORKLOADS, Measure
from ata_integrations.engine import model_loader
from ata_integrations.errors import RequestError


def run_benchmark(
    model: str,
    output_path: Path,
    *,
    rows: Collection[str],
    contestants: Collection[str] | None = None,
    repeats: int = 3,
    max_tokens: int | None = None,
    data_directory: Path | None = None,
    llama_cpp: LlamaCpp | None = None,
    server: OpenAIServer | None = None,
    dtype: str = "auto",
    device: str = "auto",
    on_timing: Callable[[Timing], object] = lambda _: None,
) -> list[Timing]:
    """Return the requested timings, measuring those that `output_path` lacks or holds as failed."""
    setup = Setup.resolve_options(model, dtype, device)
    selection = select_contestants(
        setup, rows, contestants, has_gguf=bool(llama_cpp), has_url=bool(server)
    )
    store = open_timing_store(output_path)
    stored = {timing.key: timing for timing in store.read_rows() if not timing.error}
    store.append_rows()
    tokenizer, config = setup.load_tokenizer(), setup.load_config()
    prompts = PromptGenerator(
        repeats, data_directory, tokenizer, includes_structure=setup.is_random
    )
    tasks_by_row = {row: _build_tasks(row, prompts, setup, config, max_tokens) for row in selection}
    description, weight_bytes = setup.description, setup.compute_weight_bytes()
    limit = setup.measure_bandwidth() / weight_bytes
    labels = {"url": f"url {server.model} at {server.url}"} if server else {}
    timings = []
    with closing(WorkerPool(setup, tokenizer, llama_cpp, server)) as pool:
        for row, tasks in tasks_by_row.items():
            pool.start_workload(tasks)
            for task_id, task, name in _schedule_calls(tasks, selection[row]):
                label = labels.get(name, name)
                if (timing := stored.get((description, row, task_id, label))) is None:
                    measurement = pool.measure_task(name, task)
                    context_length = _count_prompt_tokens(tokenizer, task) + measurement.tokens // 2
                    timing = Timing(
                        **measurement.model_dump(),
                        setup=description,
                        limit=limit,
                        kv_ratio=setup.compute_kv_bytes(config, context_length) / weight_bytes,
                        row=row,
                        measure=_get_measure(row, setup),
                        task=task_id,
                        contestant=label,
                    )
                    store.append_rows(timing)
                    on_timing(timing)
                timings.append(timing)
    return timings


def _build_tasks(
    row: str, prompts: PromptGenerator, setup: Setup, config: Any, max_tokens: int | None
) -> list[Task]:
    """Return the tasks of `row`. Raise `RequestError` if a prompt exceeds the context window."""
    tasks, context_window = [], model_loader.get_context_window(config.get_text_config())
    for task in WORKLOADS[row].build_tasks(prompts):
        if setup.is_random and task.forced_answer:  # Its answer is the same in every mode.
            task = replace(task, forced_answer=None, max_tokens=ANSWER_TOKEN_COUNT)
        if (token_count := _count_prompt_tokens(prompts.tokenizer, task)) >= context_window:
            raise RequestError(
                f"The row {row} has a prompt of {token_count} tokens, "
                f"but the context window of {setup.model} is {context_window}."
            )
        tasks.append(replace(task, max_tokens=max_tokens or task.max_tokens))
    return tasks


def _count_prompt_tokens(tokenizer: Any, task: Task) -> int:
    """Return the length of the longest prompt of `task`."""
    return max(map(len, encode_chats(tokenizer, task.chats))) if task.chats else 0


def _get_measure(row: str, setup: Setup) -> Measure:
    """A random model's answer to one sub-task is as long as that to the whole prompt."""
    return "throughput" if setup.is_random and row in ("four", "eight") else WORKLOADS[row].measure


def _schedule_calls(tasks: list[Task], names: list[str]) -> Iterator[tuple[str, Task, str]]:
    """Yield (task id, task, contestant), rotating the contestants' order from task to task."""
    for repeat, task in enumerate(tasks):
        task_id = f"{repeat}-{hashlib.sha256(repr(task).encode()).hexdigest()[:12]}"
        offset = repeat % len(names)
        for name in names[offset:] + names[:offset]:
            yield task_id, task, name
