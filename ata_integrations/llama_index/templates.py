"""Restrict steering to the user's query within LlamaIndex's prompt templates."""

from collections.abc import Mapping, Sequence
from typing import Any

from llama_index.core.prompts import BasePromptTemplate, PromptType

from ata_integrations.protocol.request import Message

_QUESTION_ANSWERING_TYPES = (
    PromptType.CUSTOM,
    PromptType.QUESTION_ANSWER,
    PromptType.SIMPLE_INPUT,
    PromptType.SUMMARY,
)
_CONTEXT_VARIABLES = {"context_str", "context_messages", "chat_history"}


def get_template_settings(
    prompt: BasePromptTemplate, prompt_args: Mapping[str, Any], user_text: str
) -> dict[str, Any]:
    """Return the request fields for `prompt`, whose last user message rendered as `user_text`.

    A template that answers `query_str` is steered on `query_str` alone. One that routes, ranks,
    rewrites, refines or summarises is not steered.
    """
    variables = {**prompt.kwargs, **prompt_args}
    prompt_type = prompt.metadata.get("prompt_type", PromptType.CUSTOM)
    is_answer = prompt_type in _QUESTION_ANSWERING_TYPES and "existing_answer" not in variables
    if not is_answer or prompt.output_parser:
        return {"steering": "off"}
    if query := str(variables.get("query_str") or "").strip():
        return {"instruction": query} if query in user_text else {"steering": "off"}
    return {"steering": "off"} if _CONTEXT_VARIABLES & variables.keys() else {}


def is_react_prompt(messages: Sequence[Message]) -> bool:
    """Return whether the reply is one ReAct step, where a user message may be a tool result."""
    return any(
        message.role == "system" and "Action Input:" in message.content for message in messages
    )
