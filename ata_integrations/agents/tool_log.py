"""Tool calls with their results, as the text that a probe reads."""

import json
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import NamedTuple

from ata_integrations.protocol.request import Message

MAX_RESULT_LENGTH = 4000
MAX_RETRY_COUNT = 1
"""How often tools are called again after an error."""
_SEPARATOR = " returned: "


class ToolResult(NamedTuple):
    """One finished call."""

    name: str
    text: str
    is_error: bool


def collect_results(
    messages: Sequence[Message], ignored_name: str | None = None
) -> list[list[ToolResult]]:
    """Return the results of each turn that called a tool other than ``ignored_name``."""
    results = [message for message in messages if message.role == "tool"]
    batches = []
    for message in messages:
        batch = []
        for call in message.tool_calls:
            result = call.take_result(results) or Message(role="tool", is_error=True)
            arguments = json.dumps(call.arguments, ensure_ascii=False, default=str)
            content = result.content[:MAX_RESULT_LENGTH]
            content += " [truncated]" if content != result.content else ""
            if call.name != ignored_name:
                text = f"{call.name}({arguments}){_SEPARATOR}{content}"
                batch.append(ToolResult(call.name, text, result.is_error))
        batches += [batch] if batch else []
    return batches


def count_errors(batch: Iterable[ToolResult]) -> int:
    """Count the calls of ``batch`` that failed."""
    return sum(result.is_error for result in batch)


def count_failed_turns(batches: Sequence[Iterable[ToolResult]]) -> int:
    """Count the last ``batches`` that each have an error."""
    return len(list(takewhile(count_errors, reversed(batches))))


def format_log(batches: Iterable[Iterable[ToolResult]]) -> str:
    """Return one line for each call that succeeded."""
    return "\n".join(result.text for batch in batches for result in batch if not result.is_error)


def remove_calls(log: str) -> str:
    """Return the results in ``log``, without the tools' names and arguments."""
    return "\n".join(line.split(_SEPARATOR, 1)[-1] for line in log.splitlines())
