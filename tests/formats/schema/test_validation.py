import json
import time

import pytest

from ata_integrations.errors import GenerationError, RequestError

EXPONENTIAL = r"^(a|aa)+(?!c)$"
NO_MATCH = "a" * 40 + "!"
DIALECT = {"$schema": "http://json-schema.org/draft-07/schema#"}
SELF_REFERENCE = {"$ref": "#"}


@pytest.mark.parametrize(
    "schema, text",
    [
        ({"not": {"pattern": EXPONENTIAL}}, json.dumps(NO_MATCH)),
        ({"not": {"patternProperties": {EXPONENTIAL: False}}}, json.dumps({NO_MATCH: 1})),
        (
            {"not": {"additionalProperties": False, "patternProperties": {EXPONENTIAL: True}}},
            json.dumps({NO_MATCH: 1}),
        ),
        ({"propertyNames": {"pattern": EXPONENTIAL}}, json.dumps({NO_MATCH: 1})),
        ({"not": DIALECT | {"pattern": EXPONENTIAL}}, json.dumps(NO_MATCH)),
        ({"items": SELF_REFERENCE, "contains": SELF_REFERENCE}, "[" * 40 + "1" + "]" * 40),
    ],
    ids=range(6),
)
def test_exponential_validation_times_out(model, schema, text):
    reply_format, start = model.build_format(response_schema=schema), time.thread_time()
    with pytest.raises(GenerationError, match="could not be validated"):
        model.parse_reply(reply_format, [text])
    assert time.thread_time() - start < 0.5


def test_nested_quantifier_is_decided_on_short_text(model):
    reply_format = model.build_format(response_schema={"not": {"pattern": "^(a+)+$"}})
    assert model.parse_reply(reply_format, [f'"{NO_MATCH}"']) == (f'"{NO_MATCH}"', [])


def test_unique_items_of_long_array_is_validated_within_timeout(model):
    reply_format = model.build_format(response_schema={"uniqueItems": True})
    text, start = json.dumps([{"id": index} for index in range(3000)]), time.thread_time()
    assert model.parse_reply(reply_format, [text]) == (text, [])
    assert time.thread_time() - start < 0.5


def test_recursive_union_is_validated_within_timeout(model):
    branches = [{"properties": {"op": {"const": op}, "operand": SELF_REFERENCE}} for op in "+-*/"]
    reply_format = model.build_format(response_schema={"anyOf": branches, "not": {"const": 1}})
    text = '{"op": "/", "operand": ' * 20 + "2" + "}" * 20
    assert model.parse_reply(reply_format, [text]) == (text, [])


def test_number_that_rounds_to_exclusive_bound_raises(model):
    reply_format = model.build_format(response_schema={"type": "number", "exclusiveMaximum": 1})
    with pytest.raises(GenerationError, match="exclusiveMaximum"):
        model.parse_reply(reply_format, "0." + "9" * 20)


def test_multiple_of_uses_decimal_arithmetic(model):
    reply_format = model.build_format(response_schema={"multipleOf": 0.1, "not": {"const": 1}})
    assert model.parse_reply(reply_format, "0.3") == ("0.3", [])


def test_uninterruptible_keyword_combination_is_rejected(model):
    schema = {"unevaluatedProperties": False, "patternProperties": {EXPONENTIAL: True}}
    with pytest.raises(RequestError, match="unevaluatedProperties"):
        model.build_format(response_schema=schema)
