import asyncio
import gc
import json
import pickle
import shutil
import subprocess
import sys
import threading

import pytest
from langchain_core.exceptions import ContextOverflowError
from langchain_core.prompt_values import StringPromptValue
from langchain_core.runnables import ConfigurableField

from ata_integrations.errors import GenerationError, PromptTooLongError, RequestError
from ata_integrations.formats.parser import Parser
from ata_integrations.langchain import ATALLM, ChatATA
from ata_integrations.protocol.outputs import Answer
from ata_integrations.protocol.stream import Channel
from tests.annotated import annotate_list
from tests.langchain.utils import sum_chunks
from tests.scripted_engine import wait_until_idle

PROMPT = annotate_list("Name a fruit.", "Name a river.", "Name a metal.")


@pytest.mark.parametrize("prompt", ["Hello", PROMPT])
async def test_invoke_stream_and_batch_match_engine_answer(chat, settings, prompt):
    answer = chat.submit(prompt).result()
    messages = [
        chat.invoke(prompt),
        await chat.ainvoke(prompt),
        sum_chunks(chat.stream(prompt)),
        sum_chunks([chunk async for chunk in chat.astream(prompt)]),
        chat.batch(["Other", prompt])[1],
        (await chat.abatch(["Other", prompt]))[1],
    ]
    for message in messages:
        assert message.content == answer.text
        assert message.usage_metadata["output_tokens"] == answer.output_tokens > 0
        assert message.usage_metadata["input_tokens"] == answer.input_tokens
        assert message.response_metadata["finish_reason"] == answer.finish_reason
        assert json.loads(json.dumps(message.response_metadata["ata"])) == answer.report

    llm = ATALLM(**settings)
    texts = [
        llm.invoke(prompt),
        await llm.ainvoke(prompt),
        "".join(llm.stream(prompt)),
        "".join([text async for text in llm.astream(prompt)]),
        llm.batch(["Other", prompt])[1],
        (await llm.abatch(["Other", prompt]))[1],
    ]
    assert texts == [answer.text] * 6
    result = llm.generate([prompt, prompt])
    assert result.generations[1][0].generation_info["ata"] == answer.report
    assert result.llm_output["token_usage"]["completion_tokens"] == 2 * answer.output_tokens


def test_stop_and_max_tokens_apply_per_model_and_per_call(chat, settings):
    text = chat.invoke("Hello", max_tokens=40).text
    stop = next(char for char in text[1:] if char not in (text[0], "\ufffd"))
    expected = text[: text.index(stop)]
    assert chat.invoke("Hello", stop=[stop], max_tokens=40).text == expected
    assert ChatATA(**settings, stop=[stop]).invoke("Hello", max_tokens=40).text == expected
    assert ATALLM(**settings).invoke("Hello", stop=[stop], max_tokens=40) == expected
    assert chat.invoke("Hello", max_tokens=3).usage_metadata["output_tokens"] == 3


@pytest.mark.parametrize("model_class", [ChatATA, ATALLM])
def test_batch_runs_concurrently_and_isolates_errors(model_class, settings, monkeypatch):
    model, pending_counts = model_class(**settings | {"max_tokens": 100}), []
    submit = model.engine.submit

    def record_call(request):
        stream = submit(request)
        pending_counts.append(model.engine.pending)
        return stream

    monkeypatch.setattr(model.engine, "submit", record_call)
    *replies, error = model.batch([*(f"Say {n}" for n in range(24)), ""], return_exceptions=True)
    assert max(pending_counts) > 12
    assert isinstance(error, RequestError)
    assert not any(isinstance(reply, Exception) for reply in replies)


async def test_closing_stream_or_cancelling_task_stops_generation(chat, monkeypatch):
    parser_inputs, feed = [], Parser.feed
    monkeypatch.setattr(
        Parser, "feed", lambda self, text: parser_inputs.append(text) or feed(self, text)
    )
    long_reply_model = chat.bind(
        response_schema={"type": "string", "minLength": 900}, max_tokens=900
    )
    stream = long_reply_model.stream("Hello")
    next(stream)
    stream.close()
    wait_until_idle(chat.engine)
    task = asyncio.create_task(long_reply_model.ainvoke("Hello"))
    while not chat.engine.pending:
        await asyncio.sleep(0.001)
    task.cancel()
    await asyncio.to_thread(wait_until_idle, chat.engine)
    assert len(parser_inputs) < 900


