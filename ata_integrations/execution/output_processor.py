"""Joining generations into one reply. Order, the token limit and stop strings are applied here."""

import json
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from ata_integrations.errors import CutOffError
from ata_integrations.execution.generation import Generation, LabelDelta
from ata_integrations.protocol.outputs import (
    Delta,
    FinishReason,
    ReasoningDelta,
    TextDelta,
    TokenLogprob,
    ToolCallDelta,
)
from ata_integrations.protocol.request import Request, ToolCall
from ata_integrations.utils.list_labels import Label, is_partial_label
from ata_integrations.utils.stop_filter import StopFilter

BLOCK_OPENERS = ("``", "#", "|", "- ", "* ")
"""Markdown that is valid only at the start of a line."""


@dataclass
class OutputSlot:
    """A position in the reply. Later slots wait until its generation has been attached and read."""

    label: str = ""
    is_joined: bool = True
    """Whether it starts with a blank line and its label, and without leading whitespace."""
    generation: Generation | None = None
    calls: list[list[ToolCallDelta]] = field(default_factory=list)
    answers: dict[int | None, str] = field(default_factory=lambda: defaultdict(str))
    """The text in the reply, without labels, by step index."""
    is_truncated: bool = False
    is_started: bool = False
    has_reasoning: bool = False
    opening: list[TextDelta] = field(default_factory=list)
    """The first text, buffered until it shows whether it starts with a label of its own."""


