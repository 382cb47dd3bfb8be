"""The framework-independent request: messages, tools and sampling settings."""

import json
import re
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from ata_integrations.errors import RequestError
from ata_integrations.protocol import limits
from ata_integrations.protocol.template_options import RESERVED_TEMPLATE_KWARGS
from ata_integrations.steering.settings import Steering
from ata_integrations.structure import Structure

_TEXT_BLOCK_TYPES = ("text", "input_text", "output_text")
_MEDIA_TYPE = re.compile(r"(input_)?(image|audio|video|file|document|media|text-plain)(_url)?")
_PAYLOAD_KEYS = {
    "url",
    "base64",
    "data",
    "source",
    "source_type",
    "file_id",
    "file_data",
    "file_uri",
}


class _FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class ToolCall(_FrozenModel):
    """One call of a tool."""

    id: str
    name: str
    arguments: dict[str, Any]

    @classmethod
    def from_history(cls, call_id: str | None, name: str | None, arguments: Any) -> Self:
        """Build a past call whose `arguments` are a dict, JSON text or `None`.

        Arguments that are not a JSON object, such as truncated text, are kept under the key
        `invalid_json`, because chat templates require a mapping.
        """
        parsed = {} if arguments is None else arguments
        if isinstance(arguments, str):
            with suppress(ValueError, RecursionError):
                parsed = json.loads(arguments.strip() or "{}")
        if not isinstance(parsed, dict):
            parsed = {"invalid_json": arguments}
        return cls(id=call_id or "", name=name or "", arguments=parsed)

    def take_result(self, results: list[Message]) -> Message | None:
        """Remove and return the first of `results` that belongs to this call."""
        for index, result in enumerate(results):
            if result.tool_call_id in (self.id, None):
                return results.pop(index)
        return None


class Tool(_FrozenModel):
    """A function that the model may call; `parameters` is a JSON Schema."""

    name: str
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}


class Message(_FrozenModel):
    """One chat message. `content` may also be given as `None` or as a list of text blocks.

    In a tool result or an assistant turn, a block that is neither text nor media, such as
    another provider's `server_tool_call`, is rendered as JSON.
    """

    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    name: str | None = None
    """The speaker, rendered as `name: content`. In a tool result, the name of the tool."""
    is_error: bool = False
    """Whether a tool result reports a failure, rendered as `Error: content`."""
    data_spans: tuple[str, ...] = ()
    """Substrings of `content` that hold no sub-task. Document blocks are always among them."""
    reasoning: str = ""
    """An assistant's reasoning, which some templates show again after its tool calls."""

    @model_validator(mode="before")
    @classmethod
    def _mark_documents(cls, fields: Any) -> Any:
        blocks = fields.get("content") if isinstance(fields, dict) else None
        if not isinstance(blocks, list | tuple):
            return fields
        documents = [b for b in blocks if isinstance(b, dict) and b.get("type") == "text-plain"]
        texts = [_get_block_text(block, fields.get("role")) for block in documents]
        return fields | {"data_spans": (*fields.get("data_spans", ()), *texts)}

    @field_validator("content", mode="before")
    @classmethod
    def _join_blocks(cls, content: Any, info: ValidationInfo) -> Any:
        if isinstance(content, list | tuple):
            content = "\n".join(_get_block_text(block, info.data.get("role")) for block in content)
        if isinstance(content, str):
            limits.check_unicode(content, "A message")
        return "" if content is None else content


def _get_block_text(block: Any, role: str | None) -> str:
    match block:
        case str():
            return block
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "text-plain", "text": str(text)}:
            return "\n".join(filter(None, (block.get("title"), block.get("context"), text)))
        case {"text": str(text)} if block.get("type") in _TEXT_BLOCK_TYPES or len(block) == 1:
            return text
    block_type = block.get("type") if isinstance(block, dict) else type(block).__name__
    if role in ("tool", "assistant") and isinstance(block, dict) and not _is_media(block):
        return json.dumps(block, ensure_ascii=False, default=str)
    raise RequestError(f"Only text is supported, but a message has a block of type {block_type!r}.")


def _is_media(block: dict[str, Any]) -> bool:
    """Whether `block` contains or links to media. A record that only names a file does not."""
    block_type = str(block.get("type"))
    return bool(_MEDIA_TYPE.fullmatch(block_type)) and any(
        key in _PAYLOAD_KEYS or _MEDIA_TYPE.fullmatch(str(key)) for key in block
    )


type _LogitBias = Annotated[float, Field(ge=-100, le=100)]


