"""Tool arguments in notations other than JSON: their grammar rules and their parser settings."""

import json
import re
from typing import Any

from ata_integrations.formats.schema.deadline import check_deadline
from ata_integrations.formats.schema.graph import (
    COMBINERS,
    ROOT,
    Definitions,
    Node,
    get_children,
    get_types,
)
from ata_integrations.formats.schema.lark import LarkRules, quote_literal
from ata_integrations.formats.vocabulary import Vocabulary

_GEMMA_QUOTE = '<|"|>'
_JSON_TYPES = ["object", "array", "number", "boolean", "null", "string"]
_TYPE_NAMES = {dict: "object", list: "array", bool: "boolean", str: "string", type(None): "null"}

CONTENT_PARSERS: dict[str, dict[str, Any]] = {
    "json": {"content": "json"},
    "xml": {
        "content": "xml-inline",
        "content_args": {
            "tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"
        },
    },
    "gemma": {
        "content": "json",
        "content_args": {"unquoted_keys": True, "string_delims": [[_GEMMA_QUOTE, _GEMMA_QUOTE]]},
    },
}
"""The settings of a `response_template` field that parse each notation."""


class XmlRules(LarkRules):
    """`<parameter=KEY>` elements. A string is written as it is, and any other value as JSON."""

    def __init__(self, definitions: Definitions, prefix: str, vocabulary: Vocabulary) -> None:
        super().__init__(definitions, prefix)
        self.rules += vocabulary.build_terminated_text("xml_text", "</parameter>")

    def _add_root(self, node: Node) -> str:
        check_deadline()
        if alternatives := self._expand_node(node):
            return self._add_rule(" | ".join(map(self._add_root, alternatives)))
        return self._add_members(node, "", self._build_parameter)

    def _build_parameter(self, key_schema: Node, value_schema: Any) -> str:
        key = quote_literal(key_schema["const"]) if "const" in key_schema else r"/[^<>\n]+/"
        return rf'"<parameter=" {key} ">\n" ({self._build_value(value_schema)}) "\n"'

    def _build_value(self, node: Any) -> str:
        """Return the expression for a value of `node` and its closing tag."""
        check_deadline()
        node = node if isinstance(node, dict) else {}
        if not (constants := _get_constants(node)) and (alternatives := self._expand_node(node)):
            return " | ".join(map(self._build_value, alternatives))
        types = get_types(node)
        if types in (["boolean"], ["null"]) and not constants:
            constants = [True, False] if types == ["boolean"] else [None]
        if not constants and types in ([], ["string"]):
            return "xml_text"
        spellings = [quote_literal(text) for value in constants for text in _spell_value(value)]
        return rf'({" | ".join(spellings) or self._add_node(node)}) "\n</parameter>"'


class GemmaRules(LarkRules):
    """JSON without whitespace, with bare keys, and with unescaped strings between quote tokens."""

    _separator = '","'

    def __init__(self, definitions: Definitions, prefix: str, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        super().__init__(definitions, prefix)
        self.rules += vocabulary.build_terminated_text("gemma_text", _GEMMA_QUOTE)

    def _needs_explicit_rules(self, node: Node) -> bool:
        check_deadline()
        return True

    def _build_body(self, node: Node) -> str | None:
        if _get_constants(node) or self._expand_node(node):
            return super()._build_body(node)
        if not (types := get_types(node)):
            return super()._build_body(node | {"type": _JSON_TYPES})
        if types == ["string"]:
            return f"{self._vocabulary.build_literal(_GEMMA_QUOTE)} gemma_text"
        # The chat template sorts the keys of declarations and calls.
        properties = sorted(node.get("properties", {}).items(), key=lambda item: item[0].lower())
        return super()._build_body(node | ({"properties": dict(properties)} if properties else {}))

    def _build_constant(self, value: Any) -> str:
        return self._vocabulary.build_literal(_render_gemma_value(value))

    def _build_member(self, key_schema: Node, value_schema: Any) -> str:
        key = r"/[\p{L}0-9_]+/"
        if "const" in key_schema:
            key = self._vocabulary.build_literal(_render_gemma_key(key_schema["const"]))
        return f'{key} ":" {self._add_node(value_schema)}'


RULE_BUILDERS: dict[str, type[XmlRules | GemmaRules]] = {"xml": XmlRules, "gemma": GemmaRules}


def get_parameter_types(definitions: Definitions) -> dict[str, list[str]]:
    """Return the JSON types of each parameter, to which transformers casts a textual value."""
    types: dict[str, list[str]] = {}
    for node in _get_in_place_nodes(definitions[ROOT], definitions):
        for name, schema in node.get("properties", {}).items():
            parts = _get_in_place_nodes(schema, definitions) if isinstance(schema, dict) else []
            constants = [value for part in parts for value in _get_constants(part)]
            declared = [type_name for part in parts for type_name in get_types(part)]
            declared += [_TYPE_NAMES.get(type(value), "number") for value in constants]
            types.setdefault(name, []).extend(declared or _JSON_TYPES)
    # The cast also reads "1" as a boolean, so numbers must be tried first.
    return {name: sorted(set(names), key="boolean".__eq__) for name, names in types.items()}


def _get_in_place_nodes(node: Node, definitions: Definitions) -> list[Node]:
    """Return `node` and the subschemas that apply to the same value, through references."""
    nodes, references = [node], set()
    for current in nodes:  # The loop appends to `nodes`.
        nodes += get_children(current, COMBINERS)
        if (reference := current.get("$ref")) and reference not in references:
            references.add(reference)
            nodes.append(definitions[reference])
    return nodes


def _get_constants(node: Node) -> list[Any]:
    return [node["const"]] if "const" in node else node.get("enum", [])


def _spell_value(value: Any) -> list[str]:
    """Return the spellings of a parameter's `value`. Templates print scalars as Python does."""
    if isinstance(value, str):
        return [value]
    text = json.dumps(value, ensure_ascii=False)
    return [text, str(value)] if isinstance(value, bool | None) else [text]


def _render_gemma_value(value: Any) -> str:
    match value:
        case str():
            return _GEMMA_QUOTE + value + _GEMMA_QUOTE
        case list():
            return f"[{','.join(map(_render_gemma_value, value))}]"
        case dict():
            members = (f"{_render_gemma_key(k)}:{_render_gemma_value(v)}" for k, v in value.items())
            return f"{{{','.join(members)}}}"
    return json.dumps(value)


def _render_gemma_key(key: str) -> str:
    """transformers parses a bare key only if it is a word."""
    return key if re.fullmatch(r"\w+", key) else _render_gemma_value(key)
