"""The chat model inside a chain, so that callbacks and LangGraph see one call and its tokens."""

import time
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing, closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

from langchain_core.documents import Document
from langchain_core.language_models import BaseChatModel, LangSmithParams
from langchain_core.messages import BaseMessage

from ata_integrations.compat.history import repair_history
from ata_integrations.errors import RequestError
from ata_integrations.execution.backend import Model
from ata_integrations.execution.driver import astream_program, stream_program
from ata_integrations.langchain.backend import PLAN_KEYWORDS, adapt_model, unwrap_model
from ata_integrations.langchain.chain_input import PASSAGES_MARKER, replace_last
from ata_integrations.langchain.chat import ChatATA
from ata_integrations.langchain.errors import create_timeout_error, translate_errors
from ata_integrations.langchain.event_model import EventChatModel
from ata_integrations.langchain.messages import convert_message
from ata_integrations.protocol.outputs import Answer, Delta, Event
from ata_integrations.protocol.request import Message
from ata_integrations.retrieval import Retrieval, default_prompt

_INHERITED_FIELDS = ("callbacks", "tags", "metadata", "verbose", "cache", "disable_streaming")


class ChainChatModel(EventChatModel):
    """Answers with the plan's requests to ``llm``, after any searches."""

    llm: Any
    retriever: Any = None
    max_concurrency: int | None = None
    model_name: str
    timeout: float | None = None
    streaming: bool | None = None

    @classmethod
    def from_llm(cls, llm: Any, retriever: Any, max_concurrency: int | None) -> Self:
        """Create the model, with the callbacks and the cache of ``llm``."""
        source = unwrap_model(llm)[0]
        names: tuple[str, ...] = _INHERITED_FIELDS if isinstance(source, BaseChatModel) else ()
        names += ("timeout", "rate_limiter") if isinstance(source, ChatATA) else ()
        fields = {name: getattr(source, name) for name in names}
        if names and getattr(source, "streaming", None):
            fields["streaming"] = True
        if retriever is not None or not names:
            fields["cache"] = False  # A key cannot reflect changes to the retriever's documents.
        model_name = adapt_model(llm, max_concurrency).model_id
        fields |= {"retriever": retriever, "max_concurrency": max_concurrency}
        return cls(llm=llm, model_name=model_name, **fields)

    @property
    def _llm_type(self) -> str:
        return "ata-chain"

    def _get_model_name(self, kwargs: dict[str, Any]) -> str:
        return self.model_name

    def _get_ls_params(self, stop: list[str] | None = None, **kwargs: Any) -> LangSmithParams:
        return super()._get_ls_params(stop, **kwargs) | {"ls_provider": "ata"}

    def _get_llm_string(self, stop: list[str] | None = None, **kwargs: Any) -> str:
        source, keywords, _ = unwrap_model(self.llm)
        return f"{self._llm_type}:{source._get_llm_string(stop, **keywords | kwargs)}"

    def _generate_events(
        self, messages: list[BaseMessage], stop: list[str] | None, kwargs: dict[str, Any]
    ) -> Iterator[Event]:
        stopwatch = _Stopwatch(self.timeout)
        with translate_errors(), closing(self._open_stream(messages, stop, kwargs)) as events:
            for event in events:
                with stopwatch.pause_timing():
                    if isinstance(event, Delta | Answer):
                        yield event

    async def _agenerate_events(
        self, messages: list[BaseMessage], stop: list[str] | None, kwargs: dict[str, Any]
    ) -> AsyncGenerator[Event]:
        stopwatch = _Stopwatch(self.timeout)
        with translate_errors():
            async with aclosing(self._open_stream(messages, stop, kwargs, is_async=True)) as events:
                async for event in events:
                    with stopwatch.pause_timing():
                        if isinstance(event, Delta | Answer):
                            yield event

    def _open_stream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None,
        kwargs: dict[str, Any],
        *,
        is_async: bool = False,
    ) -> Any:
        keywords: dict[str, Any] = kwargs | ({"stop": stop} if stop else {})
        settings = {name: keywords.pop(name) for name in PLAN_KEYWORDS if name in keywords}
        model = adapt_model(self.llm.bind(**keywords), self.max_concurrency, is_traced=False)
        turns = repair_history(map(convert_message, messages))
        if self.retriever is None:
            create_program = partial(model.answer_request, model.build_request(turns, **settings))
            return (astream_program if is_async else stream_program)(create_program)
        if not turns or turns[-1].role != "user":
            raise RequestError("With a retriever, the last message must be a user message.")
        query = settings.pop("instruction", turns[-1].content)
        retrieval = self._create_retrieval(model, turns, query)
        return (retrieval.astream if is_async else retrieval.stream)(query, **settings)

    def _create_retrieval(
        self, model: Model, turns: Sequence[Message], query: str
    ) -> Retrieval[Document]:
        *history, last_turn = turns

        def build_prompt(question: str, passages: Sequence[str]) -> list[Message]:
            content = replace_last(last_turn.content, query, question)
            if not any(PASSAGES_MARKER in turn.content for turn in turns):
                *opening, default = default_prompt(content, passages)
                last = last_turn.model_copy(update={"content": default.content})
                return [*history, *opening, last]
            context = "\n\n".join(passages)
            return [
                turn.model_copy(update={"content": turn.content.replace(PASSAGES_MARKER, context)})
                for turn in (*history, last_turn.model_copy(update={"content": content}))
            ]

        async def aretrieve_documents(text: str) -> list[Document]:
            return _convert_to_documents(await self.retriever.ainvoke(text))

        return Retrieval[Document](
            model=model,
            retrieve=lambda text: _convert_to_documents(self.retriever.invoke(text)),
            aretrieve=aretrieve_documents,
            text_of=lambda document: document.page_content,
            prompt=build_prompt,
        )


def _convert_to_documents(passages: Any) -> list[Document]:
    is_sequence = isinstance(passages, list | tuple)
    if not is_sequence or not all(isinstance(passage, Document | str) for passage in passages):
        raise RequestError(
            f"retriever must return a list of documents or strings, got {passages!r:.200}."
        )
    return [Document(passage) if isinstance(passage, str) else passage for passage in passages]


@dataclass
class _Stopwatch:
    """Enforces a timeout on a reply, excluding the time spent in its consumer."""

    timeout: float | None
    start_time: float = field(default_factory=time.monotonic)

    @contextmanager
    def pause_timing(self) -> Iterator[None]:
        pause_time = time.monotonic()
        if self.timeout and pause_time - self.start_time > self.timeout:
            raise create_timeout_error(self.timeout)
        yield
        self.start_time += time.monotonic() - pause_time
