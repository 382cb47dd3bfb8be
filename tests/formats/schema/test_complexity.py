import time

import pytest

from ata_integrations.errors import RequestError
from tests.formats.examples import build_object_schema

SELF_REFERENCE = {"$ref": "#"}


def build_chain(length, wrap_reference):
    definitions = {f"d{n}": wrap_reference({"$ref": f"#/$defs/d{n + 1}"}) for n in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{length}": {"type": "null"}}}


@pytest.mark.parametrize(
    "schema, message",
    [
        (SELF_REFERENCE, "back to itself"),
        ({"$ref": ""}, "back to itself"),
        ({"$dynamicRef": "#"}, "back to itself"),
        ({"not": SELF_REFERENCE}, "back to itself"),
        ({"anyOf": [SELF_REFERENCE, {"type": "null"}]}, "back to itself"),
        ({"$anchor": "a", "allOf": [{"$ref": "#a"}]}, "back to itself"),
        ({"items": {"$ref": "#/a"}, "a": {"$ref": "#/b"}, "b": {"$ref": "#/a"}}, "back to itself"),
        (build_object_schema(next=SELF_REFERENCE), "no value is finite"),
        ({"type": "array", "items": SELF_REFERENCE, "minItems": 1}, "no value is finite"),
        (build_chain(30, lambda reference: {"allOf": [reference] * 2}), "expands to more"),
        (build_chain(600, lambda reference: reference), "levels deep"),
    ],
)
def test_endless_or_exponential_references_are_rejected(model, schema, message):
    with pytest.raises(RequestError, match=message):
        model.build_format(response_schema=schema)


def test_recursion_with_base_case_is_accepted(model):
    schema = build_object_schema(next={"anyOf": [SELF_REFERENCE, {"type": "null"}]})
    reply_format, text = model.build_format(response_schema=schema), '{"next": {"next": null}}'
    assert model.is_accepted(reply_format, text)
    assert model.parse_reply(reply_format, text) == (text, [])


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string", "pattern": "^a*$", "minLength": 5 * 10**6},
        {"type": "array", "items": {"const": "a" * 500}, "minItems": 10**5},
    ],
    ids=["string", "array"],
)
def test_huge_forced_run_does_not_stall_decode_step(model, schema):
    start = time.thread_time()
    _, is_truncated = model.sample_reply(model.build_format(response_schema=schema), 1, 20)
    assert is_truncated
    assert time.thread_time() - start < 0.5
