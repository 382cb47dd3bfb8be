import pytest

from ata_integrations.errors import RequestError
from ata_integrations.protocol.request import Tool

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": PARAMETERS, "strict": True}}
    for name in ("get_weather", "get_time")
]


def create_allowed_tools(mode, name):
    tools = [{"type": "function", "function": {"name": name}}]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


def test_openai_tools_and_response_format_are_translated(llm):
    response_format = {"type": "json_schema", "json_schema": {"name": "a", "schema": PARAMETERS}}
    request = llm.build_request("Hello", tools=TOOLS[:1], response_format=response_format)
    assert request.tools == (Tool(name="get_weather", parameters=PARAMETERS),)
    assert request.response_schema == PARAMETERS


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_restricts_tools(llm, mode):
    entries = [{"type": "function", "name": "get_time"}]
    responses_api_choice = {"type": "allowed_tools", "mode": mode, "tools": entries}
    for choice in (create_allowed_tools(mode, "get_time"), responses_api_choice):
        request = llm.build_request("Hello", tools=TOOLS, tool_choice=choice)
        assert ([tool.name for tool in request.tools], request.tool_choice) == (["get_time"], mode)


@pytest.mark.parametrize(
    ("keywords", "expected_message"),
    [
        ({"tool_choice": create_allowed_tools("auto", "get_date")}, "'get_date', which is not in"),
        ({"tool_choice": create_allowed_tools("always", "get_time")}, "requires mode="),
        ({"tools": [{"type": "web_search"}]}, "Only function tools.*web_search"),
    ],
)
def test_invalid_tool_keywords_are_named_in_error(llm, keywords, expected_message):
    with pytest.raises(RequestError, match=expected_message):
        llm.build_request("Hello", **{"tools": TOOLS} | keywords)
