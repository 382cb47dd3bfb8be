"""The engine's output events. The last event of a stream is the complete `Answer`."""

from dataclasses import dataclass, field
from typing import Literal, NotRequired, TypedDict

from ata_integrations.protocol.request import ToolCall
from ata_integrations.structure import Kind

FinishReason = Literal["stop", "length", "tool_calls"]
Status = Literal["answered", "declined", "called", "skipped", "cut", "unanswered", "unknown"]
"""`called`: handled by a tool call. `skipped`: in a branch not taken. `cut`: truncated by the token
limit or a stop string. `unknown`: nothing verified whether the reply answers the sub-task.
`declined`: the answer says that the retrieved passages hold none."""
Treatment = Literal["isolated", "shared", "conditional", "deferred"]
"""`isolated`: independent sub-tasks are hidden from it. `shared`: it sees the whole prompt.
`conditional`: it is masked unless its arm is selected. `deferred`: it waits for an answer."""


class SubTaskReport(TypedDict):
    """One sub-task, its character span in the prompt, and its answer."""

    text: str
    start: int
    end: int
    answer: str | None
    status: Status
    treatment: NotRequired[Treatment]
    reason: NotRequired[str]


class Report(TypedDict):
    """How a request was answered, as plain JSON."""

    kind: Kind
    mode: Literal["sequential", "concurrent", "paper", "off"]
    subtasks: list[SubTaskReport]
    notes: list[str]


@dataclass(frozen=True)
class TextDelta:
    """An increment of the reply's text."""

    text: str
    subtask_index: int | None = None
    """The index in the report's `subtasks` of the sub-task that it answers, if that is known."""


@dataclass(frozen=True)
class ReasoningDelta:
    """An increment of the model's reasoning, which is not part of the reply's text."""

    text: str


@dataclass(frozen=True)
class ToolCallDelta:
    """An increment of a tool call's JSON arguments. Only the first has `id` and `name`."""

    index: int
    arguments: str = ""
    id: str | None = None
    name: str | None = None


@dataclass(frozen=True)
class TokenLogprob:
    """A token's log-probability under the model, before penalties, grammar and temperature."""

    token: str
    logprob: float
    top_logprobs: tuple[TokenLogprob, ...] = ()
    """The most probable tokens at this position, in descending order."""


@dataclass(frozen=True)
class Answer:
    """The complete reply. Its text and calls are the concatenation of the preceding deltas."""

    text: str
    tool_calls: tuple[ToolCall, ...]
    finish_reason: FinishReason
    input_tokens: int
    output_tokens: int
    report: Report
    logprobs: tuple[TokenLogprob, ...] | None = field(default=None, kw_only=True)
    """One entry for each sampled token of the reply, if the request asked for them."""
    reasoning: str = field(default="", kw_only=True)


Delta = TextDelta | ReasoningDelta | ToolCallDelta
Event = Delta | Answer
