"""llama.cpp, through a `llama-server` process on loopback."""

import json
import secrets
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ata_integrations.benchmark.http_client import is_available, send_request
from ata_integrations.benchmark.results import Measurement
from ata_integrations.benchmark.server_process import HOST, find_free_port, run_server_process
from ata_integrations.benchmark.tasks import Task, encode_chats
from ata_integrations.benchmark.worker import MeasureTask
from ata_integrations.errors import DataError, RequestError


@dataclass(frozen=True)
class LlamaCpp:
    """A GGUF file, and the `llama-server` executable that runs it."""

    gguf_path: Path
    executable: str = "llama-server"

    def __post_init__(self) -> None:
        if not self.gguf_path.is_file():
            raise DataError(f"The GGUF file {self.gguf_path} does not exist.")
        if not shutil.which(self.executable):
            raise RequestError(f"Cannot find {self.executable}. Give its path with --llama-server.")

    def start_server(
        self, tokenizer: Any, tasks: list[Task]
    ) -> AbstractContextManager[MeasureTask]:
        """Run a server with the slots and context that `tasks` need, and torch's thread count."""
        client = _Client(tokenizer)
        slot_count = max(len(task.chats) for task in tasks)
        context_length = max(
            len(prompt) + task.max_tokens
            for task in tasks
            for prompt in encode_chats(tokenizer, task.chats)
        )
        options = {
            "--model": self.gguf_path,
            "--host": HOST,
            "--port": client.port,
            "--api-key": client.api_key,
            "--threads": torch.get_num_threads(),
            "--parallel": slot_count,
            "--ctx-size": slot_count * (context_length + 8),
            "--cache-ram": 0,
        }
        command = [self.executable, *(str(part) for option in options.items() for part in option)]
        return run_server_process(self.executable, command, client.is_ready, client.measure_task)


class _Client:
    """Sends token ids, so that the prompt is identical to that of the other contestants."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self.port, self.api_key = tokenizer, find_free_port(), secrets.token_hex()

    def is_ready(self) -> bool:
        return is_available(f"http://{HOST}:{self.port}/health", self.api_key)

    def measure_task(self, task: Task) -> Measurement:
        settings = task.sampling | {"top_k": 0 if task.is_sampled else 1, "min_p": 0}
        if task.schema:
            settings["json_schema"] = task.schema
        if task.previous_turn:
            [prompt] = encode_chats(self._tokenizer, [task.previous_turn])
            self._complete_prompt(prompt, settings | {"n_predict": 1, "cache_prompt": False})
        settings |= {"n_predict": task.max_tokens, "cache_prompt": bool(task.previous_turn)}
        start = time.perf_counter()
        prompts = encode_chats(self._tokenizer, task.chats)
        with ThreadPoolExecutor(len(prompts)) as pool:
            replies = list(pool.map(lambda ids: self._complete_prompt(ids, settings), prompts))
        seconds = time.perf_counter() - start
        decoding_seconds = replies[0]["timings"]["predicted_ms"] / 1000
        return Measurement(
            seconds=seconds,
            first=seconds - decoding_seconds if len(replies) == 1 else None,
            tokens=sum(reply["tokens_predicted"] for reply in replies),
            cut=any(reply["stop_type"] == "limit" for reply in replies),
        )

    def _complete_prompt(self, token_ids: list[int], settings: dict[str, Any]) -> Any:
        url = f"http://{HOST}:{self.port}/completion"
        with send_request(url, self.api_key, {"prompt": token_ids, **settings}) as response:
            return json.load(response)
