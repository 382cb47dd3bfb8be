from typing import TypedDict

import pytest
from jsonschema import Draft202012Validator
from langchain_core.tools import StructuredTool, tool
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import BaseModel


class Node(BaseModel):
    """A linked list."""

    value: int
    next: Node | None = None


class NodeDict(TypedDict):
    """A linked list."""

    value: int
    next: NodeDict | None


def store_list(value: int, next: Node | None = None) -> None:
    """A linked list."""


def create_structured_tool(args_schema):
    return StructuredTool(name="store_list", description="A linked list.", args_schema=args_schema)


@pytest.mark.parametrize(
    "recursive_tool",
    [
        Node,
        NodeDict,
        store_list,
        tool(store_list),
        create_structured_tool(Node),
        create_structured_tool(Node.model_json_schema()),
    ],
    ids=["pydantic", "typed_dict", "function", "tool", "class_args_schema", "dict_args_schema"],
)
def test_recursive_tool_schema_constrains_every_depth(chat, recursive_tool):
    [openai_tool] = chat.bind_tools([recursive_tool]).kwargs["tools"]
    function = openai_tool["function"]
    assert function["description"] == "A linked list."
    assert list(function["parameters"]["properties"]) == ["value", "next"]
    validator = Draft202012Validator(function["parameters"])
    valid, invalid = {"value": 1, "next": None}, {"value": "one", "next": None}
    for _ in range(4):
        assert validator.is_valid(valid) and not validator.is_valid(invalid)
        valid, invalid = {"value": 1, "next": valid}, {"value": 1, "next": invalid}


def test_recursive_tool_call_is_generated(tool_chat):
    class Chain(BaseModel):
        is_last: bool
        next: Chain | None

    model = tool_chat.bind_tools([Chain], tool_choice="any", parallel_tool_calls=False)
    [call] = model.invoke("Go", max_tokens=1000, temperature=1, seed=0).tool_calls
    assert Chain.model_validate(call["args"]).model_dump() == call["args"]


def test_non_recursive_tool_matches_langchain_conversion(chat):
    class Point(BaseModel):
        x: int

    class Line(BaseModel):
        start: Point
        end: Point

    assert chat.bind_tools([Line]).kwargs["tools"] == [convert_to_openai_tool(Line)]
