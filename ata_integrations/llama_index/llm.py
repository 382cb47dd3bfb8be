"""The LlamaIndex model class."""

import asyncio
import json
from collections.abc import AsyncGenerator, Generator, Sequence
from typing import Any, Self

from llama_index.core.base.llms import generic_utils
from llama_index.core.base.llms.types import (
    ChatMessage,
    ChatResponse,
    ChatResponseAsyncGen,
    ChatResponseGen,
    CompletionResponse,
    CompletionResponseAsyncGen,
    CompletionResponseGen,
    LLMMetadata,
)
from llama_index.core.constants import DEFAULT_NUM_OUTPUTS
from llama_index.core.instrumentation import get_dispatcher
from llama_index.core.instrumentation.events.llm import (
    LLMStructuredPredictEndEvent,
    LLMStructuredPredictStartEvent,
)
from llama_index.core.llms.callbacks import llm_chat_callback, llm_completion_callback
from llama_index.core.llms.function_calling import FunctionCallingLLM
from llama_index.core.llms.llm import ToolSelection, default_completion_to_prompt
from llama_index.core.prompts import BasePromptTemplate, SelectorPromptTemplate
from llama_index.core.tools import BaseTool
from pydantic import BaseModel, ConfigDict, model_validator

from ata_integrations.compat.keywords import translate_call_keywords
from ata_integrations.compat.model import DropInModel
from ata_integrations.compat.tools import convert_tool_choice
from ata_integrations.errors import GenerationError, RequestError
from ata_integrations.llama_index.messages import convert_message, convert_tool, get_tool_calls
from ata_integrations.llama_index.responses import (
    astream_responses,
    convert_answer_to_response,
    stream_responses,
)
from ata_integrations.llama_index.structured import StreamingObjectParser, parse_response
from ata_integrations.llama_index.templates import get_template_settings, is_react_prompt
from ata_integrations.llama_index.tokenizer import install_default_tokenizer
from ata_integrations.model import Messages
from ata_integrations.protocol.request import Message, Request
from ata_integrations.protocol.stream import Stream

dispatcher = get_dispatcher(__name__)
_TEMPLATE_SETTINGS_KEY = "ata_settings"


