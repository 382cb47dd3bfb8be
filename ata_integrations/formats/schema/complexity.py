"""Static checks for schemas that would make decoding loop, stall or overflow the stack."""

import math
from graphlib import CycleError, TopologicalSorter
from typing import Any

from ata_integrations.formats.schema.graph import (
    IN_PLACE_KEYWORDS,
    REFERENCES,
    ROOT,
    UNIONS,
    Definitions,
    Node,
    get_children,
    get_item_schemas,
    get_key_patterns,
    get_references,
    get_types,
    iterate_nodes,
)
from ata_integrations.formats.schema.patterns import estimate_expanded_length

MAX_REFERENCE_DEPTH = 500
"""llguidance recurses along references, and a native stack overflow kills the process."""
MAX_EXPANSION_COUNT = 10_000
"""The number of references that one JSON value may be checked against."""


def check_references(definitions: Definitions) -> None:
    """Raise `ValueError` if the references are circular, endless, too deep or exponential."""
    # No path visits a definition twice, so the sum bounds every traversal order.
    if sum(map(_get_reference_depth, definitions.values())) > MAX_REFERENCE_DEPTH:
        raise ValueError(f"its references are nested more than {MAX_REFERENCE_DEPTH} levels deep")
    edges = {key: get_references(node, IN_PLACE_KEYWORDS) for key, node in definitions.items()}
    expansion_counts: dict[str, int] = {}
    try:
        for key in TopologicalSorter(edges).static_order():
            expansion_counts[key] = 1 + sum(expansion_counts[target] for target in edges[key])
    except CycleError:
        raise ValueError("a $ref leads back to itself outside any property or item") from None
    if max(expansion_counts.values()) > MAX_EXPANSION_COUNT:
        raise ValueError(f"one value expands to more than {MAX_EXPANSION_COUNT} references")
    pending = dict(reversed(definitions.items()))
    while pending:
        pending_count = len(pending)
        for key, node in list(pending.items()):
            if _has_finite_value(node, pending):
                del pending[key]
        if len(pending) == pending_count:
            raise ValueError("a required property or item contains itself, so no value is finite")


def estimate_forced_length(definitions: Definitions) -> float:
    """Overestimate the longest run of characters in which the grammar offers no choice."""
    lengths: dict[str, float] = {}

    def estimate_length(node: Node) -> float:
        literals = [node.get("const"), node.get("required"), *node.get("enum", ())]
        length: float = max(len(repr(literal)) for literal in literals) + node.get("minLength", 0)
        length += sum(map(estimate_length, get_children(node)))
        length += max(
            map(estimate_expanded_length, (node.get("pattern", ""), *get_key_patterns(node)))
        )
        if (reference := node.get("$ref")) and reference not in lengths:
            lengths[reference] = 0  # Recursion is never forced; see `check_references`.
            lengths[reference] = estimate_length(definitions[reference])
        return length + lengths.get(node.get("$ref", ""), 0)

    repeat_counts = (node.get("minItems") or 1 for node in iterate_nodes(*definitions.values()))
    try:
        return estimate_length(definitions[ROOT]) * math.prod(map(float, repeat_counts))
    except OverflowError, RecursionError:
        return math.inf


def _get_reference_depth(node: Node) -> int:
    """Return the nesting level of the deepest reference in `node`, or 0 if it has none."""
    depth = max(map(_get_reference_depth, get_children(node)), default=0)
    return depth + 1 if depth or any(keyword in node for keyword in REFERENCES) else 0


def _has_finite_value(node: Any, infinite: Definitions) -> bool:
    """Whether a value can match `node` without matching a definition in `infinite`."""
    if not isinstance(node, dict):
        return True
    mandatory = get_children(node, ["allOf"])
    if get_types(node) == ["object"]:
        properties, other = node.get("properties", {}), node.get("additionalProperties", True)
        mandatory += [properties[name] for name in properties.keys() & node.get("required", ())]
        mandatory += [other] if set(node.get("required", ())) - properties.keys() else []
    elif get_types(node) == ["array"]:
        leading, other = get_item_schemas(node)
        mandatory += [*leading, other][: int(node.get("minItems", 0))]
    return (
        node.get("$ref") not in infinite
        and all(_has_finite_value(child, infinite) for child in mandatory)
        and all(
            any(_has_finite_value(branch, infinite) for branch in node[keyword])
            for keyword in UNIONS
            if keyword in node
        )
    )
