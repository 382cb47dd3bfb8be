import json
import time

import pytest

from ata_integrations import HeadProfile, LocalModel, Steering
from ata_integrations.errors import PromptTooLongError
from ata_integrations.langchain import ChatATA
from ata_integrations.llama_index import ATA
from ata_integrations.serving.base_request import MAX_JSON_VALUE_COUNT
from ata_integrations.serving.chat_request import ChatRequest
from tests.serving.helpers import CHAT_BODY, CHAT_PATH

USER_MESSAGE = {"role": "user", "content": "Hello"}


@pytest.mark.parametrize(
    ("fields", "expected_text"),
    [
        ({"n": 0}, "n"),
        ({"top_logprobs": 21}, "top_logprobs"),
        ({"verbosity": "low"}, "verbosity"),
        ({"frequency_penalty": 3}, "frequency_penalty"),
        ({"steerng": "off"}, "steerng"),
        ({"temperature": -1}, "temperature"),
        ({"steering": "hard"}, "steering.mode"),
        ({"steering": {"alpha": -1}}, "steering.alpha"),
        ({"steering": {"profile": "profile.json"}}, "steering.profile"),
        ({"structure": {"text": "another prompt"}}, "structure"),
        ({"messages": []}, "empty"),
        ({"messages": "hello"}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        ({"response_format": {"type": "json_schema"}}, "json_schema"),
        ({"tool_choice": "required"}, "tool"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_error_message_names_invalid_field(http, fields, expected_text, stream):
    response = http.post(CHAT_PATH, json=CHAT_BODY | fields | {"stream": stream})
    assert response.status_code == 400
    assert response.json()["error"]["type"] == "invalid_request_error"
    assert expected_text in response.json()["error"]["message"]


def test_no_op_fields_are_accepted(http):
    no_op_fields = {
        "n": 1,
        "presence_penalty": 0.0,
        "user": "u",
        "stop": None,
        "tools": None,
        "top_p": 1,
    }
    assert http.post(CHAT_PATH, json=CHAT_BODY | no_op_fields).status_code == 200


def test_request_overrides_only_given_settings():
    profile = HeadProfile(model="m", fingerprint="f", heads=())
    llm = LocalModel(steering=Steering(profile=profile, alpha=2), max_tokens=9, temperature=0.5)
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Be kind."}]},
        {"role": "assistant", "content": None, "refusal": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "2"},
    ]
    body = {"messages": messages, "steering": "paper", "max_tokens": None, "temperature": 0}
    request = ChatRequest.model_validate(body).to_request(llm)
    assert request.steering == Steering(mode="paper", profile=profile, alpha=2)
    assert (request.max_tokens, request.temperature) == (9, 0)
    system, assistant, tool = request.messages
    assert (system.role, system.content) == ("system", "Be kind.")
    assert (assistant.tool_calls[0].arguments, tool.tool_call_id) == ({"x": 1}, "c")


def test_adapter_stop_strings_and_system_prompt_are_defaults():
    without_stop, with_stop = ChatRequest(**CHAT_BODY), ChatRequest(**CHAT_BODY, stop="y")
    chat = ChatATA(stop=["x"])
    assert (without_stop.to_request(chat).stop, with_stop.to_request(chat).stop) == (("x",), ("y",))
    assert without_stop.to_request(ATA(system_prompt="Be kind.")).messages[0].content == "Be kind."


def test_top_p_zero_is_greedy(http):
    bodies = CHAT_BODY, CHAT_BODY | {"temperature": 1, "top_p": 0}
    greedy, top_p_zero = (http.post(CHAT_PATH, json=body).json()["choices"] for body in bodies)
    assert greedy == top_p_zero


def test_history_keeps_refusal_and_truncated_tool_arguments():
    call = {"id": "c", "function": {"name": "f", "arguments": '{"x": "Os'}}
    messages = [
        {"role": "assistant", "content": None, "refusal": "I cannot."},
        {"role": "assistant", "tool_calls": [call]},
    ]
    body = {"messages": messages, "continue_final_message": False}
    request = ChatRequest.model_validate(body).to_request(LocalModel())
    refusal, tool_turn = request.messages
    assert refusal.content == "I cannot."
    assert list(tool_turn.tool_calls[0].arguments.values()) == ['{"x": "Os']
    assert request.continue_final_message is False


@pytest.fixture
def submit_body(http, tiny, monkeypatch):
    """Post a request body, and return the request that the engine receives."""
    requests, submit = [], tiny.engine.submit
    monkeypatch.setattr(
        tiny.engine,
        "submit",
        lambda request, **options: requests.append(request) or submit(request, **options),
    )

    def post_body(**body):
        response = http.post(CHAT_PATH, json={"max_tokens": 1} | body)
        assert response.status_code == 200, response.text
        return requests[-1]

    return post_body


def test_provider_blocks_and_truncated_arguments_are_preserved(submit_body):
    call = {"id": "1", "function": {"name": "read", "arguments": '{"path": "no'}}
    blocks = [{"type": "server_tool_call", "name": "search"}, {"type": "refusal", "refusal": "No."}]
    messages = [
        USER_MESSAGE,
        {"role": "assistant", "content": blocks, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Invalid JSON"},
        {"role": "assistant", "content": None, "refusal": "I cannot."},
        USER_MESSAGE,
    ]
    _, call_message, _, refusal, _ = submit_body(messages=messages).messages
    assert call_message.content == '{"type": "server_tool_call", "name": "search"}\nNo.'
    assert call_message.tool_calls[0].arguments == {"invalid_json": '{"path": "no'}
    assert refusal.content == "I cannot."


def test_allowed_tools_restricts_tools(submit_body):
    tools = [{"type": "function", "function": {"name": name}} for name in ("read", "write")]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": tools[1:]}}
    request = submit_body(messages=[USER_MESSAGE], tools=tools, tool_choice=choice)
    assert ([tool.name for tool in request.tools], request.tool_choice) == (["write"], "auto")


@pytest.mark.parametrize("is_prefill", [False, True])
def test_continue_final_message_is_forwarded(submit_body, is_prefill):
    messages = [USER_MESSAGE, {"role": "assistant", "content": "Well,"}]
    request = submit_body(messages=messages, continue_final_message=is_prefill)
    assert request.has_prefill == is_prefill


OVERSIZED_FIELDS = {
    "tool_description": {"tools": [{"function": {"name": "f", "description": "word " * 200_000}}]},
    "messages": {"messages": [{"role": "user", "content": ""}] * 20_000 + [USER_MESSAGE]},
    "content_blocks": {"messages": [{"role": "assistant", "content": [{}] * 900_000}]},
    "structure": {"structure": {"text": "", "root": {"kind": "chain", "children": [{}] * 900_000}}},
}


@pytest.mark.parametrize("name", OVERSIZED_FIELDS)
def test_oversized_request_is_rejected_within_one_second(http, name):
    body = json.dumps(CHAT_BODY | OVERSIZED_FIELDS[name], separators=(",", ":"))
    start_time = time.process_time()  # The server runs in this process.
    response = http.post(CHAT_PATH, content=body)
    assert time.process_time() - start_time < 1
    assert response.status_code == 400
    assert "the limit is" in response.json()["error"]["message"]


@pytest.mark.parametrize("text", [",[{", '",', '\\",', ",\\"])
def test_value_limit_ignores_syntax_inside_strings(text):
    message = {"role": "user", "content": text * 2 * MAX_JSON_VALUE_COUNT}
    body = {"messages": [message, message]}
    request = ChatRequest.from_json(json.dumps(body).encode())
    assert request.messages[1].content == message["content"]
    with pytest.raises(PromptTooLongError, match="JSON values"):
        ChatRequest.from_json(json.dumps(body | {"stop": [text] * MAX_JSON_VALUE_COUNT}).encode())
