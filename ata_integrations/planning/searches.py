"""Plans with a retrieval step for each sub-task."""

from itertools import pairwise

from ata_integrations.planning.plan import Plan, PlanStep, Search, Segment
from ata_integrations.planning.planner import build_plan
from ata_integrations.protocol.request import Request
from ata_integrations.structure import Structure, get_leaves
from ata_integrations.utils.graphs import find_reachable, sort_topologically


def build_retrieval_plan(request: Request, structure: Structure) -> Plan:
    """Plan the bare query ``request``. Where joined answers are valid, each has its own segment."""
    plan, searches = build_plan(request, structure), build_searches(structure)
    is_divisible = request.steering.mode in ("auto", "concurrent") and not plan.is_constrained
    if structure.kind != "none" and (plan.branches or not is_divisible):
        return plan.model_copy(update={"searches": searches})
    offset = plan.message.rfind(structure.text)
    steps = tuple(
        PlanStep(
            text=leaf.text,
            range=(offset + leaf.start, offset + leaf.end),
            label=leaf.label.text.strip() if leaf.label else "",
            depends_on=leaf.depends_on,
            arms=(),
            treatment="deferred" if search.context_indices else "isolated",
            reason="it is answered from its own passages",
        )
        for leaf, search in zip(structure.leaves(), searches, strict=True)
    )
    before, after = (0, offset), (offset + len(structure.text), len(plan.message))
    segments = tuple(
        Segment(
            step_indices=(index,),
            parts=(before, search.question, after),
            label=steps[index].label,
            context_indices=search.context_indices,
        )
        for index, search in enumerate(searches)
    )
    is_concurrent = sum(not search.context_indices for search in searches) > 1
    return Plan(
        message=plan.message,
        structure=structure,
        mode="concurrent" if is_concurrent else "sequential" if plan.steps else "off",
        segments=segments,
        steps=steps,
        searches=searches,
        notes=structure.notes,
    )


def build_searches(structure: Structure) -> tuple[Search, ...]:
    """Return one search per leaf."""
    if structure.kind == "none":
        return (Search(question=structure.text),)
    leaves = structure.leaves()
    index_by_start = {leaf.start: index for index, leaf in enumerate(leaves)}
    dependencies = [set(leaf.depends_on) for leaf in leaves]
    context_indices = [{*leaf.depends_on, *leaf.refers_to} for leaf in leaves]
    conditions: list[list[str]] = [[] for _ in leaves]
    for group in structure.get_groups():
        children = [
            [index_by_start[leaf.start] for leaf in get_leaves(child)] for child in group.children
        ]
        for condition, child in zip(group.conditions, children, strict=False):
            condition = condition or group.exception
            if condition and not leaves[child[0]].way_out:
                conditions[child[0]].append(condition.text)
        if group.kind == "branch" or (group.kind == "parallel" and group.independent):
            continue
        for previous_child, child in pairwise(children):
            for index in child:
                context_indices[index].update(range(children[0][0], child[0]))
                if group.kind == "chain" and not dependencies[index]:
                    dependencies[index].update(previous_child)
    # A sub-task can wait only for those before it in execution order.
    order = list(sort_topologically([leaf.depends_on for leaf in leaves]))
    predecessors = {index: set(order[:position]) for position, index in enumerate(order)}
    return tuple(
        Search(
            question=structure.build_prompt([index]),
            context_indices=tuple(sorted(context_indices[index] & predecessors[index])),
            dependency_indices=tuple(sorted(dependencies[index] & predecessors[index])),
            conditions=tuple(conditions[index]),
            is_fallback=leaf.way_out,
        )
        for index, leaf in enumerate(leaves)
    )


def build_independent_questions(structure: Structure) -> list[str]:
    """Return questions that can be asked in any order, by merging linked sub-tasks."""
    if any(group.kind == "branch" for group in structure.get_groups()):
        return [structure.text]
    edges = [set(search.context_indices) for search in build_searches(structure)]
    for index, targets in enumerate(edges):
        for target in targets:
            edges[target].add(index)
    components = dict.fromkeys(frozenset(find_reachable(edges, n)) for n in range(len(edges)))
    if len(components) == 1:
        return [structure.text]
    return list(map(structure.build_prompt, components))
