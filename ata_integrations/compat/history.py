"""Repair a trimmed or interrupted history by pairing tool calls with tool results."""

from collections.abc import Iterable, Iterator

from ata_integrations.protocol.request import Message, ToolCall

MISSING_RESULT_TEXT = "Nothing. The call was not completed."


def repair_history(messages: Iterable[Message]) -> tuple[Message, ...]:
    """Add a result for each unanswered call and a call for each orphaned result."""
    groups: list[tuple[Message, list[Message]]] = []
    for message in messages:
        if message.role != "tool":
            groups.append((message, []))
        elif groups and groups[-1][0].role == "assistant":
            groups[-1][1].append(message)
        else:
            groups.append((Message(role="assistant"), [message]))
    return tuple(message for group in groups for message in _pair_calls_with_results(*group))


def _pair_calls_with_results(turn: Message, results: list[Message]) -> Iterator[Message]:
    missing_result = Message(role="tool", content=MISSING_RESULT_TEXT)
    pairs = [(call, call.take_result(results) or missing_result) for call in turn.tool_calls]
    pairs += [
        (ToolCall(id=orphan.tool_call_id or "", name=orphan.name or "tool", arguments={}), orphan)
        for orphan in results
    ]
    yield turn.model_copy(update={"tool_calls": tuple(call for call, _ in pairs)})
    yield from (result.model_copy(update={"tool_call_id": call.id}) for call, result in pairs)
