"""An evaluation prompt and the checks on its reply. Field names are stored JSON keys."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, PositiveInt

from ata_integrations.protocol.request import Message, Tool
from ata_integrations.structure.tree import Structure

type Split = Literal["tune", "test"]
type Outcome = Literal["right", "wrong", "mixed", "omitted"]
"""`mixed`: the reply gives another sub-task's answer, or also answers an unselected arm."""
type Family = Literal[
    "parallel maths",
    "passages",
    "chain",
    "branch",
    "nested",
    "control",
    "other",
    "tools",
    "retrieval",
    "identification",
]
type Metrics = dict[str, tuple[int, int]]
"""One case's contribution to each named ratio, as (numerator, denominator)."""


class Check(BaseModel):
    """One requirement on a reply. Every kind except `rule` and `judged` is a sub-task."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    kind: Literal["number", "phrase", "refusal", "unscored", "rule", "judged"]
    task: str
    """The sub-task text, the rule name, or the question for the judge."""
    answers: tuple[str, ...] = ()
    """The accepted alternatives."""
    rivals: tuple[str, ...] = ()
    """The answers of unselected arms, which must not occur in the reply."""
    hints: str = ""
    """Additional terms for attribution. They never include the answer."""
    arguments: dict[str, Any] = {}
    """The parameters of a rule or judged question."""


class Case(BaseModel):
    """One prompt of a suite."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    prompt: str
    checks: tuple[Check, ...]
    budget: PositiveInt
    """The reply's token limit, which is the same for every method."""
    suite: str = ""
    family: Family = "other"
    split: Split = "test"
    wording: str = ""
    labelled: bool = False
    """Whether the sub-tasks have numeric or alphabetic list labels."""
    size: int = 1
    """The number of sub-tasks, including unselected arms."""
    context: str = ""
    """The passage within `prompt`. A reply that copies it is not scored as right."""
    structure: Structure | None = None
    """The ground-truth structure, if known."""
    history: tuple[Message, ...] = ()
    """Earlier turns. A final user turn is first answered without steering."""
    ideal: tuple[tuple[int, str], ...] = ()
    """An unlabelled reference reply, as (leaf index, text) for each leaf to answer."""
    tools: tuple[Tool, ...] = ()
    reference: dict[str, Any] = {}
    """Ground truth for the metrics of the tools, retrieval and identification families."""

    @property
    def turns(self) -> list[tuple[str, str]]:
        """The role and content of each message in `history`."""
        return [(message.role, message.content) for message in self.history]

    @property
    def messages(self) -> tuple[Message, ...]:
        """`history`, followed by `prompt` as a user message."""
        return (*self.history, Message(role="user", content=self.prompt))