class Sampling(BaseModel):
    """Sampling settings, with defaults on a model class and overrides per call.

    `None` selects the value in the model's `generation_config`.
    """

    max_tokens: PositiveInt | None = None
    """The limit on the whole reply. `None`: `max_new_tokens`, else the context window."""
    context_window: PositiveInt | None = None
    """The limit on the prompt and the reply together, if lower than the model's."""
    temperature: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    """0 is greedy."""
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: NonNegativeInt | None = None
    min_p: float | None = Field(default=None, ge=0, le=1)
    repetition_penalty: float | None = Field(default=None, ge=1e-6, le=1e6)
    """Bounded, so that dividing or multiplying a logit by it cannot overflow."""
    repetition_window: NonNegativeInt | None = None
    """How many of the last tokens `repetition_penalty` covers. `None`: all, with the prompt."""
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    """Subtracted from the logit of each token that has been generated."""
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    """Subtracted from a token's logit once for each time that it has been generated."""
    logit_bias: dict[NonNegativeInt, _LogitBias] | None = Field(
        default=None, max_length=limits.MAX_LOGIT_BIAS_COUNT
    )
    """Added to the logits, by token id."""
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**63)
    logprobs: bool | None = None
    """Whether the answer has the log-probability of each generated token."""
    top_logprobs: int | None = Field(default=None, ge=0, le=limits.MAX_TOP_LOGPROB_COUNT)
    """How many of the most probable tokens to list at each position. Implies `logprobs`."""
    reasoning: bool | None = None
    """Whether the model reasons before it answers. `None`: as its chat template decides."""
    chat_template_kwargs: dict[str, Any] | None = None
    """Variables for the chat template, such as `reasoning_effort` or `documents`."""

    @property
    def has_logprobs(self) -> bool:
        """Whether log-probabilities are requested. `logprobs=False` overrides `top_logprobs`."""
        return bool(self.top_logprobs) if self.logprobs is None else self.logprobs

    @field_validator("chat_template_kwargs")
    @classmethod
    def _reject_reserved_kwargs(cls, variables: dict[str, Any] | None) -> dict[str, Any] | None:
        if reserved := sorted(RESERVED_TEMPLATE_KWARGS.intersection(variables or ())):
            raise ValueError(f"chat_template_kwargs must not set {', '.join(reserved)}")
        return variables


class Request(Sampling, _FrozenModel):
    """One call to a model."""

    messages: tuple[Message, ...]
    stop: tuple[str, ...] = Field(default=(), max_length=limits.MAX_STOP_COUNT)
    steering: Steering = Steering()
    structure: Structure | None = None
    """Skips identification. Its text must occur in the last user message."""
    instruction: str | None = None
    """The user's text within the last user message, if a prompt template surrounds it."""
    data_spans: tuple[str, ...] = ()
    """Substrings of the messages that hold no sub-task, such as a quoted ticket."""
    continue_final_message: bool | None = None
    """Whether a final assistant message is a prefill (`True`) or a finished turn (`False`).

    With `None`, it is finished if it has a `name`, if the reply must be JSON or a tool call, or
    if the model's most likely next token ends the turn.
    """
    tools: tuple[Tool, ...] = ()
    tool_choice: str = "auto"
    """`"auto"`, `"none"`, `"required"` or the name of a tool."""
    parallel_tool_calls: bool = True
    response_schema: dict[str, Any] | None = None
    """A JSON Schema that the reply's text must match."""

    @property
    def user_index(self) -> int | None:
        """The index of the last user message."""
        indices = reversed(range(len(self.messages)))
        return next((index for index in indices if self.messages[index].role == "user"), None)

    @property
    def user_text(self) -> str:
        """The content of the last user message, or `""`."""
        return "" if (index := self.user_index) is None else self.messages[index].content

    @property
    def has_prefill(self) -> bool:
        """Whether the reply continues the last message instead of starting a new turn."""
        last = self.messages[-1] if self.messages else None
        if last is None or last.role != "assistant":
            return False
        if self.continue_final_message is not None:
            return self.continue_final_message
        is_unconstrained = self.response_schema is None and self.tool_choice in ("auto", "none")
        return is_unconstrained and not last.name

    def get_prompt_text(self) -> str:
        """Concatenate the text that the prompt will contain, to bound its length cheaply."""
        texts = []
        for message in self.messages:
            is_named = message.role != "tool" and message.content.strip()
            texts += [message.name or "" if is_named else "", message.content]
            for call in message.tool_calls:
                texts += [call.name, limits.serialize_json(call.arguments, "A tool call")]
        current_turn = self.messages[self.user_index or 0 :]
        texts += [message.reasoning for message in current_turn if message.tool_calls]
        for tool in self.tools:
            if self.tool_choice in ("auto", "required", tool.name):
                texts.append(limits.serialize_json(dict(tool), "A tool"))
        return "".join(texts)

    @model_validator(mode="after")
    def _check_limits(self) -> Self:
        calls = [call for message in self.messages for call in message.tool_calls]
        limits.check_limit(len(self.messages), limits.MAX_MESSAGE_COUNT, "messages")
        limits.check_limit(len(calls), limits.MAX_PAST_CALL_COUNT, "past tool calls")
        limits.check_limit(len(self.tools), limits.MAX_TOOL_COUNT, "tools")
        subject = "A tool, the response schema or chat_template_kwargs"
        definitions = [*map(dict, self.tools), self.response_schema, self.chat_template_kwargs]
        length = len(limits.serialize_json(definitions, subject))
        limits.check_limit(length, limits.MAX_DEFINITIONS_LENGTH, "characters of tools and schemas")
        limits.check_json_depth(definitions, subject)
        arguments = [call.arguments for call in calls]
        limits.serialize_json(arguments, "A tool call")  # Rejects cycles before the traversal.
        limits.check_json_depth(arguments, "A tool call")
        return self

    @field_validator("stop", mode="before")
    @classmethod
    def _normalize_stop(cls, stop: Any) -> Any:
        return (stop,) if isinstance(stop, str) else stop or ()

    @classmethod
    def build(cls, **fields: Any) -> Self:
        """Validate `fields`, raising `RequestError` for an unknown or out-of-range one."""
        try:
            return cls(**fields)
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            raise RequestError(f"Invalid request. {'; '.join(problems)}.") from None
