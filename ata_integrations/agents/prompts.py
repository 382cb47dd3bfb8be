"""The user message of each stage. Text outside the sub-tasks is shown in the first stage."""

from collections.abc import Sequence

from ata_integrations.planning.layout import MessageLayout
from ata_integrations.planning.plan import Arm, Plan
from ata_integrations.planning.prompt_view import state_decision
from ata_integrations.utils.ranges import invert_ranges


def build_step_prompt(plan: Plan, indices: Sequence[int], *, is_first: bool) -> str:
    """Return the steps ``indices``, each arm after the decision that selected it."""
    if is_first:
        return _remove_other_steps(plan, indices)
    layout, leaves = MessageLayout(plan.message, plan.structure), plan.structure.leaves()
    sentences, stated_arms = [], set[Arm]()
    for index in indices:
        arms = set(plan.steps[index].arms[-1:]) - stated_arms
        stated_arms |= arms
        text = "".join(state_decision(plan.branches[branch], arm) for branch, arm in arms)
        start, end = layout.get_step_range(leaves[index], is_arm=bool(plan.steps[index].arms))
        text += plan.message[start:end]
        sentences.append(text[0].upper() + text[1:] + ("." if text[-1].isalnum() else ""))
    return " ".join(sentences)


def build_lookup_prompt(plan: Plan, branch_index: int, *, is_first: bool) -> str:
    """Return a request for the facts that the conditions of a branch need, without its arms."""
    conditions = filter(None, plan.branches[branch_index].conditions)
    context = get_context(plan) if is_first else ""
    return f"{context}\n\nCheck whether {', and whether '.join(conditions)}.".lstrip()


def add_reminder(prompt: str, tool_name: str | None) -> str:
    """Return ``prompt`` with a reminder of ``tool_name``, which must not read as consent."""
    reminder = f"\n\nThe function {tool_name} does this. Call it, if you are allowed to."
    return prompt + reminder if tool_name else prompt


def build_closing_prompt(plan: Plan, notes: Sequence[str]) -> str:
    """Return a request for one reply, when the stages' replies must not be concatenated."""
    return "\n".join([*notes, f"Now write your complete reply to my request:\n{plan.message}"])


def get_context(plan: Plan) -> str:
    """Return the text of the request outside its sub-tasks and branches."""
    return _remove_other_steps(plan, ())


def _remove_other_steps(plan: Plan, indices: Sequence[int]) -> str:
    """Return the request without its branches, and with only the steps ``indices``."""
    layout = MessageLayout(plan.message, plan.structure)
    hidden_ranges = [extent for branch in plan.branches for extent in branch.ranges]
    for index, leaf in enumerate(plan.structure.leaves()):
        if index not in indices:
            start, end = layout.get_extent(leaf)
            step_end = layout.get_step_range(leaf, is_arm=False)[1]
            hidden_ranges.append((start, max(end, step_end)))
    for index in indices:  # It may share a sentence with a branch.
        kept_ranges = [*invert_ranges(hidden_ranges, len(plan.message)), plan.steps[index].range]
        hidden_ranges = invert_ranges(kept_ranges, len(plan.message))
    kept_ranges = invert_ranges(hidden_ranges, len(plan.message))
    return "".join(plan.message[start:end] for start, end in kept_ranges).strip()
