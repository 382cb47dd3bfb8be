"""Any LangChain chat model as a `Model`."""

import json
from collections.abc import AsyncGenerator, Callable, Generator, Mapping
from contextlib import aclosing, closing
from contextvars import copy_context
from dataclasses import dataclass
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.runnables import Runnable, RunnableBinding, RunnableConfig, RunnableLambda
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.runnables.retry import RunnableRetry

from ata_integrations.backends import chat_settings
from ata_integrations.backends.chat_backend import Chunk
from ata_integrations.backends.chat_model import DEFAULT_MAX_CONCURRENCY, ChatModel
from ata_integrations.compat.keywords import translate_call_keywords
from ata_integrations.errors import RequestError
from ata_integrations.execution.backend import Model
from ata_integrations.langchain.identifier import NO_STREAM_CONFIG
from ata_integrations.langchain.messages import REASONING_KEY, convert_to_langchain_message
from ata_integrations.langchain.schemas import convert_keyword_objects, convert_tool
from ata_integrations.model import LocalModel
from ata_integrations.protocol.outputs import ToolCallDelta
from ata_integrations.protocol.request import Request

PLAN_KEYWORDS = ("steering", "structure", "instruction", "data_spans")
"""The `Request` fields that no other model knows."""
_KEYWORDS_BY_FIELDS = {
    ("tools", "tool_choice"): ("tools", "tool_choice", "parallel_tool_calls"),
    ("response_schema",): ("response_format", "format"),
    ("stop",): ("stop",),
    ("max_tokens",): ("max_tokens", "max_completion_tokens"),
    ("temperature",): ("temperature",),
}
"""Bound keywords that the plan must know or that a probe overrides, by their `Request` fields."""


def adapt_model(llm: Any, max_concurrency: int | None = None, *, is_traced: bool = True) -> Model:
    """Return ``llm``, which may have tools and settings bound, as a `Model`.

    Without ``is_traced``, no callback sees its requests: the caller reports them as one call.
    """
    model, keywords, config = unwrap_model(llm)
    if isinstance(model, LocalModel):
        return _BoundModel(model, keywords) if keywords else model
    if not isinstance(model, Runnable):
        raise RequestError(f"llm must be a LangChain chat model, got {type(llm).__name__}.")
    if max_concurrency is None:
        # A model without an async client usually runs in this process, and is not thread-safe.
        is_sync = getattr(type(model), "_agenerate", None) is BaseChatModel._agenerate
        max_concurrency = 1 if is_sync else DEFAULT_MAX_CONCURRENCY
    known_names = {name for names in _KEYWORDS_BY_FIELDS.values() for name in names}
    defaults = convert_keyword_objects({k: v for k, v in keywords.items() if k in known_names})
    defaults |= {name: keywords.pop(name) for name in PLAN_KEYWORDS if name in keywords}
    names = (getattr(model, name, None) for name in ("model_name", "model", "model_id"))
    model_id = next((name for name in names if isinstance(name, str)), model.get_name())
    if isinstance(model, RunnableRetry):  # Its `stream` does not retry.
        model = RunnableLambda(model.invoke, model.ainvoke)
    if not is_traced and isinstance(model, BaseChatModel):
        model, config = model.model_copy(update={"callbacks": None}), config | {"callbacks": None}
    return _LangChainModel(
        model_id=model_id,
        max_concurrency=max_concurrency,
        defaults=translate_call_keywords(defaults, None),
        llm=model,
        keywords=keywords,
        config=config | NO_STREAM_CONFIG,
        is_traced=is_traced,
    )


def unwrap_model(llm: Any) -> tuple[Any, dict[str, Any], RunnableConfig]:
    """Return the runnable inside ``llm``, and the keywords and the config that are bound to it."""
    if not isinstance(llm, RunnableBinding) or llm.config_factories:
        return llm, {}, {}
    model, keywords, config = unwrap_model(llm.bound)
    return model, keywords | dict(llm.kwargs), config | llm.config


