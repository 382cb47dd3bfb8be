"""Reasoning through the engine, the plan, both frameworks and the server, on a scripted model."""

import pytest
from fastapi.testclient import TestClient
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, trim_messages
from llama_index.core.llms import ChatMessage
from openai import OpenAI

from ata_integrations import LocalModel
from ata_integrations.backends.engine_backend import EngineBackend
from ata_integrations.langchain import ChatATA
from ata_integrations.langchain.messages import convert_message
from ata_integrations.llama_index import ATA
from ata_integrations.llama_index import messages as llama_index_messages
from ata_integrations.serving.app import create_app
from tests.families import FAMILIES
from tests.scripted_model import ASSISTANT_HEADER, ScriptedModel, get_statuses
from tests.tiny import make_model, make_profile

EMPTY_BLOCK = "<think>\n\n</think>\n"
BRANCH = (
    "It is raining. If <c1>it is wet</c>, <t arm=1>name a coat.</t> "
    "<e2 alt=1>Otherwise</e> <t arm=2>name a hat.</t>"
)


class ReasoningModel(ScriptedModel):
    """Writes "About KEY" and a numbered line as reasoning, unless the prompt closed the block."""

    def predict_token(self, token_ids):
        tokenizer = self.model.engine.tokenizer
        prompt, _, output = tokenizer.decode(token_ids).rpartition(ASSISTANT_HEADER)
        message = prompt.rpartition("user\n")[2]
        key = next(key for key in self.replies if key in message)
        block = EMPTY_BLOCK if output.startswith(EMPTY_BLOCK) else write_block(key)
        rest = (block + self.replies[key]).removeprefix(output)
        return tokenizer.encode(rest)[0] if rest else tokenizer.eos_token_id


def write_reasoning(key):
    return f"About {key}\n2. Maybe <tool_call>"


def write_block(key):
    return f"<think>{write_reasoning(key)}</think>\n"


@pytest.fixture(scope="module")
def llm():
    tokenizer = FAMILIES["smollm3"].make_tokenizer()
    llm = LocalModel(model=make_model(vocab_size=len(tokenizer)), tokenizer=tokenizer)
    llm.engine.profile = make_profile(llm.engine)
    return llm


@pytest.fixture
def model(llm, monkeypatch):
    model = ReasoningModel(llm, monkeypatch)
    model.replies = {"Hi": "Hello.\nBye."}
    return model


@pytest.fixture
def sources(model):
    return {"model": model.model.model, "tokenizer": model.model.tokenizer}


def test_stop_string_applies_after_reasoning(model):
    answer = model.model.submit("Hi", stop=["\n"]).result()
    assert (answer.text, answer.reasoning) == ("Hello.", write_reasoning("Hi"))


def test_token_limit_inside_reasoning_leaves_empty_text(model):
    answer = model.model.submit("Hi", max_tokens=6).result()
    assert (answer.text, answer.reasoning, answer.finish_reason) == ("", "About", "length")


def test_tool_call_follows_reasoning(model):
    model.replies = {"Add": FAMILIES["smollm3"].call}
    tool = {"name": "add", "parameters": {"properties": {"a": {"type": "integer"}}}}
    answer = model.model.submit("Add", tools=[tool], tool_choice="required").result()
    assert [(call.name, call.arguments) for call in answer.tool_calls] == [("add", {"a": 1})]
    assert (answer.text, answer.reasoning) == ("", write_reasoning("Add"))


def test_isolated_subtasks_reason_separately(model):
    model.replies = {"fruit": "Cherry", "poet": "Goethe"}
    answer = model.answer_markup("1. <t>Name a fruit.</t>\n2. <t>Name a poet.</t>")
    assert (answer.text, answer.report["mode"]) == ("1. Cherry\n\n2. Goethe", "concurrent")
    assert answer.reasoning == "\n\n".join(map(write_reasoning, model.replies))


def test_labels_in_reasoning_do_not_start_answers(model):
    model.replies = {"fruit": "1. Cherry\n2. Goethe"}
    markup = "1. <t>Name a fruit.</t>\n2. <t>Name a poet.</t>"
    answer = model.answer_markup(markup, steering="sequential")
    assert [subtask["answer"] for subtask in answer.report["subtasks"]] == ["Cherry", "Goethe"]


