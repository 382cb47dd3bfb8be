"""Applying a request's settings to a framework's model, whose provider is known by its fields."""

import json
from typing import Any

from ata_integrations.errors import RequestError
from ata_integrations.execution.conversation import replace_user_text
from ata_integrations.protocol.request import Message, Request, Sampling

_FIELD_ALIASES = {
    "max_tokens": ("max_tokens", "num_predict", "max_new_tokens", "max_output_tokens"),
    "repetition_penalty": ("repetition_penalty", "repeat_penalty"),
}
PROBE_FIELDS = ("max_tokens", "temperature", "reasoning", "logprobs", "top_logprobs")
"""Probes set these, and work without them."""


def get_field_names(llm: Any) -> set[str]:
    """Return the pydantic fields of ``llm``."""
    return set(getattr(type(llm), "model_fields", ()))


def is_openai_compatible(llm: Any) -> bool:
    """Whether ``llm`` is a client of OpenAI's API, such as `ChatOpenAI` or `OpenAILike`."""
    names = get_field_names(llm)
    return "top_logprobs" in names and not names.isdisjoint({"openai_api_base", "api_base"})


def apply_settings(
    llm: Any, request: Request, extra_body: dict[str, Any] | None = None
) -> tuple[Any, dict[str, Any]]:
    """Return a copy of ``llm`` with the settings of ``request``, and keywords for its call.

    ``extra_body`` is the model's own, which the keyword of that name includes.
    """
    names, schema = get_field_names(llm), request.response_schema
    settings = request.model_dump(include=set(Sampling.model_fields), exclude_none=True)
    reasoning = settings.pop("reasoning", None)
    fields: dict[str, Any] = {}
    if not request.has_logprobs and getattr(llm, "logprobs", None) is None:
        settings.pop("logprobs", None)
    for name in list(settings):
        if field := next((f for f in _FIELD_ALIASES.get(name, (name,)) if f in names), None):
            fields[field] = settings.pop(name)
    settings = {name: value for name, value in settings.items() if name not in PROBE_FIELDS}
    keywords: dict[str, Any] = {}
    if is_openai_compatible(llm):
        base_url = getattr(llm, "openai_api_base", None) or getattr(llm, "api_base", None)
        extra_body = extra_body or {}
        if reasoning is not None and base_url and "api.openai.com" not in base_url:
            variables = (extra_body | settings).get("chat_template_kwargs", {})
            settings["chat_template_kwargs"] = variables | {"enable_thinking": reasoning}
        if schema is not None:
            json_schema = {"name": "result", "schema": schema}
            settings["response_format"] = {"type": "json_schema", "json_schema": json_schema}
        keywords = {"extra_body": extra_body | settings} if settings else {}
    elif settings:
        raise RequestError(f"{type(llm).__name__} has no field for {', '.join(settings)}.")
    elif "keep_alive" in names:  # Ollama.
        keywords = {} if schema is None else {"format": schema}
        if reasoning is not None:
            fields |= dict.fromkeys(names & {"reasoning", "thinking"}, reasoning)
    return llm.model_copy(update=fields) if fields else llm, keywords


def build_messages(request: Request) -> tuple[Message, ...]:
    """Return the messages to send, with the schema and any prefill in the last user message.

    Servers disagree on whether to continue a final assistant message, and few show the schema.
    """
    additions = []
    if request.continue_final_message and request.has_prefill:
        additions.append(request.messages[-1].content)
        request = request.model_copy(update={"messages": request.messages[:-1]})
    if request.response_schema is not None:
        schema = json.dumps(request.response_schema, ensure_ascii=False)
        additions.append(f"Reply only with JSON that matches this schema: {schema}")
    return replace_user_text(request, "\n\n".join([request.user_text, *additions])).messages