@dataclass
class _BoundModel:
    """A `ChatATA` with bound keywords."""

    model: LocalModel
    keywords: Mapping[str, Any]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.model, name)

    def build_request(self, messages: Any, **settings: Any) -> Request:
        keywords = {k: v for k, v in self.keywords.items() if k != "ls_structured_output_format"}
        return self.model.build_request(messages, **keywords | settings)


@dataclass(kw_only=True)
class _LangChainModel(ChatModel):
    llm: Runnable
    keywords: Mapping[str, Any]
    config: RunnableConfig
    is_traced: bool

    def stream_chunks(self, request: Request) -> Generator[Chunk]:
        llm, messages = self._prepare_call(request)
        convert_chunk = _create_converter()
        with closing(iter(llm.stream(messages, self.config))) as chunks:  # type: ignore[type-var]
            yield from map(convert_chunk, chunks)

    async def astream_chunks(self, request: Request) -> AsyncGenerator[Chunk]:
        llm, messages = self._prepare_call(request)
        convert_chunk = _create_converter()
        async with aclosing(llm.astream(messages, self.config)) as chunks:  # type: ignore[type-var]
            async for chunk in chunks:
                yield convert_chunk(chunk)

    def _prepare_call(self, request: Request) -> tuple[Runnable, list[Any]]:
        """Return the configured model and its input. Runs in the worker's copy of the context."""
        if not self.is_traced:
            for variable, value in copy_context().items():
                if variable is var_child_runnable_config or isinstance(value, BaseCallbackHandler):
                    variable.set(None)
        keywords, bound_request = dict(self.keywords), self.build_request(request.messages)
        for fields, names in _KEYWORDS_BY_FIELDS.items():
            if all(getattr(request, field) == getattr(bound_request, field) for field in fields):
                unset = {field: Request.model_fields[field].default for field in fields}
                request = request.model_copy(update=unset)  # The bound keywords apply verbatim.
            else:
                keywords = {name: value for name, value in keywords.items() if name not in names}
        extra_body = keywords.get("extra_body") or getattr(self.llm, "extra_body", None)
        llm, settings = chat_settings.apply_settings(self.llm, request, extra_body)
        if chat_settings.is_openai_compatible(llm) and getattr(llm, "stream_usage", True) is None:
            llm = llm.model_copy(update={"stream_usage": True})
        if request.tools:
            tools = list(map(convert_tool, request.tools))
            llm = llm.bind_tools(tools, tool_choice=request.tool_choice)
        keywords |= settings | ({"stop": list(request.stop)} if request.stop else {})
        messages = map(convert_to_langchain_message, chat_settings.build_messages(request))
        return llm.bind(**keywords) if keywords else llm, list(messages)


def _create_converter() -> Callable[[Any], Chunk]:
    """Return a function that converts the chunks of one stream, and sums their usage."""
    usage = [0, 0]

    def convert_chunk(message: Any) -> Chunk:
        if isinstance(message, str):
            return Chunk(message)
        if not isinstance(message, AIMessage):
            raise RequestError(f"llm must return messages, got {type(message).__name__}.")
        if message.usage_metadata:
            usage[0] += message.usage_metadata["input_tokens"]
            usage[1] += message.usage_metadata["output_tokens"]
        blocks = [block for block in message.content if isinstance(block, dict)]
        reasoning = "".join(
            str(block.get(block["type"]) or "")
            for block in blocks
            if block.get("type") in ("reasoning", "thinking")
        )
        return Chunk(
            message.text,
            message.additional_kwargs.get(REASONING_KEY) or reasoning,
            _convert_calls(message),
            message.response_metadata,
            (usage[0], usage[1]) if any(usage) else None,
        )

    return convert_chunk


def _convert_calls(message: AIMessage) -> list[ToolCallDelta]:
    if isinstance(message, AIMessageChunk):
        return [
            ToolCallDelta(call["index"] or 0, call["args"] or "", call["id"], call["name"])
            for call in message.tool_call_chunks
        ]
    calls: list[Any] = [call | {"args": json.dumps(call["args"])} for call in message.tool_calls]
    calls += message.invalid_tool_calls
    return [ToolCallDelta(0, call["args"] or "", call["id"], call["name"]) for call in calls]
