"""Tagged spans and their links: what every identification method gives the tree builder."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal, NamedTuple

from ata_integrations.utils.ranges import Range

type Turn = tuple[str, str]
"""A message's role and content."""

type Relation = Literal["needs", "refers", "arm", "alt"]
"""How a source span relates to a target span.

``needs``: it needs the target's result; the target may stand later in the text.
``refers``: it needs the result or the wording of the target, which stands earlier.
``arm``: it applies only if the target, a condition or an else marker, is selected.
``alt``: it is an alternative in the branch whose first condition is the target.
"""
RELATIONS: tuple[Relation, ...] = ("needs", "refers", "arm", "alt")


class Role(IntEnum):
    """What a span is. Untagged text is context or data."""

    SUBTASK = 0
    CONDITION = 1
    ELSE = 2


class TaggedSpan(NamedTuple):
    """A character range of the last user message."""

    start: int
    end: int
    role: Role = Role.SUBTASK
    probability: float = 1.0
    fallback_probability: float = 0.0
    """For an arm: that it only declines to answer."""
    open_probability: float = 0.0
    """For a condition: that it cannot be evaluated once, now."""
    label: Range | None = None
    joiner: Range | None = None


@dataclass(frozen=True)
class Tags:
    """Disjoint ``spans`` in text order. A link that ``links`` omits has probability 0."""

    spans: list[TaggedSpan] = field(default_factory=list)
    links: dict[tuple[Relation, int, int], float] = field(default_factory=dict)
    """The probability of each (relation, source index, target index)."""
    structure_probability: float = 1.0
    """That the message has several sub-tasks or a branch."""
    constraint_probability: float = 0.0
    """That anything in the conversation constrains the combined reply."""
    constraint_range: Range | None = None
    """The first global constraint in the last user message."""
    is_history_complete: bool = True
    """Whether all earlier system and user turns were read."""
    notes: tuple[str, ...] = ()
