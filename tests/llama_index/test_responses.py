from llama_index.core.callbacks import CallbackManager, TokenCountingHandler
from llama_index.core.llms import ChatMessage

from tests.llama_index.utils import TOOLS

HELLO = [ChatMessage(content="Hello")]


def test_response_reports_finish_reason_and_usage(llm):
    details = llm.complete("Hello", max_tokens=3).additional_kwargs
    assert details["finish_reason"] == "length"
    assert details["usage"]["completion_tokens"] == 3
    assert details["usage"]["prompt_tokens"] == llm.submit("Hello").result().input_tokens


def test_token_counting_handler_receives_usage_once(llm):
    counter = TokenCountingHandler(tokenizer=str.split)
    llm.callback_manager = CallbackManager([counter])
    usage = llm.complete("Hello").additional_kwargs["usage"]
    list(llm.stream_chat(HELLO))
    assert counter.total_llm_token_count == 2 * usage["total_tokens"]


async def test_streamed_tool_call_accumulates_arguments(tool_llm):
    stream = await tool_llm.astream_chat_with_tools(TOOLS, "Go.", tool_required=True)
    calls = [tool_llm.get_tool_calls_from_response(chunk)[0] async for chunk in stream]
    assert calls[0].tool_kwargs == {}
    assert calls[-1].tool_kwargs["state"] in ("on", "off", "open", "shut")
    assert len({call.tool_id for call in calls}) == 1
