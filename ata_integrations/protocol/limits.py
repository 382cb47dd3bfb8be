"""Size limits on a request, checked before any template, tokenizer or grammar runs."""

import json
import re
from typing import Any

from ata_integrations.errors import PromptTooLongError, RequestError

MAX_MESSAGE_COUNT = 4_096
MAX_PAST_CALL_COUNT = 4_096
MAX_TOOL_COUNT = 512
MAX_STOP_COUNT = 256
MAX_TOP_LOGPROB_COUNT = 20
MAX_LOGIT_BIAS_COUNT = 4_096
MAX_DEFINITIONS_LENGTH = 262_144
"""Characters of JSON in all tools and the response schema together."""
MAX_JSON_DEPTH = 100

_SURROGATE = re.compile(r"[\ud800-\udfff]")


def check_limit(size: int, limit: int, unit: str) -> None:
    """Raise `PromptTooLongError` if `size` exceeds `limit`."""
    if size > limit:
        raise PromptTooLongError(f"The request has {size:,} {unit}; the limit is {limit:,}.")


def check_unicode(text: str, subject: str) -> None:
    """Raise `RequestError` if `text` cannot be encoded as UTF-8."""
    if _SURROGATE.search(text):
        raise RequestError(f"{subject} is not valid Unicode: it has a lone surrogate.")


def serialize_json(value: Any, subject: str) -> str:
    """Serialize `value` to measure it. Raise `RequestError` if it is circular or not Unicode."""
    try:
        text = json.dumps(value, ensure_ascii=False, default=str)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{subject} cannot be serialized as JSON: {error}.") from None
    check_unicode(text, subject)
    return text


def check_json_depth(value: Any, subject: str) -> None:
    """Raise `RequestError` if `value` nests more than `MAX_JSON_DEPTH` containers."""
    level = [value]
    for _ in range(MAX_JSON_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list | tuple)
        ]
        if not level:
            return
    raise RequestError(f"{subject} is nested more than {MAX_JSON_DEPTH} levels deep.")
