"""The plan of an agent's request, with conditions that can be read without their arms."""

from functools import partial
from itertools import combinations

from ata_integrations.agents.conditions import Condition, restate_condition
from ata_integrations.agents.state import AgentState
from ata_integrations.execution.backend import Backend, Model, Program, gather_programs
from ata_integrations.execution.state import ExecutionState
from ata_integrations.planning.layout import MessageLayout
from ata_integrations.planning.plan import Branch, Plan, PlanStep
from ata_integrations.planning.planner import build_plan
from ata_integrations.protocol.request import Message, Request
from ata_integrations.structure import Group, Structure, get_leaves


def create_state(model: Model, structure: Structure) -> Program[AgentState | None]:
    """Return the initial state, or ``None`` if the model must see the whole request."""
    if structure.kind == "none":
        return None
    layout = MessageLayout(structure.text, structure)
    groups = [group for group in structure.get_groups() if group.kind == "branch"]
    is_fallback = any(all(leaf.way_out for leaf in get_leaves(group)) for group in groups)
    if is_fallback or any(map(layout.has_text_within, groups)):
        return None
    plan = build_plan(Request(messages=(Message(role="user", content=structure.text),)), structure)
    branches, conditions = [], dict[str, Condition]()
    for branch, group in zip(plan.branches, groups, strict=True):
        restated = yield from model.use_backend(partial(_restate_branch, plan, branch, group))
        if not restated:
            return None
        statements = tuple(text and restated[text].statement for text in branch.conditions)
        branches.append(branch.model_copy(update={"conditions": statements}))
        conditions |= {condition.statement: condition for condition in restated.values()}
    fields = {"steps": tuple(map(_set_treatment, plan.steps)), "branches": tuple(branches)}
    plan = plan.model_copy(update=fields | {"mode": "sequential", "notes": structure.notes})
    else_branches = {
        index: first_index
        for (first_index, first), (index, group) in combinations(enumerate(groups), 2)
        if group.exception and group.exception in first.conditions
    }
    execution = ExecutionState.from_plan(plan)
    return AgentState(
        plan=plan, execution=execution, conditions=conditions, else_branches=else_branches
    )


def _restate_branch(
    plan: Plan, branch: Branch, group: Group, backend: Backend
) -> Program[dict[str, Condition]]:
    """Return the conditions by their text, or none if they apply per item."""
    texts = list(filter(None, branch.conditions))
    request_text = plan.message[: branch.ranges[-1][1]]
    results = yield from gather_programs(
        restate_condition(backend, request_text, text) for text in texts
    )
    if None in results and not group.decidable:
        return {}
    arms = [leaf.text.rstrip(".").casefold() for leaf in get_leaves(group)]
    return {
        text: result
        # A statement that repeats an arm would reveal it.
        if result and not any(arm in result.statement.casefold() for arm in arms)
        else Condition.from_text(text)
        for text, result in zip(texts, results, strict=True)
    }


def _set_treatment(step: PlanStep) -> PlanStep:
    """Replace the treatment in a plain answer with that in an agent."""
    treatment, reason = "shared", "it needs no earlier result"
    if step.arms:
        treatment, reason = "conditional", "its condition is evaluated first"
    elif step.depends_on:
        treatment, reason = "deferred", "it waits for an earlier result"
    return step.model_copy(update={"treatment": treatment, "reason": reason})
