"""Converts the events of transformers' response parser to reasoning, text and tool-call deltas."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from transformers.utils.chat_parsing import ResponseParser

from ata_integrations.errors import SchemaViolationError
from ata_integrations.formats.notations import get_parameter_types
from ata_integrations.formats.parser import (
    Parser,
    create_call_id,
    create_cut_off_error,
    validate_values,
)
from ata_integrations.formats.reasoning import REASONING_FIELDS
from ata_integrations.formats.reply_spec import ReplySpec
from ata_integrations.formats.response_template import ResponseTemplate
from ata_integrations.protocol.outputs import Delta, ReasoningDelta, ToolCallDelta

type _Event = dict[str, Any]


class _StreamStripper:
    """`str.strip` for text that arrives in chunks."""

    def __init__(self, has_text: bool = False) -> None:
        self._has_text, self._whitespace = has_text, ""

    def add_text(self, text: str) -> str:
        """Return the text so far that is not leading or trailing whitespace."""
        text = self._whitespace + text if self._has_text else text.lstrip()
        stripped = text.rstrip()
        self._has_text |= bool(stripped)
        self._whitespace = text[len(stripped) :]
        return stripped


class FieldParser:
    """A `ReplyParser` over a `response_template`. A `Parser` receives the content field."""

    def __init__(
        self, spec: ReplySpec, template: ResponseTemplate, prefix: str, has_prefill: bool
    ) -> None:
        self._spec, self._has_call_field = spec, "tool_calls" in template["fields"]
        tools = _describe_tools(spec) if self._has_call_field else None
        self._response_parser = ResponseParser(template, prefix, tools=tools)
        content_spec = replace(spec, tool_schemas={}, is_call_required=False)
        self._content_parser = Parser(content_spec if self._has_call_field else spec)
        self._reasoning, self._content = _StreamStripper(), _StreamStripper(has_prefill)
        self._calls: list[tuple[str, str]] = []
        self._has_call, self._repeat_count = False, 0
        self._received: list[str] = []
        self.is_done = self.is_reasoning = self._has_reasoning = False

    @property
    def digit_count(self) -> int:
        """The number of trailing digits, outside strings, of the content's JSON value."""
        return self._content_parser.digit_count

    def feed(self, text: str) -> list[Delta]:
        """Parse `text`, and return the deltas that it completes."""
        self._received.append(text)
        return self._convert_events(lambda: self._response_parser.feed(text))

    def finish(self, is_truncated: bool) -> list[Delta]:
        """Validate the reply and return its last deltas. `is_truncated`: a limit ended it."""
        text, tag = "".join(self._received), self._spec.syntax.tag
        is_complete = self.is_done or self._repeat_count
        is_cut_off = is_truncated and not is_complete and self._has_call_field
        if is_cut_off and (self._has_call or self._is_in_call_header(text, tag)):
            raise create_cut_off_error("A tool call", text)
        deltas = self._convert_events(lambda: self._response_parser.finalize()[1])
        if self._calls:
            return deltas
        if self._has_call_field and self._spec.is_call_required:
            raise create_cut_off_error("A tool call", text)
        return deltas + self._content_parser.finish(is_truncated)

    def _is_in_call_header(self, text: str, tag: str | None) -> bool:
        if self._has_reasoning and self._spec.reasoning_syntax:
            text = text.partition(self._spec.reasoning_syntax.end)[2]
        if self._spec.syntax.is_separate_message:
            return any(prefix in text for prefix, _ in self._spec.syntax.headers)
        return bool(tag and tag in text)

    def _convert_events(self, read_events: Callable[[], list[_Event]]) -> list[Delta]:
        if self.is_done:
            return []
        try:
            events = read_events()
        except (ValueError, KeyError, RecursionError) as error:
            raise SchemaViolationError(f"The reply cannot be parsed: {error}") from None
        deltas: list[Delta] = []
        for event in events:
            deltas += [] if self.is_done else self._convert_event(event)
        return deltas

    def _convert_event(self, event: _Event) -> list[Delta]:
        if event["field"] == "tool_calls":
            self._has_call, self.is_reasoning, value = True, False, event.get("value", [])
            calls = value if isinstance(value, list) else [value]
            return [delta for call in calls for delta in self._add_call(call)]
        if event["field"] in REASONING_FIELDS:
            self.is_reasoning = self._has_reasoning = True
            text = self._reasoning.add_text(event.get("text", ""))
            return [ReasoningDelta(text)] if text else []
        text = self._content.add_text(event.get("text", ""))
        self.is_reasoning &= not text
        deltas = self._content_parser.feed(text)
        self.is_done = self._content_parser.is_done
        return deltas

    def _add_call(self, call: Any) -> list[Delta]:
        match call.get("function", call) if isinstance(call, dict) else call:
            case {"name": str(name), **fields} if name in self._spec.tool_schemas:
                arguments = json.dumps(fields.get("arguments", {}), ensure_ascii=False)
            case _:
                raise SchemaViolationError(f"The model called an unknown tool: {call!r:.200}.")
        if self.is_done:
            return []
        self._repeat_count = self._repeat_count + 1 if (name, arguments) in self._calls else 0
        if not self._repeat_count:
            validate_values([(self._spec.tool_schemas[name], arguments)])
            self._calls.append((name, arguments))
        self.is_done = self._spec.is_complete(len(self._calls), self._repeat_count)
        if self._repeat_count:
            return []
        return [ToolCallDelta(len(self._calls) - 1, arguments, create_call_id(), name)]


def _describe_tools(spec: ReplySpec) -> list[Any]:
    """Describe the parameter types for transformers, which follows neither `$ref` nor `enum`."""
    tools = []
    for name, schema in spec.tool_schemas.items():
        types = get_parameter_types(schema.compiled.definitions)
        properties = {parameter: {"type": names} for parameter, names in types.items()}
        tools.append({"name": name, "parameters": {"properties": properties}})
    return tools
