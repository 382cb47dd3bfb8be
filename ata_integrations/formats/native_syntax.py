"""A model's own tool-call syntax: inferred from sample turns, or recognised by its markers."""

import re
from typing import Any

from ata_integrations.formats.syntax import CallSyntax, TurnLayout, serialize_call, serialize_tool
from ata_integrations.formats.template_samples import (
    get_template_source,
    render_sample_exchange,
    render_sample_prompt,
)
from ata_integrations.protocol.request import Tool, ToolCall

_SAMPLE_TOOL = Tool(
    name="sample_tool",
    description="Sample description",
    parameters={"type": "object", "properties": {"n": {"type": "integer", "description": "N"}}},
)
_SAMPLE_CALLS = [
    ToolCall(id=f"sampleid{n}", name=_SAMPLE_TOOL.name, arguments={"n": n}) for n in (1, 2)
]
_SAMPLE_PATTERN = re.compile(
    r'(?P<prefix>.+?)sample_tool(?P<infix>.+?)\{"n": ?1\}'
    r'(?:(?P<separator>.+?)sample_tool(?P=infix)\{"n": ?2\})?(?P<suffix>.*)',
    re.DOTALL,
)
_EMPTY_REASONING = re.compile(r"\s*(?:<think>\s*)?</think>\s*")

_NAME_KEY, _ARGUMENTS_KEY = '{"name": "', '", "arguments": '
_LIST_INSTRUCTION = (
    "To use tools, reply with a JSON list of calls, each with a name and arguments, and then wait "
    "for their results."
)
_QWEN_XML = CallSyntax(
    "<tool_call>\n<function=",
    ">\n",
    "</function>\n</tool_call>\n<tool_call>\n<function=",
    "</function>\n</tool_call>",
    notation="xml",
)
_GEMMA_4 = CallSyntax(
    "<|tool_call>call:", "", "<tool_call|><|tool_call>call:", "<tool_call|>", notation="gemma"
)
_HARMONY = CallSyntax(  # Its templates render the last header, but gpt-oss prefers the first.
    "<|channel|>commentary to=functions.",
    " <|constrain|>json<|message|>",
    None,
    "",
    alternative_headers=(
        ("<|channel|>commentary to=functions.", " json<|message|>"),
        (" to=functions.", "<|channel|>commentary json<|message|>"),
    ),
    is_separate_message=True,
)
_GRANITE_3 = CallSyntax(
    f"<|tool_call|>[{_NAME_KEY}",
    _ARGUMENTS_KEY,
    f"}}, {_NAME_KEY}",
    "}]",
    turn_layout=TurnLayout(f"{_LIST_INSTRUCTION} Start the list with <|tool_call|>."),
)
_PHI_4_MINI = CallSyntax(
    f"<|tool_call|>[{_NAME_KEY}",
    _ARGUMENTS_KEY,
    f"}}, {_NAME_KEY}",
    "}]<|/tool_call|>",
    turn_layout=TurnLayout(
        f"{_LIST_INSTRUCTION} Put the list between <|tool_call|> and <|/tool_call|>.",
        has_tools_in_system_turn=True,
        result_role="tool_response",
    ),
)
_HERMES = CallSyntax(
    f"<tool_call>\n{_NAME_KEY}",
    _ARGUMENTS_KEY,
    f"}}\n</tool_call>\n<tool_call>\n{_NAME_KEY}",
    "}\n</tool_call>",
    turn_layout=TurnLayout(result_tags=("<tool_response>\n", "\n</tool_response>")),
)
_UNKNOWN = CallSyntax("", "", "", "", notation="unknown")

_SYNTAX_BY_RENDERED_CALL = {
    "<tool_call>\n<function=sample_tool>\n<parameter=n>\n1\n</parameter>": _QWEN_XML,
    "<|tool_call>call:sample_tool{n:1}": _GEMMA_4,
    "to=functions.sample_tool": _HARMONY,
}
_SYNTAX_BY_INSTRUCTION = {"<|tool_call|>": _GRANITE_3, '<tool_call>\n{"name"': _HERMES}
"""For templates that list the tools and describe calls, but ignore a turn's `tool_calls`."""


def infer_native_syntax(tokenizer: Any, end_texts: list[str]) -> CallSyntax | None:
    """Return the syntax that the model was trained on, or `None` if its template shows none."""
    tools = [serialize_tool(_SAMPLE_TOOL)]
    prompt = render_sample_prompt(tokenizer, tools=tools)
    if _SAMPLE_TOOL.description not in prompt:
        return _PHI_4_MINI if "<|/tool|>" in get_template_source(tokenizer) else None
    for call_count in (2, 1):
        turn = {"content": "", "tool_calls": list(map(serialize_call, _SAMPLE_CALLS[:call_count]))}
        if exchange := render_sample_exchange(tokenizer, turn, tools=tools):
            break
    has_rendered_call = exchange.count(_SAMPLE_TOOL.name) > prompt.count(_SAMPLE_TOOL.name)
    known = _SYNTAX_BY_RENDERED_CALL if has_rendered_call else _SYNTAX_BY_INSTRUCTION
    for marker, syntax in known.items():
        if marker in exchange:
            return syntax
    reply = exchange.removeprefix(prompt) if exchange.startswith(prompt) else ""
    response_fields = (getattr(tokenizer, "response_template", None) or {}).get("fields", {})
    can_parse = has_rendered_call and "tool_calls" in response_fields
    return _parse_sample_reply(reply, end_texts) or (_UNKNOWN if can_parse else None)


def _parse_sample_reply(reply: str, end_texts: list[str]) -> CallSyntax | None:
    """Return the syntax of the rendered sample calls, if their arguments are JSON."""
    # The parser assigns call ids, so the model does not generate them.
    reply = re.sub(r',\s*"id":\s*"sampleid\d"', "", reply)
    if reasoning := _EMPTY_REASONING.match(reply):
        reply = reply[reasoning.end() :]
    match = _SAMPLE_PATTERN.fullmatch(reply.lstrip())
    if not match or "sampleid" in reply:
        return None
    suffix = match["suffix"]
    for end_text in end_texts:
        suffix = suffix.partition(end_text)[0]
    syntax = CallSyntax(match["prefix"], match["infix"], match["separator"], suffix.rstrip())
    is_recognizable = syntax.tag or syntax.prefix.startswith(("{", "["))
    return syntax if is_recognizable and _SAMPLE_TOOL.name not in syntax.infix else None
