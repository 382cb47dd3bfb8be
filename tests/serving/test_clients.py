"""OpenAI clients receive the same output from the server as the embedded classes return."""

import json
from typing import Literal

import openai
import pytest
from langchain.agents import create_agent
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI
from llama_index.core.llms import ChatMessage
from llama_index.llms.openai_like import OpenAILike
from pydantic import BaseModel

from ata_integrations import LocalModel
from ata_integrations.errors import PromptTooLongError
from ata_integrations.langchain import ChatATA
from ata_integrations.llama_index import ATA
from ata_integrations.protocol.stream import Channel, Stream
from tests.annotated import annotate
from tests.display.examples import build_nested_structure

MULTI_PART_PROMPT = annotate(
    "Answer each question.\n1. <t>What is 2 + 2?</t>\n2. <t>Who wrote Faust?</t>\n"
    "3. <t>Wie groß ist Köln?</t>"
)
GREEDY = {"temperature": 0, "max_tokens": 18}
CITY_SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}},
    "required": ["city"],
}
WEATHER_TOOL = {
    "name": "weather",
    "description": "The weather in a city.",
    "parameters": CITY_SCHEMA,
}


def build_user_messages(text):
    return [{"role": "user", "content": text}]


@pytest.fixture(scope="module", params=["tiny", pytest.param("small", marks=pytest.mark.slow)])
def served_model(request, start_server):
    """A float32 model and the base_url URL of its server."""
    llm = LocalModel(model=request.getfixturevalue(request.param).model, dtype="float32")
    return llm, f"{start_server(llm)}/v1"


@pytest.mark.parametrize("prompt", ["Say hello.", MULTI_PART_PROMPT])
def test_openai_client_matches_embedded_engine(served_model, client, prompt):
    llm, base_url = served_model
    expected = llm.submit(prompt, **GREEDY).result()
    create = client.with_options(base_url=base_url).chat.completions.create
    fields = {"model": llm.model_id, "messages": build_user_messages(prompt), **GREEDY}

    completion = create(**fields)
    *chunks, usage_chunk = create(**fields, stream=True, stream_options={"include_usage": True})

    assert completion.choices[0].message.content == expected.text != ""
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.text
    for final_body in (completion, chunks[-1]):
        assert final_body.choices[0].finish_reason == expected.finish_reason
        assert final_body.ata == expected.report
    for usage in (completion.usage, usage_chunk.usage):
        assert usage.prompt_tokens == expected.input_tokens
        assert usage.completion_tokens == expected.output_tokens
    assert len(expected.report["subtasks"]) == (3 if prompt == MULTI_PART_PROMPT else 0)


def test_server_accepts_data_spans_and_streams_subtask_indices(tiny, start_server, client):
    create = client.with_options(base_url=f"{start_server(tiny)}/v1").chat.completions.create
    fields = {"model": tiny.model_id, "messages": build_user_messages(MULTI_PART_PROMPT), **GREEDY}
    deltas = [chunk.choices[0].delta for chunk in create(**fields, stream=True)]
    assert {delta.subtask_index for delta in deltas if delta.content} == {0}
    assert create(**fields, extra_body={"data_spans": [MULTI_PART_PROMPT]}).ata["kind"] == "none"


def test_chat_openai_matches_chat_ata(served_model):
    llm, base_url = served_model
    expected = ChatATA(model=llm.model, dtype="float32", **GREEDY).invoke(MULTI_PART_PROMPT)
    remote = ChatOpenAI(model=llm.model_id, base_url=base_url, api_key="unused", **GREEDY)
    reply = remote.invoke(MULTI_PART_PROMPT)
    assert (
        reply.text
        == "".join(chunk.text for chunk in remote.stream(MULTI_PART_PROMPT))
        == expected.text
    )
    assert reply.usage_metadata["total_tokens"] == expected.usage_metadata["total_tokens"]


def test_chat_openai_raises_context_overflow_error(server_url, tiny, monkeypatch):
    remote = ChatOpenAI(model=tiny.model_id, base_url=f"{server_url}/v1", api_key="unused")
    long_prompt = "a b " * tiny.engine.context_window
    with pytest.raises(ContextOverflowError):
        remote.invoke(long_prompt)
    with pytest.raises(ContextOverflowError):
        list(remote.stream(long_prompt))

    channel = Channel()  # A later stage of a chain overflows after the stream has started.
    channel.send(PromptTooLongError("5000 tokens."))
    monkeypatch.setattr(tiny.engine, "submit", lambda *_, **__: Stream(channel))
    with pytest.raises(ContextOverflowError, match="5000 tokens"):
        list(remote.stream("Hello"))


