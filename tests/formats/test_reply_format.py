import pytest

from ata_integrations.errors import RequestError
from tests.formats.examples import (
    FALLBACK_REPLY,
    NOTE_CALL,
    RESULT_SCHEMA,
    TOOLS,
)


def test_named_tool_choice_offers_only_that_tool(model):
    reply_format = model.build_format(tools=TOOLS, tool_choice="add_note")
    assert model.is_accepted(reply_format, f"<tool_call>[{NOTE_CALL}]</tool_call>")
    assert not model.is_accepted(reply_format, FALLBACK_REPLY)


@pytest.mark.parametrize(
    "fields, message",
    [
        ({"response_schema": {"type": "dict"}}, "invalid"),
        ({"response_schema": {"properties": ["a"]}}, "invalid"),
        ({"response_schema": {"$ref": "#/$defs/Missing"}}, "Missing"),
        ({"response_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"response_schema": {"const": object()}}, "JSON"),
        ({"tools": [{"name": "t", "parameters": {"type": "array"}}]}, "'object'"),
        ({"tools": [{"name": "two words"}]}, "name"),
        ({"tools": [{"name": "t"}, {"name": "t", "description": "Other"}]}, "Two different"),
        ({"tools": TOOLS, "tool_choice": "sub"}, "add, add_note"),
        ({"tool_choice": "required"}, "none"),
        (
            {
                "response_schema": RESULT_SCHEMA,
                "messages": [{"role": "assistant"}],
                "continue_final_message": True,
            },
            "continued",
        ),
    ],
)
def test_invalid_request_error_names_cause(model, fields, message):
    with pytest.raises(RequestError, match=message):
        model.build_format(**fields)
