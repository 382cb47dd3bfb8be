"""Requests that derive from the caller's: with another user message, or with more turns."""

from typing import Any

from ata_integrations.protocol.request import Message, Request

_PROBE_SETTINGS: dict[str, Any] = {
    "tools": (),
    "tool_choice": "auto",
    "response_schema": None,
    "stop": (),
    "continue_final_message": None,
    "temperature": 0,
    "reasoning": False,
    "logit_bias": None,
    "presence_penalty": None,
    "frequency_penalty": None,
    "logprobs": False,
}


def replace_user_text(request: Request, text: str) -> Request:
    """Return ``request`` with ``text`` as its last user message."""
    if (index := request.user_index) is None or text == request.user_text:
        return request
    messages = list(request.messages)
    messages[index] = messages[index].model_copy(update={"content": text})
    return request.model_copy(update={"messages": tuple(messages)})


def append_turn(request: Request, answer: str, text: str) -> Request:
    """Return ``request`` followed by its ``answer`` and the user message ``text``."""
    turns = Message(role="assistant", content=answer), Message(role="user", content=text)
    return request.model_copy(update={"messages": (*request.messages, *turns)})


def append_prefill(request: Request, text: str) -> Request:
    """Return ``request`` with a reply that starts with ``text``."""
    messages = (*request.messages, Message(role="assistant", content=text))
    return request.model_copy(update={"messages": messages, "continue_final_message": True})


def disable_reasoning(request: Request) -> Request:
    """Return ``request`` with ``reasoning=False``, so that its reply starts with the answer."""
    return request.model_copy(update={"reasoning": False})


def create_probe(request: Request, max_tokens: int | None = None) -> Request:
    """Return a greedy, unconstrained request that ends with the last user message."""
    messages = request.messages[: (request.user_index or 0) + 1]
    settings = _PROBE_SETTINGS | {"messages": messages, "max_tokens": max_tokens}
    return request.model_copy(update=settings)
