"""Translate Hugging Face, Ollama and OpenAI keyword arguments into model and request fields.

Unknown keywords pass through unchanged, so that validation rejects them by name.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from ata_integrations.compat.pipelines import get_pipeline_keywords
from ata_integrations.compat.schemas import convert_ollama_format, convert_response_format
from ata_integrations.compat.tools import translate_tool_keywords
from ata_integrations.errors import RequestError

OLLAMA_REPETITION_WINDOW = 64
"""The default of `repeat_last_n`."""

_NESTED_KEYWORD_GROUPS = (
    *("pipeline_kwargs", "generate_kwargs", "model_kwargs"),
    *("extra_body", "options"),
)
_CALL_ALIASES = {
    "max_new_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "num_predict": "max_tokens",
    "num_ctx": "context_window",
    "repeat_penalty": "repetition_penalty",
    "repeat_last_n": "repetition_window",
    "stop_sequences": "stop",
}
_SOURCE_ALIASES = {"model_id": "model", "model_name": "model", "tokenizer_name": "tokenizer"}
_CONSTRUCTOR_ALIASES = {
    **_CALL_ALIASES,
    **_SOURCE_ALIASES,
    "torch_dtype": "dtype",
    "device_map": "device",
    "request_timeout": "timeout",
}
# Each keyword is accepted only with the value that matches the engine's behaviour.
_FIXED_VALUES = {
    "skip_prompt": True,
    "return_full_text": False,
    "is_chat_model": True,
    "task": "text-generation",
    "num_beams": 1,
    "num_return_sequences": 1,
    "backend": "pipeline",
    "mirostat": 0,
    "tfs_z": 1,
}
_SCHEMA_CONVERTERS = {"format": convert_ollama_format, "response_format": convert_response_format}
# Ollama's negative values for "no limit".
_UNLIMITED_VALUES = {"num_predict": (-1, -2), "repeat_last_n": (-1,)}
_IGNORED_KEYWORDS = (
    # Usage is always reported, schemas are always enforced, and batching is continuous.
    *("stream_usage", "strict", "batch_size"),
    # These configure a remote API, and do not affect the reply.
    *("api_key", "base_url", "organization", "default_headers", "max_retries"),
    *("keep_alive", "validate_model_on_init"),
)
_UNSET_IF_NONE = (
    *("steering", "stop", "tools", "tool_choice", "parallel_tool_calls"),
    *("device", "dtype", "format", "response_format", "gguf_file"),
)


def is_loaded_object(source: Any) -> bool:
    """Return whether `source` is a loaded model or tokenizer, as opposed to a hub id or path."""
    return hasattr(source, "name_or_path")


def translate_constructor_keywords(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `LocalModel` fields for a constructor's `keywords`."""
    if "llm" in keywords:
        keywords = _merge_pipeline_keywords(keywords)
    # A name that accompanies a loaded model or tokenizer is only a label.
    labels = {
        alias for alias, field in _SOURCE_ALIASES.items() if is_loaded_object(keywords.get(field))
    }
    keywords = {name: value for name, value in keywords.items() if name not in labels}
    fields = _resolve_aliases(keywords, _CONSTRUCTOR_ALIASES, None)
    match fields.get("device"):
        case int(device_index):
            fields["device"] = "cpu" if device_index < 0 else f"cuda:{device_index}"
        case device if type(device).__module__ == "torch":
            fields["device"] = str(device)
    if type(dtype := fields.get("dtype")).__module__ == "torch":
        fields["dtype"] = str(dtype).removeprefix("torch.")
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    if gguf_file := fields.pop("gguf_file", None):
        fields["model"] = f"{fields.get('model', '.')}/{gguf_file}"
    return fields


def _merge_pipeline_keywords(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Replace `llm` with the keywords of its pipeline, which the other keywords override."""
    overrides = {name: value for name, value in keywords.items() if name != "llm"}
    defaults = _resolve_aliases(get_pipeline_keywords(keywords["llm"]), _CALL_ALIASES, None)
    overrides = _resolve_aliases(overrides, _CALL_ALIASES, defaults.get("temperature"))
    return defaults | {name: value for name, value in overrides.items() if value is not None}


def translate_call_keywords(
    keywords: Mapping[str, Any], default_temperature: float | None
) -> dict[str, Any]:
    """Return the `Request` fields for a call's `keywords`. Idempotent.

    `default_temperature` is the model's, which `do_sample=True` requires to be positive unless
    `keywords` has a temperature.
    """
    return translate_tool_keywords(_resolve_aliases(keywords, _CALL_ALIASES, default_temperature))


def _resolve_aliases(
    keywords: Mapping[str, Any], aliases: Mapping[str, str], default_temperature: float | None
) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    has_repeat_penalty = False
    for name, value in _flatten_keywords(keywords):
        is_unset = value is None and name in (*aliases, *_FIXED_VALUES, *_UNSET_IF_NONE)
        if is_unset or name in _IGNORED_KEYWORDS:
            continue
        has_repeat_penalty |= name == "repeat_penalty"
        if value in _UNLIMITED_VALUES.get(name, ()):
            fields.setdefault(aliases[name], None)
        elif name not in _FIXED_VALUES:
            field = aliases.get(name, name)
            if name in _SCHEMA_CONVERTERS:
                field, value = "response_schema", _SCHEMA_CONVERTERS[name](value)
            if value is None:
                value = fields.get(field)
            elif fields.get(field) not in (None, value):
                raise RequestError(f"{name}={value!r} conflicts with {field}={fields[field]!r}.")
            fields[field] = value
        elif value != _FIXED_VALUES[name]:
            raise RequestError(
                f"{name}={value!r} is not supported, only {name}={_FIXED_VALUES[name]!r}."
            )
    if has_repeat_penalty:
        fields.setdefault("repetition_window", OLLAMA_REPETITION_WINDOW)
    fields = _translate_reasoning_effort(fields)
    do_sample = fields.pop("do_sample", None)
    if do_sample and not fields.get("temperature", default_temperature):
        raise RequestError("do_sample=True requires temperature > 0.")
    return fields if do_sample or do_sample is None else fields | {"temperature": 0}


def _translate_reasoning_effort(fields: dict[str, Any]) -> dict[str, Any]:
    """Convert OpenAI's `reasoning_effort`, or Ollama's `reasoning="low"`, to our two fields."""
    effort = fields.pop("reasoning_effort", None)
    if fields.get("reasoning") in ("low", "medium", "high"):
        effort = fields.pop("reasoning")
    if effort is None:
        return fields
    if fields.get("reasoning") is None:
        fields["reasoning"] = effort != "none"
    if effort != "none":
        variables = fields.get("chat_template_kwargs") or {}
        fields["chat_template_kwargs"] = {**variables, "reasoning_effort": effort}
    return fields


def _flatten_keywords(keywords: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in keywords.items():
        if name in _NESTED_KEYWORD_GROUPS and isinstance(value, Mapping | None):
            yield from (value or {}).items()
        else:
            yield name, value
