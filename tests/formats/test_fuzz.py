"""Seeded property tests: any schema, history or token choice yields a valid reply or our error."""

import json
import math
import re
from collections import Counter
from dataclasses import dataclass, field

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ata_integrations.errors import CutOffError, RequestError, SchemaViolationError
from ata_integrations.formats.parser import JsonScanner

FAMILIES = ["plain", "tagged", "listed", "named", "bare", "thinking"]
STRINGS = st.sampled_from(["a", "properties", "$ref", '"', "\\", "}", "é 🙂", "<call>", ""])
SCALARS = (
    st.none() | st.booleans() | st.integers(-9, 9) | st.sampled_from([-0.25, 2**63 + 1]) | STRINGS
)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(STRINGS, inner, max_size=3)
)


def build_objects(inner):
    def build_object(properties, required):
        return {"type": "object", "properties": properties, "required": [*properties][:required]}

    return st.builds(build_object, st.dictionaries(STRINGS, inner, max_size=3), st.integers(0, 3))


SCHEMAS = st.recursive(
    st.sampled_from(
        [
            {"type": "null"},
            {"type": "boolean"},
            {"type": "integer", "minimum": -5, "maximum": 50, "multipleOf": 5},
            {"type": "number", "exclusiveMinimum": 0, "maximum": 1},
            {"type": "number"},
            {"type": "integer", "minimum": 2**60 + 1, "maximum": 2**60 + 99},
            {"type": "string", "pattern": r"^(?!a)[a-f]{2}\b$"},
            {"type": ["string", "null"], "maxLength": 4},
            {"type": "string", "pattern": "^[a-c]{2}$"},
            {"type": "string", "format": "date"},
        ]
    )
    | st.builds(lambda values: {"enum": values}, st.lists(VALUES, min_size=1, max_size=2)),
    lambda inner: (
        build_objects(inner)
        | st.builds(lambda item: {"type": "array", "items": item, "maxItems": 2}, inner)
        | st.builds(
            lambda key, parts: {key: parts},
            st.sampled_from(["anyOf", "oneOf", "allOf"]),
            st.lists(inner, min_size=1, max_size=2),
        )
    ),
    max_leaves=5,
)
KEYWORDS = st.sampled_from(
    re.findall(
        r"\S+",
        "type properties required items enum const $ref $defs definitions anyOf allOf oneOf not "
        "pattern minimum additionalProperties prefixItems $schema $id format x-guidance",
    )
)
MALFORMED_VALUES = st.recursive(
    VALUES | st.sampled_from(["object", "string", "#", "#/$defs/a", "("]),
    lambda inner: st.dictionaries(KEYWORDS, inner, max_size=3) | st.lists(inner, max_size=2),
    max_leaves=6,
)


@dataclass
class Outcomes:
    """Counts the valid replies and each error, so that rejecting everything cannot pass."""

    counts: Counter = field(default_factory=Counter)

    def generate_reply(self, model, seed, **fields):
        """Return the text and calls of a random reply, or `None` after an expected error."""
        try:
            reply_format = model.build_format(**fields)
            reply = model.parse_reply(reply_format, *model.sample_reply(reply_format, seed))
        except (RequestError, CutOffError, SchemaViolationError) as error:
            if isinstance(error, SchemaViolationError):
                assert re.search("cannot be enforced while|too large|'<call>' cannot", str(error))
            self.counts[type(error).__name__] += 1
            return None
        self.counts["valid"] += 1
        return reply

    def assert_valid_share(self, minimum):
        assert self.counts["valid"] >= minimum * self.counts.total() > 0, self.counts


def parse_finite_float(text):
    assert math.isfinite(float(text))
    return float(text)


def test_result_matches_its_schema_or_raises(get_model):
    outcomes = Outcomes()

    @settings(max_examples=300)
    @given(family=st.sampled_from(FAMILIES), schema=SCHEMAS, seed=st.integers(0, 99))
    def check_result(family, schema, seed):
        if reply := outcomes.generate_reply(get_model(family), seed, response_schema=schema):
            jsonschema.validate(json.loads(reply[0], parse_float=parse_finite_float), schema)

    check_result()
    outcomes.assert_valid_share(0.7)


