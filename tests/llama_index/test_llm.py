import asyncio
import copy
import json
import pickle
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from llama_index.core.callbacks import CallbackManager, TokenCountingHandler
from llama_index.core.instrumentation import get_dispatcher
from llama_index.core.instrumentation.event_handlers import BaseEventHandler
from llama_index.core.llms import ChatMessage
from llama_index.core.prompts import PromptTemplate
from llama_index.core.tools import FunctionTool
from pydantic import BaseModel, ValidationError
from transformers import AutoModelForCausalLM

from ata_integrations import Steering
from ata_integrations.errors import GenerationError, PromptTooLongError, RequestError
from ata_integrations.llama_index import ATA
from tests.llama_index.utils import TOOLS
from tests.scripted_engine import ScriptedEngine, wait_until_idle
from tests.tiny import make_tokenizer

HELLO = [ChatMessage(content="Hello")]


async def test_chat_and_completion_methods_match_engine_answer(llm):
    expected = llm.submit("Hello").result().text
    streams = [
        list(llm.stream_complete("Hello")),
        [chunk async for chunk in await llm.astream_complete("Hello")],
    ]
    chats = [list(llm.stream_chat(HELLO)), [chunk async for chunk in await llm.astream_chat(HELLO)]]
    assert expected
    assert llm.complete("Hello").text == (await llm.acomplete("Hello")).text == expected
    assert llm.chat(HELLO).message.content == (await llm.achat(HELLO)).message.content == expected
    for chunks in streams + chats:
        text = ""
        for chunk in chunks:
            text += chunk.delta
            assert (chunk.text if chunks in streams else chunk.message.content) == text
        assert text == expected
        assert chunks[-1].additional_kwargs["ata"]["kind"] == "none"


def test_stop_string_truncates_text(llm, requests):
    text = llm.complete("Hello").text
    stop = text[-1]
    assert llm.complete("Hello", stop=[stop]).text == text[: text.index(stop)]


def test_metadata_reports_model_limits(llm):
    metadata = llm.metadata
    messages = [ChatMessage(role="system", content="."), ChatMessage(content=".")]
    template_token_count = llm.chat(messages).additional_kwargs["usage"]["prompt_tokens"]
    assert metadata.context_window == llm.engine.context_window - template_token_count
    assert metadata.num_output == 12
    assert metadata.is_chat_model
    assert metadata.is_function_calling_model


def test_instrumentation_receives_start_and_end_events(llm, monkeypatch):
    names = []

    class Recorder(BaseEventHandler):
        def handle(self, event, **_):
            names.append(event.class_name())

    monkeypatch.setattr(get_dispatcher(), "event_handlers", [Recorder()])
    llm.predict(PromptTemplate("Hello"))
    assert names == [
        "LLMPredictStartEvent",
        "LLMChatStartEvent",
        "LLMChatEndEvent",
        "LLMPredictEndEvent",
    ]


def test_system_prompt_is_sent_exactly_once(llm, requests):
    llm.system_prompt = "Be kind."
    llm.complete("Hello")
    llm.predict(PromptTemplate("Hello"))
    assert [[m.role for m in request.messages] for request in requests] == [["system", "user"]] * 2


@pytest.mark.parametrize(
    "fields",
    [{"context_window": 0}, {"steering": "fast"}, {"messages_to_prompt": lambda messages: ""}],
)
def test_unsupported_fields_raise_validation_error(fields):
    with pytest.raises(ValidationError):
        ATA(**fields)


def test_invalid_call_raises_before_iteration(llm):
    with pytest.raises(RequestError, match="max_length"):
        llm.stream_complete("Hello", max_length=5)
    with pytest.raises(RequestError):
        llm.stream_chat([])
    with pytest.raises(PromptTooLongError):
        llm.stream_complete("x " * llm.engine.context_window)


async def test_mid_stream_error_propagates_to_consumer(llm, monkeypatch):
    ScriptedEngine(llm.engine, monkeypatch, {"Hello": GenerationError("out of memory")})
    with pytest.raises(GenerationError, match="out of memory"):
        list(llm.stream_chat(HELLO))
    with pytest.raises(GenerationError, match="out of memory"):
        [chunk async for chunk in await llm.astream_complete("Hello")]


def test_closing_stream_cancels_generation(llm, monkeypatch):
    engine_stub = ScriptedEngine(llm.engine, monkeypatch, {"Hello": "A long reply"})
    for stream in (llm.stream_complete("Hello"), llm.stream_chat(HELLO)):
        next(stream)
        stream.close()
    assert [channel.cancelled for channel in engine_stub.channels] == [True, True]


