"""Any LlamaIndex LLM as a `Model`."""

import asyncio
from collections.abc import AsyncGenerator, Generator, Mapping
from contextlib import aclosing, closing
from dataclasses import dataclass
from typing import Any

from llama_index.core.base.llms.types import ChatMessage, ChatResponse
from llama_index.core.llms import LLM, CustomLLM
from pydantic import BaseModel

from ata_integrations.backends import chat_settings
from ata_integrations.backends.chat_backend import Chunk
from ata_integrations.backends.chat_model import DEFAULT_MAX_CONCURRENCY, ChatModel
from ata_integrations.errors import RequestError
from ata_integrations.execution.backend import Model
from ata_integrations.llama_index.responses import build_message
from ata_integrations.model import LocalModel
from ata_integrations.protocol.request import Message, Request


def adapt_model(llm: Any, max_concurrency: int | None = None) -> Model:
    """Return ``llm`` as a `Model`. Its callbacks see each request."""
    if isinstance(llm, LocalModel):
        return llm
    if not isinstance(llm, LLM):
        raise RequestError(f"llm must be a LlamaIndex LLM, got {type(llm).__name__}.")
    if max_concurrency is None:
        # A `CustomLLM` usually runs in this process, and is not thread-safe.
        max_concurrency = 1 if isinstance(llm, CustomLLM) else DEFAULT_MAX_CONCURRENCY
    names = (getattr(llm, name, None) for name in ("model", "model_name"))
    model_id = next((name for name in names if isinstance(name, str)), type(llm).__name__)
    return _LlamaIndexModel(model_id=model_id, max_concurrency=max_concurrency, llm=llm)


@dataclass(kw_only=True)
class _LlamaIndexModel(ChatModel):
    llm: LLM

    def stream_chunks(self, request: Request) -> Generator[Chunk]:
        llm, messages, keywords = self._prepare_call(request)
        try:
            responses = llm.stream_chat(messages, **keywords)
        except NotImplementedError:
            response = llm.chat(messages, **keywords)
            yield _convert_response(response, response.message.content)
            return
        with closing(responses):
            for response in responses:
                yield _convert_response(response, response.delta)

    async def astream_chunks(self, request: Request) -> AsyncGenerator[Chunk]:
        if isinstance(self.llm, CustomLLM):  # Its async methods block the event loop.
            chunks = self.stream_chunks(request)
            while chunk := await asyncio.to_thread(next, chunks, None):
                yield chunk
            return
        llm, messages, keywords = self._prepare_call(request)
        try:
            responses = await llm.astream_chat(messages, **keywords)
        except NotImplementedError:
            response = await llm.achat(messages, **keywords)
            yield _convert_response(response, response.message.content)
            return
        async with aclosing(responses):
            async for response in responses:
                yield _convert_response(response, response.delta)

    def _prepare_call(self, request: Request) -> tuple[LLM, list[ChatMessage], dict[str, Any]]:
        if request.tools:
            raise RequestError(f"tools are not supported with {type(self.llm).__name__}.")
        own_keywords = getattr(self.llm, "additional_kwargs", {})
        llm, keywords = chat_settings.apply_settings(
            self.llm, request, own_keywords.get("extra_body")
        )
        if chat_settings.is_openai_compatible(llm):  # `additional_kwargs` overrides keywords.
            keywords = {"stream_options": {"include_usage": True}} | own_keywords | keywords
            llm = llm.model_copy(update={"additional_kwargs": keywords})
            keywords = {"stop": list(request.stop)} if request.stop else {}
        messages = list(map(_convert_message, chat_settings.build_messages(request)))
        if llm.system_prompt and messages[0].role != "system":
            messages.insert(0, ChatMessage(role="system", content=llm.system_prompt))
        return llm, messages, keywords


def _convert_message(message: Message) -> ChatMessage:
    if message.role == "assistant":
        return build_message(message.content, "", message.tool_calls)
    fields = message.model_dump(include={"name", "tool_call_id"}, exclude_none=True)
    return ChatMessage(role=message.role, content=message.content, additional_kwargs=fields)


def _convert_response(response: ChatResponse, text: str | None) -> Chunk:
    raw = response.raw.model_dump() if isinstance(response.raw, BaseModel) else response.raw
    raw = raw if isinstance(raw, Mapping) else {}
    usage = None
    match raw.get("usage") or response.additional_kwargs:
        case {"prompt_tokens": int(input_count), "completion_tokens": int(output_count)}:
            usage = input_count, output_count
    reasoning = response.additional_kwargs.get("thinking_delta") or ""
    return Chunk(text or "", reasoning, metadata=(raw.get("choices") or [raw])[0], usage=usage)