def test_timeout_raises_generation_error(settings):
    chat = ChatATA(**settings | {"max_tokens": 900}, timeout=0.02)
    with pytest.raises(GenerationError, match="timeout"):
        chat.invoke("Hello", response_schema={"type": "string", "minLength": 900})
    wait_until_idle(chat.engine)


def test_timeout_does_not_discard_completed_reply(settings, monkeypatch):
    timer_callbacks, answer_sent, send = [], threading.Event(), Channel.send

    def record_call(channel, event):
        send(channel, event)
        if isinstance(event, Answer):
            answer_sent.set()

    monkeypatch.setattr(Channel, "send", record_call)
    monkeypatch.setattr(
        threading.Timer, "start", lambda timer: timer_callbacks.append(timer.function)
    )
    chat = ChatATA(**settings, timeout=60)
    stream = chat.stream("Hello")
    first = next(stream)
    assert answer_sent.wait(60)
    timer_callbacks.pop()()
    assert sum_chunks([first, *stream]).text == chat.invoke("Hello").text


def test_oversized_prompt_raises_context_overflow_and_triggers_fallback(chat):
    prompt = "word " * chat.engine.context_window
    with pytest.raises(ContextOverflowError) as error_info:
        chat.invoke(prompt)
    assert isinstance(error_info.value, PromptTooLongError)
    fallback = (lambda _: "Hello") | chat
    model_with_fallback = chat.with_fallbacks(
        [fallback], exceptions_to_handle=(ContextOverflowError,)
    )
    assert model_with_fallback.invoke(prompt).text == chat.invoke("Hello").text


async def test_mid_stream_error_propagates_and_is_retryable(chat, recorder, monkeypatch):
    expected, feed, parser_inputs = chat.invoke("Hello").text, Parser.feed, []

    def fail_on_third_call(self, text):
        parser_inputs.append(text)
        if len(parser_inputs) == 3:
            raise RuntimeError("Broken")
        return feed(self, text)

    monkeypatch.setattr(Parser, "feed", fail_on_third_call)
    with pytest.raises(GenerationError, match="Broken"):
        list(chat.stream("Hello", {"callbacks": [recorder]}))
    assert len(recorder.errors) == 1
    parser_inputs.clear()
    with pytest.raises(GenerationError, match="Broken"):
        _ = [chunk async for chunk in chat.astream("Hello")]
    parser_inputs.clear()
    assert chat.with_retry(wait_exponential_jitter=False).invoke("Hello").text == expected


@pytest.mark.parametrize("model_class", [ChatATA, ATALLM])
def test_pickle_round_trip_after_engine_load(model_class, settings):
    model = model_class(**settings)
    expected = model.generate_prompt([StringPromptValue(text="Hello")]).generations[0][0].text
    assert pickle.loads(pickle.dumps(model)).submit("Hello").result().text == expected


def test_configurable_fields_override_steering(chat):
    model = chat.configurable_fields(steering=ConfigurableField(id="steering"))
    assert model.invoke(PROMPT).response_metadata["ata"]["mode"] == "concurrent"
    off = model.invoke(PROMPT, {"configurable": {"steering": "off"}})
    assert off.response_metadata["ata"]["mode"] == "off"
    assert len(list(model.stream(PROMPT, {"configurable": {"steering": "off"}}))) > 2


def test_configurable_fields_reuse_loaded_weights(settings, tiny_model_directory, tmp_path):
    directory = str(shutil.copytree(tiny_model_directory, tmp_path / "copy"))
    model = ChatATA(**settings | {"model": directory}).configurable_fields(
        seed=ConfigurableField("s")
    )
    first = model.invoke("Hello", {"configurable": {"s": 1}})
    shutil.rmtree(directory)
    gc.collect()
    assert model.invoke("Hello", {"configurable": {"s": 2}}).text == first.text


def test_get_num_tokens_uses_model_tokenizer(chat):
    assert chat.get_num_tokens("Héllo there") == chat.engine.count_tokens("Héllo there")


def test_construction_does_not_import_torch_or_other_frameworks():
    code = """
import sys
from ata_integrations.langchain import ATALLM, ChatATA, StructureIdentifier, create_ata_chain
create_ata_chain(ChatATA()), ATALLM()
StructureIdentifier(method="rules").invoke("1. Sing\\n2. Hum")
assert not {"torch", "llama_index", "langgraph"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
