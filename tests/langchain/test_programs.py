"""End-to-end LangChain programs on pretrained models."""

from typing import TypedDict

import pytest
from langchain.agents import create_agent
from langchain_core.documents import Document
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from pydantic import BaseModel, Field

from ata_integrations import Structure
from ata_integrations.langchain import ATAMiddleware, ChatATA, create_ata_chain

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def medium_model():
    return ChatATA(model="HuggingFaceTB/SmolLM2-360M-Instruct", temperature=0, max_tokens=200)


@pytest.fixture(scope="module")
def default_model():
    """The smallest SmolLM2 that was trained to call tools."""
    return ChatATA(temperature=0, max_tokens=200)


@tool
def get_temperature(city: str) -> str:
    """Get the current temperature in a city."""
    return {"Oslo": "4 degrees", "Cairo": "31 degrees"}[city]


@tool
def get_stock(item: str) -> str:
    """Get the number of an item in the warehouse."""
    return "73 in stock"


def test_agent_calls_tool_for_each_subtask(default_model):
    tools = [get_temperature, get_stock]
    agent = create_agent(
        default_model, tools, middleware=[ATAMiddleware()], checkpointer=InMemorySaver()
    )
    request = "1. How many chairs are in the warehouse?\n2. What is the temperature in Oslo?"
    config = {"configurable": {"thread_id": "1"}, "recursion_limit": 8}
    _, calls, *_, answer = agent.invoke({"messages": [request]}, config)["messages"]
    assert [call["name"] for call in calls.tool_calls] == ["get_stock", "get_temperature"]
    assert "73" in answer.text and "4 degrees" in answer.text


async def test_agent_returns_structured_response(default_model):
    class Reading(BaseModel):
        city: str
        degrees: int

    agent = create_agent(default_model, [get_temperature], response_format=Reading)
    request = {"messages": ["What is the temperature in Cairo?"]}
    state = await agent.ainvoke(request, {"recursion_limit": 8})
    assert state["structured_response"] == Reading(city="Cairo", degrees=31)


def test_plan_and_execute_graph_answers_each_step(default_model):
    class Plan(BaseModel):
        questions: list[str] = Field(min_length=2, max_length=2)

    class State(TypedDict):
        request: str
        steps: list[str]
        answers: list[str]

    def plan_steps(state):
        prompt = f"Split this request into simple questions: {state['request']}"
        return {"steps": default_model.with_structured_output(Plan).invoke(prompt).questions}

    def execute_steps(state):
        structure = Structure.from_steps(state["steps"], kind="parallel")
        report = default_model.invoke(structure.text, structure=structure).response_metadata["ata"]
        return {"answers": [subtask["answer"] for subtask in report["subtasks"]]}

    graph = (
        StateGraph(State)
        .add_sequence([plan_steps, execute_steps])
        .add_edge(START, "plan_steps")
        .compile()
    )
    first, second = graph.invoke({"request": "Name the capitals of Japan and Italy."})["answers"]
    assert "Tokyo" in first and "Rome" in second


def test_dependent_question_is_retrieved_after_its_dependency(medium_model):
    passages = {
        "Quince Tower": "The Quince Tower was designed by Mira Holt.",
        "Mira Holt": "Mira Holt was born in Bergen.",
    }
    retriever = RunnableLambda(lambda q: [Document(p) for key, p in passages.items() if key in q])
    chain = create_ata_chain(medium_model, retriever=retriever)
    message = chain.invoke("Who designed the Quince Tower? Where was she born?")
    first, second = message.response_metadata["ata"]["subtasks"]
    assert "Mira Holt" in first["answer"] and "Bergen" in second["answer"]
