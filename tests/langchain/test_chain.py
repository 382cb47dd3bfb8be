import time
from types import SimpleNamespace

import pytest
from langchain_core.documents import Document
from langchain_core.exceptions import ContextOverflowError
from langchain_core.language_models import FakeListChatModel
from langchain_core.messages import HumanMessage, SystemMessage
from langchain_core.runnables import RunnableLambda
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph

from ata_integrations import Structure
from ata_integrations.errors import GenerationError, RequestError, StructureError
from ata_integrations.langchain import StructureIdentifier, create_ata_chain
from tests.annotated import annotate_constraint, annotate_list
from tests.langchain.utils import get_subtask_texts, sum_chunks
from tests.scripted_model import SUPPORT_PROBE

QUESTIONS = ["Where is Oslo?", "What is tin?"]
PROMPT = annotate_list("Where is Oslo?", "What is tin?")
ECHO_RETRIEVER = RunnableLambda(
    lambda query: [Document(f"About {query}", metadata={"query": query})]
)


@pytest.mark.parametrize("retriever", [None, ECHO_RETRIEVER])
async def test_invoke_stream_and_batch_return_same_reply(chat, retriever):
    chain = create_ata_chain(chat, retriever=retriever)
    expected = chain.invoke(PROMPT)
    assert get_subtask_texts(expected) == QUESTIONS
    chunks = list(chain.stream(PROMPT))
    assert len(chunks) > 2
    for message in (
        await chain.ainvoke(PROMPT),
        sum_chunks(chunks),
        sum_chunks([chunk async for chunk in chain.astream(PROMPT)]),
        chain.batch([PROMPT, "Hello"])[0],
    ):
        assert message.text == expected.text
        assert message.response_metadata == expected.response_metadata
    assert chain.invoke(PROMPT, max_tokens=2).usage_metadata["output_tokens"] <= 2


def test_chain_without_retriever_matches_model(chat):
    messages = [SystemMessage("Be brief."), HumanMessage(PROMPT)]
    assert create_ata_chain(chat).invoke(messages).text == chat.invoke(messages).text


@pytest.mark.parametrize("planner", [None, StructureIdentifier()])
@pytest.mark.parametrize("retriever", [None, ECHO_RETRIEVER])
def test_rule_in_earlier_turn_prevents_isolation(chat, planner, retriever):
    chain = create_ata_chain(chat, planner=planner, retriever=retriever)
    history = [("user", annotate_constraint("From now on, one line.")), ("assistant", "Sure.")]
    replies = chain.batch([[PROMPT], [*history, PROMPT]])
    assert [r.response_metadata["ata"]["mode"] for r in replies] == ["concurrent", "sequential"]


def test_sources_are_listed_per_subquestion(chat):
    sources = (
        create_ata_chain(chat, retriever=ECHO_RETRIEVER).invoke(PROMPT).response_metadata["sources"]
    )
    assert [[item["metadata"]["query"] for item in documents] for documents in sources] == [
        [question, PROMPT] for question in QUESTIONS
    ]


def test_oversized_passages_raise_context_overflow(chat):
    retriever = RunnableLambda(lambda _: [Document("word " * chat.engine.context_window)])
    with pytest.raises(ContextOverflowError):
        create_ata_chain(chat, retriever=retriever).invoke(PROMPT)


@pytest.mark.parametrize(
    "plan",
    [
        QUESTIONS,
        {"steps": QUESTIONS},
        Structure.from_steps(QUESTIONS, context="Teach me."),
        Structure.from_steps(QUESTIONS, kind="parallel"),
    ],
)
def test_planner_steps_follow_user_message(chat, recorder, plan):
    chain = create_ata_chain(chat, planner=RunnableLambda(lambda _: plan))
    message = chain.invoke(
        [("system", "Be brief."), ("user", "Teach me.")], {"callbacks": [recorder]}
    )
    assert get_subtask_texts(message) == QUESTIONS
    assert [m.text for m in recorder.calls[0]["messages"]] == [
        "Be brief.",
        f"Teach me.\n\n{PROMPT}",
    ]


