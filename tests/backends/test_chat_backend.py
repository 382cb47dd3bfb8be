"""Requests, concurrency, usage and cancellation of a served model, in both frameworks."""

import asyncio
import itertools
import subprocess
import sys
import threading
import time
from functools import partial

import openai
import pytest

from ata_integrations import Structure
from ata_integrations.errors import RequestError
from ata_integrations.execution.conversation import create_probe
from ata_integrations.execution.driver import arun_program, run_program, stream_program
from ata_integrations.langchain import backend as langchain_backend
from ata_integrations.llama_index import backend as llama_index_backend
from tests.chat_server import PROMPT_TOKEN_COUNT
from tests.prompts import BRANCH

QUESTIONS = Structure.from_steps(list("ABCD"), kind="parallel", context="Shared passage.")


@pytest.fixture(params=["langchain", "llama_index"])
def create_model(request, chat_server):
    adapter = langchain_backend if request.param == "langchain" else llama_index_backend
    create_llm = getattr(chat_server, f"create_{request.param}_model")
    return lambda max_concurrency=None, **fields: adapter.adapt_model(
        create_llm(**fields), max_concurrency
    )


@pytest.fixture(params=["sync", "async"])
def run(request):
    return run_program if request.param == "sync" else lambda p: asyncio.run(arun_program(p))


def create_program(model, structure=QUESTIONS, send=None, **settings):
    request = model.build_request(structure.text, structure=structure, **settings)
    return model.answer_request(request, send)


def generate_endless_reply(_):
    for _ in range(2000):
        time.sleep(0.005)
        yield " word"


@pytest.mark.parametrize(("max_concurrency", "expected_count"), [(None, 4), (2, 2)])
def test_ready_steps_are_sent_together_up_to_the_limit(
    chat_server, create_model, run, max_concurrency, expected_count
):
    barrier, request_counts = threading.Barrier(expected_count), []

    def reply_together(messages):
        barrier.wait(10)
        time.sleep(0.05)
        request_counts.append(len(chat_server.requests))
        return f"It is {messages[-1]['content'][-1]}."

    chat_server.reply = reply_together
    answer = run(create_program(create_model(max_concurrency)))
    assert answer.text == "1. It is A.\n\n2. It is B.\n\n3. It is C.\n\n4. It is D."
    assert request_counts[0] == expected_count
    assert (answer.input_tokens, answer.output_tokens) == (4 * PROMPT_TOKEN_COUNT, 12)
    prefixes = {body["messages"][-1]["content"][:-1].strip() for body in chat_server.requests}
    assert prefixes == {"Shared passage."}


def test_first_answer_streams_before_it_ends_and_closing_disconnects(chat_server, create_model):
    chat_server.reply = generate_endless_reply
    events = stream_program(partial(create_program, create_model(1), QUESTIONS))
    assert "".join(event.text for event in itertools.islice(events, 2)) == "1. word word"
    events.close()
    assert chat_server.disconnected.wait(5)
    assert len(chat_server.requests) == 1


async def test_cancelling_the_task_disconnects(chat_server, create_model):
    chat_server.reply, started = generate_endless_reply, asyncio.Event()
    program = create_program(create_model(1), send=lambda _: started.set())
    task = asyncio.create_task(arun_program(program))
    await asyncio.wait_for(started.wait(), 30)
    task.cancel()
    assert await asyncio.to_thread(chat_server.disconnected.wait, 5)
    assert task.cancelled() and len(chat_server.requests) == 1


def test_max_tokens_limits_the_whole_reply(chat_server, create_model, run):
    chat_server.reply = generate_endless_reply
    answer = run(create_program(create_model(1), max_tokens=4))
    assert (answer.text, answer.finish_reason) == ("1. word word word", "length")
    assert [s["status"] for s in answer.report["subtasks"]] == ["cut", *["unanswered"] * 3]
    assert len(chat_server.requests) == 1


def test_own_token_limit_of_the_model_applies_to_each_request(chat_server, create_model):
    chat_server.reply = generate_endless_reply
    answer = run_program(create_program(create_model(max_tokens=2)))
    assert [s["status"] for s in answer.report["subtasks"]] == ["cut"] * 4
    assert (answer.output_tokens, answer.finish_reason) == (8, "length")


def test_server_error_reaches_the_caller(chat_server, create_model, run):
    chat_server.reply = lambda messages: 500 if messages[-1]["content"][-1] == "C" else "Fine."
    with pytest.raises(openai.InternalServerError):
        run(create_program(create_model()))


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ({"True": 0.5, " true": 0.1, "Fal": 0.3, "T": 0.1}, [0.6, 0.3]),
        ("**False**, since it is not", [0, 1]),
        ("Truely unclear", [0, 0]),
    ],
)
def test_options_are_classified_by_logprobs_or_else_by_text(
    chat_server, create_model, reply, expected
):
    chat_server.reply, model = lambda _: reply, create_model(temperature=0.9)
    probe = create_probe(model.build_request("True or False: it rains."))
    program = model.use_backend(lambda backend: backend.classify_options(probe, ["True", "False"]))
    assert run_program(program) == pytest.approx(expected)
    [body] = chat_server.requests
    assert (body["temperature"], body["chat_template_kwargs"]) == (0, {"enable_thinking": False})


def test_branch_is_decided_if_the_server_rejects_logprobs(chat_server, create_model, run):
    chat_server.rejected_keys = {"logprobs"}
    chat_server.reply = lambda messages: "True" if "True" in messages[-1]["content"] else "A pug."
    report = run(create_program(create_model(), BRANCH)).report
    assert [subtask["status"] for subtask in report["subtasks"]] == ["answered", "skipped"]
    assert any("without log-probabilities" in note for note in report["notes"])


def test_schema_is_sent_to_the_server_and_shown_to_the_model(chat_server, create_model):
    schema = {"type": "object", "properties": {"city": {"type": "string"}}}
    run_program(create_program(create_model(), Structure(text="Where?"), response_schema=schema))
    [body] = chat_server.requests
    assert body["response_format"]["json_schema"]["schema"] == schema
    assert '"city"' in body["messages"][-1]["content"]


def test_reasoning_is_kept_out_of_the_text(chat_server):
    chat_server.reply = lambda _: [{"reasoning_content": "Hm."}, "Oslo."]
    model = llama_index_backend.adapt_model(chat_server.create_llama_index_model())
    answer = run_program(create_program(model, Structure(text="Where?")))
    assert (answer.reasoning, answer.text) == ("Hm.", "Oslo.")


def test_invalid_settings_are_rejected(create_model):
    with pytest.raises(RequestError, match="steers attention heads"):
        create_model().build_request("Hello", steering="sequential")
    with pytest.raises(RequestError, match="max_concurrency"):
        create_model(0)
    for adapter in (langchain_backend, llama_index_backend):
        with pytest.raises(RequestError, match="llm must be"):
            adapter.adapt_model("gpt")


def test_chain_on_a_served_model_does_not_import_the_engine(chat_server):
    script = f"""
import sys
from ata_integrations.langchain import create_ata_chain
from tests.chat_server import create_langchain_model
chain = create_ata_chain(create_langchain_model({chat_server.url!r}))
assert chain.invoke("1. Sing.\\n2. Hum.", steering="concurrent").text.count("Fine.") == 2
assert "ata_integrations.engine.model_loader" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
