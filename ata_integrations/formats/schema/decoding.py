"""The schema that decoding enforces, derived from the user's.

It is narrower where that helps a small model, and wider where llguidance lacks a feature.
Validation against the user's schema catches what the wider parts let through.
"""

import json
from collections import Counter
from typing import Any

from llguidance import LLMatcher

from ata_integrations.formats.schema.graph import (
    COMBINERS,
    UNIONS,
    Definitions,
    Node,
    get_children,
    get_key_patterns,
    iterate_nodes,
    map_children,
)
from ata_integrations.formats.schema.large_integers import BOUND_SIGNS, is_large_number
from ata_integrations.formats.schema.patterns import remove_assertions

MAX_KEY_PATTERN_COUNT = 32
"""llguidance checks each pair of `patternProperties` for overlap."""

_CLOSED_KEYWORDS = {
    *COMBINERS,
    *("properties", "patternProperties", "additionalProperties", "items", "prefixItems"),
}


def narrow_definitions(definitions: Definitions) -> Definitions:
    """Require the tags of unions, and forbid unlisted properties unless a schema allows them."""
    nodes = list(iterate_nodes(*definitions.values()))
    tags = {tag for node in nodes for tag in _get_union_tags(node, definitions)}
    # The parts of a composed object would reject each other's properties.
    can_close = not any(map(_is_composed, nodes))

    def narrow_node(node: Node) -> Node:
        node = map_children(node, narrow_node, _CLOSED_KEYWORDS)
        properties, required = node.get("properties", {}), node.get("required", [])
        if can_close and properties and properties.keys() >= set(required):
            node.setdefault("additionalProperties", False)
        if missing := (tags & _get_literal_properties(node).keys()) - set(required):
            node["required"] = [*required, *sorted(missing)]
        return node

    return {key: narrow_node(node) for key, node in definitions.items()}


def relax_definitions(definitions: Definitions) -> Definitions:
    """Remove the patterns and numeric constraints that llguidance rejects."""
    nodes = iterate_nodes(*definitions.values())
    key_patterns = {pattern for node in nodes for pattern in get_key_patterns(node)}
    can_keep_key_patterns = len(key_patterns) <= MAX_KEY_PATTERN_COUNT

    def relax_node(node: Node) -> Node:
        node = map_children(node, relax_node)
        _relax_patterns(node, can_keep_key_patterns)
        _relax_numbers(node)
        return node

    return {key: relax_node(node) for key, node in definitions.items()}


def _relax_patterns(node: Node, can_keep_key_patterns: bool) -> None:
    if "pattern" in node and not _can_compile({"type": "string", "pattern": node["pattern"]}):
        pattern = remove_assertions(node.pop("pattern"))
        if _can_compile({"type": "string", "pattern": pattern}):
            node["pattern"] = pattern
    patterns = dict.fromkeys(get_key_patterns(node), True)
    if patterns and not (can_keep_key_patterns and _can_compile({"patternProperties": patterns})):
        schemas = [*node.pop("patternProperties").values(), node.get("additionalProperties", True)]
        node["additionalProperties"] = {"anyOf": schemas}


def _relax_numbers(node: Node) -> None:
    """Remove fractional bounds and divisors with too many digits. `lark` handles large bounds."""
    for keyword in node.keys() & {"multipleOf", *BOUND_SIGNS}:
        value = node[keyword]
        is_fractional = isinstance(value, float) and not is_large_number(value)
        if (is_fractional or keyword == "multipleOf") and not _can_compile({keyword: value}):
            del node[keyword]


def _can_compile(node: Node) -> bool:
    return not LLMatcher.validate_grammar_with_warnings(f"start: %json {json.dumps(node)}")[0]


def _is_composed(node: Node) -> bool:
    is_extension = "properties" in node and any(key in node for key in ("$ref", *COMBINERS))
    return is_extension or len(node.get("allOf", ())) > 1


def _get_literal_properties(node: Node) -> dict[str, Any]:
    """Return the properties of `node` that are limited by `const` or `enum`."""
    return {
        name: child
        for name, child in node.get("properties", {}).items()
        if isinstance(child, dict) and child.keys() & {"const", "enum"}
    }


def _get_union_tags(node: Node, definitions: Definitions) -> list[str]:
    """Return the properties that distinguish the branches of a union.

    pydantic makes a tag with a default optional, yet needs it to select the branch.
    """
    counts = Counter(
        name
        for branch in get_children(node, UNIONS)
        for name, child in _get_literal_properties(
            definitions.get(branch.get("$ref", ""), branch)
        ).items()
        if "const" in child or len(child["enum"]) == 1
    )
    tags = [name for name, count in counts.items() if count > 1]
    match node.get("discriminator"):
        case {"propertyName": str(name)}:
            tags.append(name)
    return tags
