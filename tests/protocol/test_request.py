import pytest

from ata_integrations.errors import PromptTooLongError
from ata_integrations.protocol.request import Request, ToolCall


@pytest.mark.parametrize(
    "arguments, expected",
    [
        ('{"a": 1}', {"a": 1}),
        ({"a": 1}, {"a": 1}),
        (None, {}),
        (" ", {}),
        ('{"a": ', {"invalid_json": '{"a": '}),
        ("[1]", {"invalid_json": "[1]"}),
    ],
)
def test_past_call_keeps_any_arguments(arguments, expected):
    assert ToolCall.from_history(None, "tool", arguments).arguments == expected


@pytest.mark.parametrize("choice, is_included", [("auto", True), ("a", True), ("none", False)])
def test_prompt_text_includes_only_offered_tools(choice, is_included):
    tools = [{"name": "a", "description": "Described"}]
    request = Request.build(messages=[], tools=tools, tool_choice=choice)
    assert ("Described" in request.get_prompt_text()) == is_included


@pytest.mark.parametrize(
    "message",
    [
        {"name": "a " * 10**6, "content": "Hello"},
        {"tool_calls": [{"id": "1", "name": "a", "arguments": {"text": "a " * 10**6}}]},
    ],
    ids=["name", "arguments"],
)
def test_oversized_message_field_is_rejected_before_tokenizing(tiny, message):
    result = [{"role": "tool", "content": "ok"}] if "tool_calls" in message else []
    messages = [{"role": "assistant", **message}, *result, {"role": "user", "content": "Go"}]
    with pytest.raises(PromptTooLongError, match="characters"):
        tiny.engine.submit(Request.build(messages=messages))
