import pytest

from ata_integrations.errors import RequestError
from ata_integrations.protocol.request import ToolCall

TOOLS = [{"name": "weather", "description": "Tell the weather."}]
QUESTION = {"role": "user", "content": "Weather in Oslo and Rome?"}
CALLS = {
    "role": "assistant",
    "tool_calls": [
        {"id": city, "name": "weather", "arguments": {"city": city}} for city in ("Oslo", "Rome")
    ],
}
SNOW = {"role": "tool", "tool_call_id": "Oslo", "content": "snow"}
SUN = {"role": "tool", "tool_call_id": "Rome", "content": "sun"}


def test_messages_are_unchanged_without_tools(get_model):
    messages = [{"role": "system", "content": "Be brief."}, QUESTION]
    reply_format = get_model("tagged").build_format(messages)
    assert (reply_format.messages, reply_format.tools, reply_format.user_index) == (
        messages,
        None,
        1,
    )
    assert reply_format.create_grammar() is None
    assert (
        get_model("plain").build_format(messages, tools=TOOLS, tool_choice="none").messages
        == messages
    )


@pytest.mark.parametrize("family", ["plain", "xml", "tagged", "listed", "named", "bare"])
def test_tools_calls_and_results_are_rendered_in_order(get_model, family):
    model = get_model(family)
    reply_format = model.build_format([QUESTION, CALLS, SUN, SNOW], tools=TOOLS)
    prompt = model.render_prompt(reply_format)
    assert prompt.count("Tell the weather.") == 1
    assert prompt.index('{"city": "Oslo"}') < prompt.index("snow") < prompt.index("sun")
    assert reply_format.messages[reply_format.user_index] == QUESTION
    assert (reply_format.tools is None) == (family in ("plain", "xml"))


def test_system_message_is_kept_and_roles_alternate(get_model):
    system, follow_up = (
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Why?"},
    )
    reply_format = get_model("plain").build_format(
        [system, QUESTION, CALLS, SNOW, SUN, follow_up], tools=TOOLS
    )
    assert [turn["role"] for turn in reply_format.messages] == [
        "system",
        "user",
        "assistant",
        "user",
    ]
    assert reply_format.messages[0]["content"].startswith("Be brief.")
    assert reply_format.messages[reply_format.user_index]["content"].endswith("Why?")


@pytest.mark.parametrize(
    "messages, message",
    [
        ([QUESTION, SNOW], "must follow"),
        ([QUESTION, CALLS, SNOW], "'Rome' of 'weather' has no tool result"),
        ([QUESTION, CALLS, SNOW, SUN, SUN], "matches no call"),
    ],
)
def test_unpaired_call_or_result_is_rejected(get_model, messages, message):
    with pytest.raises(RequestError, match=message):
        get_model("plain").build_format(messages)


@pytest.mark.parametrize("family", ["plain", "tagged"])
def test_speaker_names_and_error_status_are_rendered(get_model, family):
    model = get_model(family)
    messages = [
        QUESTION | {"name": "Alice"},
        CALLS | {"name": "planner", "content": "Checking."},
        SNOW | {"is_error": True},
        SUN,
        {"role": "user", "name": "Bob", "content": "Why?"},
    ]
    reply_format = model.build_format(messages, tools=TOOLS)
    prompt = model.render_prompt(reply_format)
    for expected in ("Alice: Weather", "planner: Checking.", "Error: snow", "Bob: Why?"):
        assert expected in prompt
    assert prompt.count("Error") == 1


@pytest.mark.parametrize("family", ["plain", "tagged"])
def test_past_call_with_truncated_arguments_is_rendered(get_model, family):
    model, call = get_model(family), ToolCall.from_history("Oslo", "weather", '{"city": "Berg')
    messages = [QUESTION, {"role": "assistant", "tool_calls": [call]}, SNOW]
    assert "Berg" in model.render_prompt(model.build_format(messages, tools=TOOLS))
