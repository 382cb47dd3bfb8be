"""Lark rules for a schema.

llguidance's `%json` compiles every subschema, except those on a path to a large number, which it
would round. Those are written out here, and validation covers any keyword that this omits.
"""

import json
from collections.abc import Callable
from typing import Any

from ata_integrations.formats.schema.graph import (
    ROOT,
    UNIONS,
    Definitions,
    Node,
    bundle_schema,
    get_item_schemas,
    get_reachable_definitions,
    get_types,
    iterate_nodes,
)
from ata_integrations.formats.schema.large_integers import (
    BOUND_SIGNS,
    build_integer_regex,
    has_large_number,
    is_large_number,
)

# With flexible whitespace, a small model can emit spaces until the token limit. `lenient` turns
# unsupported keywords (uniqueItems, not, an overlapping oneOf) into warnings.
_JSON_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "coerce_one_of": True,
    "lenient": True,
}
_TYPE_KEYWORDS = {
    "object": {"properties", "additionalProperties", "patternProperties"},
    "array": {"items", "prefixItems"},
    "number": BOUND_SIGNS.keys(),
}


def quote_literal(text: str) -> str:
    """Return `text` as a Lark string literal."""
    return json.dumps(text, ensure_ascii=False)


class LarkRules:
    """The rules for `definitions`. `start` names the root rule; all names begin with `prefix`."""

    _separator = '", "'
    """Between the members of an object, or the items of an array."""

    def __init__(self, definitions: Definitions, prefix: str) -> None:
        self._definitions, self._prefix = definitions, prefix
        self._names: dict[str, str] = {}
        self.rules: list[str] = []
        self.start = self._add_root(definitions[ROOT])

    def _add_root(self, node: Node) -> str:
        return self._add_node(node)

    def _add_node(self, node: Any) -> str:
        """Add the rule for `node` unless it exists, which also ends recursion. Return its name."""
        node = node if isinstance(node, dict) else {"allOf": [node]}
        if (key := json.dumps(node)) not in self._names:
            self._names[key] = f"{self._prefix}_node{len(self._names)}"
            body = self._build_body(node) if self._needs_explicit_rules(node) else None
            self.rules.append(f"{self._names[key]}: {body or self._build_json_directive(node)}")
        return self._names[key]

    def _add_rule(self, body: str) -> str:
        name = f"{self._prefix}_rule{len(self.rules)}"
        self.rules.append(f"{name}: {body}")
        return name

    def _needs_explicit_rules(self, node: Node) -> bool:
        reachable = get_reachable_definitions(node, self._definitions)
        return any(
            has_large_number(descendant[keyword])
            for descendant in iterate_nodes(node, *reachable.values())
            for keyword in descendant.keys() & {"const", "enum", *BOUND_SIGNS}
        )

    def _build_json_directive(self, node: Node) -> str:
        schema = bundle_schema(node, self._definitions)
        return "%json " + json.dumps(schema | {"x-guidance": _JSON_OPTIONS})

    def _build_body(self, node: Node) -> str | None:
        """Return the rule body for `node`, or `None` if `%json` loses nothing."""
        if node.keys() & {"const", "enum"}:
            values = [node["const"]] if "const" in node else node["enum"]
            return " | ".join(map(self._build_constant, values))
        if alternatives := self._expand_node(node):
            return " | ".join(map(self._add_node, alternatives))
        inferred = [name for name, keywords in _TYPE_KEYWORDS.items() if node.keys() & keywords]
        match get_types(node) or inferred:
            case ["object", *_]:
                return self._build_object(node)
            case ["array", *_]:
                return self._build_array(node)
            case ["integer" | "number"] if has_large_number([*map(node.get, BOUND_SIGNS)]):
                return self._build_number(node)
        return None

    def _build_constant(self, value: Any) -> str:
        return quote_literal(json.dumps(value, ensure_ascii=False))

    def _expand_node(self, node: Node) -> list[Node]:
        """Resolve one reference, combiner or list of types into alternative nodes."""
        rest = dict(node)
        if "$ref" in node:
            return [_merge_nodes(self._definitions[rest.pop("$ref")], rest)]
        if "allOf" in node:
            first, *others = rest.pop("allOf")
            return [_merge_nodes(first, rest | ({"allOf": others} if others else {}))]
        for keyword in filter(node.__contains__, UNIONS):
            branches = rest.pop(keyword)
            return [_merge_nodes(branch, rest) for branch in branches if branch is not False]
        types = get_types(node)
        return [node | {"type": name} for name in types] if len(types) > 1 else []

    def _build_number(self, node: Node) -> str:
        """A float beyond a large bound is an integer; otherwise fractions must stay possible."""
        large = {keyword for keyword in BOUND_SIGNS if is_large_number(node.get(keyword))}
        is_beyond = any(node[keyword] * BOUND_SIGNS[keyword] > 0 for keyword in large)
        if is_beyond or get_types(node) == ["integer"]:
            return f"/{build_integer_regex(node)}/"
        return self._add_node({key: value for key, value in node.items() if key not in large})

    def _build_object(self, node: Node) -> str:
        return f'"{{" {self._add_members(node, self._separator, self._build_member)} "}}"'

    def _add_members(
        self, node: Node, separator: str, build_member: Callable[[Node, Any], str]
    ) -> str:
        """Add the rule for the members of the object `node`, and return its name."""
        required, other = node.get("required", []), node.get("additionalProperties", True)
        properties = node.get("properties", {})
        properties = properties | {name: other for name in required if name not in properties}
        members = [
            (build_member({"const": name}, schema), name in required)
            for name, schema in properties.items()
            if schema is not False
        ]
        key_schemas = [*node.get("patternProperties", {}).items(), ("", other)]
        unlisted = " | ".join(
            build_member({"type": "string"} | ({"pattern": key} if key else {}), schema)
            for key, schema in key_schemas
            if schema is not False
        )
        # `first` matches the remaining members at the start of the object, `later` after a member.
        later = self._add_rule(f"({separator} ({unlisted}))*" if unlisted else '""')
        first = self._add_rule(f"(({unlisted}) {later})?" if unlisted else '""')
        for member, is_required in reversed(members):
            first = self._add_rule(f"{member} {later}" + ("" if is_required else f" | {first}"))
            later = self._add_rule(f"({separator} {member}){'' if is_required else '?'} {later}")
        return first

    def _build_member(self, key_schema: Node, value_schema: Any) -> str:
        return f'{self._add_node(key_schema)} ": " {self._add_node(value_schema)}'

    def _build_array(self, node: Node) -> str:
        leading, other = get_item_schemas(node)
        min_count, max_count = int(node.get("minItems", 0)), node.get("maxItems")
        schemas = (leading or [other])[: None if max_count is None else int(max_count)]
        body = '""'
        if other is not False and schemas and len(schemas) != max_count:
            upper = "" if max_count is None else int(max_count) - len(schemas)
            lower = max(min_count - len(schemas), 0)
            body = f"({self._separator} {self._add_node(other)}){{{lower},{upper}}}"
        for index, schema in reversed(list(enumerate(schemas))):
            separator = self._separator if index else ""
            quantifier = "?" if index >= min_count else ""
            body = self._add_rule(f"({separator} {self._add_node(schema)} {body}){quantifier}")
        return f'"[" {body} "]"'


def _merge_nodes(first: Any, second: Node) -> Node:
    """Return a node that accepts at least the values that both `first` and `second` accept."""
    if not isinstance(first, dict):
        return second
    merged = first | second
    for keyword in first.keys() & second.keys():
        left, right = first[keyword], second[keyword]
        if keyword in ("required", "allOf"):
            merged[keyword] = left + [item for item in right if item not in left]
        elif keyword == "properties":
            shared = {name: {"allOf": [left[name], right[name]]} for name in left.keys() & right}
            merged[keyword] = left | right | shared
        elif keyword in BOUND_SIGNS:
            merged[keyword] = (max if BOUND_SIGNS[keyword] > 0 else min)(left, right)
        elif keyword == "type":
            merged[keyword] = [name for name in get_types(first) if name in get_types(second)]
            merged[keyword] = merged[keyword] or right
    return merged
