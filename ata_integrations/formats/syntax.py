"""The description of a tool-call syntax, and the syntax for models that have none."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from ata_integrations.protocol.request import Tool, ToolCall

type ArgumentNotation = Literal["json", "xml", "gemma", "unknown"]
"""With `"unknown"`, only the tokenizer's `response_template` describes calls: no grammar does."""


@dataclass(frozen=True)
class TurnLayout:
    """How tools, calls and results are written for a template that does not render calls."""

    instruction: str = ""
    """Describes the call syntax in the system message, if the template does not."""
    has_tools_in_system_turn: bool = False
    """Whether the template reads the tools as JSON text from the system turn's `tools` key."""
    result_role: str = "tool"
    result_tags: tuple[str, str] = ("", "")


@dataclass(frozen=True)
class CallSyntax:
    """The text `prefix NAME infix ARGUMENTS (separator NAME infix ARGUMENTS)* suffix`."""

    prefix: str
    infix: str
    separator: str | None
    """`None` if a turn holds at most one call."""
    suffix: str
    empty_calls: str | None = None
    """The text of an empty list of calls, if the syntax has one."""
    notation: ArgumentNotation = "json"
    alternative_headers: tuple[tuple[str, str], ...] = ()
    """Other pairs of `prefix` and `infix` that the model may generate."""
    is_separate_message: bool = False
    """Whether a call replaces the answer's message, so that no text can precede it."""
    turn_layout: TurnLayout | None = None
    """`None` if the chat template renders calls and results."""

    @property
    def tag(self) -> str | None:
        """The tag that starts calls anywhere in a reply. Without one, calls must come first."""
        match = re.match(r"<[^<>]+>|\[[A-Z_]+\]", self.prefix)
        return match[0] if match else None

    @property
    def headers(self) -> list[tuple[str, str]]:
        """Every pair of `prefix` and `infix`."""
        return [(self.prefix, self.infix), *self.alternative_headers]

    def render_calls(self, calls: list[tuple[str, str]]) -> str:
        """Render `calls`, given as pairs of tool name and JSON arguments."""
        return "".join(self.render_segments(calls))

    def render_segments(self, calls: list[tuple[str, str]]) -> list[str]:
        """Render `calls` as segments. Those at even indices are syntax."""
        segments = []
        for index, (name, arguments) in enumerate(calls):
            opening = (self.separator or "") if index else self.prefix
            segments += [opening, name, self.infix, arguments]
        return [*segments, self.suffix]


FALLBACK_SYNTAX = CallSyntax(
    prefix='<tool_call>[{"name": "',
    infix='", "arguments": ',
    separator='}, {"name": "',
    suffix="}]</tool_call>",
    empty_calls="<tool_call>[]</tool_call>",
)
"""For models whose chat template has no usable tool syntax."""


def serialize_tool(tool: Tool) -> dict[str, Any]:
    """Convert `tool` to the dict that chat templates expect."""
    return {"type": "function", "function": tool.model_dump()}


def serialize_call(call: ToolCall) -> dict[str, Any]:
    """Convert `call` to the dict that chat templates expect."""
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}
