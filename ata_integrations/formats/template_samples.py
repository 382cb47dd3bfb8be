"""Sample conversations, rendered to find out how a chat template behaves."""

from typing import Any

from jinja2 import TemplateError

_QUESTION = {"role": "user", "content": "Sample question"}


def get_template_source(tokenizer: Any) -> str:
    """Return the source of the tokenizer's chat templates, or "" if it has none."""
    source = tokenizer.chat_template or ""
    return "".join(source.values()) if isinstance(source, dict) else source


def render_sample_prompt(tokenizer: Any, **variables: Any) -> str:
    """Render a question and the generation prompt, or return "" if the template rejects it."""
    return _render_turns(tokenizer, [_QUESTION], add_generation_prompt=True, **variables)


def render_sample_exchange(tokenizer: Any, reply: dict[str, Any], **variables: Any) -> str:
    """Render a question and the assistant turn `reply`, or return "" if the template rejects it."""
    return _render_turns(tokenizer, [_QUESTION, {"role": "assistant", **reply}], **variables)


def _render_turns(tokenizer: Any, turns: list[dict[str, Any]], **variables: Any) -> str:
    if not tokenizer.chat_template:
        return ""
    try:
        return tokenizer.apply_chat_template(turns, tokenize=False, **variables)
    except TemplateError, TypeError:
        return ""
