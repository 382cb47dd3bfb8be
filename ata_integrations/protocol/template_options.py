"""The inputs of a chat template other than its messages and tools."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

RESERVED_TEMPLATE_KWARGS = frozenset(
    {
        *("self", "conversation", "conversations", "messages", "tools", "chat_template"),
        *("add_generation_prompt", "continue_final_message", "sanitize_control_tokens"),
        *("tokenize", "tokenizer_kwargs", "padding", "truncation", "max_length"),
        *("return_tensors", "return_dict", "return_assistant_tokens_mask"),
    }
)
"""The parameters of `apply_chat_template` itself, which `chat_template_kwargs` must not set."""


@dataclass(frozen=True)
class TemplateOptions:
    """How one request's conversation is rendered."""

    variables: Mapping[str, Any] = field(default_factory=dict)
    get_prompt_suffix: Callable[[str], str] = lambda _: ""
    """Maps a prompt that ends with the generation prompt to the text that must follow it."""
