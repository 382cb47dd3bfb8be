import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ata_integrations.errors import CutOffError, GenerationError
from tests.formats.examples import (
    ADD_CALL,
    FALLBACK_REPLY,
    NOTE_ARGUMENTS,
    REPLIES,
    RESULT_SCHEMA,
    TOOLS,
)

FRAGMENTS = [
    "<tool_call>",
    "[",
    "]",
    "</tool_call>",
    ADD_CALL,
    '{"name": "add',
    '"',
    "}",
    ", ",
    "\\",
    "<",
]


def test_partial_tag_is_returned_as_text(model):
    assert model.parse_reply(model.build_format(tools=TOOLS), "a <tool b <tool_") == (
        "a <tool b <tool_",
        [],
    )
    assert model.parse_reply(model.build_format(), FALLBACK_REPLY) == (FALLBACK_REPLY, [])


@pytest.mark.parametrize("split", [list, lambda text: [text]])
@pytest.mark.parametrize("ending", ["]</tool_call>", ', {"name": "pay", "arguments": {"n'])
def test_repeated_call_is_dropped_and_later_calls_are_kept(model, split, ending):
    call = '{"name": "pay", "arguments": {"n": %d}}'
    reply_format = model.build_format(
        tools=[{"name": "pay", "parameters": {"properties": {"n": {}}}}]
    )
    text = f"<tool_call>[{call % 1}, {call % 1}, {call % 12}, {call % 1}{ending}"
    is_truncated = not ending.endswith(">")
    assert model.parse_reply(reply_format, split(text), is_truncated=is_truncated)[1] == [
        ("pay", {"n": 1}),
        ("pay", {"n": 12}),
    ]


@pytest.mark.parametrize("family", ["plain", "tagged", "named"])
def test_truncated_call_raises_at_every_offset(get_model, family):
    model, text = get_model(family), REPLIES[family]
    reply_format = model.build_format(tools=TOOLS)
    for end in range(len("<tool_call>"), text.index(NOTE_ARGUMENTS) + len(NOTE_ARGUMENTS)):
        with pytest.raises(GenerationError, match="cut off"):
            model.parse_reply(reply_format, [text[:end]], is_truncated=True)


@pytest.mark.parametrize(
    "schema, text", [(RESULT_SCHEMA, '{"number": 1'), ({"type": "integer"}, "12")]
)
def test_truncated_result_raises(model, schema, text):
    with pytest.raises(GenerationError, match="cut off"):
        model.parse_reply(model.build_format(response_schema=schema), text, is_truncated=True)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(chunks=st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=2), max_size=12))
def test_output_is_independent_of_chunk_boundaries(model, chunks):
    reply_format = model.build_format(tools=TOOLS)

    def parse_chunks(split):
        try:
            return model.parse_reply(reply_format, split)
        except GenerationError as error:
            return str(error)

    assert parse_chunks(chunks) == parse_chunks(["".join(chunks)]) == parse_chunks("".join(chunks))


@pytest.mark.parametrize(
    "fields, text",
    [({"tools": TOOLS}, "Sure. " + FALLBACK_REPLY[:45]), ({"response_schema": {}}, '{"a": [1')],
)
def test_cut_off_error_carries_partial_text(model, fields, text):
    with pytest.raises(CutOffError) as raised:
        model.parse_reply(model.build_format(**fields), text, is_truncated=True)
    assert raised.value.partial_text == text
