from typing import Annotated, Literal, NotRequired, TypedDict

import pytest
import typing_extensions
from jsonschema import Draft202012Validator

from ata_integrations.langchain.schemas import convert_schema, convert_tool


class OptionalKeys(typing_extensions.TypedDict, total=False):
    flag: bool


class Node(TypedDict):
    number: int | None
    loose: NotRequired[list[OptionalKeys]]
    child: NotRequired[Node | None]


class Joke(TypedDict):
    """A joke."""

    setup: Annotated[Literal["a"], ..., "The setup"]
    rating: Annotated[bool | None, None, "If it is good"]
    clean: NotRequired[Annotated[bool, "If it is clean"]]


@pytest.mark.parametrize(
    ("value", "is_valid"),
    [
        ({"number": None}, True),
        ({"number": 1, "loose": [{}], "child": {"number": 2}}, True),
        ({}, False),
        ({"number": 1, "loose": [{"flag": 1}]}, False),
        ({"number": 1, "child": {}}, False),
    ],
)
def test_schema_preserves_optional_keys_and_none(value, is_valid):
    for schema in (convert_schema(Node), convert_tool(Node)["function"]["parameters"]):
        assert Draft202012Validator(schema).is_valid(value) == is_valid


def test_schema_contains_only_declared_descriptions():
    assert "description" not in convert_schema(OptionalKeys)
    schema = convert_schema(Joke)
    assert (schema["description"], schema["required"]) == ("A joke.", ["setup"])
    descriptions = [key["description"] for key in schema["properties"].values()]
    assert descriptions == ["The setup", "If it is good", "If it is clean"]


def test_structured_output_matches_typed_dict(chat, recorder):
    model = chat.with_structured_output(Joke, max_tokens=80)
    assert model.invoke("Go", {"callbacks": [recorder]})["setup"] == "a"
