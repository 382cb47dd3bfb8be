import pytest

from tests.formats.examples import (
    ADD_ARGUMENTS,
    CALLS,
    REPLIES,
    TOOLS,
)


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("family", REPLIES)
def test_calls_use_native_template_syntax(get_model, family, choice):
    model, text = get_model(family), REPLIES[family]
    reply_format = model.build_format(tools=TOOLS, tool_choice=choice)
    expected = CALLS[:1] if family == "bare" else CALLS
    assert model.is_accepted(reply_format, text)
    assert (
        model.parse_reply(reply_format, [text])
        == model.parse_reply(reply_format, text)
        == ("", expected)
    )
    assert not model.is_accepted(reply_format, text.replace("add", "sub"))
    assert not model.is_accepted(reply_format, text.replace(ADD_ARGUMENTS, '{"a": "1"}'))
    assert not model.is_accepted(reply_format, text.replace(ADD_ARGUMENTS, '{"a": 1, "b": 2}'))
    assert model.is_accepted(reply_format, "No <tool> {here} [at] all <") == (choice == "auto")