def test_planner_steps_are_retrieved_without_request_text(chat, recorder):
    chain = create_ata_chain(
        chat, retriever=ECHO_RETRIEVER, planner=RunnableLambda(lambda _: QUESTIONS)
    )
    message = chain.invoke("Teach me.", {"callbacks": [recorder]})
    assert message.response_metadata["sources"][0][0]["metadata"]["query"] == QUESTIONS[0]
    system, user = recorder.calls[0]["messages"]
    assert system.text.endswith("Teach me.") and user.text == PROMPT


def test_retrieval_chain_enforces_timeout_and_validates_structure(chat):
    chain = create_ata_chain(chat.model_copy(update={"timeout": 1e-6}), retriever=ECHO_RETRIEVER)
    with pytest.raises(GenerationError, match="timeout"):
        chain.invoke(PROMPT)
    other = Structure.from_steps(["Sing.", "Hum."])
    with pytest.raises(StructureError, match="does not match"):
        create_ata_chain(chat, retriever=ECHO_RETRIEVER).invoke(PROMPT, structure=other)


def test_non_list_plan_raises_structure_error(chat):
    with pytest.raises(StructureError, match="planner"):
        create_ata_chain(chat, planner=RunnableLambda(lambda _: "Sing")).invoke("Teach me.")


@pytest.mark.parametrize("retriever", [None, ECHO_RETRIEVER])
def test_langgraph_streams_only_answer_and_checkpoints_report(chat, retriever):
    planner = FakeListChatModel(responses=["|".join(QUESTIONS)]) | (lambda m: m.text.split("|"))
    chain = create_ata_chain(chat, planner=planner, retriever=retriever)
    builder = StateGraph(MessagesState).add_edge(START, "answer")
    builder.add_node("answer", lambda state: {"messages": [chain.invoke(state["messages"])]})
    graph, config = builder.compile(InMemorySaver()), {"configurable": {"thread_id": "1"}}
    events = list(graph.stream({"messages": ["Teach me."]}, config, stream_mode="messages"))
    stored = graph.get_state(config).values["messages"][-1]
    assert len(events) > 2
    assert "".join(chunk.text for chunk, _ in events) == stored.text
    assert get_subtask_texts(stored) == QUESTIONS


async def test_planner_and_retriever_accept_sync_and_async_functions(chat):
    async def plan_steps(_):
        return QUESTIONS

    assert (
        get_subtask_texts(create_ata_chain(chat, planner=lambda _: QUESTIONS).invoke("Go"))
        == QUESTIONS
    )
    chain = create_ata_chain(chat, planner=plan_steps, retriever=lambda query: ["Tin is a metal."])
    for reply in (await chain.ainvoke("Go"), [c async for c in chain.astream("Go")][-1]):
        assert get_subtask_texts(reply) == QUESTIONS
        assert reply.response_metadata["sources"][0][0]["page_content"] == "Tin is a metal."
    with pytest.raises(RequestError, match="documents or strings"):
        create_ata_chain(chat, retriever=lambda query: [1]).invoke("Go")


def test_consumer_time_is_excluded_from_chain_timeout(chat, monkeypatch):
    clock = SimpleNamespace(now=time.monotonic(), monotonic=lambda: clock.now)
    monkeypatch.setattr("ata_integrations.langchain.chain_model.time", clock)
    chain = create_ata_chain(chat.model_copy(update={"timeout": 60}), retriever=ECHO_RETRIEVER)
    for chunk in chain.stream(PROMPT):
        clock.now += 100
        last = chunk
    assert get_subtask_texts(last) == QUESTIONS


def test_retrieval_chain_preserves_user_name(chat, scripted):
    scripted.probabilities = {SUPPORT_PROBE: 1}
    create_ata_chain(chat, retriever=ECHO_RETRIEVER).invoke([HumanMessage("Hello", name="Ada")])
    assert scripted.requests[0].messages[-1].name == "Ada"
