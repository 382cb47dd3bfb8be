import time
from functools import reduce

import pytest

from ata_integrations.errors import RequestError
from ata_integrations.protocol.limits import MAX_MESSAGE_COUNT, MAX_TOOL_COUNT
from ata_integrations.protocol.request import Request

USER = {"role": "user", "content": "Go"}
CALL = {"id": "1", "name": "a", "arguments": {}}
NESTED = reduce(lambda inner, _: {"items": inner}, range(500), {})
CIRCULAR = {}
CIRCULAR["items"] = CIRCULAR["not"] = CIRCULAR


def build_history(*calls):
    return {"messages": [{"role": "assistant", "tool_calls": calls}]}


@pytest.mark.parametrize(
    "fields, message",
    [
        ({"messages": [{"role": "user"}] * 20_000 + [USER]}, "20,001 messages; the limit is 4,096"),
        ({"tools": [{"name": "a", "description": "a " * 500_000}]}, "limit is 262,144"),
        ({"response_schema": {"description": "a " * 500_000}}, "limit is 262,144"),
        ({"tools": [{"name": "a"}] * 513}, "513 tools"),
        (build_history(*[CALL] * 4097), "4,097 past tool calls"),
        ({"response_schema": NESTED}, "100 levels"),
        (build_history(CALL | {"arguments": NESTED}), "100 levels"),
        ({"response_schema": CIRCULAR}, "Circular"),
        (build_history(CALL | {"arguments": CIRCULAR}), "Circular"),
        ({"response_schema": {"const": "\ud800"}}, "surrogate"),
    ],
)
def test_request_over_limit_is_rejected_quickly(fields, message):
    start = time.thread_time()
    with pytest.raises(RequestError, match=message):
        Request.build(**{"messages": [USER]} | fields)
    assert time.thread_time() - start < 0.5


def test_request_at_limits_is_accepted():
    tools = [{"name": f"tool{index}"} for index in range(MAX_TOOL_COUNT)]
    request = Request.build(messages=[USER] * MAX_MESSAGE_COUNT, tools=tools)
    assert (len(request.messages), len(request.tools)) == (MAX_MESSAGE_COUNT, MAX_TOOL_COUNT)
