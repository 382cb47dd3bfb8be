"""Users' regular expressions: size limits, matching with a timeout, and relaxation."""

import math
import re
from functools import lru_cache
from typing import Any

import regex

from ata_integrations.formats.schema.deadline import check_deadline, get_remaining_seconds

MAX_PATTERN_LENGTH = 4_096
MAX_EXPANDED_LENGTH = 20_000
"""`regex` unrolls minimum repetition counts while compiling, where no timeout applies."""

_TOKEN = re.compile(
    r"\\[pPxuN]\{[\w =-]*\}|\\.|\[\^?\]?(?:\\.|[^\]\\])*+\]?|\(\?<?[=!]|\{\d+(?:,\d*)?\}|.",
    re.DOTALL,
)
_LOOK_AROUNDS = ("(?=", "(?!", "(?<=", "(?<!")
_UNTOKENIZED_SYNTAX = re.compile(r"\(\?(?:#|[\w-]*(?:[xV]|\)[{+]))|\[:|\{\d*\s")
"""Syntax that `_TOKEN` would misread, such as comments, verbose mode and nested classes."""
_ESCAPE = re.compile(r"\\(?:[xu]\{([0-9a-fA-F]+)\}|.)")
_COMMENT = r"#.*\n"


@lru_cache(maxsize=64)
def compile_pattern(pattern: str) -> Any:
    """Compile `pattern`. Raise `ValueError` if it is invalid or too large."""
    check_deadline()
    if len(pattern) > MAX_PATTERN_LENGTH:
        raise ValueError(f"a pattern is longer than {MAX_PATTERN_LENGTH} characters")
    if estimate_expanded_length(pattern) > MAX_EXPANDED_LENGTH:
        raise ValueError(f"{pattern!r} repeats to more than {MAX_EXPANDED_LENGTH} characters")
    try:
        return regex.compile(_ESCAPE.sub(_convert_escape, pattern), cache_pattern=False)
    except regex.error as error:
        raise ValueError(f"the pattern {pattern!r} is invalid: {error}") from None


def has_match(pattern: str, text: str) -> bool:
    """Search `text` without the GIL. Raise `TimeoutError` once `limit_cpu_time` expires."""
    check_deadline()
    return bool(compile_pattern(pattern).search(text, timeout=get_remaining_seconds()))


def estimate_expanded_length(pattern: str) -> int:
    """Overestimate the length of `pattern` with each repetition unrolled to its minimum count."""
    if _UNTOKENIZED_SYNTAX.search(pattern):
        counts = re.findall(rf"\{{((?:[\d\s]|{_COMMENT})+)", pattern)
        factors = (int(re.sub(rf"\s|{_COMMENT}", "", count) or 1) or 1 for count in counts)
        group_repeat_count = min(pattern.count("+"), pattern.count(")"))
        return len(pattern) * math.prod(factors) * 2**group_repeat_count
    groups: list[list[int]] = [[0]]  # The lengths of the items in each open group.
    for token in _TOKEN.findall(pattern):
        if token.startswith("("):
            groups.append([0])
        elif token == ")" and len(groups) > 1:
            length = sum(groups.pop())
            groups[-1].append(length + 1)
        elif count := re.match(r"\{(\d+)", token):
            groups[-1][-1] *= int(count[1]) + 1
        elif token == "+":
            groups[-1][-1] *= 2
        elif token not in "*?":
            groups[-1].append(1)
    return sum(map(sum, groups))


def remove_assertions(pattern: str) -> str:
    """Remove word boundaries and look-arounds, which yields a superset of the matches."""
    kept, look_around_depth = [], 0
    for token in _TOKEN.findall(pattern):
        if look_around_depth or token in _LOOK_AROUNDS:
            look_around_depth += token.startswith("(") - (token == ")")
        elif token not in (r"\b", r"\B"):
            kept.append(r"\z" if token == r"\Z" else token)
    return "".join(kept)


def _convert_escape(escape: re.Match[str]) -> str:
    """Convert a braced code point escape, which `regex` lacks, to Python's syntax."""
    return rf"\U{escape[1]:0>8}" if escape[1] else escape[0]
