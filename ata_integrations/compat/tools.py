"""Translate `tools` and `tool_choice` from OpenAI's and Anthropic's formats."""

from collections.abc import Mapping
from typing import Any

from ata_integrations.errors import RequestError
from ata_integrations.protocol.request import Tool


def translate_tool_keywords(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Return `keywords` with `tools` and `tool_choice` as `Request` fields."""
    fields = dict(keywords)
    if "tools" in fields:
        fields["tools"] = [_convert_tool(tool) for tool in fields["tools"]]
    match fields.get("tool_choice"):
        case None:
            pass
        case {"type": "allowed_tools"} as choice:
            # Chat Completions nests `mode` and `tools`; the Responses API does not.
            fields |= _restrict_tools(fields.get("tools", []), choice.get("allowed_tools", choice))
        case choice:
            fields["tool_choice"] = convert_tool_choice(choice)
    return fields


def convert_tool_choice(choice: Any) -> Any:
    """Return `"auto"`, `"none"`, `"required"` or a tool name; other values pass through."""
    match choice:
        case None | False:
            return "auto"
        case True | "any":
            return "required"
        case {"function": {"name": name}} | {"name": name}:
            return name
        case {"type": "auto" | "any" | "none" as choice_type}:
            return convert_tool_choice(choice_type)
    return choice


def _convert_tool(tool: Any) -> Any:
    match tool:
        case {"function": dict(function)} | ({"type": "function"} as function):
            return {key: function[key] for key in Tool.model_fields if function.get(key)}
        case {"type": tool_type}:
            raise RequestError(f"Only function tools are supported, not type={tool_type!r}.")
    return tool.model_dump() if isinstance(tool, Tool) else tool


def _restrict_tools(tools: list[Any], allowed_tools: Any) -> dict[str, Any]:
    match allowed_tools:
        case {"mode": "auto" | "required" as mode, "tools": [*entries]}:
            allowed_names = [convert_tool_choice(entry) for entry in entries]
        case _:
            raise RequestError(
                "tool_choice of type 'allowed_tools' requires mode='auto' or 'required' and a "
                f"list of tools, got {allowed_tools!r:.200}."
            )
    tool_names = {_get_tool_name(tool) for tool in tools}
    for name in allowed_names:
        if not isinstance(name, str) or name not in tool_names:
            raise RequestError(f"tool_choice allows {name!r:.200}, which is not in tools.")
    allowed = set(allowed_names)
    return {
        "tools": [tool for tool in tools if _get_tool_name(tool) in allowed],
        "tool_choice": mode,
    }


def _get_tool_name(tool: Any) -> str:
    match tool:
        case {"name": str(name)}:
            return name
    raise RequestError(f"A tool requires a name, got {tool!r:.200}.")
