import operator
from typing import Annotated

import pytest
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.prompts import ChatPromptTemplate
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Send

from ata_integrations import Structure
from ata_integrations.errors import RequestError
from ata_integrations.langchain import StructureIdentifier

QUESTIONS = ["Where is Oslo?", "What is tin?"]
PROMPT = "1. Where is Oslo?\n2. What is tin?"


async def test_identifier_uses_last_user_message():
    identifier = StructureIdentifier()
    structure = identifier.invoke(PROMPT)
    assert [leaf.text for leaf in structure.leaves()] == QUESTIONS
    history = [HumanMessage("1. Sing.\n2. Hum."), AIMessage("No."), HumanMessage(PROMPT)]
    prompt = ChatPromptTemplate([("system", "Be brief."), ("user", "{question}")])
    assert identifier.invoke(history) == await identifier.ainvoke(PROMPT) == structure
    assert (prompt | identifier).invoke({"question": PROMPT}) == structure
    assert [item.kind for item in identifier.batch([PROMPT, "Hello"])] == ["parallel", "none"]
    assert list(identifier.stream(PROMPT)) == [structure]
    with pytest.raises(RequestError, match="dict"):
        identifier.invoke({"question": PROMPT})
    with pytest.raises(RequestError, match="llm"):
        StructureIdentifier(method="prompt")


def test_identifier_accepts_one_message_or_a_graph_state():
    identifier, message = StructureIdentifier(), HumanMessage(PROMPT)
    expected = identifier.invoke(PROMPT)
    assert identifier.invoke(message) == identifier.invoke({"messages": [message]}) == expected


@pytest.mark.parametrize(("prompt", "expected"), [(PROMPT, QUESTIONS), ("Sing.", ["Sing."])])
def test_graph_node_fans_out_after_a_strict_checkpoint(prompt, expected):
    class State(MessagesState):
        structure: dict
        answers: Annotated[list, operator.add]

    def route_steps(state):
        structure = Structure.model_validate(state["structure"])
        return [Send("answer", step.prompt) for step in structure.get_steps()]

    graph = StateGraph(State)
    graph.add_node(
        "identify", StructureIdentifier() | (lambda s: {"structure": s.model_dump(mode="json")})
    )
    graph.add_node("review", lambda _: {})
    graph.add_node("answer", lambda text: {"answers": [text]})
    graph.add_edge(START, "identify").add_edge("identify", "review")
    graph.add_conditional_edges("review", route_steps)
    saver = InMemorySaver(serde=JsonPlusSerializer(allowed_msgpack_modules=None))
    app, config = (
        graph.compile(saver, interrupt_before=["review"]),
        {"configurable": {"thread_id": "1"}},
    )
    app.invoke({"messages": [("user", prompt)]}, config)
    assert app.invoke(None, config)["answers"] == expected
