import json

import pytest

from ata_integrations.errors import RequestError
from tests.formats.examples import build_object_schema

LARGE_INTEGER = 1234567890123456789
ID = {"const": LARGE_INTEGER}
LINKED_LIST = {"type": "object", "properties": {"id": ID, "next": {"$ref": "#"}}}


@pytest.mark.parametrize(
    "schema, expected",
    [
        (ID, LARGE_INTEGER),
        ({"enum": [-LARGE_INTEGER]}, -LARGE_INTEGER),
        ({"const": {"ids": [2**64 + 1]}}, {"ids": [2**64 + 1]}),
        ({"type": "integer", "minimum": LARGE_INTEGER, "maximum": LARGE_INTEGER}, LARGE_INTEGER),
        ({"type": "integer", "exclusiveMinimum": 2**53, "exclusiveMaximum": 2**53 + 2}, 2**53 + 1),
        ({"allOf": [{"minimum": LARGE_INTEGER}, {"maximum": LARGE_INTEGER}]}, LARGE_INTEGER),
        (
            {"type": "array", "items": ID, "minItems": 2, "maxItems": 2},
            [LARGE_INTEGER, LARGE_INTEGER],
        ),
        (
            build_object_schema(id={"$ref": "#/$defs/Id"}) | {"$defs": {"Id": ID}},
            {"id": LARGE_INTEGER},
        ),
    ],
)
@pytest.mark.parametrize("seed", [0, 1])
def test_large_integer_is_generated_exactly(model, schema, expected, seed):
    reply_format = model.build_format(response_schema=schema)
    text, _ = model.parse_reply(reply_format, *model.sample_reply(reply_format, seed))
    assert json.loads(text) == expected


@pytest.mark.parametrize(
    "schema, valid, invalid",
    [
        (
            {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
            [0, 5, -(2**63), 2**63 - 1],
            [2**63, -(2**63) - 1],
        ),
        (
            {"type": ["integer", "null"], "minimum": LARGE_INTEGER},
            [None, LARGE_INTEGER, 10**30],
            [LARGE_INTEGER - 1],
        ),
        ({"type": "number", "minimum": 0.5, "maximum": 1e308}, [0.75, 10**20], [0.25]),
        (
            {"anyOf": [{"enum": [1, LARGE_INTEGER]}, {"type": "string"}]},
            [1, LARGE_INTEGER, "a"],
            [LARGE_INTEGER - 21],
        ),
        (
            LINKED_LIST,
            [{}, {"next": {"id": LARGE_INTEGER}}, {"id": LARGE_INTEGER, "next": {}}],
            [{"id": 1}],
        ),
        ({"additionalProperties": ID}, [{}, {"a": LARGE_INTEGER, "b": LARGE_INTEGER}], [{"a": 1}]),
        (
            build_object_schema(count={"type": "integer"}, id=ID, name={"type": "string"}),
            [{"count": 12, "id": LARGE_INTEGER, "name": "a"}],
            [{"count": 12, "id": LARGE_INTEGER}, {"id": LARGE_INTEGER, "name": "a"}],
        ),
        (
            {"prefixItems": [ID, {"type": "null"}], "items": {"const": 1}, "minItems": 1},
            [[LARGE_INTEGER], [LARGE_INTEGER, None, 1, 1]],
            [[], [LARGE_INTEGER, 1]],
        ),
    ],
)
def test_grammar_around_large_integer_matches_schema(model, schema, valid, invalid):
    reply_format = model.build_format(response_schema=schema)
    for text in map(json.dumps, valid):
        assert model.is_accepted(reply_format, text)
        assert model.parse_reply(reply_format, text) == (text, [])
    for text in map(json.dumps, invalid):
        assert not model.is_accepted(reply_format, text)


def test_large_integer_in_tool_arguments_is_exact(model):
    tools = [{"name": "get", "parameters": build_object_schema(id=ID)}]
    reply_format = model.build_format(tools=tools, tool_choice="get")
    _, calls = model.parse_reply(reply_format, *model.sample_reply(reply_format, 1))
    assert calls == [("get", {"id": LARGE_INTEGER})]


def test_empty_large_range_is_rejected(model):
    schema = {"type": "integer", "minimum": LARGE_INTEGER + 1, "maximum": LARGE_INTEGER}
    with pytest.raises(RequestError, match="minimum and maximum"):
        model.build_format(response_schema=schema)
