"""The contestants' processes: starting them, warming them up, and containing their failures."""

import logging
from collections.abc import Hashable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

from ata_integrations.benchmark import commands
from ata_integrations.benchmark.llama_cpp import LlamaCpp
from ata_integrations.benchmark.openai_server import OpenAIServer
from ata_integrations.benchmark.results import Measurement
from ata_integrations.benchmark.setup import Setup
from ata_integrations.benchmark.tasks import Chat, Task, create_message, encode_chats
from ata_integrations.benchmark.worker import MeasureTask, start_worker
from ata_integrations.errors import ATAError

logger = logging.getLogger(__name__)

SHORT_WARM_UP = Task(
    [[create_message("Please name a colour, and after that tell me what a fjord is.")]], 4
)
MAX_ERROR_LENGTH = 300
_ATA_CONTESTANTS = ("ChatATA", "ATA", "sequential", "paper", "off")
_SERVERS = ("llama.cpp", "serve", "url")


@dataclass
class _Process:
    exit_stack: ExitStack
    measure_task: MeasureTask
    completed_warm_ups: set[Hashable] = field(default_factory=set)


class WorkerPool:
    """One process for ATA, one for the transformers peers and one per server, started on demand."""

    def __init__(
        self, setup: Setup, tokenizer: Any, llama_cpp: LlamaCpp | None, server: OpenAIServer | None
    ) -> None:
        self._setup, self._tokenizer = setup, tokenizer
        self._llama_cpp, self._server = llama_cpp, server
        self._processes: dict[str, _Process] = {}
        self._tasks: list[Task] = []

    def start_workload(self, tasks: list[Task]) -> None:
        """Stop the previous workload's servers; that of llama.cpp is sized for its `tasks`."""
        for name in _SERVERS:
            self._stop_process(name)
        self._tasks = tasks

    def measure_task(self, name: str, task: Task) -> Measurement:
        """Time the contestant `name`. A failure is returned as a measurement with an `error`."""
        owner = name if name in _SERVERS else "ata" if name in _ATA_CONTESTANTS else "transformers"
        try:
            if name in commands.STARTUP_PROGRAMS:
                return commands.measure_startup(self._setup, name)
            if name == "cli":
                return commands.measure_ask_command(self._setup, task, self._tokenizer)
            if task.is_first_call:
                with self._start_process(owner) as measure_task:
                    return measure_task(name, task)
            return self._measure_after_warm_up(owner, name, task)
        except ATAError as error:
            logger.warning("%s failed: %s", name, error.__cause__ or error)
            return Measurement(seconds=0, error=" ".join(str(error).split())[:MAX_ERROR_LENGTH])

    def close(self) -> None:
        """Stop all processes."""
        for owner in list(self._processes):
            self._stop_process(owner)

    def _measure_after_warm_up(self, owner: str, name: str, task: Task) -> Measurement:
        if owner not in self._processes:
            exit_stack = ExitStack()
            measure_task = exit_stack.enter_context(self._start_process(owner))
            self._processes[owner] = _Process(exit_stack, measure_task)
        process, warm_up = self._processes[owner], self._get_warm_up_task(name, task)
        prompt_length = max(map(len, encode_chats(self._tokenizer, warm_up.chats)))
        shape = (len(warm_up.chats), prompt_length, warm_up.max_tokens)
        key = (name, shape, warm_up.is_sampled, bool(warm_up.schema))
        try:
            if key not in process.completed_warm_ups:
                process.measure_task(name, warm_up)
                process.completed_warm_ups.add(key)
            return process.measure_task(name, task)
        except ATAError:
            self._stop_process(owner)  # A CUDA error can leave the process unusable.
            raise

    def _get_warm_up_task(self, name: str, task: Task) -> Task:
        """On a GPU, kernels are chosen and compiled per shape, so the task is its own warm-up."""
        if name == "generate_batch-graphs":  # It runs its own warm-up, which captures the graphs.
            return SHORT_WARM_UP
        if not (self._setup.is_cuda or name == "generate-compiled"):
            return SHORT_WARM_UP
        if name in ("serve", "url"):  # Their prefix caches cannot be cleared.
            chats = [_change_prefix(chat) for chat in task.chats]
            return replace(task, chats=chats, previous_turn=None)
        return task

    def _start_process(self, owner: str) -> AbstractContextManager[MeasureTask]:
        if owner == "llama.cpp" and self._llama_cpp:
            return self._llama_cpp.start_server(self._tokenizer, [SHORT_WARM_UP, *self._tasks])
        if owner == "url" and (server := self._server):
            return nullcontext(lambda _, task: server.measure_task(task))
        if owner == "serve":
            return commands.start_ata_server(self._setup)
        return start_worker("ata" if owner == "ata" else "transformers", self._setup)

    def _stop_process(self, owner: str) -> None:
        if process := self._processes.pop(owner, None):
            process.exit_stack.close()


def _change_prefix(chat: Chat) -> Chat:
    return [chat[0] | {"content": f"Warm-up. {chat[0]['content']}"}, *chat[1:]]
