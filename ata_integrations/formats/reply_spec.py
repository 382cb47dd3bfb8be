"""The replies that one request allows, shared by its grammar and its parser."""

from dataclasses import dataclass, field

from ata_integrations.formats.reasoning import ReasoningSyntax, ReplyPhase
from ata_integrations.formats.schema import Schema
from ata_integrations.formats.syntax import FALLBACK_SYNTAX, CallSyntax

MAX_CALL_COUNT = 64
MAX_REPEAT_COUNT = 4
"""A call that repeats an earlier one of its turn is dropped. This many in a row indicate a loop."""


@dataclass(frozen=True)
class ReplySpec:
    """A reply is tool calls, a JSON result or free text. Free text may also precede calls."""

    tool_schemas: dict[str, Schema] = field(default_factory=dict)
    syntax: CallSyntax = FALLBACK_SYNTAX
    max_call_count: int = MAX_CALL_COUNT
    is_call_required: bool = False
    result_schema: Schema | None = None
    reasoning_syntax: ReasoningSyntax | None = None
    phase: ReplyPhase = ReplyPhase.START
    """Where the prompt ends."""
    can_start_reasoning: bool = True

    @property
    def is_free_text_allowed(self) -> bool:
        """Whether free text alone is a valid reply."""
        return not self.is_call_required and not self.result_schema

    def is_complete(self, call_count: int, repeat_count: int) -> bool:
        """Whether the reply ends after `call_count` distinct calls and `repeat_count` repeats."""
        return call_count == self.max_call_count or repeat_count == MAX_REPEAT_COUNT