@pytest.mark.parametrize("system_text", ["Be brief.", "/no_think"])
def test_branch_is_decided_and_checked_without_reasoning(model, monkeypatch, system_text):
    checked = []

    def compute_regrets(backend, request, text):
        checked.append((backend.render_prompt(request).text.endswith(EMPTY_BLOCK), text))
        return model.compute_regrets(request, text)

    monkeypatch.setattr(EngineBackend, "compute_regrets", compute_regrets)
    model.replies, model.probabilities = {"coat": "A parka."}, {"wet": 0.9}
    answer = model.answer_markup(f"@system\n{system_text}\n@user\n{BRANCH}")
    assert (answer.text, get_statuses(answer)) == ("A parka.", ["answered", "skipped"])
    assert bool(answer.reasoning) == (system_text != "/no_think")
    assert [probe.reasoning for probe in model.probes] == [False]
    assert checked == [(True, "A parka.")]


def test_langchain_has_reasoning_in_its_own_field(sources):
    chat = ChatATA(**sources, reasoning=True)
    first, *others = chat.stream("Hi")
    for message in (chat.invoke("Hi"), sum(others, first)):
        assert message.content_blocks == [
            {"type": "reasoning", "reasoning": write_reasoning("Hi")},
            {"type": "text", "text": "Hello.\nBye."},
        ]
        assert convert_message(message).reasoning == write_reasoning("Hi")
    assert chat.invoke("Hi", reasoning=False).additional_kwargs == {}


def test_llama_index_has_reasoning_in_its_own_block(sources):
    chunks = list(ATA(**sources).stream_chat([ChatMessage("Hi")]))
    deltas = [chunk.additional_kwargs.get("thinking_delta", "") for chunk in chunks]
    assert "".join(deltas) == write_reasoning("Hi")
    assert "".join(chunk.delta for chunk in chunks) == chunks[-1].message.content == "Hello.\nBye."
    assert llama_index_messages.convert_message(chunks[-1].message).reasoning == "".join(deltas)


def test_server_has_reasoning_in_its_own_field(model):
    with TestClient(
        create_app(model.model), base_url="http://localhost", client=("127.0.0.1", 1)
    ) as http_client:
        client = OpenAI(base_url="http://localhost/v1", api_key="none", http_client=http_client)
        body = {"model": model.model.model_id, "messages": [{"role": "user", "content": "Hi"}]}
        message = client.chat.completions.create(**body).choices[0].message
        chunks = list(client.chat.completions.create(**body, stream=True, reasoning_effort="low"))
        direct = client.chat.completions.create(**body, reasoning_effort="none").choices[0].message
    deltas = [getattr(chunk.choices[0].delta, "reasoning_content", "") for chunk in chunks]
    assert message.reasoning_content == "".join(deltas) == write_reasoning("Hi")
    assert message.content == direct.content == "Hello.\nBye."
    assert not hasattr(direct, "reasoning_content")


def test_call_extends_chat_template_kwargs_of_model(sources):
    chat = ChatATA(**sources, chat_template_kwargs={"a": 1})
    request = chat.build_request("Hi", reasoning="high")
    assert request.reasoning is True
    assert request.chat_template_kwargs == {"a": 1, "reasoning_effort": "high"}


@pytest.mark.parametrize("tools", [[], [{"name": "add", "parameters": {"type": "object"}}]])
def test_message_token_count_equals_usage(sources, tools):
    chat, messages = (
        ChatATA(**sources),
        [SystemMessage("A"), SystemMessage("B"), HumanMessage("Hi")],
    )
    usage = chat.bind_tools(tools).invoke(messages).usage_metadata
    assert chat.get_num_tokens_from_messages(messages, tools) == usage["input_tokens"]


def test_history_trimmed_to_profile_fits_context_window(sources):
    chat = ChatATA(**sources, context_window=300, max_tokens=60)
    assert chat.profile["max_input_tokens"] == 240
    assert chat.profile["reasoning_output"]
    history = [SystemMessage("Be brief."), *[HumanMessage("Hi"), AIMessage("Hello.")] * 20]
    messages = trim_messages(
        [*history, HumanMessage("Hi")], max_tokens=240, token_counter=chat, include_system=True
    )
    reply = chat.invoke(messages)
    assert 200 < reply.usage_metadata["input_tokens"] <= 240
    assert reply.response_metadata["finish_reason"] == "stop"


def test_constructor_does_not_load_model_for_profile():
    assert ChatATA(model="missing/model", profile={"text_inputs": True}).profile["text_inputs"]
    assert ChatATA(model="missing/model").bind(stop=["."]).bound.model_id == "missing/model"
