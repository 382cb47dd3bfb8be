"""The user message as one sequence sees it."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

from ata_integrations.planning.plan import Branch, Plan, Segment
from ata_integrations.structure.segmenter import is_question
from ata_integrations.utils.ranges import Range, invert_ranges


@dataclass(frozen=True)
class PromptView:
    """A user message, and the range of each step that it contains."""

    text: str
    step_ranges: dict[int, Range]


def build_view(
    plan: Plan, segment: Segment, selected_arms: Mapping[int, int | None] | None = None
) -> PromptView:
    """Return the parts of ``segment``, with each branch in ``selected_arms`` replaced by its arm.

    The arm follows a statement of the decision. A branch with the arm ``None`` is removed.
    """
    length, removed_ranges, statements = len(plan.message), list[Range](), dict[int, str]()
    for branch_index, arm_index in (selected_arms or {}).items():
        branch = plan.branches[branch_index]
        kept_ranges = invert_ranges(branch.ranges, length)
        if arm_index is not None:
            kept_ranges.append(branch.arm_ranges[arm_index])
            statements[kept_ranges[-1][0]] = state_decision(branch, arm_index)
        removed_ranges += invert_ranges(kept_ranges, length)
    kept_ranges = [
        piece
        for start, end in invert_ranges(removed_ranges, length)
        for piece in pairwise(sorted({start, end, *(n for n in statements if start < n < end)}))
    ]
    text, step_ranges = "", {}
    for part in segment.parts:
        if isinstance(part, str):
            text += part
            continue
        for start, end in ((max(a, part[0]), min(b, part[1])) for a, b in kept_ranges):
            text += statements.get(start, "") if start < end else ""
            shift = len(text) - start
            for index in segment.step_indices:
                step_start, step_end = plan.steps[index].range
                if start <= step_start and step_end <= end:
                    step_ranges[index] = step_start + shift, step_end + shift
            text += plan.message[start:end]
    return PromptView(text, step_ranges)


def state_decision(branch: Branch, arm_index: int) -> str:
    """A bare arm such as "explain why" or "print FAIL" lacks its subject, and is often refused."""
    own_condition = branch.conditions[arm_index]
    conditions = [own_condition] if own_condition else list(filter(None, branch.conditions))
    if any(map(is_question, conditions)):
        return "".join(f"{text} {'Yes' if own_condition else 'No'}. " for text in conditions)
    return (
        f"Since {'' if own_condition else 'it is not true that '}{' or that '.join(conditions)}, "
    )
