"""The mutable progress of a `Plan`. It round-trips through JSON, so an agent can checkpoint it."""

from typing import Literal, Self

from pydantic import BaseModel

from ata_integrations.planning.plan import Arm, Plan, Segment
from ata_integrations.protocol.outputs import Status

type StepStatus = Literal["pending", "running", "done", "failed", "skipped"]


class StepState(BaseModel):
    """The progress of one step."""

    status: StepStatus = "pending"
    outcome: Status = "unanswered"
    """The status in the report."""
    answer: str | None = None

    def set_outcome(self, outcome: Status, answer: str | None = None) -> None:
        """Finish the step."""
        self.outcome, self.answer = outcome, answer
        if outcome == "skipped":
            self.status = "skipped"
        else:
            self.status = "failed" if outcome in ("cut", "unanswered") else "done"


class ExecutionState(BaseModel):
    """The lists are parallel to those of the plan."""

    steps: list[StepState]
    outputs: list[str | None]
    """The text of each finished segment."""
    selected_arms: dict[int, int | None] = {}
    """For each decided branch, the index of its selected arm, or ``None`` if no arm applies."""

    @classmethod
    def from_plan(cls, plan: Plan) -> Self:
        """Return the state before execution."""
        return cls(steps=[StepState() for _ in plan.steps], outputs=[None] * len(plan.segments))

    def get_ready_segments(self, plan: Plan) -> list[int]:
        """Return the indices of the unfinished segments whose input is available."""
        return [
            index
            for index, segment in enumerate(plan.segments)
            if self.outputs[index] is None
            and (segment.previous_index is None or self.outputs[segment.previous_index] is not None)
            and all(self.outputs[n] is not None for n in segment.context_indices)
        ]

    def get_live_steps(self, plan: Plan, segment: Segment) -> tuple[int, ...]:
        """Return the steps of ``segment`` that no decision has excluded."""
        return tuple(
            index
            for index in segment.step_indices
            if all(self.selected_arms.get(n, arm) == arm for n, arm in plan.steps[index].arms)
        )

    def is_selected(self, arm: Arm) -> bool:
        """Whether ``arm`` is known to apply."""
        return self.selected_arms.get(arm[0], -1) == arm[1]
