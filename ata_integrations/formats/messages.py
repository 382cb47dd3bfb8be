"""Conversion of messages, tool calls and tool results to chat-template turns."""

import json
from collections.abc import Iterator, Sequence
from itertools import accumulate, count
from typing import Any

from ata_integrations.errors import RequestError
from ata_integrations.formats.syntax import CallSyntax, TurnLayout, serialize_call
from ata_integrations.protocol.request import Message, Tool, ToolCall

type _Turn = dict[str, Any]
type _CallResults = list[tuple[ToolCall, str]]

_TOOLS_INSTRUCTION = """\
You can call these functions:
<tools>{tools}</tools>

To call one or more of them, reply in this form and no other:
<tool_call>[{{"name": "function_name", "arguments": {{"parameter": "value"}}}}]</tool_call>"""
_OPTIONAL_CALL_INSTRUCTION = "\nIf no function is needed, answer in plain words."
_CONTINUE_INSTRUCTION = (
    "If something is missing, call another function. Otherwise tell me the result in plain words."
)
_ANSWER_INSTRUCTION = "Your calls are done. Use these results to answer my request briefly."


def build_tools_instruction(tools: Sequence[Tool], is_call_required: bool) -> str:
    """Build the system text that offers `tools` to a model without a native tool syntax."""
    text = _TOOLS_INSTRUCTION.format(tools=_dump_json([tool.model_dump() for tool in tools]))
    return text if is_call_required else text + _OPTIONAL_CALL_INSTRUCTION


def build_schema_instruction(schema: dict[str, Any]) -> str:
    """Build the system text that requests JSON matching `schema`."""
    return f"Give your final answer as JSON that fits this schema:\n{_dump_json(schema)}"


def add_instruction(turns: list[_Turn], instruction: str, is_syntax: bool = False) -> list[_Turn]:
    """Return `turns` with `instruction` appended to the system message.

    With `is_syntax`, the control tokens in `instruction` are not escaped.
    """
    if not instruction:
        return turns
    has_system = bool(turns) and turns[0]["role"] == "system"
    system = turns[0] if has_system else _create_turn("system", "")
    content = f"{system['content']}\n\n{instruction}" if has_system else instruction
    fields = (
        {"syntax_spans": [(len(content) - len(instruction), len(content))]} if is_syntax else {}
    )
    return [system | {"content": content, **fields}, *turns[has_system:]]


def add_tool_layout(turns: list[_Turn], tools: Sequence[Tool], layout: TurnLayout) -> list[_Turn]:
    """Return `turns` with the parts of the tool prompt that the chat template does not write."""
    turns = add_instruction(turns, layout.instruction, is_syntax=True)
    if not layout.has_tools_in_system_turn:
        return turns
    return [turns[0] | {"tools": _dump_json([tool.model_dump() for tool in tools])}, *turns[1:]]


def build_native_turns(messages: Sequence[Message], syntax: CallSyntax) -> list[_Turn]:
    """Build turns that show tool calls and results in the model's own `syntax`."""
    # Some templates require ids of nine alphanumeric characters.
    call_ids = (f"call{index:05}" for index in count())
    turns: list[_Turn] = []
    user_index = 0
    for message, results in _pair_results(messages):
        content = _render_content(message)
        if message.role == "user":  # Reasoning is shown only until the next user message.
            for turn in turns[user_index:]:
                turn.pop("reasoning_content", None)
            user_index = len(turns)
        if not results:
            turns.append(_create_turn(message.role, content))
            continue
        if syntax.turn_layout:
            turns += _build_text_turns(content, results, syntax, syntax.turn_layout)
            continue
        # A template with one message before a call shows the content there.
        has_reasoning = message.reasoning and not (content and syntax.is_separate_message)
        fields = {"reasoning_content": message.reasoning} if has_reasoning else {}
        results = [(call.model_copy(update={"id": next(call_ids)}), text) for call, text in results]
        for group in [results] if syntax.separator is not None else [[pair] for pair in results]:
            calls = [serialize_call(call) for call, _ in group]
            turns.append(_create_turn("assistant", content, tool_calls=calls, **fields))
            content, fields = "", {}
            for call, text in group:
                turns.append(_create_turn("tool", text, tool_call_id=call.id, name=call.name))
    return turns


