"""Any server with OpenAI's streaming chat completions, such as vLLM or `ata serve`."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from ata_integrations.benchmark.http_client import is_available, send_request
from ata_integrations.benchmark.results import Measurement
from ata_integrations.benchmark.tasks import Chat, Task
from ata_integrations.errors import GenerationError, RequestError


@dataclass(frozen=True)
class OpenAIServer:
    """A base URL such as `http://127.0.0.1:8000/v1`, and the name of a model served there."""

    url: str
    model: str
    api_key: str = field(default="", repr=False)

    def __post_init__(self) -> None:
        try:
            parts = urlsplit(self.url)
            is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_valid = False
        # The URL is stored with the timings, so it must hold no credentials.
        if not is_valid or "@" in parts.netloc or parts.query or parts.fragment:
            raise RequestError(
                "--url must be like http://127.0.0.1:8000/v1, without credentials or a query."
            )
        if not (self.api_key.isascii() and self.api_key.isprintable()):
            raise RequestError("--url-key must consist of printable ASCII characters.")

    def is_ready(self) -> bool:
        """Return whether the server lists its models."""
        return is_available(f"{self.url.rstrip('/')}/models", self.api_key)

    def measure_task(self, task: Task) -> Measurement:
        """Time `task`, with one streaming connection per request."""
        settings = task.sampling | {"max_tokens": task.max_tokens}
        if task.schema:
            json_schema = {"name": "answer", "schema": task.schema}
            settings["response_format"] = {"type": "json_schema", "json_schema": json_schema}
        if task.previous_turn:
            self._stream_completion(task.previous_turn, settings | {"max_tokens": 1})
        start = time.perf_counter()
        with ThreadPoolExecutor(len(task.chats)) as pool:
            replies = list(pool.map(lambda c: self._stream_completion(c, settings), task.chats))
        return Measurement(
            seconds=time.perf_counter() - start,
            first=replies[0].first if len(replies) == 1 else None,
            tokens=sum(reply.tokens for reply in replies),
            cut=any(reply.cut for reply in replies),
        )

    def _stream_completion(self, chat: Chat, settings: dict[str, Any]) -> Measurement:
        body = {"model": self.model, "messages": chat, **settings}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        start, first_token_seconds, usage, is_truncated = time.perf_counter(), None, None, False
        with send_request(f"{self.url.rstrip('/')}/chat/completions", self.api_key, body) as lines:
            for line in lines:
                if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                    continue
                chunk = json.loads(line[5:])
                if error := chunk.get("error"):
                    raise GenerationError(f"{self.url} reported an error: {error}")
                usage = chunk.get("usage") or usage
                for choice in chunk.get("choices") or ():
                    is_truncated |= choice.get("finish_reason") == "length"
                    delta = choice.get("delta") or {}
                    # Servers send the role before the prefill, and reasoning under various keys.
                    if first_token_seconds is None and any(delta[k] for k in delta if k != "role"):
                        first_token_seconds = time.perf_counter() - start
        if not usage:
            raise GenerationError(f"{self.url} sent no usage, so its tokens cannot be counted.")
        return Measurement(
            seconds=time.perf_counter() - start,
            first=first_token_seconds,
            tokens=usage["completion_tokens"],
            cut=is_truncated,
        )
