"""What an agent checkpoints between two model calls. It round-trips through JSON."""

from collections.abc import Sequence
from itertools import takewhile
from typing import TypedDict

from pydantic import BaseModel

from ata_integrations.agents.conditions import Condition
from ata_integrations.execution.report import build_report
from ata_integrations.execution.state import ExecutionState, StepStatus
from ata_integrations.planning.plan import Plan
from ata_integrations.protocol.outputs import Report
from ata_integrations.utils.graphs import sort_topologically


class StepProgress(TypedDict):
    """One step in a progress event."""

    text: str
    status: StepStatus


class Stage(BaseModel):
    """A part of the request, which the model sees as a user message of its own."""

    prompt: str
    start: int
    """How many messages followed the request when this stage started."""
    step_indices: tuple[int, ...] = ()
    branch_index: int | None = None
    """The branch whose conditions it looks up, if it has no steps."""
    lookup_tool_names: list[str] = []
    can_call: bool = True
    missed_tool_name: str | None = None
    """The tool of which the model was reminded, after it had only replied."""
    reply: str | None = None
    """The model's text, which ends the stage."""


class AgentState(BaseModel):
    """The plan of one user message, and its progress."""

    plan: Plan
    execution: ExecutionState
    conditions: dict[str, Condition] = {}
    """By their statements, which replace the user's wording in ``plan``."""
    else_branches: dict[int, int] = {}
    """For an "otherwise" that other steps separate from its condition, that condition's branch."""
    candidate_tool_names: list[str] = []
    """The tools from which ``step_tool_names`` were selected. A handoff changes them."""
    step_tool_names: list[list[str] | None] = []
    """For each step, the tools that seem to do it, or ``None`` if that is unclear."""
    stages: list[Stage] = []
    notes: list[str] = []
    """What was not done, and why. The final reply ends with them."""

    def is_finished(self, index: int) -> bool:
        """Whether step ``index`` is done, has failed or was skipped."""
        return self.execution.steps[index].status not in ("pending", "running")

    def has_failed_input(self, index: int) -> bool:
        """Whether a step that step ``index`` depends on has failed."""
        statuses = (self.execution.steps[n].status for n in self.plan.steps[index].depends_on)
        return "failed" in statuses

    def has_input(self, branch_index: int) -> bool:
        """Whether the branch depends on a step that is done, whose result may decide it."""
        steps = (self.plan.steps[index] for index in self._get_branch_steps(branch_index))
        return any(self.execution.steps[n].status == "done" for s in steps for n in s.depends_on)

    def find_open_branch(self, index: int) -> int | None:
        """Return the outermost undecided branch around step ``index``."""
        arms = self.plan.steps[index].arms
        return next((n for n, _ in arms if n not in self.execution.selected_arms), None)

    def get_ready_steps(self) -> tuple[int, ...]:
        """Return the next unfinished step, and those after it that can share its turn.

        No step precedes an earlier one that waits, and one that a turn has missed is alone.
        """
        order = sort_topologically([step.depends_on for step in self.plan.steps])
        indices = [index for index in order if not self.is_finished(index)]
        shown_indices = {index for stage in self.stages for index in stage.step_indices}

        def can_share_turn(index: int) -> bool:
            return (
                index not in shown_indices
                and not any(self._must_wait(index, n) for n in self.plan.steps[index].depends_on)
                and not self.has_failed_input(index)
                and self.find_open_branch(index) is None
            )

        return tuple(takewhile(can_share_turn, indices)) or tuple(indices[:1])

    def select_arm(self, branch_index: int, arm_index: int | None) -> None:
        """Record a decision, and skip the steps of the other arms."""
        self.execution.selected_arms[branch_index] = arm_index
        indices = self._get_branch_steps(branch_index)
        for index in indices:
            if (branch_index, arm_index) not in self.plan.steps[index].arms:
                self.execution.steps[index].set_outcome("skipped")
        if all(self.execution.steps[index].status == "skipped" for index in indices):
            negation = "it is not true that " if arm_index is None else ""
            self._add_note(indices, negation + self._join_conditions(branch_index))

    def copy_decision(self, branch_index: int) -> None:
        """Decide one of ``else_branches`` as its condition was, before an arm changed the facts."""
        selected_arms, first_index = self.execution.selected_arms, self.else_branches[branch_index]
        if first_index in selected_arms:
            self.select_arm(branch_index, 0 if selected_arms[first_index] is None else 1)
        else:
            self.fail_branch(branch_index)

    def fail_branch(self, branch_index: int) -> None:
        """Take no arm of a branch that could not be decided."""
        reason = f"I could not determine whether {self._join_conditions(branch_index)}"
        self.fail_steps(self._get_branch_steps(branch_index), reason)

    def fail_steps(self, indices: Sequence[int], reason: str) -> None:
        """Mark the steps ``indices`` as failed."""
        for index in indices:
            self.execution.steps[index].set_outcome("unanswered")
        self._add_note(indices, reason)

    def get_blocked_tools(self) -> set[str]:
        """Return the tools of the arms that are undecided or skipped."""
        return {
            name
            for step, names in zip(self.plan.steps, self.step_tool_names, strict=True)
            if not all(map(self.execution.is_selected, step.arms))
            for name in names or ()
        }

    def get_stage_tools(self, stage: Stage) -> list[str]:
        """Return the tools that seem to do the steps or the look-up of ``stage``."""
        selections = (self.step_tool_names[index] or () for index in stage.step_indices)
        return sorted(set(stage.lookup_tool_names).union(*selections))

    def get_hidden_tools(self, stage: Stage, *, is_first_call: bool) -> set[str]:
        """Return the blocked tools that ``stage`` does not need. An unclear arm may need any.

        A look-up starts with its own tools alone, since a model may act when asked only to check.
        """
        steps, selections = self.plan.steps, self.step_tool_names
        if any(steps[index].arms and selections[index] is None for index in stage.step_indices):
            return set()
        names, input_indices = self.get_stage_tools(stage), set[int]()
        for index, step in enumerate(steps):
            if self.find_open_branch(index) is not None:
                input_indices.update(step.depends_on)
        is_lookup = all(n in input_indices and selections[n] for n in stage.step_indices)
        if is_first_call and is_lookup and names:
            return set(self.candidate_tool_names).difference(names)
        return self.get_blocked_tools().difference(names)

    def get_progress(self) -> list[StepProgress]:
        """Return the status of each step."""
        pairs = zip(self.plan.steps, self.execution.steps, strict=True)
        return [StepProgress(text=step.text, status=state.status) for step, state in pairs]

    def build_report(self) -> Report:
        """Return the report of the steps so far."""
        return build_report(self.plan, self.execution, self.notes)

    def _must_wait(self, index: int, input_index: int) -> bool:
        """Whether step ``index`` waits for its input, which it does unless it uses the same tool.

        Such a step is more often a second call with other arguments than a use of the result.
        """
        names, input_names = self.step_tool_names[index], self.step_tool_names[input_index]
        is_same_tool = bool(input_names) and names in (input_names, None)
        return not (self.is_finished(input_index) or is_same_tool)

    def _get_branch_steps(self, branch_index: int) -> list[int]:
        return [n for n, step in enumerate(self.plan.steps) if branch_index in dict(step.arms)]

    def _join_conditions(self, branch_index: int) -> str:
        return " or ".join(filter(None, self.plan.branches[branch_index].conditions))

    def _add_note(self, indices: Sequence[int], reason: str) -> None:
        if texts := ", ".join(f'"{self.plan.steps[index].text}"' for index in indices):
            self.notes.append(f"Not done, because {reason}: {texts}")
