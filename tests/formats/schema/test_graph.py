import pytest

from ata_integrations.errors import RequestError
from tests.formats.examples import build_object_schema

NULL = {"type": "null"}
DRAFT_7 = "http://json-schema.org/draft-07/schema#"


@pytest.mark.parametrize(
    "schema",
    [
        {"items": {"$ref": "#/components/a~1b"}, "components": {"a/b": NULL}},
        {"items": {"$ref": "#leaf"}, "$defs": {"a": NULL | {"$anchor": "leaf"}}},
        {"$id": "urn:root", "items": {"$ref": "urn:a"}, "$defs": {"a": NULL | {"$id": "urn:a"}}},
        {"$schema": DRAFT_7, "items": [{"$ref": "#/definitions/a"}], "definitions": {"a": NULL}},
    ],
)
def test_reference_forms_are_resolved(model, schema):
    reply_format = model.build_format(response_schema=schema)
    assert model.is_accepted(reply_format, "[null]")
    assert not model.is_accepted(reply_format, "[1]")
    assert model.parse_reply(reply_format, "[null]") == ("[null]", [])


def test_properties_named_like_keywords_are_kept(model):
    schema = build_object_schema(title=NULL, id=NULL, definitions={"const": {"$ref": "#"}})
    text = '{"title": null, "id": null, "definitions": {"$ref": "#"}}'
    assert model.is_accepted(model.build_format(response_schema=schema), text)


@pytest.mark.parametrize(
    "schema, message",
    [
        ({"not": {"$ref": "#/missing"}}, "is not in the schema"),
        ({"not": {"$ref": "urn:other"}}, "is not in the schema"),
        ({"not": {"$ref": "#/a"}, "a": {"type": "dict"}}, "invalid"),
        ({"not": {"$ref": "#/title"}, "title": "A"}, "invalid"),
        ({"not": {"pattern": "("}}, "invalid"),
        ({"required": list(map(str, range(2001)))}, "2000 subschemas"),
        ({"properties": dict.fromkeys(map(str, range(2001)), True)}, "2000 subschemas"),
        ({"const": [0] * 2001}, "2000 subschemas"),
    ],
)
def test_invalid_or_oversized_schema_is_rejected(model, schema, message):
    with pytest.raises(RequestError, match=message):
        model.build_format(response_schema=schema)
