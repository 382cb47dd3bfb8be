"""The outcome of each step, and the report. A status that nothing verified is ``unknown``."""

from collections.abc import Iterable

from ata_integrations.execution.output_processor import OutputSlot
from ata_integrations.execution.state import ExecutionState
from ata_integrations.planning.plan import Plan
from ata_integrations.protocol.outputs import Report, Status, SubTaskReport


def record_outcomes(state: ExecutionState, slot: OutputSlot) -> None:
    """Finish the steps of a complete ``slot``. Calls are attributed only to a lone step."""
    if not (generation := slot.generation):
        return
    indices, labels = generation.step_indices, generation.labels
    answers = {index: text.strip() for index, text in slot.answers.items()}
    is_verified = len(indices) == 1 or (labels and labels.is_consistent)
    last_index = max((index for index in answers if index is not None), default=None)
    for index in indices:
        answer = None if slot.calls else answers.get(index) or None
        outcome: Status = "unknown"
        if slot.calls and len(indices) == 1:
            outcome = "called"
        elif answer and is_verified:
            outcome = "cut" if slot.is_truncated and index == last_index else "answered"
        elif not slot.calls:
            is_unreached = is_verified and last_index is not None and index >= last_index
            outcome = "unanswered" if is_unreached or not any(answers.values()) else "unknown"
        state.steps[index].set_outcome(outcome, answer)


def build_report(plan: Plan, state: ExecutionState, notes: Iterable[str] = ()) -> Report:
    """Return the report of an executed plan."""
    subtasks = [
        SubTaskReport(
            text=leaf.text,
            start=leaf.start,
            end=leaf.end,
            answer=step_state.answer,
            status=step_state.outcome,
            treatment=step.treatment,
            reason=step.reason,
        )
        for leaf, step, step_state in zip(
            plan.structure.leaves(), plan.steps, state.steps, strict=False
        )
    ]
    all_notes = list(dict.fromkeys([*plan.notes, *notes]))
    return Report(kind=plan.structure.kind, mode=plan.mode, subtasks=subtasks, notes=all_notes)
