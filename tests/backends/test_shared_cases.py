"""One set of cases, through every backend and both drivers."""

import asyncio
import re
from functools import partial
from types import SimpleNamespace

import pytest
from langchain_core.language_models import SimpleChatModel
from llama_index.core.llms import CompletionResponse, CustomLLM, LLMMetadata

from ata_integrations.execution import driver
from ata_integrations.execution.executor import PlanExecutor
from ata_integrations.langchain import backend as langchain_backend
from ata_integrations.llama_index import backend as llama_index_backend
from ata_integrations.planning.planner import build_plan
from tests.prompts import parse_structure
from tests.scripted_model import get_statuses

PARALLEL = "Be exact.\n1. <t>Name a river.</t>\n2. <t>Name a metal.</t>"
CHAIN = "1. <t1>Pick a number.</t>\n2. <t needs=1>Double it.</t>"
BRANCH = (
    "The cat sat.\nIf <c1>the text mentions a cat</c>, <t arm=1>name a dog</t>. "
    "<e2 alt=1>Otherwise</e>, <t arm=2>name a river</t>."
)
STAGED = (
    "1. <t1>Add 4 and 9.</t>\n2. If <c2 needs=1>the sum is even</c>, <t arm=2>halve it</t>. "
    "<e3 alt=2>Otherwise</e>, <t arm=3>triple it</t>."
)
BACKENDS = ["engine", "engine-driver", "ChatOpenAI", "OpenAILike", "SimpleChatModel", "CustomLLM"]


def create_chat_model(name, script, chat_server):
    def predict_reply(text):
        """Return what `ScriptedModel` would: a reply, or a classification's distribution."""
        question = text.rpartition("\n")[2]
        if "True or False" in question or "Yes or No" in question:
            p = next(p for key, p in script.probabilities.items() if key in question)
            options = ("Yes", "No") if "Yes or No" in question else ("True", "False")
            return dict(zip(options, (p, 1 - p), strict=True))
        return next(reply for key, reply in script.replies.items() if key in text)

    def predict_text(text):
        reply = predict_reply(text)
        return reply if isinstance(reply, str) else f"**{max(reply, key=reply.get)}**."

    class UnstreamedModel(SimpleChatModel):
        _llm_type = property(lambda self: "unstreamed")

        def _call(self, messages, *_, **__):
            return predict_text(messages[-1].text)

    class CompletionModel(CustomLLM):
        metadata = property(lambda self: LLMMetadata())

        def complete(self, prompt, **_):
            raise NotImplementedError

        def stream_complete(self, prompt, **_):
            for token in re.findall(r"\w+|\W", predict_text(prompt)):
                yield CompletionResponse(text="", delta=token)

    chat_server.reply = lambda messages: predict_reply(messages[-1]["content"])
    if name == "ChatOpenAI":
        return langchain_backend.adapt_model(chat_server.create_langchain_model())
    if name == "OpenAILike":
        return llama_index_backend.adapt_model(chat_server.create_llama_index_model())
    if name == "SimpleChatModel":
        return langchain_backend.adapt_model(UnstreamedModel())
    llm = CompletionModel(messages_to_prompt=lambda messages: messages[-1].content)
    return llama_index_backend.adapt_model(llm)


async def collect_events(create_program):
    return [event async for event in driver.astream_program(create_program)]


@pytest.fixture(params=["sync", "async"])
def stream_events(request):
    if request.param == "sync":
        return lambda create_program: list(driver.stream_program(create_program))
    return lambda create_program: asyncio.run(collect_events(create_program))


@pytest.fixture(params=BACKENDS)
def answer_markup(request, stream_events, chat_server):
    if request.param.startswith("engine"):
        script = request.getfixturevalue("scripted")
        model = script.model
    else:
        script = SimpleNamespace()
        model = create_chat_model(request.param, script, chat_server)

    def execute_plan(chat_request, send):
        plan = build_plan(chat_request, chat_request.structure)
        return model.use_backend(
            lambda backend: PlanExecutor(plan, chat_request, backend, send).run(),
            chat_request,
            plan,
        )

    def generate_answer(markup, replies, probabilities=None, **settings):
        script.replies, script.probabilities = replies, probabilities or {}
        structure = parse_structure(markup)
        chat_request = model.build_request(structure.text, structure=structure, **settings)
        create_program = execute_plan if request.param == "engine-driver" else model.answer_request
        *deltas, answer = stream_events(partial(create_program, chat_request))
        assert "".join(delta.text for delta in deltas) == answer.text
        assert answer.input_tokens > 0 and answer.output_tokens > 0
        is_unsteered = any("not steered" in note for note in answer.report["notes"])
        assert is_unsteered != request.param.startswith("engine")
        return answer

    return generate_answer


def test_single_task_is_answered_unchanged(answer_markup):
    answer = answer_markup("Hello", {"Hello": "Good day."})
    assert (answer.text, answer.finish_reason) == ("Good day.", "stop")
    assert answer.report["subtasks"] == []


def test_independent_subtasks_are_isolated(answer_markup):
    replies = {"river.\n2.": "Both.", "river": "The Nile.", "metal": "Tin."}
    answer = answer_markup(PARALLEL, replies)
    assert (answer.text, answer.report["mode"]) == ("1. The Nile.\n\n2. Tin.", "concurrent")
    assert [subtask["answer"] for subtask in answer.report["subtasks"]] == ["The Nile.", "Tin."]


def test_steering_off_sends_the_whole_prompt(answer_markup):
    assert answer_markup(PARALLEL, {"river.\n2.": "Both."}, steering="off").text == "Both."


def test_chain_is_answered_in_one_sequence(answer_markup):
    answer = answer_markup(CHAIN, {"Pick": "1. Four.\n2. Eight."})
    assert [subtask["answer"] for subtask in answer.report["subtasks"]] == ["Four.", "Eight."]


def test_skipped_subtask_is_redirected(answer_markup):
    replies = {"Pick": "Four.", "Double": "That gives eight."}
    answer = answer_markup(CHAIN, replies, {"Pick": 0.99, "Double": 0.01})
    assert answer.text == "Four.\n\n2. That gives eight."
    assert get_statuses(answer) == ["answered", "answered"]


@pytest.mark.parametrize(("probability", "expected"), [(0.99, "A pug."), (0.01, "The Nile.")])
def test_only_the_selected_arm_is_answered(answer_markup, probability, expected):
    replies = {"Otherwise": "Both.", "dog": "A pug.", "river": "The Nile."}
    answer = answer_markup(BRANCH, replies, {"cat": probability})
    assert answer.text == expected
    assert get_statuses(answer).index("skipped") == (probability > 0.5)


def test_condition_waits_for_an_earlier_answer(answer_markup):
    replies = {"Otherwise": "Both.", "4 and 9": "It is 13.", "triple": "That is 39."}
    answer = answer_markup(STAGED, replies, {"even": 0.01})
    assert answer.text == "1. It is 13.\n\n2. That is 39."
    assert get_statuses(answer) == ["answered", "skipped", "answered"]


def test_stop_string_ends_the_reply(answer_markup):
    answer = answer_markup("Count", {"Count": "one two three four"}, stop=["three"])
    assert (answer.text, answer.finish_reason) == ("one two ", "stop")
