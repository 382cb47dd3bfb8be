"""The agent loop on the tiny model, with forced replies."""

import pytest
from langchain.agents import create_agent
from langchain_core.language_models import FakeListChatModel
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver

from ata_integrations.errors import RequestError
from ata_integrations.langchain import ATAMiddleware, ChatATA, StructureIdentifier

REQUEST = "What is tin?"
CALL = '<tool_call>[{"name": "look_up_word", "arguments": {"word": "%s"}}]</tool_call>'


@tool
def look_up_word(word: str) -> str:
    """Look a word up."""
    return f"{word} is known."


@pytest.fixture
def forced_replies(tiny, monkeypatch):
    """The queue of replies to force, and the requests submitted to the engine."""
    replies, requests, submit = [], [], tiny.engine.submit

    def submit_with_forced_reply(request):
        requests.append(request)
        return submit(request, forced=replies.pop(0))

    monkeypatch.setattr(tiny.engine, "submit", submit_with_forced_reply)
    return replies, requests


@pytest.fixture
def agent(settings):
    chat = ChatATA(**settings | {"max_tokens": 300})
    return create_agent(
        chat, [look_up_word], middleware=[ATAMiddleware()], checkpointer=InMemorySaver()
    )


@pytest.mark.parametrize("is_async", [False, True])
async def test_structure_is_identified_once_per_request(
    agent, forced_replies, monkeypatch, is_async
):
    (replies, requests), identify_calls = forced_replies, []
    identify = StructureIdentifier.invoke
    monkeypatch.setattr(
        StructureIdentifier, "invoke", lambda *args: identify_calls.append(1) or identify(*args)
    )
    replies += [CALL % "tin", "Done.", "Hello."]
    config = {"configurable": {"thread_id": "1"}}
    for text in (REQUEST, "Thanks"):
        arguments = {"messages": [text]}, config
        state = await agent.ainvoke(*arguments) if is_async else agent.invoke(*arguments)
    assert len(identify_calls) == 2
    assert [request.structure.text for request in requests] == [REQUEST, REQUEST, "Thanks"]
    assert {request.tool_choice for request in requests} == {"auto"}
    assert set(state) == {"messages"}


def test_other_provider_model_receives_no_structure(recorder):
    agent = create_agent(FakeListChatModel(responses=["Done."]), middleware=[ATAMiddleware()])
    agent.invoke({"messages": [REQUEST]}, {"callbacks": [recorder]})
    assert "structure" not in recorder.calls[0]


def test_image_validation_is_delegated_to_model(chat):
    state = {
        "messages": [HumanMessage([{"type": "image", "base64": "AAAA", "mime_type": "image/png"}])]
    }
    other = create_agent(FakeListChatModel(responses=["A cat."]), middleware=[ATAMiddleware()])
    assert other.invoke(state)["messages"][-1].text == "A cat."
    with pytest.raises(RequestError, match="image"):
        create_agent(chat, middleware=[ATAMiddleware()]).invoke(state)
