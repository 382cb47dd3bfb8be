"""The body of an OpenAI chat-completions request, and its conversion to a ``Request``."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, FailFast, Field, PositiveInt

from ata_integrations.compat.keywords import translate_call_keywords
from ata_integrations.compat.messages import translate_message_fields
from ata_integrations.errors import RequestError
from ata_integrations.model import LocalModel
from ata_integrations.protocol.request import Request, Sampling
from ata_integrations.protocol.stream import Stream
from ata_integrations.serving.base_request import BaseRequest
from ata_integrations.serving.chat_reply import ChatReply, FunctionCallReply
from ata_integrations.steering.settings import Mode
from ata_integrations.structure import Structure

if TYPE_CHECKING:
    from ata_integrations.backends.local_engine import Engine

_CALL_KEYWORDS = {
    *Sampling.model_fields,
    "continue_final_message",
    "data_spans",
    "instruction",
    "parallel_tool_calls",
    "reasoning_effort",
    "response_format",
    "stop",
    "tool_choice",
    "tools",
}


class _FunctionCall(BaseModel):
    name: str
    arguments: str | None


class _ToolCall(BaseModel):
    id: str
    function: _FunctionCall


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[Any] | None = None
    refusal: str | None = None
    reasoning: str | None = Field(None, alias="reasoning_content")
    tool_calls: Annotated[list[_ToolCall], FailFast()] | None = None
    function_call: _FunctionCall | None = None
    tool_call_id: str | None = None
    name: str | None = None


class _Function(BaseModel):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _Tool(BaseModel):
    type: Literal["function"] = "function"
    function: _Function


class _AllowedTools(BaseModel):
    mode: Literal["auto", "required"]
    tools: Annotated[list[_Tool], FailFast()]


class _AllowedToolChoice(BaseModel):
    type: Literal["allowed_tools"]
    allowed_tools: _AllowedTools


class _NamedSchema(BaseModel):
    definition: dict[str, Any] = Field(default={"type": "object"}, alias="schema")
    description: str | None = None


class _SchemaFormat(BaseModel):
    type: Literal["json_schema"]
    json_schema: _NamedSchema


class _PlainFormat(BaseModel):
    type: Literal["text", "json_object"]


class _Steering(BaseModel):
    """The steering settings of a client. ``profile`` is excluded because it is a server path."""

    model_config = ConfigDict(extra="forbid")

    mode: Mode | None = None
    alpha: float | None = None
    heads: int | None = None


def _expand_steering_mode(steering: Any) -> Any:
    return {"mode": steering} if isinstance(steering, str) else steering


def _convert_message(message: _Message) -> dict[str, Any]:
    fields = dict(message)
    if call := fields.pop("function_call"):
        fields["tool_calls"] = [*(message.tool_calls or ()), _ToolCall(id=call.name, function=call)]
    return translate_message_fields(fields)


class ChatRequest(BaseRequest):
    """A request body. An absent or null field defaults to the server's setting."""

    NO_OP_VALUES: ClassVar[dict[str, Any]] = {"modalities": ["text"], "verbosity": "medium"}

    messages: Annotated[list[_Message], FailFast()]
    max_completion_tokens: PositiveInt | None = None
    tools: Annotated[list[_Tool], FailFast()] | None = None
    tool_choice: Literal["auto", "none", "required"] | _Tool | _AllowedToolChoice | None = None
    parallel_tool_calls: bool | None = None
    functions: Annotated[list[_Function], FailFast()] | None = None
    function_call: Literal["auto", "none"] | _Function | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh"] | None = None
    response_format: _PlainFormat | _SchemaFormat | None = Field(None, discriminator="type")
    steering: Annotated[
        _Steering | None,
        BeforeValidator(_expand_steering_mode, json_schema_input_type=Mode | _Steering | None),
    ] = None
    structure: Structure | None = None
    instruction: str | None = None
    data_spans: Annotated[list[str], FailFast()] | None = None
    continue_final_message: bool | None = None

    def submit_choices(self, llm: LocalModel, engine: "Engine") -> Iterator[Stream]:
        """Yield a stream for each choice, with the settings of ``llm`` as defaults."""
        for request in self._split_choices(self.to_request(llm), engine):
            yield engine.submit(request, wait=False)

    def create_reply(self, model_id: str, engine: "Engine") -> ChatReply:
        """Return the serializer of the response."""
        return (FunctionCallReply if self.functions else ChatReply)(model_id, self.choice_count)

    def to_request(self, llm: LocalModel) -> Request:
        """Return the engine request, with the settings of ``llm`` as defaults."""
        keywords = self.model_dump(include=_CALL_KEYWORDS, exclude_none=True, by_alias=True)
        keywords["structure"] = self.structure
        if self.max_completion_tokens:  # It supersedes max_tokens in OpenAI's API.
            keywords["max_tokens"] = self.max_completion_tokens
        if self.steering:
            default_steering = dict(_expand_steering_mode(llm.steering))
            keywords["steering"] = default_steering | self.steering.model_dump(exclude_none=True)
        if self.functions or self.function_call:
            keywords |= self._translate_functions()
        messages = list(map(_convert_message, self.messages))
        return llm.build_request(messages, **translate_call_keywords(keywords, llm.temperature))

    def _translate_functions(self) -> dict[str, Any]:
        """Return the tool keywords for the deprecated ``functions`` and ``function_call``."""
        if self.tools or self.tool_choice:
            raise RequestError("functions and function_call cannot be combined with tools.")
        fields = self.model_dump(include={"functions", "function_call"})
        return {
            "tools": [{"function": function} for function in fields["functions"] or ()],
            "tool_choice": fields["function_call"],
            "parallel_tool_calls": False,
        }
