"""Serialization of engine events as OpenAI chat completions and completion chunks."""

import json
from collections.abc import Iterator, Sequence

from ata_integrations.compat.logprobs import serialize_logprobs
from ata_integrations.protocol.outputs import (
    Answer,
    Event,
    ReasoningDelta,
    TextDelta,
    ToolCallDelta,
)
from ata_integrations.serving.base_reply import BaseReply, JsonObject


class ChatReply(BaseReply):
    """The report is in the extra field ``ata``; with several choices, also in each choice."""

    ID_PREFIX, COMPLETION_TYPE, CHUNK_TYPE = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def build_completion(self, answers: Sequence[Answer]) -> JsonObject:
        """Return the body of a non-streaming response."""
        return super().build_completion(answers) | {"ata": answers[0].report}

    def build_first_chunk(self, index: int) -> JsonObject:
        """Return the chunk that starts choice ``index`` and carries the role."""
        return self._build_chunk(index, {"role": "assistant", "content": ""})

    def build_chunks(self, index: int, event: Event) -> Iterator[JsonObject]:
        """Yield the chunks that represent ``event`` of choice ``index``."""
        match event:
            case TextDelta(text, None):
                yield self._build_chunk(index, {"content": text})
            case TextDelta(text, subtask_index):
                yield self._build_chunk(index, {"content": text, "subtask_index": subtask_index})
            case ReasoningDelta(text):
                yield self._build_chunk(index, {"reasoning_content": text})
            case ToolCallDelta(call_index, arguments, call_id, name):
                call = {"index": call_index, **_build_tool_call(call_id, name, arguments)}
                yield self._build_chunk(index, self._format_calls([call]))
            case Answer():
                choice = {"index": index, "delta": {}, **self._build_ending(event)}
                yield self._wrap_choices([choice]) | {"ata": event.report}

    def _build_choice(self, index: int, answer: Answer) -> JsonObject:
        message: JsonObject = {"role": "assistant", "content": answer.text}
        if answer.reasoning:
            message["reasoning_content"] = answer.reasoning
        if answer.tool_calls:
            calls = [
                _build_tool_call(call.id, call.name, json.dumps(call.arguments, ensure_ascii=False))
                for call in answer.tool_calls
            ]
            message |= {"content": answer.text or None, **self._format_calls(calls)}
        report = {"ata": answer.report} if self._choices_per_prompt > 1 else {}
        return {"index": index, "message": message, **self._build_ending(answer), **report}

    def _build_chunk(self, index: int, delta: JsonObject) -> JsonObject:
        return self._wrap_choices([{"index": index, "delta": delta, "finish_reason": None}])

    def _build_ending(self, answer: Answer) -> JsonObject:
        logprobs = None if answer.logprobs is None else serialize_logprobs(answer.logprobs)
        return {"finish_reason": answer.finish_reason, "logprobs": logprobs}

    def _format_calls(self, calls: list[JsonObject]) -> JsonObject:
        return {"tool_calls": calls}


class FunctionCallReply(ChatReply):
    """The reply to a request with the deprecated ``functions``, which allows one call."""

    def _build_ending(self, answer: Answer) -> JsonObject:
        is_call = answer.finish_reason == "tool_calls"
        return super()._build_ending(answer) | (
            {"finish_reason": "function_call"} if is_call else {}
        )

    def _format_calls(self, calls: list[JsonObject]) -> JsonObject:
        return {"function_call": calls[0]["function"]}


def _build_tool_call(call_id: str | None, name: str | None, arguments: str) -> JsonObject:
    """Without ``call_id``, return the continuation of a streamed call."""
    if call_id is None:
        return {"function": {"arguments": arguments}}
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
