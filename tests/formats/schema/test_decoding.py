import json
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field, TypeAdapter

from ata_integrations.errors import GenerationError

DECIMAL_PATTERN = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"


class Circle(BaseModel):
    kind: Literal["circle"] = "circle"
    size: Literal[1, 2]


class Square(BaseModel):
    kind: Literal["square"] = "square"
    size: Literal[1, 2]


class Polygon(BaseModel):
    kind: Literal["pentagon", "hexagon"] = "pentagon"


@pytest.mark.parametrize(
    "schema, valid, invalid",
    [
        ({"type": "string", "pattern": DECIMAL_PATTERN}, "-1.50", "+."),
        ({"type": "string", "pattern": r"\bcat\b"}, "a cat", "concat"),
        ({"type": "string", "pattern": r"^(?=.*(\d|[)]))\w+(?<!_)$"}, "a1", "ab"),
        ({"type": "string", "pattern": r"^(.)\1$"}, "aa", "ab"),
        ({"patternProperties": {r"\bid": {"type": "integer"}}}, {"id": 1}, {"id": "1"}),
        ({"patternProperties": {"^a": {"minimum": 1}, "b$": {"maximum": 2}}}, {"ab": 2}, {"ab": 3}),
        ({"type": "integer", "multipleOf": 2**33}, 2**34, 2**32),
        ({"type": "number", "minimum": 5e-324}, 0.5, 0),
    ],
)
def test_unsupported_constraint_is_validated_after_decoding(model, schema, valid, invalid):
    reply_format, text = model.build_format(response_schema=schema), json.dumps(valid)
    assert model.is_accepted(reply_format, text)
    assert model.parse_reply(reply_format, text) == (text, [])
    with pytest.raises(GenerationError, match="cannot be enforced while decoding"):
        model.parse_reply(reply_format, json.dumps(invalid))


def test_pattern_is_enforced_except_for_its_assertions(model):
    schema = {"type": "string", "pattern": DECIMAL_PATTERN}
    assert not model.is_accepted(model.build_format(response_schema=schema), '"twelve"')


@pytest.mark.parametrize(
    "union",
    [
        Annotated[Circle | Square, Field(discriminator="kind")],
        Annotated[Circle | Polygon, Field(discriminator="kind")],
        Circle | Square,
    ],
)
def test_union_tag_with_default_is_always_generated(model, union):
    adapter = TypeAdapter(union)
    reply_format = model.build_format(response_schema=adapter.json_schema())
    for seed in range(12):
        text, _ = model.parse_reply(reply_format, *model.sample_reply(reply_format, seed))
        assert json.loads(text)["kind"] == adapter.validate_json(text).kind


def test_default_outside_union_stays_optional(model):
    reply_format = model.build_format(response_schema=Circle.model_json_schema())
    assert model.is_accepted(reply_format, '{"size": 1}')
