"""Validation of a JSON value in bounded time.

`jsonschema` walks the value, and a deadline is checked at each keyword. The keywords that it could
not interrupt, above all those that match with `re`, are replaced. `jsonschema_rs` has no timeout,
so it runs only fixed schemas, where it is much faster.
"""

import json
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import cache, partial
from itertools import islice
from typing import Any

from jsonschema import Draft3Validator, Draft202012Validator, ValidationError
from jsonschema.validators import extend, validator_for
from referencing.jsonschema import specification_with

from ata_integrations.formats.schema.deadline import check_deadline
from ata_integrations.formats.schema.graph import (
    ROOT,
    Definitions,
    Node,
    bundle_schema,
    flatten_schema,
    get_key_patterns,
    iterate_nodes,
)
from ata_integrations.formats.schema.patterns import compile_pattern, has_match

type _Errors = Iterator[ValidationError]


def get_dialect(schema: Node) -> Any:
    """Return the `jsonschema` validator class that `$schema` selects."""
    if not isinstance(schema.get("$schema", ""), str):
        raise ValueError("$schema must be a string")
    dialect = validator_for(schema, default=Draft202012Validator)
    if dialect is Draft3Validator:
        raise ValueError("JSON Schema draft 3 is not supported")
    return dialect


def load_definitions(schema: Node, dialect: Any) -> Definitions:
    """Check `schema` against the metaschema of `dialect`, and flatten it."""
    uri = dialect.META_SCHEMA["$schema"]

    def check_target(target: Any) -> None:
        if error := next(_build_meta_validator(uri).iter_errors(target), None):
            path = "/".join(map(str, error.instance_path))
            raise ValueError(f"it is invalid at '/{path}': {error.message}")

    return flatten_schema(schema, specification_with(uri), check_target)


def build_validator(definitions: Definitions, dialect: Any) -> Any:
    """Build a validator that obeys `limit_cpu_time`. Raise `ValueError` for an invalid pattern."""
    nodes = list(iterate_nodes(*definitions.values()))
    key_patterns = [pattern for node in nodes for pattern in get_key_patterns(node)]
    if key_patterns and any("unevaluatedProperties" in node for node in nodes):
        # `jsonschema` would match these with `re`, in a helper that cannot be overridden.
        raise ValueError("unevaluatedProperties cannot be combined with patternProperties")
    for pattern in (*key_patterns, *(node["pattern"] for node in nodes if "pattern" in node)):
        compile_pattern(pattern)
    return _extend_dialect(dialect)(bundle_schema(definitions[ROOT], definitions))


@cache
def _build_meta_validator(uri: str) -> Any:
    import jsonschema_rs

    return jsonschema_rs.validator_for(
        {"$schema": uri, "$ref": uri}, validate_formats=False, offline=True
    )


@cache
def _build_uniqueness_validator() -> Any:
    import jsonschema_rs

    return jsonschema_rs.validator_for({"uniqueItems": True})


@cache
def _extend_dialect(dialect: Any) -> Any:
    keywords = dialect.VALIDATORS | {
        "pattern": _validate_pattern,
        "patternProperties": _validate_pattern_properties,
        "additionalProperties": _validate_additional_properties,
        "uniqueItems": _validate_unique_items,
        "multipleOf": _validate_multiple_of,
    }
    return extend(dialect, {key: partial(_run_keyword, check) for key, check in keywords.items()})


def _run_keyword(check: Callable[..., _Errors | None], *arguments: Any) -> _Errors:
    """Stop at the first error, or a recursive union would take exponential time."""
    check_deadline()
    return islice(check(*arguments) or (), 1)


def _validate_pattern(_validator: Any, pattern: str, value: Any, _node: Node) -> _Errors:
    if isinstance(value, str) and not has_match(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _validate_pattern_properties(validator: Any, schemas: Node, value: Any, _node: Node) -> _Errors:
    for key in value if isinstance(value, dict) else ():
        for pattern, schema in schemas.items():
            if has_match(pattern, key):
                yield from validator.descend(value[key], schema, path=key)


def _validate_additional_properties(validator: Any, schema: Any, value: Any, node: Node) -> _Errors:
    for key in value if isinstance(value, dict) else ():
        if key in node.get("properties", ()):
            continue
        if any(has_match(pattern, key) for pattern in get_key_patterns(node)):
            continue
        if schema is False:
            yield ValidationError(f"the property {key!r} is not allowed")
        else:
            yield from validator.descend(value[key], schema, path=key)


def _validate_unique_items(_validator: Any, is_unique: bool, value: Any, _node: Node) -> _Errors:
    """`jsonschema` compares objects pairwise, in quadratic time."""
    if is_unique and not _build_uniqueness_validator().is_valid(value):
        yield ValidationError(f"{value!r} has non-unique elements")


def _validate_multiple_of(validator: Any, divisor: float, value: Any, _node: Node) -> _Errors:
    """Divide in decimal, as the grammar does: in binary, 0.3 is not a multiple of 0.1."""
    if validator.is_type(value, "number") and Fraction(json.dumps(value)) % Fraction(str(divisor)):
        yield ValidationError(f"{value!r} is not a multiple of {divisor}")
