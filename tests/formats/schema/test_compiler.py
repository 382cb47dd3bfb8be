import pytest

from ata_integrations.errors import GenerationError
from tests.formats.examples import (
    RESULT_SCHEMA,
    build_object_schema,
)


def test_unenforceable_keyword_is_validated_after_decoding(model):
    reply_format = model.build_format(response_schema={"type": "array", "uniqueItems": True})
    assert model.parse_reply(reply_format, "[1, 2]")[0] == "[1, 2]"
    with pytest.raises(GenerationError, match="uniqueItems"):
        model.parse_reply(reply_format, "[1, 1]")


@pytest.mark.parametrize(
    "schema, text",
    [
        (
            {"allOf": [build_object_schema(a={"const": 1}), build_object_schema(b={"const": 2})]},
            '{"a": 1, "b": 2}',
        ),
        ({"oneOf": [RESULT_SCHEMA, build_object_schema(b={"type": "null"})]}, '{"b": null}'),
        (build_object_schema(properties={"type": "object"}), '{"properties": {"free": [1]}}'),
        (build_object_schema(path={"type": "string", "format": "path"}), '{"path": "/a"}'),
        ({"$defs": {"R": RESULT_SCHEMA}, "items": {"$ref": "#/$defs/R"}}, '[{"number": 1}]'),
        (RESULT_SCHEMA | {"additionalProperties": True}, '{"number": 1, "more": 2}'),
    ],
)
def test_common_schema_forms_are_accepted(model, schema, text):
    reply_format = model.build_format(response_schema=schema)
    assert model.is_accepted(reply_format, text)
    assert model.parse_reply(reply_format, text) == (text, [])
