"""A schema as a graph: a flat table of definitions that refer to each other by `$ref`."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

from jsonschema_specifications import REGISTRY
from referencing import Specification
from referencing.exceptions import Unresolvable

from ata_integrations.formats.schema.deadline import check_deadline

type Node = dict[str, Any]
type Definitions = dict[str, Node]
"""Subschemas keyed by the `$ref` value that selects them."""

MAX_SUBSCHEMA_COUNT = 2_000
"""llguidance recurses once per property, and a native stack overflow kills the process."""
ROOT = "#/$defs/0"
UNIONS = ("anyOf", "oneOf")
COMBINERS = ("allOf", *UNIONS)
REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
IN_PLACE_KEYWORDS = {*COMBINERS, "not", "if", "then", "else", "dependentSchemas", "dependencies"}
"""Keywords whose subschemas apply to the same value as their parent."""

_MAP_KEYWORDS = {"properties", "patternProperties", "dependentSchemas", "dependencies"}
_SUBSCHEMA_KEYWORDS = {
    *IN_PLACE_KEYWORDS,
    *_MAP_KEYWORDS,
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
}
_REMOVED_KEYWORDS = {
    *("$schema", "$id", "id", "$anchor", "$dynamicAnchor", "$defs", "definitions", "$vocabulary"),
    *("title", "description", "default", "examples", "$comment", "x-guidance"),
}


def get_children(node: Node, keywords: Collection[str] = _SUBSCHEMA_KEYWORDS) -> list[Node]:
    """Return the non-boolean subschemas of `node` under `keywords`."""
    check_deadline()
    children: list[Any] = []
    for keyword, value in node.items():
        if keyword in keywords:
            values = list(value.values()) if keyword in _MAP_KEYWORDS else value
            children += values if isinstance(values, list) else [values]
    return [child for child in children if isinstance(child, dict)]


def map_children(
    node: Node, transform: Callable[[Node], Node], keywords: Collection[str] = _SUBSCHEMA_KEYWORDS
) -> Node:
    """Return a copy of `node` with `transform` applied to each result of `get_children`."""

    def map_value(value: Any) -> Any:
        if isinstance(value, list):
            return [map_value(item) for item in value]
        return transform(value) if isinstance(value, dict) else value

    check_deadline()
    copy = dict(node)
    for keyword, value in node.items():
        if keyword in keywords and keyword in _MAP_KEYWORDS:
            copy[keyword] = {name: map_value(child) for name, child in value.items()}
        elif keyword in keywords:
            copy[keyword] = map_value(value)
    return copy


def iterate_nodes(*roots: Node, keywords: Collection[str] = _SUBSCHEMA_KEYWORDS) -> Iterator[Node]:
    """Yield `roots` and their descendants under `keywords`, without following references."""
    stack = list(roots)
    while stack:
        yield (node := stack.pop())
        stack += get_children(node, keywords)


def get_references(node: Node, keywords: Collection[str] = _SUBSCHEMA_KEYWORDS) -> list[str]:
    """Return the references in `node` and in its descendants under `keywords`."""
    descendants = iterate_nodes(node, keywords=keywords)
    return [each[keyword] for each in descendants for keyword in REFERENCES if keyword in each]


def get_reachable_definitions(node: Node, definitions: Definitions) -> Definitions:
    """Return the definitions that `node` refers to, directly or transitively."""
    reachable: Definitions = {}
    pending = get_references(node)
    while pending:
        if (reference := pending.pop()) not in reachable:
            reachable[reference] = definitions[reference]
            pending += get_references(definitions[reference])
    return reachable


def bundle_schema(node: Node, definitions: Definitions) -> Node:
    """Return `node` as a self-contained schema."""
    reachable = get_reachable_definitions(node, definitions)
    return node | {"$defs": {key.rpartition("/")[2]: value for key, value in reachable.items()}}


def flatten_schema(
    schema: Node, specification: Specification[Any], check_target: Callable[[Any], None]
) -> Definitions:
    """Resolve every reference in `schema`, whose own entry in the result is `ROOT`.

    `check_target` sees each definition first, because a reference may point outside the keywords
    that the metaschema covers. The registry holds only metaschemas, so nothing is fetched.
    """
    targets = [(schema, REGISTRY.resolver_with_root(specification.create_resource(schema)))]
    indices = {id(schema): 0}
    subschema_count = 0

    def rewrite_node(node: Node, resolver: Any) -> Node:
        nonlocal subschema_count
        if (subschema_count := subschema_count + _count_subschemas(node)) > MAX_SUBSCHEMA_COUNT:
            raise ValueError(f"it has more than {MAX_SUBSCHEMA_COUNT} subschemas")
        copy = map_children(
            {key: value for key, value in node.items() if key not in _REMOVED_KEYWORDS},
            lambda child: rewrite_node(
                child, resolver.in_subresource(specification.create_resource(child))
            ),
        )
        for keyword in filter(node.__contains__, REFERENCES):
            try:
                resolved = resolver.lookup(node[keyword])
            except Unresolvable:
                raise ValueError(f"{keyword} {node[keyword]!r} is not in the schema") from None
            index = indices.setdefault(id(resolved.contents), len(targets))
            if index == len(targets):
                targets.append((resolved.contents, resolved.resolver))
            copy[keyword] = f"#/$defs/{index}"
        return copy

    definitions: Definitions = {}
    for index, (target, resolver) in enumerate(targets):  # `rewrite_node` appends to `targets`.
        check_target(target)
        node = {"allOf": [target]} if isinstance(target, bool) else target
        definitions[f"#/$defs/{index}"] = rewrite_node(node, resolver)
    return definitions


def _count_subschemas(node: Node) -> int:
    """Count `node` and the subschemas that llguidance derives from its non-dict values."""
    properties = node.get("properties", {})
    leading_items, _ = get_item_schemas(node)
    return (
        1
        + sum(isinstance(child, bool) for child in (*properties.values(), *leading_items))
        + sum(name not in properties for name in node.get("required", ()))
        + sum(map(_count_members, (node.get("const"), *node.get("enum", ()))))
    )


def _count_members(value: Any) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    return len(value) + sum(map(_count_members, value)) if isinstance(value, list) else 0


def get_types(node: Node) -> list[str]:
    """Return the `type` keyword of `node` as a list, which is empty if it is absent."""
    types = node.get("type", [])
    return [types] if isinstance(types, str) else types


def get_key_patterns(node: Node) -> list[str]:
    """Return the regular expressions in the `patternProperties` of `node`."""
    return list(node.get("patternProperties", ()))


def get_item_schemas(node: Node) -> tuple[list[Any], Any]:
    """Return the schemas of an array's leading items and of the remaining ones, in any dialect."""
    items = node.get("items", True)
    if isinstance(items, list):
        return items, node.get("additionalItems", True)
    return node.get("prefixItems", []), items
