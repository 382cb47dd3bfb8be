"""ATA, called through its public model classes."""

import asyncio
import time
from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

from langchain_core.messages.ai import add_ai_message_chunks

from ata_integrations.benchmark.random_models import create_random_profile
from ata_integrations.benchmark.results import Measurement
from ata_integrations.benchmark.setup import Setup
from ata_integrations.benchmark.tasks import Task
from ata_integrations.langchain import ChatATA


class _Reply(NamedTuple):
    token_count: int
    finish_reason: str
    report: Any


class ATAContestants:
    """Both model classes and the steering modes, on one engine."""

    def __init__(self, setup: Setup, is_first_call: bool = False) -> None:
        """For a first call, only load the weights: the engine is built on first use."""
        fields: dict[str, Any] = {
            "model": setup.model,
            "dtype": setup.dtype,
            "device": setup.device,
        }
        if setup.is_random or is_first_call:
            fields = {"model": setup.load_model(setup.dtype), "tokenizer": setup.load_tokenizer()}
        self._fields, self._chat = fields, ChatATA(**fields)
        self._profile = None
        if setup.is_random and not is_first_call:
            self._profile = create_random_profile(self._chat.engine.loaded_model)
        self._first_token_time: float | None = None

    @cached_property
    def _llm(self) -> Any:
        """Imported on first use, as LlamaIndex would add 40 MB to the peak of `ChatATA`."""
        from ata_integrations.llama_index import ATA

        return ATA(**self._fields)

    def measure_task(self, name: str, task: Task) -> Measurement:
        """Time `task`, with nothing in the prefix cache but `task.previous_turn`."""
        if not task.is_first_call:
            self._wait_until_idle()
            self._chat.engine.scheduler.clear_prefix_cache()
        if task.previous_turn:
            self._chat.invoke(task.previous_turn, max_tokens=1, temperature=0)
        settings = task.sampling | {"max_tokens": task.max_tokens, "top_k": 0}
        if task.schema:
            settings["response_schema"] = task.schema
        if task.structure:
            settings["structure"] = task.structure
        self._first_token_time, start = None, time.perf_counter()
        if name == "ChatATA":
            replies = self._call_langchain(task, settings)
        elif name == "ATA":
            replies = self._call_llama_index(task, settings)
        else:
            replies = self._call_engine(task, settings, mode=name)
        seconds = time.perf_counter() - start
        if not task.is_first_call:
            self._wait_until_idle()  # Compilation must not overlap the next contestant's call.
        return Measurement(
            seconds=seconds,
            first=self._first_token_time and self._first_token_time - start,
            tokens=sum(reply.token_count for reply in replies),
            cut=any(reply.finish_reason == "length" for reply in replies),
            note=replies[0].report["mode"] if len(replies) == 1 else "",
        )

    def _wait_until_idle(self) -> None:
        engine = self._chat.engine
        while engine.pending:  # An answer is sent just before its KV enters the prefix cache.
            time.sleep(0.001)
        engine.scheduler.runner.wait_until_optimized()

    def _call_langchain(self, task: Task, settings: dict[str, Any]) -> list[_Reply]:
        chats: list[Any] = task.chats
        if len(chats) > 1:
            messages = self._chat.batch(chats, {"max_concurrency": len(chats)}, **settings)
        else:
            chunks = self._consume_stream(self._chat.stream(chats[0], **settings))
            messages = [add_ai_message_chunks(*chunks)]
        return [
            _Reply(usage["output_tokens"], metadata["finish_reason"], metadata["ata"])
            for message in messages
            if (usage := message.usage_metadata) and (metadata := message.response_metadata)
        ]

    def _call_llama_index(self, task: Task, settings: dict[str, Any]) -> list[_Reply]:
        from llama_index.core.llms import ChatMessage

        chats = [[ChatMessage(**message) for message in chat] for chat in task.chats]

        async def gather_responses() -> list[Any]:
            return await asyncio.gather(*(self._llm.achat(chat, **settings) for chat in chats))

        if len(chats) > 1:
            responses = asyncio.run(gather_responses())
        else:
            responses = self._consume_stream(self._llm.stream_chat(chats[0], **settings))[-1:]
        return [
            _Reply(raw["usage"]["completion_tokens"], raw["finish_reason"], raw["ata"])
            for raw in (response.raw for response in responses)
        ]

    def _call_engine(self, task: Task, settings: dict[str, Any], mode: str) -> list[_Reply]:
        steering = {"mode": mode, "profile": self._profile}
        request = self._chat.build_request(task.chats[0], steering=steering, **settings)
        stream = self._chat.engine.submit(request, forced=task.forced_answer)
        answer = self._consume_stream(stream)[-1]
        return [_Reply(answer.output_tokens, answer.finish_reason, answer.report)]

    def _consume_stream(self, stream: Iterable[Any]) -> list[Any]:
        items = []
        for item in stream:
            self._first_token_time = self._first_token_time or time.perf_counter()
            items.append(item)
        return items