async def test_task_cancellation_stops_generation(llm):
    task = asyncio.create_task(llm.acomplete("Hello", max_tokens=None))
    while not llm.engine.pending and not task.done():
        await asyncio.sleep(0)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    del task
    await asyncio.to_thread(wait_until_idle, llm.engine)


async def test_async_call_loads_engine_off_event_loop(llm, monkeypatch):
    threads, engine = set(), llm.engine

    def get_engine(_):
        threads.add(threading.current_thread())
        return engine

    monkeypatch.setattr(ATA, "engine", property(get_engine))
    await llm.acomplete("Hello")
    assert threads
    assert threading.current_thread() not in threads


def test_pickle_deepcopy_and_dict_round_trips_share_engine(llm):
    text = llm.complete("Hello").text
    copies = [
        pickle.loads(pickle.dumps(llm)),
        copy.deepcopy(llm),
        ATA.from_dict(llm.to_dict()),
        llm,
    ]
    assert [model_copy.complete("Hello").text for model_copy in copies] == [text] * 4
    assert all(model_copy.engine is llm.engine for model_copy in copies)


def test_engine_is_shared_with_local_model(llm, tiny):
    assert llm.engine is tiny.engine


def test_construction_does_not_import_torch_or_langchain():
    code = (
        "import sys; from ata_integrations.llama_index import ATA; ATA(); "
        "assert not {'torch', 'langchain_core'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_pickle_preserves_callbacks_of_original(llm):
    counter = TokenCountingHandler(tokenizer=lambda text: text.split())
    llm.callback_manager = CallbackManager([counter])
    model_copy = pickle.loads(pickle.dumps(llm))
    assert model_copy.complete("Hello").text == llm.complete("Hello").text
    assert len(counter.llm_token_counts) == 1


def test_provider_specific_tool_choice_values_are_accepted(llm):
    class Flag(BaseModel):
        up: bool

    llm.max_tokens = 80
    tool = FunctionTool.from_defaults(lambda: 1, name="one")
    response = llm.chat_with_tools([tool], "Go", tool_choice="any", strict=True)
    assert [call.tool_name for call in llm.get_tool_calls_from_response(response)] == ["one"]
    forced = {"tool_choice": "required"}
    assert isinstance(llm.structured_predict(Flag, PromptTemplate("Go"), llm_kwargs=forced), Flag)


@pytest.mark.parametrize(
    "choice", ["move_door", {"type": "function", "function": {"name": "move_door"}}]
)
def test_named_tool_choice_yields_schema_valid_call(tool_llm, choice):
    response = tool_llm.chat_with_tools(TOOLS, "Go.", tool_choice=choice)
    [call] = tool_llm.get_tool_calls_from_response(response)
    assert call.tool_name == "move_door"
    assert call.tool_kwargs in ({"state": "open"}, {"state": "shut"})


def test_predict_and_call_executes_tool(tool_llm):
    assert tool_llm.predict_and_call(TOOLS[:1], "Go.", tool_required=True).response.startswith(
        "The lamp"
    )


def test_missing_tool_call_raises_unless_disabled(tool_llm):
    response = tool_llm.chat_with_tools(TOOLS, "Go.", tool_choice="none", max_tokens=2)
    assert tool_llm.get_tool_calls_from_response(response, error_on_no_tool_call=False) == []
    with pytest.raises(GenerationError, match="Expected a tool call"):
        tool_llm.get_tool_calls_from_response(response)


def test_to_json_names_loaded_objects_and_from_json_requires_them(tiny):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(tiny.model), make_tokenizer()
    llm = ATA(model=model, tokenizer=tokenizer, max_tokens=3, temperature=0)
    text = llm.to_json()
    assert json.loads(text)["model"] == {"loaded_object": tiny.model}
    with pytest.raises(ValidationError, match="pass it as model="):
        ATA.from_json(text)
    restored = ATA.from_json(text, model=model, tokenizer=tokenizer)
    assert restored.complete("Hello").text == llm.complete("Hello").text


def test_json_round_trip_preserves_path_and_steering(tiny):
    llm = ATA(model=Path(tiny.model), steering=Steering(mode="paper", alpha=2))
    restored = ATA.from_json(llm.to_json())
    assert (restored.model, restored.steering) == (tiny.model, llm.steering)
