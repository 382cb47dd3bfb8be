"""The transformers `response_template` that splits one request's reply into fields."""

import re
from typing import Any

from ata_integrations.formats.notations import CONTENT_PARSERS
from ata_integrations.formats.reasoning import REASONING_FIELDS
from ata_integrations.formats.reply_spec import ReplySpec
from ata_integrations.formats.syntax import FALLBACK_SYNTAX, CallSyntax

type ResponseTemplate = dict[str, Any]

_CALL_TRANSFORM = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}


def build_response_template(
    spec: ReplySpec, tokenizer_template: ResponseTemplate | None
) -> ResponseTemplate | None:
    """Return the tokenizer's template with any missing field added, or `None` if none applies.

    Without a `tool_calls` field, JSON calls remain in the content for `Parser` to stream.
    """
    reasoning, syntax = spec.reasoning_syntax, spec.syntax
    if not (reasoning or spec.is_free_text_allowed) and syntax.notation == "json":
        return None  # The grammar generates no delimiter that the tokenizer's fields would need.
    fields = dict(tokenizer_template["fields"]) if tokenizer_template else {}
    if reasoning and fields.keys().isdisjoint(REASONING_FIELDS):
        fields = reasoning.build_response_fields() | fields
    if not spec.tool_schemas or syntax is FALLBACK_SYNTAX:
        fields.pop("tool_calls", None)
    elif syntax.notation in ("xml", "gemma") or syntax.is_separate_message:
        fields.setdefault("tool_calls", _build_call_field(syntax))
    if not fields.keys() - {"content"}:
        return None
    fields.setdefault("content", {})
    fields = {name: field | {"optional": True} for name, field in fields.items()}
    return (tokenizer_template or {"start_anchor_pattern": r"\A"}) | {"fields": fields}


def _build_call_field(syntax: CallSyntax) -> dict[str, Any]:
    headers = (
        re.escape(prefix) + r"(?P<name>\S+?)" + (re.escape(infix) or r"(?=\{)")
        for prefix, infix in syntax.headers
    )
    close = {"close": syntax.suffix} if syntax.suffix else {}
    field = {"open_pattern": "|".join(headers), "repeats": True, "transform": _CALL_TRANSFORM}
    return field | close | CONTENT_PARSERS[syntax.notation]
