"""Convert LangChain messages to the engine's, and the engine's outputs to LangChain messages."""

from collections.abc import Sequence
from typing import Any

from langchain_core.language_models import LanguageModelInput
from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    BaseMessage,
    ChatMessage,
    FunctionMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
    UsageMetadata,
    convert_to_messages,
)
from langchain_core.messages.tool import tool_call, tool_call_chunk
from langchain_core.prompt_values import PromptValue

from ata_integrations.backends.chat_backend import get_finish_reason
from ata_integrations.compat.logprobs import serialize_logprobs
from ata_integrations.compat.messages import get_standard_role, translate_message_fields
from ata_integrations.errors import RequestError
from ata_integrations.protocol.outputs import (
    Answer,
    Event,
    ReasoningDelta,
    TextDelta,
    ToolCallDelta,
)
from ata_integrations.protocol.request import Message, ToolCall
from ata_integrations.retrieval import SourcedAnswer

_ROLE_BY_CLASS = {
    HumanMessage: "user",
    AIMessage: "assistant",
    SystemMessage: "system",
    ToolMessage: "tool",
    FunctionMessage: "tool",
}
REASONING_KEY = "reasoning_content"  # `content_blocks` reads it from `additional_kwargs`.


def convert_input_to_messages(model_input: LanguageModelInput) -> list[BaseMessage]:
    """Return the messages of a string, a message sequence or a prompt value."""
    if isinstance(model_input, PromptValue):
        return model_input.to_messages()
    if not isinstance(model_input, Sequence):
        raise RequestError(
            "The input must be a string, a list of messages or a PromptValue, got "
            f"{type(model_input).__name__}."
        )
    return convert_to_messages([model_input] if isinstance(model_input, str) else model_input)


def find_last_user_index(messages: Sequence[BaseMessage]) -> int | None:
    """Return the index of the last user message, or `None`."""
    indices = reversed(range(len(messages)))
    return next((index for index in indices if _get_role(messages[index]) == "user"), None)


def get_last_user_text(messages: Sequence[BaseMessage]) -> str:
    """Return the last user message's text as the engine receives it, or `""`."""
    index = find_last_user_index(messages)
    return "" if index is None else convert_message(messages[index]).content


def is_finished_reply(message: BaseMessage) -> bool:
    """Return whether `response_metadata` shows that a model generated `message` to its end."""
    return get_finish_reason(message.response_metadata) == "stop"


def convert_message(message: BaseMessage) -> Message:
    """Convert a LangChain message to the engine's."""
    fields: dict[str, Any] = {
        "role": _get_role(message),
        "content": message.content,
        "name": message.name or message.additional_kwargs.get("name"),
    }
    if isinstance(message, ToolMessage):
        fields |= {"tool_call_id": message.tool_call_id, "is_error": message.status == "error"}
    if isinstance(message, AIMessage):
        fields["refusal"] = message.additional_kwargs.get("refusal")
        fields["reasoning"] = message.additional_kwargs.get(REASONING_KEY)
        fields["tool_calls"] = [
            ToolCall.from_history(call["id"], call["name"], call["args"])
            for calls in (message.tool_calls, message.invalid_tool_calls)
            for call in calls
        ]
    return Message(**translate_message_fields(fields))


def convert_to_langchain_message(message: Message) -> BaseMessage:
    """Convert one of the engine's messages to LangChain's."""
    fields: dict[str, Any] = {"content": message.content, "name": message.name}
    if message.role == "tool":
        fields["status"] = "error" if message.is_error else "success"
        return ToolMessage(tool_call_id=message.tool_call_id or "", **fields)
    if message.role == "assistant":
        return _build_ai_message(message.tool_calls, message.reasoning, **fields)
    return (SystemMessage if message.role == "system" else HumanMessage)(**fields)


def _build_ai_message(calls: Sequence[ToolCall], reasoning: str, **fields: Any) -> AIMessage:
    return AIMessage(
        additional_kwargs={REASONING_KEY: reasoning} if reasoning else {},
        tool_calls=[tool_call(name=call.name, args=call.arguments, id=call.id) for call in calls],
        **fields,
    )


def _get_role(message: BaseMessage) -> str:
    if isinstance(message, ChatMessage):
        return get_standard_role(message.role) or message.role
    roles = (role for base, role in _ROLE_BY_CLASS.items() if isinstance(message, base))
    return next(roles, message.type)


def convert_answer_to_message(answer: Answer, model_name: str) -> AIMessage:
    """Convert a complete answer to a message."""
    return _build_ai_message(
        answer.tool_calls,
        answer.reasoning,
        content=answer.text,
        usage_metadata=build_usage_metadata(answer),
        response_metadata=build_response_metadata(answer, model_name),
    )


def convert_message_to_answer(message: AIMessage) -> Answer:
    """Convert a message that has a report back to an answer."""
    turn, metadata = convert_message(message), message.response_metadata
    usage = message.usage_metadata or {"input_tokens": 0, "output_tokens": 0}
    return Answer(
        turn.content,
        turn.tool_calls,
        metadata["finish_reason"],
        usage["input_tokens"],
        usage["output_tokens"],
        metadata["ata"],
        reasoning=turn.reasoning,
    )


def convert_event_to_chunk(event: Event, model_name: str) -> AIMessageChunk:
    """Convert `event` to a chunk. Only the last has metadata, since LangChain sums chunks."""
    if isinstance(event, TextDelta):
        # An extra field is dropped when chunks are summed, whereas metadata would be merged.
        extra_fields: dict[str, Any] = {"subtask_index": event.subtask_index}
        return AIMessageChunk(content=event.text, **extra_fields)
    if isinstance(event, ReasoningDelta):
        return AIMessageChunk(content="", additional_kwargs={REASONING_KEY: event.text})
    if isinstance(event, ToolCallDelta):
        call = tool_call_chunk(
            name=event.name, args=event.arguments, id=event.id, index=event.index
        )
        return AIMessageChunk(content="", tool_call_chunks=[call])
    return AIMessageChunk(
        content="",
        usage_metadata=build_usage_metadata(event),
        response_metadata=build_response_metadata(event, model_name),
        chunk_position="last",
    )


def build_usage_metadata(answer: Answer) -> UsageMetadata:
    """Return the token counts of `answer`."""
    return UsageMetadata(
        input_tokens=answer.input_tokens,
        output_tokens=answer.output_tokens,
        total_tokens=answer.input_tokens + answer.output_tokens,
    )


def build_response_metadata(answer: Answer, model_name: str) -> dict[str, Any]:
    """Return the model name, finish reason, report and any retrieved sources."""
    metadata: dict[str, Any] = {
        "model_name": model_name,
        "finish_reason": answer.finish_reason,
        "ata": answer.report,
    }
    if answer.logprobs is not None:
        metadata["logprobs"] = serialize_logprobs(answer.logprobs)
    if isinstance(answer, SourcedAnswer):
        metadata["sources"] = [
            [document.model_dump(exclude={"type"}) for document in documents]
            for documents in answer.sources
        ]
    return metadata
