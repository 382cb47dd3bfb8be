"""Translate messages in OpenAI's format, with any provider's roles and content blocks."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from ata_integrations.errors import RequestError
from ata_integrations.protocol.request import ToolCall

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "ai", "chatbot", "model"), "assistant"),
    **dict.fromkeys(("tool", "function"), "tool"),
}
_REASONING_BLOCK_TYPES = ("reasoning", "reasoning_content", "thinking", "redacted_thinking")
_TOOL_CALL_BLOCK_TYPES = (
    "tool_use",
    "tool_call",
    "tool_call_chunk",
    "invalid_tool_call",
    "function_call",
)


def get_standard_role(role: str) -> str | None:
    """Return the `Message` role for a provider's `role`, or `None` if there is none."""
    return _ROLES.get(role)


def translate_message_fields(message: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `Message` fields for `message`. A `refusal` is appended to the content.

    An assistant's reasoning blocks move from the content to `reasoning`.
    """
    fields = dict(message)
    if (role := get_standard_role(fields["role"])) is None:
        raise RequestError(f"A message cannot have the role {fields['role']!r}.")
    tool_calls = [convert_tool_call(call) for call in fields.get("tool_calls") or ()]
    content, refusal = fields.get("content"), fields.pop("refusal", None)
    if role == "assistant" and isinstance(content, list):
        fields["reasoning"] = fields.get("reasoning") or "".join(map(_get_reasoning, content))
        content = list(_filter_assistant_blocks(content, has_tool_calls=bool(tool_calls)))
    if refusal and isinstance(content, list):
        content = [*content, refusal]
    elif refusal:
        content = [content, refusal] if content else refusal
    if not isinstance(fields.get("reasoning"), str):
        fields.pop("reasoning", None)
    return fields | {"role": role, "content": content, "tool_calls": tool_calls}


def convert_tool_call(call: Any) -> ToolCall:
    """Convert a past tool call in OpenAI's format. Its arguments may be truncated JSON."""
    if isinstance(call, ToolCall):
        return call
    match call.model_dump() if isinstance(call, BaseModel) else call:
        case {"id": call_id, "function": {"name": name, "arguments": arguments}}:
            return ToolCall.from_history(call_id, name, arguments)
    raise RequestError(f"A past tool call requires an id and a function, got {call!r:.200}.")


def _get_reasoning(block: Any) -> str:
    match block:
        case {"type": "reasoning", "reasoning": str(text)}:
            return text
    return ""


def _filter_assistant_blocks(blocks: Sequence[Any], *, has_tool_calls: bool) -> Iterator[Any]:
    # Tool call blocks duplicate `tool_calls`.
    omitted_types = _REASONING_BLOCK_TYPES + (_TOOL_CALL_BLOCK_TYPES if has_tool_calls else ())
    for block in blocks:
        if isinstance(block, dict) and block.get("type") == "non_standard":
            block = block.get("value", block)
        if not isinstance(block, dict) or block.get("type") not in omitted_types:
            yield _remove_encrypted_fields(block)


def _remove_encrypted_fields(value: Any) -> Any:
    """Remove `encrypted_*` fields, which are long and which only their provider can read."""
    if isinstance(value, list):
        return [_remove_encrypted_fields(item) for item in value]
    if isinstance(value, dict):
        return {
            key: _remove_encrypted_fields(item)
            for key, item in value.items()
            if not str(key).startswith("encrypted_")
        }
    return value