def test_call_matches_its_schema_or_raises(get_model):
    outcomes = Outcomes()

    @settings(max_examples=200)
    @given(family=st.sampled_from(FAMILIES), schema=build_objects(SCHEMAS), seed=st.integers(0, 99))
    def check_call(family, schema, seed):
        tools = [{"name": "a.b-c", "parameters": schema}]
        fields = {"tools": tools, "tool_choice": "required"}
        if reply := outcomes.generate_reply(get_model(family), seed, **fields):
            text, calls = reply
            assert calls and not text
            for _, arguments in calls:
                jsonschema.validate(arguments, schema)

    check_call()
    outcomes.assert_valid_share(0.55)  # One bad call of several fails the reply.


def test_malformed_schema_raises_only_package_errors(model):
    outcomes = Outcomes()

    @settings(max_examples=300)
    @given(schema=st.dictionaries(KEYWORDS, MALFORMED_VALUES, max_size=3), is_tool=st.booleans())
    def check_schema(schema, is_tool):
        tool = {"tools": [{"name": "t", "parameters": schema}], "tool_choice": "required"}
        outcomes.generate_reply(model, 0, **tool if is_tool else {"response_schema": schema})

    check_schema()
    outcomes.assert_valid_share(0.02)
    assert outcomes.counts["RequestError"] >= 0.3 * outcomes.counts.total()


@given(value=st.lists(VALUES) | st.dictionaries(STRINGS, VALUES) | st.text(), suffix=st.text())
def test_scanner_finds_end_of_any_json_value(value, suffix):
    text, scanner = json.dumps(value, ensure_ascii=False), JsonScanner()
    assert scanner.scan_text(text + suffix) == len(text)
    assert scanner.is_closed


@pytest.mark.parametrize("family", FAMILIES)
def test_forced_tokens_match_stepwise_decoding(get_model, family):
    model = get_model(family)
    schema = {"type": "object", "properties": {"state": {"const": "on"}}, "required": ["state"]}
    tools = [{"name": "lamp", "parameters": schema}]
    reply_format = model.build_format(
        tools=tools, tool_choice="lamp", parallel_tool_calls=False, reasoning=False
    )
    for seed in (0, 1):  # Only odd seeds take forced tokens.
        reply = model.parse_reply(reply_format, *model.sample_reply(reply_format, seed))
        assert reply == ("", [("lamp", {"state": "on"})])
    assert "lamp" in model.tokenizer.decode(reply_format.create_grammar().take_forced_tokens())


CALL = st.fixed_dictionaries(
    {"id": st.sampled_from("12"), "name": st.just("t"), "arguments": st.just({})}
)
TURN = st.one_of(
    st.fixed_dictionaries({"role": st.sampled_from(["system", "user"]), "content": STRINGS}),
    st.fixed_dictionaries({"role": st.just("assistant"), "tool_calls": st.lists(CALL, max_size=2)}),
    st.fixed_dictionaries(
        {"role": st.just("tool"), "content": STRINGS, "tool_call_id": st.sampled_from("12")}
    ),
)


def test_history_keeps_last_user_message_or_is_rejected(get_model):
    accepted_lengths = []

    @given(family=st.sampled_from(["plain", "tagged", "bare"]), turns=st.lists(TURN, max_size=5))
    def check_history(family, turns):
        turns.insert(len(turns) // 2, {"role": "user", "content": "Go"})
        try:
            reply_format = get_model(family).build_format(turns, tools=[{"name": "t"}])
        except RequestError:
            return
        accepted_lengths.append(len(turns))
        expected = [turn["content"] for turn in turns if turn["role"] == "user"][-1]
        actual = reply_format.messages[reply_format.user_index]
        assert actual["role"] == "user" and actual["content"].endswith(expected)

    check_history()
    assert sum(length > 1 for length in accepted_lengths) >= 10