class ATA(DropInModel, FunctionCallingLLM):
    """A local LlamaIndex model that steers on the sub-tasks of a query.

    It has `LocalModel`'s fields. A call accepts request fields as keywords, such as `stop`,
    `max_tokens` or `structure`. A response's `additional_kwargs["ata"]` is the report.
    """

    model_config = ConfigDict(extra="forbid", arbitrary_types_allowed=True)

    @model_validator(mode="after")
    def _reject_prompt_formatters(self) -> Self:
        if (
            self.query_wrapper_prompt
            or self.messages_to_prompt not in (None, generic_utils.messages_to_prompt)
            or self.completion_to_prompt not in (None, default_completion_to_prompt)
        ):
            raise ValueError(
                "ATA applies the tokenizer's chat template, so query_wrapper_prompt, "
                "messages_to_prompt and completion_to_prompt are not supported."
            )
        return self

    def __getstate__(self) -> dict[str, Any]:
        # The inherited method test-pickles each attribute and deletes the unpicklable ones from
        # the live object, so it runs on a copy that holds no weights.
        sources = {"model": self.model, "tokenizer": self.tokenizer}
        weightless_copy = self.model_copy(update=dict.fromkeys(sources))
        weightless_copy._engine, weightless_copy._engine_settings = None, ()
        state = FunctionCallingLLM.__getstate__(weightless_copy)
        return state | {"__dict__": state["__dict__"] | sources}

    @classmethod
    def class_name(cls) -> str:
        """Return the class name for LlamaIndex's serialization."""
        return "ATA"

    @property
    def metadata(self) -> LLMMetadata:
        """The model's token limits. Reading this property loads the weights.

        `context_window` excludes the chat template's tokens, which synthesizers do not count when
        they pack passages into a prompt.
        """
        context_window = self.get_context_window() - self._count_template_tokens()
        install_default_tokenizer(self, self.encode)
        return LLMMetadata(
            model_name=self.model_id,
            context_window=context_window,
            # The number of tokens that synthesizers reserve for the reply.
            num_output=min(self.max_tokens or DEFAULT_NUM_OUTPUTS, context_window // 2),
            is_chat_model=True,
            is_function_calling_model=True,
        )

    def to_json(self, **kwargs: Any) -> str:
        """Serialize the fields. A loaded model or tokenizer must be passed again to `from_json`."""
        return json.dumps(self.to_dict(**{"mode": "json"} | kwargs))

    def to_payload(self) -> dict[str, Any]:
        """Describe the model for callbacks. Runs on the event loop, so it loads no weights."""
        return {"class_name": self.class_name(), "model_name": self.model_id}

    def build_request(self, messages: Messages, **settings: Any) -> Request:
        """Build a request from this model's fields and `system_prompt`, and from `settings`."""
        request = super().build_request(messages, **settings)
        turns = request.messages
        if self.system_prompt and turns and turns[0].role != "system":
            turns = (Message(role="system", content=self.system_prompt), *turns)
        return request.model_copy(update={"messages": turns})

    def encode(self, text: str) -> list[int]:
        """Tokenize `text` with the model's tokenizer. Usable as `Settings.tokenizer`."""
        return self.engine.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    @llm_chat_callback()
    def chat(self, messages: Sequence[ChatMessage], **kwargs: Any) -> ChatResponse:
        """Generate a reply to `messages`."""
        return convert_answer_to_response(self._submit_messages(messages, kwargs).result())

    @llm_chat_callback()
    async def achat(self, messages: Sequence[ChatMessage], **kwargs: Any) -> ChatResponse:
        """Run `chat` without blocking the event loop."""
        stream = await self._asubmit_messages(messages, kwargs)
        return convert_answer_to_response(await stream.aresult())

    @llm_chat_callback()
    def stream_chat(self, messages: Sequence[ChatMessage], **kwargs: Any) -> ChatResponseGen:
        """Stream `chat` as cumulative chunks. Closing the generator cancels generation."""
        return stream_responses(self._submit_messages(messages, kwargs))

    @llm_chat_callback()
    async def astream_chat(
        self, messages: Sequence[ChatMessage], **kwargs: Any
    ) -> ChatResponseAsyncGen:
        """Run `stream_chat` without blocking the event loop."""
        return astream_responses(await self._asubmit_messages(messages, kwargs))

    @llm_completion_callback()
    def complete(self, prompt: str, formatted: bool = False, **kwargs: Any) -> CompletionResponse:
        """Send `prompt` as a user message. The chat template applies even if `formatted`."""
        stream = self._submit_messages(generic_utils.prompt_to_messages(prompt), kwargs)
        return generic_utils.chat_response_to_completion_response(
            convert_answer_to_response(stream.result())
        )

    @llm_completion_callback()
    async def acomplete(
        self, prompt: str, formatted: bool = False, **kwargs: Any
    ) -> CompletionResponse:
        """Run `complete` without blocking the event loop."""
        stream = await self._asubmit_messages(generic_utils.prompt_to_messages(prompt), kwargs)
        return generic_utils.chat_response_to_completion_response(
            convert_answer_to_response(await stream.aresult())
        )

    @llm_completion_callback()
    def stream_complete(
        self, prompt: str, formatted: bool = False, **kwargs: Any
    ) -> CompletionResponseGen:
        """Stream `complete` as cumulative chunks. Closing the generator cancels generation."""
        stream = self._submit_messages(generic_utils.prompt_to_messages(prompt), kwargs)
        return generic_utils.stream_chat_response_to_completion_response(stream_responses(stream))

    @llm_completion_callback()
    async def astream_complete(
        self, prompt: str, formatted: bool = False, **kwargs: Any
    ) -> CompletionResponseAsyncGen:
        """Run `stream_complete` without blocking the event loop."""
        stream = await self._asubmit_messages(generic_utils.prompt_to_messages(prompt), kwargs)
        return generic_utils.astream_chat_response_to_completion_response(astream_responses(stream))

    def get_tool_calls_from_response(
        self, response: ChatResponse, error_on_no_tool_call: bool = True, **kwargs: Any
    ) -> list[ToolSelection]:
        """Return the tool calls in `response`, in the order of generation."""
        calls = get_tool_calls(response.message)
        if error_on_no_tool_call and not calls:
            raise GenerationError(
                f"Expected a tool call, but the model generated {response.message.content!r}. "
                "tool_required=True enforces a call."
            )
        return [
            ToolSelection(tool_id=call.id, tool_name=call.name, tool_kwargs=call.arguments)
            for call in calls
        ]

    def structured_predict[Model: BaseModel](
        self,
        output_cls: type[Model],
        prompt: BasePromptTemplate,
        llm_kwargs: dict[str, Any] | None = None,
        **prompt_args: Any,
    ) -> Model:
        """Generate an `output_cls`, with its schema enforced during decoding."""
        _dispatch_start_event(output_cls, prompt, prompt_args)
        response = self.chat(
            **self._build_structured_kwargs(output_cls, prompt, llm_kwargs, prompt_args)
        )
        return _dispatch_end_event(parse_response(output_cls, response))

    async def astructured_predict[Model: BaseModel](
        self,
        output_cls: type[Model],
        prompt: BasePromptTemplate,
        llm_kwargs: dict[str, Any] | None = None,
        **prompt_args: Any,
    ) -> Model:
        """Run `structured_predict` without blocking the event loop."""
        _dispatch_start_event(output_cls, prompt, prompt_args)
        response = await self.achat(
            **self._build_structured_kwargs(output_cls, prompt, llm_kwargs, prompt_args)
        )
        return _dispatch_end_event(parse_response(output_cls, response))

    def _structured_stream_call(
        self,
        output_cls: type[BaseModel],
        prompt: BasePromptTemplate,
        llm_kwargs: dict[str, Any] | None = None,
        **prompt_args: Any,
    ) -> Generator[Any]:
        chat_kwargs = self._build_structured_kwargs(output_cls, prompt, llm_kwargs, prompt_args)
        yield from map(
            StreamingObjectParser(output_cls).parse_chunk, self.stream_chat(**chat_kwargs)
        )

    async def _structured_astream_call(
        self,
        output_cls: type[BaseModel],
        prompt: BasePromptTemplate,
        llm_kwargs: dict[str, Any] | None = None,
        **prompt_args: Any,
    ) -> AsyncGenerator[Any]:
        chat_kwargs = self._build_structured_kwargs(output_cls, prompt, llm_kwargs, prompt_args)
        parser = StreamingObjectParser(output_cls)
        return (parser.parse_chunk(chunk) async for chunk in await self.astream_chat(**chat_kwargs))

    def _build_structured_kwargs(
        self,
        output_cls: type[BaseModel],
        prompt: BasePromptTemplate,
        llm_kwargs: dict[str, Any] | None,
        prompt_args: dict[str, Any],
    ) -> dict[str, Any]:
        messages = self._get_messages(prompt, **prompt_args)
        chat_kwargs = {**(llm_kwargs or {}), "messages": messages}
        # Callers set these for providers that implement structured output as a forced tool call.
        if not chat_kwargs.get("tools"):
            chat_kwargs.pop("tool_required", None)
            tool_choice = convert_tool_choice(chat_kwargs.get("tool_choice"))
            if tool_choice in ("required", output_cls.__name__):
                del chat_kwargs["tool_choice"]
        return chat_kwargs | {"response_schema": output_cls.model_json_schema()}

    def _prepare_chat_with_tools(
        self,
        tools: Sequence[BaseTool],
        user_msg: str | ChatMessage | None = None,
        chat_history: list[ChatMessage] | None = None,
        verbose: bool = False,
        allow_parallel_tool_calls: bool = False,
        tool_required: bool = False,
        **kwargs: Any,
    ) -> dict[str, Any]:
        user_message = ChatMessage(content=user_msg) if isinstance(user_msg, str) else user_msg
        choice = kwargs.pop("tool_choice", None) or ("required" if tool_required else "auto")
        return {
            "messages": [*(chat_history or []), *([user_message] if user_message else [])],
            "tools": [convert_tool(tool) for tool in tools],
            "tool_choice": choice,
            "parallel_tool_calls": allow_parallel_tool_calls,
            **kwargs,
        }

    def _get_messages(self, prompt: BasePromptTemplate, **prompt_args: Any) -> list[ChatMessage]:
        """Attach the template's request fields to the last message, while `query_str` is known."""
        messages = super()._get_messages(prompt, **prompt_args)
        template = prompt.select(self) if isinstance(prompt, SelectorPromptTemplate) else prompt
        user_text = next(
            (message.content or "" for message in reversed(messages) if message.role == "user"), ""
        )
        settings = {_TEMPLATE_SETTINGS_KEY: get_template_settings(template, prompt_args, user_text)}
        return [
            *messages[:-1],
            *(
                message.model_copy(
                    update={"additional_kwargs": message.additional_kwargs | settings}
                )
                for message in messages[-1:]
            ),
        ]

    def _count_template_tokens(self) -> int:
        """Count the prompt tokens around a user message, with or without a system message."""
        user = {"role": "user", "content": "."}
        system = {"role": "system", "content": "."}
        settings = {"reasoning": self.reasoning, "chat_template_kwargs": self.chat_template_kwargs}
        # Many templates insert a default system prompt if there is no system message.
        requests = (Request.build(messages=turns, **settings) for turns in ([user], [system, user]))
        return max(map(self.engine.count_prompt_tokens, requests))

    def _submit_messages(self, messages: Sequence[ChatMessage], settings: dict[str, Any]) -> Stream:
        if not messages:
            raise RequestError("messages is empty.")
        turns = [convert_message(message) for message in messages]
        defaults = messages[-1].additional_kwargs.get(_TEMPLATE_SETTINGS_KEY, {})
        if is_react_prompt(turns):
            defaults = {"steering": "off"}
        if tools := settings.get("tools"):
            tools = [convert_tool(tool) if isinstance(tool, BaseTool) else tool for tool in tools]
            settings = settings | {"tools": tools}
        return self.submit(turns, **defaults | translate_call_keywords(settings, self.temperature))

    async def _asubmit_messages(
        self, messages: Sequence[ChatMessage], settings: dict[str, Any]
    ) -> Stream:
        return await asyncio.to_thread(self._submit_messages, messages, settings)


def _dispatch_start_event(
    output_cls: type, prompt: BasePromptTemplate, arguments: dict[str, Any]
) -> None:
    dispatcher.event(
        LLMStructuredPredictStartEvent(
            output_cls=output_cls, template=prompt, template_args=arguments
        )
    )


def _dispatch_end_event[Model: BaseModel](output: Model) -> Model:
    dispatcher.event(LLMStructuredPredictEndEvent(output=output))
    return output
