"""The streaming parser that splits a reply into text and tool calls."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from secrets import token_hex
from typing import Protocol

from ata_integrations.errors import CutOffError
from ata_integrations.formats.reply_spec import ReplySpec
from ata_integrations.formats.schema import Schema, limit_cpu_time
from ata_integrations.protocol.outputs import Delta, TextDelta, ToolCallDelta

VALIDATION_SECONDS = 0.05
VALIDATION_SECONDS_PER_CHARACTER = 2e-5
"""Validation runs on the scheduler thread, so its timeout is a fraction of the decoding time."""


class ReplyParser(Protocol):
    """Converts one sequence's text to deltas."""

    is_done: bool
    """Whether no call can follow, so that only closing syntax remains."""
    is_reasoning: bool
    """Whether reasoning has started, and neither text nor a call has followed it."""

    @property
    def digit_count(self) -> int:
        """The number of trailing digits, outside strings, of the current JSON value."""

    def feed(self, text: str) -> list[Delta]:
        """Parse `text`, and return the deltas that it completes."""

    def finish(self, is_truncated: bool) -> list[Delta]:
        """Validate the reply and return its last deltas. `is_truncated`: a limit ended it."""


@dataclass
class JsonScanner:
    """Tracks the nesting of a streamed JSON value to find its end."""

    characters: list[str] = field(default_factory=list)
    digit_count: int = 0
    """The number of trailing digits outside strings."""
    is_closed: bool = False
    _depth: int = 0
    _is_in_string: bool = False
    _is_escaped: bool = False

    @property
    def text(self) -> str:
        """The text scanned so far."""
        return "".join(self.characters)

    def scan_text(self, text: str) -> int:
        """Consume `text` up to the end of the value, and return the consumed length."""
        for length, character in enumerate(text, 1):
            self.characters.append(character)
            if self._is_in_string:
                self._is_in_string = self._is_escaped or character != '"'
                self._is_escaped = not self._is_escaped and character == "\\"
            else:
                self._is_in_string = character == '"'
                self._depth += (character in "{[") - (character in "}]")
                self.digit_count = self.digit_count + 1 if character.isdigit() else 0
            if character in '}]"' and not self._depth and not self._is_in_string:
                self.is_closed = True
                return length
        return len(text)


