"""The immutable plan of a request. Ranges are half-open and index `Plan.message`."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from ata_integrations.protocol.outputs import Treatment
from ata_integrations.structure import Structure
from ata_integrations.utils.ranges import Range

type PlanMode = Literal["sequential", "concurrent", "paper", "off"]
type Part = Range | str
"""A range of the message, or a literal separator."""
type Arm = tuple[int, int]
"""An index into `Plan.branches`, and the index of one of that branch's arms."""


class _FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class PlanStep(_FrozenModel):
    """One sub-task. Its index in `Plan.steps` is its index in `Structure.leaves()`."""

    text: str
    range: Range
    label: str
    """The label of the list item that contains it, or ``""``."""
    depends_on: tuple[int, ...]
    arms: tuple[Arm, ...]
    """The arms that contain it, outermost first."""
    treatment: Treatment
    reason: str


class Branch(_FrozenModel):
    """Alternative arms, of which the conditions select at most one."""

    conditions: tuple[str | None, ...]
    """One for each arm; ``None`` means "otherwise". An exception is last, and has no arm."""
    parent: Arm | None
    ranges: tuple[Range, ...]
    """The sentences that state the conditions and the arms."""
    arm_ranges: tuple[Range, ...]
    is_evaluated: bool
    """Whether the conditions are evaluated before the arms are answered."""


class Segment(_FrozenModel):
    """The steps that one sequence answers. The reply is the segments' outputs, in order."""

    step_indices: tuple[int, ...]
    parts: tuple[Part, ...]
    """The user message that the sequence sees."""
    label: str = ""
    """The user's label, which precedes the output and is not in ``parts``."""
    previous_index: int | None = None
    """The segment whose answer this one waits for, and follows as the next turn."""
    context_indices: tuple[int, ...] = ()
    """With retrieval, the segments whose answers this one waits for."""


class Search(_FrozenModel):
    """The retrieval step that precedes one `PlanStep`. Indices refer to `Plan.steps`."""

    question: str
    """The sub-task, with the context that all sub-tasks share."""
    context_indices: tuple[int, ...] = ()
    """The steps whose questions and answers it may refer to."""
    dependency_indices: tuple[int, ...] = ()
    """The subset of `context_indices` whose answers it needs."""
    conditions: tuple[str, ...] = ()
    """The conditions of the arms that start with this step, which are searched too."""
    is_fallback: bool = False
    """Whether the step is a fallback branch, which is not searched."""


class Plan(_FrozenModel):
    """How a request is answered."""

    message: str
    """The last user message."""
    structure: Structure
    mode: PlanMode
    segments: tuple[Segment, ...]
    steps: tuple[PlanStep, ...] = ()
    branches: tuple[Branch, ...] = ()
    searches: tuple[Search, ...] = ()
    """With retrieval, one for each step."""
    is_constrained: bool = False
    """Whether something constrains the combined reply, so that no text may be appended to it."""
    can_redirect: bool = False
    """Whether the model is redirected to the steps that its reply skipped."""
    notes: tuple[str, ...] = ()

    @property
    def has_isolation(self) -> bool:
        """Whether some sequence sees only a subset of independent sub-tasks."""
        return self.mode == "concurrent"

    @property
    def has_conditions(self) -> bool:
        """Whether a condition is evaluated, so that an arm may be masked."""
        return any(branch.is_evaluated for branch in self.branches)

    def get_branch_indices(self, segment: Segment) -> list[int]:
        """Return the branches that contain a step of ``segment``, outermost first."""
        return sorted({index for n in segment.step_indices for index, _ in self.steps[n].arms})
