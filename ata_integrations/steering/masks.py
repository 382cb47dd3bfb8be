"""Which heads are steered, and which sub-tasks mask each other."""

from collections.abc import Iterable

import numpy as np

from ata_integrations.steering.profile import HeadProfile
from ata_integrations.steering.settings import Steering
from ata_integrations.steering.steerer import (
    BoolArray,
    FloatArray,
    HeadIndices,
    SpanBias,
    TokenLayout,
)
from ata_integrations.structure import Group, Node, Structure, get_leaves

DEFAULT_HEAD_COUNT, BRANCH_HEAD_COUNT = 20, 50
"""How many heads the paper steers."""
NO_HEADS: HeadIndices = ()


def get_head_count(settings: Steering, structure: Structure) -> int:
    """Return how many of a profile's best heads to steer."""
    return settings.heads or (
        BRANCH_HEAD_COUNT if structure.kind == "branch" else DEFAULT_HEAD_COUNT
    )


def get_head_strengths(
    profile: HeadProfile, settings: Steering, structure: Structure, head_shape: tuple[int, int]
) -> FloatArray:
    """Return [layers, heads] α on the steered heads, and 0 elsewhere."""
    strengths = np.zeros(head_shape, np.float32)
    is_uniform = settings.mode == "paper" or settings.heads or "alpha" in settings.model_fields_set
    if not is_uniform and any(head.strength for head in profile.heads):
        for head in profile.heads:
            strengths[head.layer, head.head] = head.strength or 0
        return strengths
    for head in profile.heads[: get_head_count(settings, structure)]:
        strengths[head.layer, head.head] = settings.alpha
    return strengths


def get_best_heads(profile: HeadProfile, head_count: int) -> HeadIndices:
    """Return the profile's first ``head_count`` heads, sorted by layer."""
    return tuple(sorted((head.layer, head.head) for head in profile.heads[:head_count]))


def build_subtask_biases(
    layout: TokenLayout, mask_matrix: BoolArray, query_spans: Iterable[tuple[int, range]]
) -> list[SpanBias]:
    """Mask, for each (sub-task index, queries), the sub-tasks in that row of ``mask_matrix``.

    With the sub-tasks' own spans as queries this is the mutual mask, and with the active sub-task
    and the output positions it is the dynamic mask. Text outside the sub-tasks is never masked.
    """
    return [
        SpanBias(queries, keys, head_scale=1.0)
        for subtask_index, queries in query_spans
        for other_index, keys in layout.disjoint_spans.items()
        if mask_matrix[subtask_index, other_index] and keys.start < queries.stop
    ]


def build_exclusive_matrix(structure: Structure) -> BoolArray:
    """Return [m, m] the paper's mask matrix: every sub-task masks every other."""
    return ~np.eye(len(structure.leaves()), dtype=bool)


def build_dependency_matrix(structure: Structure) -> BoolArray:
    """Return [m, m] our mask matrix, which leaves dependencies and fallback branches visible."""
    leaves, is_masked = structure.leaves(), build_exclusive_matrix(structure)
    for group in structure.get_groups():
        if group.kind == "chain" or (group.kind == "parallel" and not group.independent):
            members = [get_leaf_indices(structure, child) for child in group.children]
            for child in members:
                is_masked[child.start : child.stop, members[0].start : child.start] = False
    for index, leaf in enumerate(leaves):
        for dependency in leaf.depends_on:
            is_masked[index] &= is_masked[dependency] | (np.arange(len(leaves)) > dependency)
        is_masked[:, index] &= not leaf.way_out
    return is_masked


def get_leaf_indices(structure: Structure, node: Node) -> range:
    """Return the indices of the leaves at or below ``node``."""
    leaves = get_leaves(node)
    first_index = sum(leaf.start < leaves[0].start for leaf in structure.leaves())
    return range(first_index, first_index + len(leaves))


def build_transitions(structure: Structure) -> dict[int | None, set[int]]:
    """Return the sub-tasks that may become active after each one, and at first (``None``).

    Chain and parallel move only to the next sub-task. A branch, once chosen, stays.
    """
    transitions: dict[int | None, set[int]] = {}

    def link_node(node: Node, successors: set[int]) -> set[int]:
        if not isinstance(node, Group):
            [index] = get_leaf_indices(structure, node)
            transitions[index] = successors
            return {index}
        if node.kind == "branch":
            return set().union(*(link_node(child, successors) for child in node.children))
        for child in reversed(node.children):
            successors = link_node(child, successors)
        return successors

    transitions[None] = link_node(structure.root, set()) if structure.root else set()
    return transitions
