"""Compilation of a user's JSON Schema into grammar rules and a validator."""

import hashlib
import json
import math
from functools import lru_cache
from typing import Any, NamedTuple

from jsonschema.exceptions import best_match
from llguidance import LLMatcher

from ata_integrations.errors import RequestError, SchemaViolationError
from ata_integrations.formats.schema.complexity import check_references, estimate_forced_length
from ata_integrations.formats.schema.decoding import narrow_definitions, relax_definitions
from ata_integrations.formats.schema.graph import COMBINERS, Definitions
from ata_integrations.formats.schema.lark import LarkRules
from ata_integrations.formats.schema.validation import (
    build_validator,
    get_dialect,
    load_definitions,
)

MAX_FORCED_LENGTH = 50_000
"""llguidance computes a run of forced characters in one call, at about 1 µs each."""


class CompiledSchema(NamedTuple):
    """The result of compiling one schema, shared between requests."""

    start_rule: str
    rules: list[str]
    definitions: Definitions
    """The schema that `rules` enforce."""
    validator: Any
    is_exact: bool
    """Whether `rules` enforce every keyword."""
    can_force_tokens: bool
    """Whether runs of forced characters stay within `MAX_FORCED_LENGTH`."""


class Schema:
    """The schema of one JSON value. `subject` names the value in error messages."""

    def __init__(self, schema: dict[str, Any], subject: str) -> None:
        self._subject = subject
        prefix = f"The schema for {subject} cannot be used"
        try:
            self.compiled = _compile_schema(json.dumps(schema, allow_nan=False))
        except RecursionError:
            raise RequestError(f"{prefix}: it is nested too deeply.") from None
        except (ValueError, TimeoutError) as error:
            raise RequestError(f"{prefix}: {error}.") from None
        except (TypeError, AttributeError) as error:
            # A metaschema does not check the types of the keywords of other dialects.
            raise RequestError(f"{prefix}: a value has an invalid type ({error}).") from None

    def validate_json(self, text: str) -> None:
        """Raise `SchemaViolationError` unless `text`, decoded under the rules, is valid."""
        prefix = f"The JSON for {self._subject}"
        try:
            value = json.loads(text, parse_float=_parse_finite_float)
        except (ValueError, RecursionError) as error:
            raise SchemaViolationError(f"{prefix} cannot be parsed: {error}.") from None
        try:
            violation = best_match(self.compiled.validator.iter_errors(value))
        except (TimeoutError, RecursionError, MemoryError, TypeError, ValueError) as error:
            if self.compiled.is_exact:
                return
            raise SchemaViolationError(f"{prefix} could not be validated: {error}.") from None
        if violation:
            raise SchemaViolationError(
                f"{prefix} violates its schema's {violation.validator!r}, which cannot be "
                f"enforced while decoding: {violation.message}."
            )


def build_arguments_schema(parameters: dict[str, Any]) -> dict[str, Any]:
    """Return a tool's `parameters` as an object schema, which is empty if none are declared."""
    if parameters.get("type", "object") != "object":
        raise RequestError(f"A tool's parameters must have type 'object': {parameters['type']!r}.")
    keywords = ("properties", "patternProperties", "required", "$ref", *COMBINERS)
    closed = {} if any(map(parameters.get, keywords)) else {"additionalProperties": False}
    return {"type": "object", **closed, **parameters}


def _parse_finite_float(text: str) -> float:
    if math.isinf(number := float(text)):
        raise ValueError(f"{text} is too large for a float")
    return number


@lru_cache(maxsize=256)
def _compile_schema(source: str) -> CompiledSchema:
    schema = json.loads(source)
    dialect = get_dialect(schema)
    definitions = load_definitions(schema, dialect)
    check_references(definitions)
    validator = build_validator(definitions, dialect)
    narrowed = narrow_definitions(definitions)
    relaxed = relax_definitions(narrowed)
    lark = LarkRules(relaxed, prefix=f"schema{hashlib.sha256(source.encode()).hexdigest()[:16]}")
    has_failed, messages = LLMatcher.validate_grammar_with_warnings(
        "\n".join([f"start: {lark.start}", *lark.rules])
    )
    if has_failed:
        raise ValueError(messages[0].partition("\n")[0])
    has_only_json_directive = len(lark.rules) == 1 and ": %json " in lark.rules[0]
    return CompiledSchema(
        start_rule=lark.start,
        rules=lark.rules,
        definitions=relaxed,
        validator=validator,
        is_exact=has_only_json_directive and relaxed == narrowed and not messages,
        can_force_tokens=estimate_forced_length(relaxed) <= MAX_FORCED_LENGTH,
    )
