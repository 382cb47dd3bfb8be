"""The LangChain chat model."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import aclosing
from typing import Any, Literal, Self

from langchain_core.exceptions import OutputParserException
from langchain_core.language_models import LanguageModelInput, ModelProfile
from langchain_core.messages import AIMessage, BaseMessage, convert_to_messages
from langchain_core.output_parsers import JsonOutputParser, PydanticOutputParser
from langchain_core.outputs import ChatResult, Generation
from langchain_core.runnables import Runnable, RunnableLambda
from langchain_core.tools import BaseTool
from langchain_core.utils.pydantic import is_basemodel_subclass
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from ata_integrations.langchain.base import BaseATA
from ata_integrations.langchain.errors import RequestError, translate_errors
from ata_integrations.langchain.event_model import EventChatModel
from ata_integrations.langchain.messages import (
    convert_message,
    is_finished_reply,
)
from ata_integrations.langchain.schemas import convert_schema, convert_tool, get_traceable_schema
from ata_integrations.protocol.outputs import Event
from ata_integrations.protocol.request import Message
from ata_integrations.protocol.stream import Stream

_DEFAULT_PROFILE = ModelProfile(
    text_inputs=True,
    image_inputs=False,
    tool_calling=True,
    tool_choice=True,
    structured_output=True,
)


class _JsonModeParser(PydanticOutputParser[Any]):
    """Validates the JSON text itself: a strict model rejects the parsed form of a date or tuple."""

    def parse_result(self, result: list[Generation], *, partial: bool = False) -> Any:
        if not issubclass(self.pydantic_object, BaseModel):  # pydantic 1 has no JSON mode.
            return super().parse_result(result, partial=partial)
        text = result[0].text
        try:
            return self.pydantic_object.model_validate_json(text)
        except ValidationError as error:
            message = f"Failed to parse {self.pydantic_object.__name__} from {text}: {error}"
            raise OutputParserException(message, llm_output=text) from error


class ChatATA(BaseATA[AIMessage], EventChatModel):
    """A local chat model that steers on the sub-tasks of the last user message.

    `response_metadata["ata"]` maps each sub-task to its span of the reply. A call may
    override any sampling setting and `steering`, and may pass `structure` or `instruction`.
    """

    model_config = ConfigDict(extra="forbid")

    profile: ModelProfile | None = Field(default=None, exclude=True, repr=False)
    """LangChain's capability profile. Reading the default loads the weights, to get the context
    window. A head profile goes in `Steering`."""
    streaming: bool | None = None
    """With `True`, `invoke` also sends each token to callbacks. `False` disables streaming."""

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        return self._build_profile() if name == "profile" and value is None else value

    @model_validator(mode="after")
    def _set_model_profile(self) -> Self:
        """Replace LangChain's validator, which would load the weights by reading `profile`."""
        return self

    @model_validator(mode="after")
    def _check_profile_keys(self) -> Self:
        """Replace LangChain's validator, for the same reason."""
        return self

    def _build_profile(self) -> ModelProfile:
        engine = self._load_engine(None)
        context_window = self.get_context_window()
        # The reply needs at least one token; more than half of the window is never reserved.
        reserved_count = min(self.max_tokens or 1, context_window // 2)
        return _DEFAULT_PROFILE | ModelProfile(
            max_input_tokens=context_window - reserved_count,
            reasoning_output=engine.loaded_model.formats.can_reason,
        )

    def get_num_tokens_from_messages(
        self, messages: list[BaseMessage], tools: Sequence[Any] | None = None
    ) -> int:
        """Count the prompt tokens of `messages` and `tools`, with the chat template.

        Trimming also counts fragments of a history. One without a user message counts as if an
        empty one came first, because some templates require it.
        """
        if not messages:
            return 0
        with translate_errors():
            turns = list(map(convert_message, convert_to_messages(messages)))
            if all(turn.role != "user" for turn in turns):
                turns.insert(turns[0].role == "system", Message(role="user"))
            openai_tools = [convert_tool(tool) for tool in tools or ()]
            request = self.build_request(turns, tools=openai_tools, continue_final_message=False)
            return self._load_engine(None).count_prompt_tokens(request)

    def bind_tools(
        self,
        tools: Sequence[dict[str, Any] | type | Callable[..., Any] | BaseTool],
        *,
        tool_choice: dict[str, Any] | str | bool | None = None,
        strict: bool | None = None,
        **kwargs: Any,
    ) -> Runnable[LanguageModelInput, AIMessage]:
        """Bind `tools`. Arguments always match their schemas, regardless of `strict`.

        `tool_choice` is `"auto"`, `"none"`, `"any"` (or `"required"`, or `True`), a
        tool name, one of these as a dict, or OpenAI's `allowed_tools` dict.
        `parallel_tool_calls=False` allows at most one call.
        """
        openai_tools = [convert_tool(tool) for tool in tools]
        return self.bind(tools=openai_tools, tool_choice=tool_choice, **kwargs)

    def with_structured_output(
        self,
        schema: dict[str, Any] | type | None = None,
        *,
        method: Literal["json_schema", "function_calling", "json_mode"] = "json_schema",
        include_raw: bool = False,
        strict: bool | None = None,
        **kwargs: Any,
    ) -> Runnable[LanguageModelInput, Any]:
        """Return a runnable that outputs an instance of a pydantic `schema`, or else a dict.

        Every `method` enforces the schema during decoding. A result that the token limit
        truncates raises `GenerationError`. Other keywords are bound to the model.
        """
        if method not in ("json_schema", "function_calling", "json_mode"):
            raise RequestError(
                f"method must be 'json_schema', 'function_calling' or 'json_mode', got {method!r}."
            )
        if schema is None and method != "json_mode":
            raise RequestError("schema is required unless method='json_mode'.")
        schema = {"type": "object"} if schema is None else schema
        model = self.bind(
            response_schema=convert_schema(schema),
            ls_structured_output_format={
                "kwargs": {"method": method},
                "schema": get_traceable_schema(schema),
            },
            **kwargs,
        )
        parser: Runnable[AIMessage, Any] = JsonOutputParser()
        if isinstance(schema, type) and is_basemodel_subclass(schema):
            # Parse complete messages only: when streaming, it suppresses validation errors.
            parser = RunnableLambda(_JsonModeParser(pydantic_object=schema).invoke)

        def parse_with_raw(raw: AIMessage) -> dict[str, Any]:
            try:
                return {"raw": raw, "parsed": parser.invoke(raw), "parsing_error": None}
            except OutputParserException as error:
                return {"raw": raw, "parsed": None, "parsing_error": error}

        return model | (RunnableLambda(parse_with_raw) if include_raw else parser)

    @property
    def _llm_type(self) -> str:
        return "ata-chat"

    def _streaming_disabled(self, **kwargs: Any) -> bool:
        """A stream holds one reply, so `n` > 1 is generated without streaming."""
        return kwargs.get("n", self.n) not in (None, 1) or super()._streaming_disabled(**kwargs)

    def _get_llm_string(self, stop: list[str] | None = None, **kwargs: Any) -> str:
        return super()._get_llm_string(stop, **self._get_cache_params(kwargs))

    async def _agenerate_with_cache(self, *args: Any, **kwargs: Any) -> ChatResult:
        if self._is_cache_enabled():  # LangChain calls `_get_llm_string` on the event loop.
            await asyncio.to_thread(self._get_cache_params, {"model": kwargs.get("model")})
        return await super()._agenerate_with_cache(*args, **kwargs)

    def _submit_messages(
        self, messages: list[BaseMessage], stop: list[str] | None, kwargs: dict[str, Any]
    ) -> Stream:
        if messages and is_finished_reply(messages[-1]):
            kwargs = {"continue_final_message": False} | kwargs
        with translate_errors():
            return self._submit_request(list(map(convert_message, messages)), stop, **kwargs)

    def _generate_events(
        self, messages: list[BaseMessage], stop: list[str] | None, kwargs: dict[str, Any]
    ) -> Iterator[Event]:
        return self._read_events(self._submit_messages(messages, stop, kwargs))

    async def _agenerate_events(
        self, messages: list[BaseMessage], stop: list[str] | None, kwargs: dict[str, Any]
    ) -> AsyncGenerator[Event]:
        stream = await asyncio.to_thread(self._submit_messages, messages, stop, kwargs)
        async with aclosing(self._aread_events(stream)) as events:
            async for event in events:
                yield event
