"""Convert the engine's events to LlamaIndex responses."""

import json
from collections.abc import Sequence
from contextlib import closing
from typing import Any

from llama_index.core.base.llms.types import (
    ChatMessage,
    ChatResponse,
    ChatResponseAsyncGen,
    ChatResponseGen,
    TextBlock,
    ThinkingBlock,
    ToolCallBlock,
)
from pydantic_core import from_json

from ata_integrations.compat.logprobs import serialize_logprobs
from ata_integrations.protocol.outputs import Answer, Event, ReasoningDelta, TextDelta
from ata_integrations.protocol.request import ToolCall
from ata_integrations.protocol.stream import Stream


class ResponseAccumulator:
    """Accumulates events, because a LlamaIndex chunk holds the whole reply so far and a `delta`."""

    def __init__(self) -> None:
        self._text = self._reasoning = ""
        self._calls: dict[int, ToolCall] = {}
        self._argument_texts: dict[int, str] = {}

    def add_event(self, event: Event) -> ChatResponse:
        """Return the cumulative response after `event`. The last has the usage and the report."""
        if isinstance(event, Answer):
            return convert_answer_to_response(event, delta="")
        if isinstance(event, TextDelta):
            self._text += event.text
        elif isinstance(event, ReasoningDelta):
            self._reasoning += event.text
            message = build_message(self._text, self._reasoning, list(self._calls.values()))
            fields = {"thinking_delta": event.text}  # Agents forward it in `AgentStream`.
            return ChatResponse(message=message, delta="", additional_kwargs=fields)
        else:
            new_call = ToolCall(id=event.id or "", name=event.name or "", arguments={})
            call = self._calls.get(event.index, new_call)
            argument_text = self._argument_texts.get(event.index, "") + event.arguments
            self._argument_texts[event.index] = argument_text
            arguments = parse_partial_json(argument_text)
            self._calls[event.index] = call.model_copy(update={"arguments": arguments})
        message = build_message(self._text, self._reasoning, list(self._calls.values()))
        if not isinstance(event, TextDelta):
            return ChatResponse(message=message, delta="")
        metadata = {"subtask_index": event.subtask_index}
        return ChatResponse(message=message, delta=event.text, additional_kwargs=metadata)


def convert_answer_to_response(answer: Answer, delta: str | None = None) -> ChatResponse:
    """Convert a complete answer. `raw` repeats the metadata, because agents forward only `raw`."""
    message = build_message(answer.text, answer.reasoning, answer.tool_calls)
    metadata = build_response_metadata(answer)
    return ChatResponse(message=message, delta=delta, raw=metadata, additional_kwargs=metadata)


def build_response_metadata(answer: Answer) -> dict[str, Any]:
    """Return the report, finish reason and usage, under the keys that token counters read."""
    usage = {
        "prompt_tokens": answer.input_tokens,
        "completion_tokens": answer.output_tokens,
        "total_tokens": answer.input_tokens + answer.output_tokens,
    }
    metadata = {"ata": answer.report, "finish_reason": answer.finish_reason, "usage": usage}
    if answer.logprobs is not None:
        metadata["logprobs"] = serialize_logprobs(answer.logprobs)
    return metadata


def parse_partial_json(text: str) -> dict[str, Any]:
    """Parse a prefix of a JSON object; return `{}` if `text` is not one."""
    try:
        value = from_json(text, allow_partial="trailing-strings")
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def stream_responses(stream: Stream) -> ChatResponseGen:
    """Yield a cumulative response per event. Closing the generator cancels generation."""
    with closing(stream):
        yield from map(ResponseAccumulator().add_event, stream)


async def astream_responses(stream: Stream) -> ChatResponseAsyncGen:
    """Run `stream_responses` without blocking the event loop."""
    accumulator = ResponseAccumulator()
    with closing(stream):
        async for event in stream:
            yield accumulator.add_event(event)


def build_message(text: str, reasoning: str, calls: Sequence[ToolCall]) -> ChatMessage:
    """Return an assistant message."""
    blocks: list[Any] = [ThinkingBlock(content=reasoning)] if reasoning else []
    blocks += [TextBlock(text=text)] if text or not calls else []
    blocks += [
        ToolCallBlock(tool_call_id=call.id, tool_name=call.name, tool_kwargs=call.arguments)
        for call in calls
    ]
    # Chat engines and streaming programs still read calls in OpenAI's format.
    openai_calls = [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": json.dumps(call.arguments)},
        }
        for call in calls
    ]
    additional_kwargs = {"tool_calls": openai_calls} if calls else {}
    return ChatMessage(role="assistant", blocks=blocks, additional_kwargs=additional_kwargs)
