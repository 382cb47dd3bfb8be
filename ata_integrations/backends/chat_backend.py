"""A chat model as a `Backend`. Each generation and each classification is one streamed request."""

import math
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Generator, Mapping, Sequence
from contextlib import aclosing, closing
from dataclasses import dataclass, replace
from typing import Any

from ata_integrations.backends import chat_settings
from ata_integrations.execution.backend import Program
from ata_integrations.execution.driver import Job
from ata_integrations.execution.generation import Generation
from ata_integrations.protocol.outputs import (
    Answer,
    Delta,
    ReasoningDelta,
    TextDelta,
    ToolCallDelta,
)
from ata_integrations.protocol.request import Request

UNSTEERED_NOTE = "Attention was not steered: the model is called through its chat interface."
ESTIMATED_USAGE_NOTE = "The usage is estimated: the model did not report it for every request."
BYTES_PER_TOKEN = 4
CLASSIFICATION_SETTINGS = {"max_tokens": 4, "logprobs": True, "top_logprobs": 20}
"""More than one token, because Markdown may precede the option."""
FINISH_REASON_KEYS = ("finish_reason", "stop_reason", "stopReason", "done_reason", "status")
"""The keys under which providers report why generation ended."""
TRUNCATION_REASONS = ("length", "max_tokens", "incomplete")


@dataclass(frozen=True)
class Chunk:
    """One item of a model's stream."""

    text: str = ""
    reasoning: str = ""
    calls: Sequence[ToolCallDelta] = ()
    """With the provider's indices. A ``name`` starts a call."""
    metadata: Mapping[str, Any] | None = None
    """The provider's fields, with any finish reason and ``logprobs``."""
    usage: tuple[int, int] | None = None
    """The input and output tokens of the request so far."""


class ChatClient(ABC):
    """The streams of a framework's model."""

    max_concurrency: int

    @abstractmethod
    def stream_chunks(self, request: Request) -> Generator[Chunk]:
        """Send ``request``, and yield its reply."""

    @abstractmethod
    def astream_chunks(self, request: Request) -> AsyncGenerator[Chunk]:
        """Run `stream_chunks` without blocking the event loop."""


def get_finish_reason(metadata: Mapping[str, Any]) -> str | None:
    """Return ``"length"`` or ``"stop"`` for a provider's ``metadata``, if it has a reason."""
    reason = next(filter(None, map(metadata.get, FINISH_REASON_KEYS)), None)
    return reason and ("length" if str(reason).lower() in TRUNCATION_REASONS else "stop")


class ChatBackend:
    """Serves one call, and sums the usage of its requests."""

    supports_masks = False

    def __init__(self, client: ChatClient) -> None:
        self._client = client
        self._jobs: dict[Generation, _ChatJob] = {}
        self._probe_error: BaseException | None = None

    def prepare_request(self, request: Request) -> Request:
        return request  # The server validates it.

    def count_tokens(self, text: str) -> int:
        return math.ceil(len(text.encode()) / BYTES_PER_TOKEN)

    def count_prompt_tokens(self, request: Request) -> int:
        return self.count_tokens(request.get_prompt_text())

    def generate_text(self, generation: Generation) -> Program[None]:
        request = generation.request
        if generation not in self._jobs:
            if generation.is_probe and self._probe_error:
                request = request.model_copy(update=dict.fromkeys(chat_settings.PROBE_FIELDS))
            can_retry = generation.is_probe and not self._probe_error
            self._jobs[generation] = _ChatJob(self._client, request, generation, can_retry)
        yield [job := self._jobs[generation]]
        if job.error:  # Some servers reject a probe's settings. Any other error recurs.
            self._probe_error = job.error
            del self._jobs[generation]
            yield from self.generate_text(generation)

    def classify_options(self, request: Request, options: Sequence[str]) -> Program[list[float]]:
        """Use log-probabilities if the model gives them, and else the start of its reply."""
        probe = Generation(request.model_copy(update=CLASSIFICATION_SETTINGS), is_probe=True)
        yield from self.generate_text(probe)
        return _read_probabilities(self._jobs[probe].logprobs, probe.text, options)

    def compute_regrets(self, request: Request, text: str) -> Program[list[float]]:
        yield from ()
        return []

    def finish_answer[T: Answer](self, answer: T) -> T:
        """Return ``answer`` with the usage of all requests, and this backend's notes."""
        jobs = [job for job in self._jobs.values() if job.is_sent]
        usages = [
            job.usage or (self.count_prompt_tokens(job.request), job.estimate_token_count())
            for job in jobs
        ]
        notes = [*answer.report["notes"], UNSTEERED_NOTE]
        if self._probe_error:
            notes.append(f"Probed without log-probabilities after {self._probe_error!r:.200}.")
        if not all(job.usage for job in jobs):
            notes.append(ESTIMATED_USAGE_NOTE)
        return replace(
            answer,
            input_tokens=sum(input_count for input_count, _ in usages),
            output_tokens=sum(output_count for _, output_count in usages),
            report=answer.report | {"notes": list(dict.fromkeys(notes))},
        )