class Parser:
    """A `ReplyParser` for text and JSON. It buffers only possible syntax or repeated calls."""

    def __init__(self, spec: ReplySpec) -> None:
        self.scanner = JsonScanner()
        """The current JSON value: a call's arguments, or the result."""
        self.is_done = self.is_reasoning = False
        self._spec = spec
        self._received: list[str] = []
        self._buffer = ""
        self._deltas: list[Delta] = []
        self._tool_name = ""
        self._calls: list[tuple[str, str]] = []
        self._pending_deltas: list[Delta] = []
        self._repeat_count = 0
        self._repeat_suffixes: list[str] = []
        """The unmatched rest of each earlier call's arguments that the current call repeats."""
        # Each state consumes from `_buffer`, and returns whether parsing can continue.
        self._state: Callable[[], bool] = self._parse_text
        if spec.tool_schemas and not (spec.syntax.tag and spec.is_free_text_allowed):
            self._state = self._parse_first_call

    @property
    def digit_count(self) -> int:
        """The number of trailing digits, outside strings, of the current JSON value."""
        return self.scanner.digit_count

    def feed(self, text: str) -> list[Delta]:
        """Parse `text`, and return the deltas that it completes."""
        self._received.append(text)
        self._buffer += text
        while self._buffer and not self.is_done and self._state():
            pass
        deltas, self._deltas = self._deltas, []
        return deltas

    def finish(self, is_truncated: bool) -> list[Delta]:
        """Validate the reply and return its last deltas. `is_truncated`: a limit ended it."""
        spec, tag = self._spec, self._spec.syntax.tag
        is_in_call = self._state == self._parse_arguments
        has_tag = bool(spec.tool_schemas and tag and self._buffer.lstrip().startswith(tag))
        if self._calls or is_in_call or has_tag or spec.is_call_required:
            is_looping = self._repeat_count and self._repeat_suffixes
            is_cut_off = not self._calls or is_in_call or (is_truncated and not self.is_done)
            if is_cut_off and not is_looping:
                raise create_cut_off_error("A tool call", "".join(self._received))
            validate_values([(spec.tool_schemas[name], text) for name, text in self._calls])
            return []
        if spec.result_schema:
            self.scanner.scan_text(self._buffer)
            if is_truncated and not self.scanner.is_closed:
                raise create_cut_off_error("The JSON result", "".join(self._received))
            validate_values([(spec.result_schema, self.scanner.text)])
        self._emit_text(len(self._buffer))
        return self.feed("")

    def _parse_first_call(self) -> bool:
        syntax = self._spec.syntax
        if syntax.empty_calls and self._buffer.startswith(syntax.empty_calls):
            self._buffer = self._buffer.removeprefix(syntax.empty_calls)
            self._state = self._parse_text
            return True
        if self._try_open_call(syntax.prefix):
            return self._state == self._parse_arguments
        if syntax.empty_calls and syntax.empty_calls.startswith(self._buffer):
            return False
        if syntax.tag and self._buffer.startswith(syntax.tag):
            self._emit_text(len(syntax.tag))
        self._state = self._parse_text
        return True

    def _parse_text(self) -> bool:
        tag = self._spec.syntax.tag
        if self._spec.result_schema:
            self.scanner.scan_text(self._buffer)
        elif self._spec.tool_schemas and tag:
            if (tag_start := self._buffer.find(tag)) >= 0:
                self._emit_text(tag_start)
                self._state = self._parse_first_call
                return True
            partial_length = max(n for n in range(len(tag)) if self._buffer.endswith(tag[:n]))
            self._emit_text(len(self._buffer) - partial_length)
            return False
        self._emit_text(len(self._buffer))
        return False

    def _parse_arguments(self) -> bool:
        length = self.scanner.scan_text(self._buffer)
        chunk, self._buffer = self._buffer[:length], self._buffer[length:]
        self._pending_deltas.append(ToolCallDelta(len(self._calls), chunk))
        self._repeat_suffixes = [
            suffix[length:] for suffix in self._repeat_suffixes if suffix.startswith(chunk)
        ]
        is_repeat = bool(self._repeat_suffixes)
        if not is_repeat:
            self._deltas += self._pending_deltas
            self._pending_deltas = []
        if self.scanner.is_closed:
            self._repeat_count = self._repeat_count + 1 if is_repeat else 0
            if not is_repeat:
                self._calls.append((self._tool_name, self.scanner.text))
            self.is_done = self._spec.is_complete(len(self._calls), self._repeat_count)
            self._state = self._parse_next_call
        return True

    def _parse_next_call(self) -> bool:
        self.is_done = not self._try_open_call(self._spec.syntax.separator or "")
        return self._state == self._parse_arguments

    def _try_open_call(self, prefix: str) -> bool:
        """Start a call if the buffer holds its header. Return `False` if no header can match.

        Whitespace is ignored, because tokenizers differ in what they decode around special tokens.
        """
        buffer = _remove_whitespace(self._buffer)
        headers = {
            _remove_whitespace(prefix + name + self._spec.syntax.infix) + "{": name
            for name in self._spec.tool_schemas
        }
        for header, name in headers.items():
            if buffer.startswith(header) and (
                match := re.match(_build_spaced_regex(header), self._buffer)
            ):
                self._buffer = self._buffer[match.end() - 1 :]
                self._pending_deltas = [ToolCallDelta(len(self._calls), "", create_call_id(), name)]
                self._repeat_suffixes = [text for tool, text in self._calls if tool == name]
                self._tool_name, self.scanner = name, JsonScanner()
                self._state = self._parse_arguments
                return True
        return any(header.startswith(buffer) for header in headers)

    def _emit_text(self, length: int) -> None:
        if length:
            self._deltas.append(TextDelta(self._buffer[:length]))
            self._buffer = self._buffer[length:]


def create_call_id() -> str:
    """Create a random id for a tool call."""
    return f"call_{token_hex(8)}"


def create_cut_off_error(subject: str, partial_text: str) -> CutOffError:
    """Create the error for a truncated `subject`, such as "A tool call"."""
    return CutOffError(
        f"{subject} was cut off by the token limit or a stop string. Increase max_tokens, or "
        "request a shorter reply.",
        partial_text=partial_text,
    )


def validate_values(values: list[tuple[Schema, str]]) -> None:
    """Validate each JSON text against its schema, under one shared timeout."""
    character_count = sum(len(text) for _, text in values)
    with limit_cpu_time(VALIDATION_SECONDS + VALIDATION_SECONDS_PER_CHARACTER * character_count):
        for schema, text in values:
            schema.validate_json(text)


def _remove_whitespace(text: str) -> str:
    return "".join(text.split())


def _build_spaced_regex(text: str) -> str:
    """Build a regex for `text` that allows whitespace before each character."""
    return "".join(r"\s*" + re.escape(character) for character in text)
