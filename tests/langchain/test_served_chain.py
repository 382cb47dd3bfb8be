"""`create_ata_chain` on `ChatOpenAI`: its inputs, planners, callbacks and bound settings."""

import pytest
from langchain_core.caches import InMemoryCache
from langchain_core.callbacks import get_usage_metadata_callback
from langchain_core.language_models import FakeListChatModel
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate, MessagesPlaceholder, PromptTemplate
from langchain_core.runnables import RunnableLambda
from langgraph.graph import START, MessagesState, StateGraph

from ata_integrations.errors import RequestError
from ata_integrations.langchain import create_ata_chain
from tests.annotated import annotate_list
from tests.chat_server import PROMPT_TOKEN_COUNT
from tests.langchain.utils import get_subtask_texts, sum_chunks

QUESTIONS = ["Where is Oslo?", "What is tin?"]
PROMPT = annotate_list(*QUESTIONS)
EXPECTED_TEXT = "1. In Norway.\n\n2. A metal."
HISTORY = [("system", "Be brief."), ("user", "Describe Lima."), ("assistant", "It is big.")]
FOLLOW_UP = "Now do the same for Oslo."


@pytest.fixture
def llm(chat_server):
    chat_server.reply = lambda turns: "In Norway." if "Oslo" in turns[-1]["content"] else "A metal."
    return chat_server.create_langchain_model()


def get_sent_texts(chat_server):
    return sorted([turn["content"] for turn in body["messages"]] for body in chat_server.requests)


async def test_every_call_style_returns_the_same_reply(llm):
    chain = create_ata_chain(llm)
    for message in (
        chain.invoke(PROMPT),
        await chain.ainvoke([HumanMessage(PROMPT)]),
        sum_chunks(chain.stream({"messages": [PROMPT]})),
        sum_chunks([chunk async for chunk in chain.astream(PROMPT)]),
        chain.batch([PROMPT, "Hello"])[0],
        create_ata_chain(llm.with_fallbacks([llm])).invoke(PROMPT),
    ):
        assert (message.text, get_subtask_texts(message)) == (EXPECTED_TEXT, QUESTIONS)
        assert message.response_metadata["model_name"] == "served"


@pytest.mark.parametrize("is_own", [False, True])
def test_callbacks_see_one_call_and_ordered_tokens(llm, recorder, is_own):
    llm.callbacks = [recorder] if is_own else None
    with get_usage_metadata_callback() as counter:
        list(create_ata_chain(llm).stream(PROMPT, {"callbacks": None if is_own else [recorder]}))
    assert ("".join(recorder.tokens), len(recorder.calls)) == (EXPECTED_TEXT, 1)
    assert counter.usage_metadata["served"]["total_tokens"] == 2 * PROMPT_TOKEN_COUNT + 4


def test_langgraph_streams_only_the_reply(llm):
    chain, builder = create_ata_chain(llm), StateGraph(MessagesState).add_edge(START, "answer")
    builder.add_node("answer", lambda state: {"messages": [chain.invoke(state)]})
    events = builder.compile().stream({"messages": [PROMPT]}, stream_mode="messages")
    assert "".join(chunk.text for chunk, _ in events) == EXPECTED_TEXT


def test_cache_of_the_model_stores_the_whole_reply(llm, chat_server):
    llm.cache = InMemoryCache()
    chain = create_ata_chain(llm)
    assert chain.invoke(PROMPT).text == chain.invoke(PROMPT).text == EXPECTED_TEXT
    assert len(chat_server.requests) == 2
    assert chain.invoke(PROMPT, steering="off").text == "In Norway."


def test_bound_and_call_keywords_reach_the_server(llm, chat_server):
    create_ata_chain(llm.bind(seed=3, temperature=0.5)).invoke(PROMPT, top_p=0.2)
    sent = [(body["seed"], body["temperature"], body["top_p"]) for body in chat_server.requests]
    assert sent == [(3, 0.5, 0.2)] * 2


def test_bound_tools_are_called_in_one_request(llm, chat_server):
    def locate(city: str):
        """Locate a city."""

    parts = [{"name": "locate", "arguments": '{"city": '}, {"arguments": '"Oslo"}'}]
    chat_server.reply = lambda _: [
        {"tool_calls": [{"index": 0, "function": part, "id": "a" if "name" in part else None}]}
        for part in parts
    ]
    chain = create_ata_chain(llm.bind_tools([locate]))
    for message in (chain.invoke(PROMPT), sum_chunks(chain.stream(PROMPT))):
        assert [(c["id"], c["args"]) for c in message.tool_calls] == [("a", {"city": "Oslo"})]
    assert [len(body["tools"]) for body in chat_server.requests] == [1, 1]


