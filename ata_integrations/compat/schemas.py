"""JSON Schema helpers for `response_format` and for recursive tool parameters."""

from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from typing import Any

from pydantic import BaseModel

from ata_integrations.errors import RequestError

type JsonSchema = dict[str, Any]


def convert_response_format(response_format: Any) -> JsonSchema | None:
    """Return the schema for OpenAI's `response_format`, or `None` for plain text."""
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict()} as named_schema}:
            return unwrap_named_schema(named_schema)
        case type() if issubclass(response_format, BaseModel):
            return response_format.model_json_schema()
    raise RequestError(
        "response_format must be a pydantic class or have type 'text', 'json_object' or "
        f"'json_schema' with a schema, got {response_format!r:.200}."
    )


def unwrap_named_schema(named_schema: dict[str, Any]) -> JsonSchema:
    """Return the `schema` of OpenAI's `json_schema` object, with that object's `description`."""
    schema = named_schema["schema"]
    descriptions = (named_schema.get("description"), schema.get("description"))
    if not descriptions[0]:
        return schema
    return schema | {"description": "\n".join(dict.fromkeys(map(str, filter(None, descriptions))))}


def convert_ollama_format(output_format: Any) -> JsonSchema | None:
    """Return the schema for Ollama's `format`, or `None` for plain text."""
    match output_format:
        case "":
            return None
        case "json":
            return {"type": "object"}
        case dict():
            return output_format
    raise RequestError(f"format must be '', 'json' or a JSON Schema, got {output_format!r:.200}.")


def is_recursive_schema(schema: JsonSchema) -> bool:
    """Return whether the `$ref`s among `schema` and its definitions form a cycle."""
    subschemas = _get_definitions(schema) | {"#": schema}
    graph = {reference: set(_find_references(body)) for reference, body in subschemas.items()}
    try:
        TopologicalSorter(graph).prepare()
    except CycleError:
        return True
    return False


def inline_root_reference(schema: JsonSchema) -> JsonSchema:
    """Replace a top-level `$ref`, which pydantic emits for a recursive class, with its target.

    Chat templates read a tool's parameters from the top-level `properties`.
    """
    if (target := _get_definitions(schema).get(schema.get("$ref", ""))) is None:
        return schema
    return target | {key: value for key, value in schema.items() if key != "$ref"}


def _get_definitions(schema: JsonSchema) -> dict[str, JsonSchema]:
    return {
        f"#/{keyword}/{name}": definition
        for keyword in ("$defs", "definitions")
        for name, definition in schema.get(keyword, {}).items()
    }


def _find_references(node: Any) -> Iterator[str]:
    if isinstance(node, dict):
        if isinstance(reference := node.get("$ref"), str):
            yield reference
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            yield from _find_references(child)
