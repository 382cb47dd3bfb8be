"""Merging of system messages, for chat templates that drop or reject them."""

from collections.abc import Iterator
from typing import Any

type _Messages = list[dict[str, Any]]


def iterate_system_layouts(messages: _Messages) -> Iterator[_Messages]:
    """Yield `messages`, then with one leading system message, then with none."""
    yield messages
    if any(message["role"] == "system" for message in messages[1:]):
        yield _merge_into_first(messages)
    if any(message["role"] == "system" for message in messages):
        yield _merge_into_user_messages(messages)


def _merge_into_first(messages: _Messages) -> _Messages:
    systems = [message for message in messages if message["role"] == "system"]
    content = "\n\n".join(message["content"] for message in systems)
    others = [message for message in messages if message["role"] != "system"]
    return [systems[0] | {"content": content}, *others]


def _merge_into_user_messages(messages: _Messages) -> _Messages:
    """Join each system message with the user or system messages next to it."""
    merged: _Messages = []
    for previous, message in zip([None, *messages], messages, strict=False):
        roles = {message["role"], previous["role"] if previous else "assistant"}
        if "system" in roles and roles <= {"system", "user"}:
            merged[-1]["content"] += "\n\n" + message["content"]
        else:
            merged.append(message | ({"role": "user"} if message["role"] == "system" else {}))
    return merged
