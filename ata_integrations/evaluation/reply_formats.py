"""Normalization of replies that are JSON or bare lists of answers."""

import json
import re
from typing import Any

_CODE_FENCE = re.compile(r"\A```\w*|```\Z")
_SEPARATOR = re.compile(r"[;\n]|,(?!\d{3}\b)")
_FINAL_SUMMARY = re.compile(
    r"\b(?:answers|results|solutions)\b[^.:\n]{0,40}?(?:\bare\b:?|:) *([^\n]{1,200}?)"
    r"(?:,? respectively)?[.*]*\Z",
    re.IGNORECASE,
)
_MAX_SHORT_ANSWER_WORDS = 3


def convert_to_prose(reply: str) -> str:
    """Remove the reasoning block from `reply`, and render JSON as one line per entry."""
    reply = reply.rpartition("</think>")[2].strip()
    try:
        value = json.loads(_CODE_FENCE.sub("", reply))
        while isinstance(value, dict) and len(value) == 1:
            [value] = value.values()
        if isinstance(value, dict):
            lines = (f"{key.replace('_', ' ')}: {_flatten_value(v)}" for key, v in value.items())
            return "\n".join(lines)
        if isinstance(value, list):
            return "\n".join(f"{n}: {_flatten_value(item)}" for n, item in enumerate(value, 1))
    except ValueError, RecursionError:
        pass
    return reply


def split_short_answers(reply: str, task_count: int) -> list[str] | None:
    """Return `task_count` short answers, if `reply` is such a list or ends in one."""
    candidates = [_SEPARATOR.split(reply), _split_inline_list(reply, task_count)]
    if task_count > 1 and (summary := _FINAL_SUMMARY.search(reply[-400:])):
        candidates.append(_SEPARATOR.split(re.sub(r"\band\b", ";", summary[1])))
    for candidate in reversed(candidates):
        answers = [answer.strip() for answer in candidate if answer.strip()]
        is_short = all(len(answer.split()) <= _MAX_SHORT_ANSWER_WORDS for answer in answers)
        if len(answers) == task_count and is_short:
            return answers
    return None


def _split_inline_list(reply: str, item_count: int) -> list[str]:
    pattern = " +".join(rf"\(?{n}[.):] +(\S+(?: \S+){{0,2}}?)" for n in range(1, item_count + 1))
    match = re.fullmatch(pattern, reply)
    return list(match.groups()) if match else []


def _flatten_value(value: Any) -> str:
    if isinstance(value, dict | list):
        return "; ".join(map(_flatten_value, value.values() if isinstance(value, dict) else value))
    return " ".join(str(value).split())
