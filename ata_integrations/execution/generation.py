"""The input and the buffered output of one sequence."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from ata_integrations.protocol.outputs import Delta, ReasoningDelta, TextDelta, TokenLogprob
from ata_integrations.protocol.request import Request
from ata_integrations.steering.labels import LabelTracker, LineText
from ata_integrations.utils.ranges import Range


@dataclass(frozen=True)
class LabelDelta(TextDelta):
    """Text of the reply that is no part of an answer: a list label or a separator."""


@dataclass(eq=False)
class Generation:
    """The backend writes its tokens, and the `OutputProcessor` reads them."""

    request: Request
    step_ranges: Mapping[int, Range] = field(default_factory=dict)
    """The range of each step in the request's last user message."""
    step_indices: tuple[int, ...] = ()
    """The steps that it may answer, in order."""
    is_ordered: bool = False
    """Whether it must answer all of ``step_indices``, as no undecided branch is among them."""
    masked_indices: tuple[int, ...] = ()
    """The steps in arms that were not selected."""
    labels: LabelTracker | None = None
    can_append_label: bool = False
    is_probe: bool = False
    """Whether its text only informs a decision, and is no part of the reply."""
    pause_token_count: int | None = None
    on_update: Callable[[], None] = lambda: None

    tokens: deque[list[Delta]] = field(default_factory=deque, init=False)
    """The deltas of each token that has not been read."""
    token_count: int = field(default=0, init=False)
    logprobs: dict[int, TokenLogprob] = field(default_factory=dict, init=False)
    """By token index, if the request asks for them."""
    text: str = field(default="", init=False)
    has_reasoning: bool = field(default=False, init=False)
    finish_reason: Literal["stop", "length"] | None = field(default=None, init=False)

    @property
    def is_finished(self) -> bool:
        """Whether the model ended it, a limit did, or it was cancelled."""
        return self.finish_reason is not None

    @property
    def is_paused(self) -> bool:
        """Whether the executor wants to check the tokens so far."""
        return self.pause_token_count is not None and self.token_count >= self.pause_token_count

    def add_token(
        self,
        deltas: Iterable[Delta],
        finish_reason: Literal["stop", "length"] | None = None,
        active_index: int | None = None,
    ) -> None:
        """Append one token. ``active_index`` is the step that an attention tracker estimates."""
        if len(self.step_indices) == 1:
            [active_index] = self.step_indices
        output: list[Delta] = []
        for delta in deltas:
            if not isinstance(delta, TextDelta):
                self.has_reasoning |= isinstance(delta, ReasoningDelta)
                output.append(delta)
                continue
            self.text += delta.text
            if self.labels:
                output += map(_create_delta, self.labels.add_text(delta.text))
            else:
                output.append(TextDelta(delta.text, active_index))
        if finish_reason and self.labels:
            output += map(_create_delta, self.labels.flush())
        self.tokens.append(output)
        self.token_count += 1
        self.finish_reason = finish_reason
        self.on_update()

    def truncate_text(self, length: int) -> None:
        """Remove unread tokens from the end, until ``text`` has at most ``length`` characters."""
        while len(self.text) > length:
            removed = (delta.text for delta in self.tokens.pop() if isinstance(delta, TextDelta))
            self.text = self.text.removesuffix("".join(removed))
            self.token_count -= 1
            self.finish_reason = "stop"

    def get_read_logprobs(self) -> list[TokenLogprob]:
        """Return the log-probabilities of the tokens that have been read into the reply."""
        read_count = self.token_count - len(self.tokens)
        return [entry for index, entry in self.logprobs.items() if index < read_count]

    def cancel(self) -> None:
        """Finish it without another token."""
        self.finish_reason = self.finish_reason or "length"

    def get_eos_replacement(self) -> str | None:
        """Return the label that a backend may force instead of an end-of-sequence token."""
        return self.labels.take_next_label() if self.labels and self.can_append_label else None


def _create_delta(piece: LineText) -> TextDelta:
    return (LabelDelta if piece.is_label else TextDelta)(piece.text, piece.subtask_index)
