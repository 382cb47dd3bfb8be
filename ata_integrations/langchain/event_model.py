"""LangChain's generation methods, for a model whose replies are streams of our events."""

import asyncio
from abc import abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing
from typing import Any

from langchain_core.callbacks import AsyncCallbackManagerForLLMRun, CallbackManagerForLLMRun
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult

from ata_integrations.langchain.messages import convert_answer_to_message, convert_event_to_chunk
from ata_integrations.protocol.outputs import Answer, Event


class EventChatModel(BaseChatModel):
    """Converts events to LangChain's chunks and results."""

    @abstractmethod
    def _generate_events(
        self, messages: list[BaseMessage], stop: list[str] | None, kwargs: dict[str, Any]
    ) -> Iterator[Event]: ...

    @abstractmethod
    def _agenerate_events(
        self, messages: list[BaseMessage], stop: list[str] | None, kwargs: dict[str, Any]
    ) -> AsyncGenerator[Event]: ...

    @abstractmethod
    def _get_model_name(self, kwargs: dict[str, Any]) -> str: ...

    def _split_choices(self, kwargs: dict[str, Any]) -> list[dict[str, Any]]:
        return [kwargs]

    def _generate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> ChatResult:
        # All choices are submitted before any is read, so that the engine batches them.
        choices = [
            self._generate_events(messages, stop, choice) for choice in self._split_choices(kwargs)
        ]
        return self._build_result([event for events in choices for event in events], kwargs)

    async def _agenerate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> ChatResult:
        async def collect_events(choice: dict[str, Any]) -> list[Event]:
            return [event async for event in self._agenerate_events(messages, stop, choice)]

        tasks = [asyncio.create_task(collect_events(c)) for c in self._split_choices(kwargs)]
        try:
            choices = await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        return self._build_result([event for events in choices for event in events], kwargs)

    def _stream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> Iterator[ChatGenerationChunk]:
        model_name = self._get_model_name(kwargs)
        for event in self._generate_events(messages, stop, self._split_choices(kwargs)[0]):
            yield ChatGenerationChunk(message=convert_event_to_chunk(event, model_name))

    async def _astream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> AsyncIterator[ChatGenerationChunk]:
        model_name = self._get_model_name(kwargs)
        choice = self._split_choices(kwargs)[0]
        async with aclosing(self._agenerate_events(messages, stop, choice)) as events:
            async for event in events:
                yield ChatGenerationChunk(message=convert_event_to_chunk(event, model_name))

    def _build_result(self, events: list[Event], kwargs: dict[str, Any]) -> ChatResult:
        model_name = self._get_model_name(kwargs)
        return ChatResult(
            generations=[
                ChatGeneration(message=convert_answer_to_message(event, model_name))
                for event in events
                if isinstance(event, Answer)
            ]
        )