def test_openai_like_matches_llama_index_adapter(served_model):
    llm, base_url = served_model
    messages = [ChatMessage(role="user", content=MULTI_PART_PROMPT)]
    expected = ATA(model=llm.model, dtype="float32", **GREEDY).chat(messages).message.content
    remote = OpenAILike(
        model=llm.model_id, api_base=base_url, api_key="unused", is_chat_model=True, **GREEDY
    )
    assert remote.chat(messages).message.content == expected
    assert "".join(chunk.delta for chunk in remote.stream_chat(messages)) == expected
    assert remote.complete(MULTI_PART_PROMPT).text == expected


def test_stop_string_ends_generation(client, tiny):
    fields = {"model": tiny.model_id, "messages": build_user_messages("Say hello."), **GREEDY}
    text = client.chat.completions.create(**fields).choices[0].message.content
    [choice] = client.chat.completions.create(**fields, stop=text[-1]).choices
    assert (choice.message.content, choice.finish_reason) == (text.split(text[-1])[0], "stop")


def test_extra_body_sets_steering_and_structure(client, tiny):
    structure = build_nested_structure()
    fields = {"model": tiny.model_id, "messages": build_user_messages(structure.text), **GREEDY}
    structured_reply = client.chat.completions.create(
        **fields, extra_body={"structure": structure.model_dump(mode="json")}
    )
    unsteered_reply = client.chat.completions.create(**fields, extra_body={"steering": "off"})
    assert [subtask["text"] for subtask in structured_reply.ata["subtasks"]] == [
        leaf.text for leaf in structure.leaves()
    ]
    assert unsteered_reply.ata["mode"] == "off" != structured_reply.ata["mode"]


def test_streamed_tool_call_matches_non_streamed(client, tiny):
    fields = {
        "model": tiny.model_id,
        "messages": build_user_messages("Weather in Oslo?"),
        "tools": [{"type": "function", "function": WEATHER_TOOL}],
        "tool_choice": {"type": "function", "function": {"name": "weather"}},
        "parallel_tool_calls": False,
        "temperature": 0,
        "max_completion_tokens": 120,
    }
    [completion] = client.chat.completions.create(**fields).choices
    with client.chat.completions.stream(**fields) as stream:
        [streamed] = stream.get_final_completion().choices
    arguments = []
    for choice in (completion, streamed):
        [call] = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
        assert call.id
        arguments.append(json.loads(call.function.arguments))
    assert arguments[0] == arguments[1]
    assert arguments[0]["city"] in ("Oslo", "Lima")


def test_response_format_is_enforced(client, tiny):
    class Verdict(BaseModel):
        mood: Literal["glad", "sad"]

    fields = {
        "model": tiny.model_id,
        "messages": build_user_messages("Well?"),
        "temperature": 0,
        "max_tokens": 40,
    }
    parsed = client.chat.completions.parse(**fields, response_format=Verdict)
    assert isinstance(parsed.choices[0].message.parsed, Verdict)

    fields |= {"max_tokens": 1, "response_format": {"type": "json_object"}}
    with pytest.raises(openai.BadRequestError, match="cut off") as error_info:
        client.chat.completions.create(**fields)
    assert error_info.value.code == "cut_off"


@pytest.mark.slow
def test_json_mode_allows_any_keys(start_server, small, client):
    create = client.with_options(base_url=f"{start_server(small)}/v1").chat.completions.create
    messages = build_user_messages('Give the capital of France as JSON, with the key "capital".')
    fields = {"response_format": {"type": "json_object"}, "temperature": 0, "max_tokens": 80}
    reply = create(model=small.model_id, messages=messages, **fields)
    assert json.loads(reply.choices[0].message.content).keys()


@pytest.mark.slow
@pytest.mark.parametrize("streaming", [False, True])
def test_agent_completes_tool_loop(start_server, streaming):
    requested_cities = []

    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        requested_cities.append(city)
        return "17 degrees and foggy"

    llm = LocalModel(temperature=0, max_tokens=60)
    base_url = f"{start_server(llm)}/v1"
    remote = ChatOpenAI(
        model=llm.model_id, base_url=base_url, api_key="unused", streaming=streaming
    )
    agent = create_agent(remote, [get_weather])
    state = agent.invoke(
        {"messages": build_user_messages("What is the weather in Oslo?")}, {"recursion_limit": 8}
    )
    assert requested_cities == ["Oslo"]
    assert "17" in state["messages"][-1].text


@pytest.mark.parametrize("word_count", [300, 1500])
def test_request_larger_than_kv_cache_gets_400(http, tiny, monkeypatch, word_count):
    monkeypatch.setattr("ata_integrations.engine.chat_template.CHUNK_LENGTH", 1000)
    kv_cache = tiny.engine.loaded_model.runner.kv_cache
    monkeypatch.setattr(kv_cache, "max_bytes", 500 * kv_cache.tensors.slot_bytes)
    messages = [{"role": "user", "content": "a " * word_count}]
    response = http.post("/v1/chat/completions", json={"messages": messages})
    assert (response.status_code, response.headers.get("Retry-After")) == (400, None)
    assert "ATA_KV_GB" in response.json()["error"]["message"]