class OutputProcessor:
    """The first unfinished slot streams live; later ones follow from their buffers."""

    def __init__(self, request: Request, send: Callable[[Delta], None]) -> None:
        self.slots: list[OutputSlot] = []
        self.text = self.reasoning = ""
        self.token_count = 0
        self._send = send
        self._max_tokens = request.max_tokens or sys.maxsize
        self._stop_filter = StopFilter(request.stop)
        self._is_json = request.response_schema is not None
        self._slot_index = 0
        self._calls: list[list[ToolCallDelta]] = []
        self._last_text: tuple[OutputSlot, TextDelta] | None = None

    @property
    def is_full(self) -> bool:
        """Whether a stop string or the token limit allows no further token."""
        return self._stop_filter.is_stopped or self.token_count >= self._max_tokens

    def add_slot(self, label: str = "", *, is_joined: bool = True) -> OutputSlot:
        """Reserve the next position in the reply."""
        self.slots.append(OutputSlot(label, is_joined))
        return self.slots[-1]

    def attach_generation(
        self, slot: OutputSlot, generation: Generation, label_token_count: int = 0
    ) -> None:
        """Release ``generation``, with the tokens that it already has, into ``slot``."""
        generation.tokens.extendleft([] for _ in range(label_token_count))
        slot.generation, generation.on_update = generation, self._read_slots
        self._read_slots()

    def finish_reply(self) -> tuple[tuple[ToolCall, ...], FinishReason]:
        """End the reply, and return its tool calls and finish reason."""
        if self._last_text:
            self._send_text(*self._last_text, self._stop_filter.flush())
        calls = tuple(map(_build_call, self._calls))
        if self._stop_filter.is_stopped:
            if self._is_json and not calls:
                _parse_json(self.text, "The JSON result was cut off by a stop string.")
            return calls, "stop"
        if any(slot.is_truncated for slot in self.slots):
            return calls, "length"
        return calls, "tool_calls" if calls else "stop"

    def get_logprobs(self) -> tuple[TokenLogprob, ...]:
        """Return the log-probabilities of the reply's sampled tokens, in order."""
        generations = filter(None, (slot.generation for slot in self.slots))
        return tuple(entry for each in generations for entry in each.get_read_logprobs())

    def _read_slots(self) -> None:
        while self._slot_index < len(self.slots) and self._read_slot(self.slots[self._slot_index]):
            self._slot_index += 1
        token_count = self.token_count
        for slot in self.slots[self._slot_index :]:
            if generation := slot.generation:
                token_count += len(generation.tokens)
                if self._stop_filter.is_stopped or token_count >= self._max_tokens:
                    generation.cancel()  # No later token of it could be in the reply.

    def _read_slot(self, slot: OutputSlot) -> bool:
        """Send the slot's buffered tokens, and return whether it is complete."""
        if not (generation := slot.generation):
            return False
        limit = self._max_tokens - self._get_reserved_token_count()
        while generation.tokens and self.token_count < limit and not self.is_full:
            self.token_count += 1
            for delta in generation.tokens.popleft():
                self._add_delta(slot, delta)
        if self.token_count < limit and not self.is_full and not generation.is_finished:
            return False
        generation.cancel()
        self._start_slot(slot)
        slot.is_truncated = (
            bool(generation.tokens)
            or generation.finish_reason == "length"
            or self._stop_filter.is_stopped
        )
        return True

    def _get_reserved_token_count(self) -> int:
        """Count the tokens of later generations that ended within an equal share of the limit.

        A long output is thus truncated before it displaces complete ones.
        """
        share = self._max_tokens // len(self.slots)
        later = filter(None, (slot.generation for slot in self.slots[self._slot_index + 1 :]))
        counts = (len(other.tokens) for other in later if other.finish_reason == "stop")
        return sum(count for count in counts if count <= share)

    def _add_delta(self, slot: OutputSlot, delta: Delta) -> None:
        if self._stop_filter.is_stopped:
            return
        if isinstance(delta, ToolCallDelta):
            self._start_slot(slot)
            if delta.name is not None:
                self._calls.append([])
                slot.calls.append(self._calls[-1])
            slot.calls[delta.index].append(delta)
            self._send(replace(delta, index=len(self._calls) - len(slot.calls) + delta.index))
        elif isinstance(delta, ReasoningDelta):
            text = ("\n\n" if self.reasoning and not slot.has_reasoning else "") + delta.text
            slot.has_reasoning, self.reasoning = True, self.reasoning + text
            self._send(ReasoningDelta(text))
        elif not isinstance(delta, TextDelta):
            self._send(delta)
        elif slot.is_started or not slot.is_joined:
            self._add_text(slot, delta)
        elif slot.opening or delta.text.strip():
            slot.opening.append(delta)
            text = "".join(piece.text for piece in slot.opening).lstrip()
            if not (slot.label and (is_partial_label(text) or text in ("-", "`"))):
                self._start_slot(slot)

    def _start_slot(self, slot: OutputSlot) -> None:
        """Send the separator, the label and the buffered opening."""
        if slot.is_started or not slot.opening:
            return
        slot.is_started, last = True, slot.opening[-1]
        text = "".join(piece.text for piece in slot.opening).lstrip()
        own_label, user_label = Label.parse_prefix(text), Label.parse_prefix(f"{slot.label} ")
        if own_label and user_label and own_label.keyword == user_label.keyword != "":
            text, own_label = text[own_label.length :].lstrip(), None  # Such as "Q1:" again.
        is_block = own_label or text.startswith(BLOCK_OPENERS)
        newline_count = len(self.text) - len(self.text.rstrip("\n"))
        prefix = "\n\n"[newline_count:] if self._last_text else ""
        prefix += slot.label and slot.label + ("\n" if is_block else " ")
        self._add_text(slot, LabelDelta(prefix, last.subtask_index))
        self._add_text(slot, replace(last, text=text))

    def _add_text(self, slot: OutputSlot, delta: TextDelta) -> None:
        if delta.text and not self._stop_filter.is_stopped:
            self._last_text = slot, delta
            self._send_text(slot, delta, self._stop_filter.add_text(delta.text))

    def _send_text(self, slot: OutputSlot, source: TextDelta, text: str) -> None:
        if text:
            self.text += text
            slot.answers[source.subtask_index] += "" if isinstance(source, LabelDelta) else text
            self._send(TextDelta(text, source.subtask_index))


def _build_call(deltas: list[ToolCallDelta]) -> ToolCall:
    arguments = "".join(delta.arguments for delta in deltas) or "{}"
    parsed = _parse_json(arguments, "A tool call was cut off by the token limit or a stop string.")
    return ToolCall.from_history(deltas[0].id, deltas[0].name, parsed)


def _parse_json(text: str, error_message: str) -> object:
    try:
        return json.loads(text)
    except ValueError:
        raise CutOffError(error_message, text) from None