class _ChatJob(Job):
    """One request. A chunk counts as one token. While paused, it keeps filling its generation."""

    def __init__(
        self, client: ChatClient, request: Request, generation: Generation, can_retry: bool
    ) -> None:
        self.client, self.request, self.generation = client, request, generation
        self.max_concurrency, self._can_retry = client.max_concurrency, can_retry
        self.is_sent = self._is_truncated = False
        self.usage: tuple[int, int] | None = None
        self.error: BaseException | None = None
        self.logprobs: list[Mapping[str, Any]] = []
        self._call_indices: dict[int, int] = {}
        self._call_count = 0

    @property
    def is_blocking(self) -> bool:
        return not (self.is_finished or self.generation.is_paused)

    def iter_items(self) -> Generator[Chunk]:
        self.is_sent = not self.generation.is_finished  # It may be cancelled while queued.
        if self.is_sent:
            with closing(self.client.stream_chunks(self.request)) as chunks:
                yield from chunks

    async def aiter_items(self) -> AsyncGenerator[Chunk]:
        self.is_sent = not self.generation.is_finished
        if self.is_sent:
            async with aclosing(self.client.astream_chunks(self.request)) as chunks:
                async for chunk in chunks:
                    yield chunk

    def add_item(self, item: Chunk) -> None:
        generation, metadata = self.generation, item.metadata or {}
        self.usage = item.usage or self.usage
        self._is_truncated |= get_finish_reason(metadata) == "length"
        match metadata.get("logprobs"):
            case {"content": list(entries)} | list(entries):  # OpenAI's format, and Ollama's.
                self.logprobs += entries
        deltas: list[Delta] = [ReasoningDelta(item.reasoning)] if item.reasoning else []
        deltas += [TextDelta(item.text)] if item.text else []
        deltas += map(self._renumber_call, item.calls)
        if not deltas:  # The usage may follow the last token.
            return
        max_tokens = generation.request.max_tokens
        if max_tokens and generation.token_count >= max_tokens and generation.text.strip():
            generation.cancel()  # The model has no token limit. Its reasoning is not cut off.
        if generation.is_finished:
            self.is_cancelled = True
        else:
            generation.add_token(deltas)

    def finish(self, error: BaseException | None) -> None:
        self.error = error
        if error and (self.generation.token_count or not self._can_retry):
            raise error
        if not error and not self.generation.is_finished:
            self.generation.add_token([], "length" if self._is_truncated else "stop")

    def estimate_token_count(self) -> int:
        """Return the chunk count, or more if the model sends several tokens in a chunk."""
        return max(self.generation.token_count, len(self.generation.text) // BYTES_PER_TOKEN)

    def _renumber_call(self, delta: ToolCallDelta) -> ToolCallDelta:
        if not delta.name and delta.index in self._call_indices:
            return ToolCallDelta(self._call_indices[delta.index], delta.arguments)
        index = self._call_indices[delta.index] = self._call_count
        self._call_count += 1
        call_id = delta.id or f"call_{uuid.uuid4().hex}"
        return ToolCallDelta(index, delta.arguments, call_id, delta.name or "")


def _read_probabilities(
    logprobs: Sequence[Mapping[str, Any]], text: str, options: Sequence[str]
) -> list[float]:
    """Return the options' probabilities as the first word, which are 0 or 1 without logprobs."""
    names = list(map(_normalize_text, options))
    first = next((entry for entry in logprobs if _normalize_text(entry["token"])), {})
    candidates = [
        (token, math.exp(entry["logprob"]))
        for entry in first.get("top_logprobs") or ()
        if (token := _normalize_text(entry["token"]))
    ]
    probabilities = [
        # A token of three or more characters may be the start of a longer option.
        sum(p for token, p in candidates if name.startswith(token) and token.startswith(name[:3]))
        for name in names
    ]
    if any(probabilities):
        return probabilities
    return [float(f"{_normalize_text(text)} ".startswith(f"{name} ")) for name in names]


def _normalize_text(text: str) -> str:
    return " ".join("".join(c if c.isalnum() else " " for c in text.casefold()).split())
