import pytest

from ata_integrations.compat.history import MISSING_RESULT_TEXT
from ata_integrations.errors import RequestError

USER_MESSAGE = {"role": "user", "content": "Weather?"}
TOOL_CALL_MESSAGE = {
    "role": "assistant",
    "tool_calls": [{"id": "1", "name": "sky", "arguments": {"n": 1}}],
}
TOOL_RESULT = {"role": "tool", "tool_call_id": "1", "content": "snow"}


@pytest.mark.parametrize(
    ("history", "expected_contents"),
    [
        ([USER_MESSAGE, TOOL_CALL_MESSAGE, USER_MESSAGE], [MISSING_RESULT_TEXT]),
        ([TOOL_RESULT, USER_MESSAGE], ["snow"]),
        ([USER_MESSAGE, {"role": "assistant", "content": "Well."}, TOOL_RESULT], ["Well.", "snow"]),
        (
            [USER_MESSAGE, TOOL_CALL_MESSAGE, TOOL_RESULT, TOOL_RESULT | {"content": "sun"}],
            ["snow", "sun"],
        ),
    ],
)
def test_unpaired_tool_messages_are_repaired_without_loss(llm, tiny, history, expected_contents):
    request = llm.build_request(history)
    assert [
        m.content for m in request.messages if m.content not in ("", "Weather?")
    ] == expected_contents
    assert llm.engine.submit(request).result().output_tokens
    with pytest.raises(RequestError, match="tool result"):
        tiny.submit(history)


def test_valid_history_is_unchanged(llm, tiny):
    history = [USER_MESSAGE, TOOL_CALL_MESSAGE, TOOL_RESULT, USER_MESSAGE]
    assert llm.build_request(history).messages == tiny.build_request(history).messages
