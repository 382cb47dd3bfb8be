"""The Chat Completions fields beyond one plain reply, through the `openai` client."""

import json

import openai
import pytest
from langchain_openai import ChatOpenAI

from ata_integrations import LocalModel
from ata_integrations.langchain import ChatATA
from ata_integrations.serving.chat_request import ChatRequest
from tests.serving.helpers import CHAT_BODY, CHAT_PATH, wait_until

BODY = CHAT_BODY | {"model": "", "max_tokens": 8}
LAMP = {
    "name": "lamp",
    "parameters": {"type": "object", "properties": {"on": {"const": True}}, "required": ["on"]},
}


def test_choices_differ_and_match_their_stream(client):
    body = BODY | {"temperature": 1, "seed": 7}
    single = client.chat.completions.create(**body)
    completion = client.chat.completions.create(**body, n=3)
    texts = [choice.message.content for choice in completion.choices]
    assert len(set(texts)) == 3 and texts[0] == single.choices[0].message.content
    assert completion.usage.prompt_tokens == single.usage.prompt_tokens
    assert completion.usage.completion_tokens == 3 * 8
    with client.chat.completions.stream(**body, n=3, stream_options={"include_usage": True}) as s:
        streamed = s.until_done().current_completion_snapshot
    assert [choice.message.content for choice in streamed.choices] == texts
    assert streamed.usage == completion.usage


def test_choices_beyond_capacity_are_rejected(client, tiny, monkeypatch):
    monkeypatch.setattr(tiny.engine, "capacity", 2)
    with pytest.raises(openai.BadRequestError, match="3 choices exceed the limit of 2"):
        client.chat.completions.create(**BODY, n=3)


def test_disconnect_cancels_every_choice(http, submissions):
    with http.stream("POST", CHAT_PATH, json=CHAT_BODY | {"n": 3, "stream": True}):
        pass
    wait_until(lambda: [channel.cancelled for _, channel in submissions] == [True] * 3)


def test_logit_bias_and_penalties_reach_sampler(client, tiny):
    bias = {str(tiny.engine.tokenizer.convert_tokens_to_ids(char)): 100 for char in "a"}
    completion = client.chat.completions.create(**BODY, logit_bias=bias)
    assert completion.choices[0].message.content == "a" * 8
    plain, repetitive = (
        client.chat.completions.create(**BODY, **fields).choices[0].message.content
        for fields in ({}, {"presence_penalty": -2, "frequency_penalty": -2})
    )
    assert len(set(repetitive)) < len(set(plain))


def test_top_k_applies_only_if_caller_or_model_sets_it(http, tiny, submissions, monkeypatch):
    def get_top_k(**fields):
        with http.stream("POST", CHAT_PATH, json=CHAT_BODY | fields | {"stream": True}):
            return submissions[-1][0].top_k

    assert (get_top_k(), get_top_k(top_k=5)) == (0, 5)
    monkeypatch.setattr(tiny.engine.loaded_model.generation_config, "top_k", 20)
    assert get_top_k() is None


def test_schema_description_is_kept():
    named_schema = {"name": "x", "description": "In French.", "schema": {"type": "string"}}
    body = CHAT_BODY | {"response_format": {"type": "json_schema", "json_schema": named_schema}}
    request = ChatRequest.model_validate(body).to_request(LocalModel())
    assert request.response_schema == {"type": "string", "description": "In French."}


def test_deprecated_functions_complete_a_tool_loop(client):
    body = BODY | {"functions": [LAMP], "max_tokens": 200}
    [choice] = client.chat.completions.create(**body, function_call={"name": "lamp"}).choices
    call = choice.message.function_call
    assert (choice.finish_reason, call.name) == ("function_call", "lamp")
    assert json.loads(call.arguments) == {"on": True}

    chunks = client.chat.completions.create(**body, function_call={"name": "lamp"}, stream=True)
    deltas = filter(None, (chunk.choices[0].delta.function_call for chunk in chunks))
    assert json.loads("".join(delta.arguments for delta in deltas)) == {"on": True}

    result = {"role": "function", "name": "lamp", "content": "Done."}
    messages = [*BODY["messages"], choice.message.to_dict(), result]
    request = ChatRequest.model_validate(body | {"messages": messages}).to_request(LocalModel())
    assert [message.role for message in request.messages] == ["user", "assistant", "tool"]
    assert request.messages[1].tool_calls[0].arguments == {"on": True}


def test_latency_hints_do_not_change_reply(client):
    hints = {"prediction": {"type": "content", "content": "x"}, "prompt_cache_retention": "24h"}
    with_hints, plain = (client.chat.completions.create(**BODY, **h) for h in (hints, {}))
    assert with_hints.choices == plain.choices


def test_logprobs_match_in_openai_client_chat_openai_and_chat_ata(client, server_url, tiny):
    fields = {"logprobs": True, "top_logprobs": 2, "temperature": 0, "max_tokens": 8}
    expected = client.chat.completions.create(**BODY | fields).choices[0].logprobs.to_dict()
    assert [len(entry["top_logprobs"]) for entry in expected["content"]] == [2] * 8
    remote = ChatOpenAI(model=tiny.model, base_url=f"{server_url}/v1", api_key="unused", **fields)
    embedded = ChatATA(model=tiny.model, dtype="float32", device="cpu", **fields)
    for chat in (remote, embedded):
        chunks = list(chat.stream(BODY["messages"]))
        for message in (chat.invoke(BODY["messages"]), sum(chunks[1:], chunks[0])):
            assert [
                (e["token"], e["logprob"]) for e in message.response_metadata["logprobs"]["content"]
            ] == [(e["token"], pytest.approx(e["logprob"], abs=1e-4)) for e in expected["content"]]