def build_fallback_turns(messages: Sequence[Message], syntax: CallSyntax | None) -> list[_Turn]:
    """Build turns for any template: calls become assistant text, and results user text.

    `syntax` is `None` if no tool is offered, because the model would imitate rendered calls.
    """
    turns: list[_Turn] = []
    is_after_results = False
    for message, results in _pair_results(messages):
        content = _render_content(message)
        if results:
            calls = [(call.name, _dump_json(call.arguments)) for call, _ in results]
            content += syntax.render_calls(calls) if syntax else ""
            lines = [
                f"{call.name}({_dump_json(call.arguments)}) returned: {text}"
                for call, text in results
            ]
            lines += ["", _CONTINUE_INSTRUCTION if syntax else _ANSWER_INSTRUCTION]
            turns.append(_create_turn("assistant", content or "One moment."))
            turns.append(_create_turn("user", "\n".join(lines)))
        elif is_after_results and message.role == "user":  # Many templates need alternating roles.
            turns[-1]["content"] += f"\n\n{content}"
        else:
            turns.append(_create_turn(message.role, content))
        is_after_results = bool(results)
    return turns


def get_answered_calls(messages: Sequence[Message], syntax: CallSyntax) -> dict[str, str]:
    """Map the reply prefix of each call since the last user message to the name of its tool."""
    calls: dict[str, str] = {}
    for message in messages:
        calls = {} if message.role == "user" else calls
        for call in message.tool_calls:
            calls[syntax.prefix + call.name + syntax.infix + _dump_json(call.arguments)] = call.name
    return calls


def _build_text_turns(
    content: str, results: _CallResults, syntax: CallSyntax, layout: TurnLayout
) -> list[_Turn]:
    """Write calls and results into the turns' content, for a template that ignores `tool_calls`."""
    calls = [(call.name, _dump_json(call.arguments)) for call, _ in results]
    opening_tag, closing_tag = layout.result_tags
    return [
        _join_segments("assistant", ["", content, *syntax.render_segments(calls)]),
        *(
            _join_segments(layout.result_role, [opening_tag, text, closing_tag])
            for _, text in results
        ),
    ]


def _join_segments(role: str, segments: list[str]) -> _Turn:
    """Create a turn in which only the `segments` at even indices may hold control tokens."""
    offsets = list(accumulate(map(len, segments), initial=0))
    spans = list(zip(offsets[::2], offsets[1::2], strict=True))
    return _create_turn(role, "".join(segments), syntax_spans=spans)


def _pair_results(messages: Sequence[Message]) -> Iterator[tuple[Message, _CallResults]]:
    """Yield each non-tool message, with its calls and the text of their results."""
    groups: list[tuple[Message, list[Message]]] = []
    for message in messages:
        if message.role != "tool":
            groups.append((message, []))
        elif groups and groups[-1][0].tool_calls:
            groups[-1][1].append(message)
        else:
            raise RequestError("A tool result must follow the assistant turn that called the tool.")
    for message, results in groups:
        pairs = [(call, _take_result_text(call, results)) for call in message.tool_calls]
        if results:
            raise RequestError(f"The tool result {results[0].tool_call_id!r} matches no call.")
        yield message, pairs


def _take_result_text(call: ToolCall, results: list[Message]) -> str:
    if result := call.take_result(results):
        return _render_content(result)
    raise RequestError(f"The call {call.id!r} of {call.name!r} has no tool result after it.")


def _render_content(message: Message) -> str:
    """Prefix `content` with the speaker name or error status, which most templates ignore."""
    content = message.content
    if message.is_error and not content.startswith("Error:"):
        content = f"Error: {content}"
    if message.name and message.role != "tool" and content.strip():
        content = f"{message.name}: {content}"
    return content


def _create_turn(role: str, content: str, **fields: Any) -> _Turn:
    return {"role": role, "content": content, **fields}


def _dump_json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise RequestError(f"Tools, schemas and arguments must be JSON: {error}") from None