@pytest.mark.parametrize(
    "chain_input",
    [
        {"question": PROMPT, "history": [AIMessage("Hi.")]},
        [AIMessage("Hi."), HumanMessage(PROMPT)],
    ],
)
def test_template_surrounds_each_subtask(llm, chat_server, chain_input):
    parts = [
        ("system", "Be {tone}."),
        MessagesPlaceholder("history"),
        ("user", "Asked:\n{question}"),
    ]
    prompt = ChatPromptTemplate(parts).partial(tone="brief")
    assert create_ata_chain(llm, prompt=prompt).invoke(chain_input).text == EXPECTED_TEXT
    for (*opening, last), question in zip(
        get_sent_texts(chat_server), sorted(QUESTIONS), strict=True
    ):
        assert (opening, last.split()) == (["Be brief.", "Hi."], ["Asked:", *question.split()])


def test_template_receives_the_passages_of_each_subtask(llm, chat_server):
    prompt = ChatPromptTemplate([("system", "In {language}: {context}"), ("user", "{input}")])
    chain = create_ata_chain(llm, prompt=prompt, retriever=lambda query: [f"<{query}>"])
    assert chain.invoke({"input": PROMPT, "language": "English"}).text == EXPECTED_TEXT
    system_texts = {turns[-1]: turns[0] for turns in get_sent_texts(chat_server)}
    for question in QUESTIONS:
        assert system_texts[question].startswith("In English: ")
        assert f"<{question}>" in system_texts[question]


def test_invalid_template_or_input_is_rejected(llm):
    prompt = PromptTemplate.from_template("{question} {tone}")
    for create_reply, message in [
        (lambda: create_ata_chain(llm).invoke({"question": "Hi"}), "needs prompt="),
        (lambda: create_ata_chain(llm, prompt="{question}"), "must be a prompt template"),
        (lambda: create_ata_chain(llm, prompt=prompt, retriever=list), "'context'"),
        (lambda: create_ata_chain(llm, prompt=prompt).invoke("Hi"), r"lacks.*tone"),
        (lambda: create_ata_chain(llm | StrOutputParser() | len).invoke("Hi"), "return messages"),
    ]:
        with pytest.raises(RequestError, match=message):
            create_reply()


@pytest.mark.parametrize(
    "template",
    [
        None,
        PromptTemplate.from_template("Plan: {request}"),
        ChatPromptTemplate([MessagesPlaceholder("messages")]),
        ChatPromptTemplate([("placeholder", "{history}"), ("user", "Plan: {input}")]),
    ],
)
def test_planning_model_sees_the_conversation(llm, recorder, template):
    planner = FakeListChatModel(responses=["|".join(QUESTIONS)], callbacks=[recorder])
    planner = (template | planner if template else planner) | (lambda m: m.text.split("|"))
    message = create_ata_chain(llm, planner=planner).invoke([*HISTORY, FOLLOW_UP])
    seen_text = "\n".join(turn.text for turn in recorder.calls[0]["messages"])
    assert all(text in seen_text for text in [*dict(HISTORY).values(), FOLLOW_UP])
    assert get_subtask_texts(message) == QUESTIONS


async def test_planning_function_receives_messages_by_its_parameter_name(llm):
    async def plan_steps(messages):
        return [messages[1].text, messages[-1].text]

    message = await create_ata_chain(llm, planner=plan_steps).ainvoke([*HISTORY, FOLLOW_UP])
    assert get_subtask_texts(message) == ["Describe Lima.", FOLLOW_UP]
    chain = create_ata_chain(llm, planner=RunnableLambda(lambda text: text.split("|")))
    assert get_subtask_texts(chain.invoke([*HISTORY, "|".join(QUESTIONS)])) == QUESTIONS


@pytest.mark.parametrize("plan", [[], [" "], {"steps": []}])
def test_empty_plan_is_answered_directly(llm, chat_server, plan):
    assert create_ata_chain(llm, planner=lambda _: plan).invoke(PROMPT).text == "In Norway."
    assert get_sent_texts(chat_server) == [[PROMPT]]


def test_steps_without_dependencies_are_isolated(llm):
    steps = [{"task": question, "depends_on": []} for question in QUESTIONS]
    assert create_ata_chain(llm, planner=lambda _: steps).invoke("Teach me.").text == EXPECTED_TEXT
