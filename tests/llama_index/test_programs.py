"""End-to-end LlamaIndex programs on pretrained models."""

import pytest
from llama_index.core import Document, Settings, VectorStoreIndex
from llama_index.core.agent.workflow import FunctionAgent, ReActAgent
from llama_index.core.prompts import PromptTemplate
from llama_index.core.query_engine import SubQuestionQueryEngine
from llama_index.core.tools import QueryEngineTool
from pydantic import BaseModel

from ata_integrations.llama_index import ATA, ATAQueryEngine, ATAQuestionGenerator

pytestmark = pytest.mark.slow
FACTS = [
    "The Varnholm lighthouse was built in 1874.",
    "The captain of the ferry is Ingrid Maalo.",
    "The bakery on Quay Street is famous for its plum cake.",
    "Ingrid Maalo was born in Tromsø.",
    "Edvard Rusk, the librarian, was born in Malmö.",
]
QUERY = "1. When was the Varnholm lighthouse built?\n2. What is the Quay Street bakery famous for?"


@pytest.fixture(scope="module")
def model():
    return ATA(model="HuggingFaceTB/SmolLM2-360M-Instruct", temperature=0, max_tokens=120)


@pytest.fixture(scope="module")
def large_model():
    """The smaller models cannot follow an agent's format.

    The ReAct arguments start at a near tie of two logits, which 16-bit rounding can flip.
    """
    model_id = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
    return ATA(model=model_id, dtype="float32", temperature=0, max_tokens=120)


@pytest.fixture(scope="module")
def embedding():
    from llama_index.embeddings.huggingface import HuggingFaceEmbedding

    return HuggingFaceEmbedding("sentence-transformers/all-MiniLM-L6-v2")


@pytest.fixture
def index(model, embedding):
    Settings.llm, Settings.embed_model = model, embedding
    return VectorStoreIndex.from_documents([Document(text=fact) for fact in FACTS])


@pytest.fixture
def locker():
    tool_arguments = []

    def locker_code(owner: str) -> str:
        """Look up the code of a person's locker."""
        tool_arguments.append(owner)
        return "7391"

    return locker_code, tool_arguments


def test_default_query_engine_answers_both_subquestions(index):
    text = str(index.as_query_engine().query(QUERY))
    assert "1874" in text
    assert "plum" in text


def test_ata_query_engine_uses_separate_passage_per_subquestion(index):
    response = ATAQueryEngine(index.as_retriever(similarity_top_k=1)).query(QUERY)
    first, second = response.metadata["ata"]["subtasks"]
    assert "1874" in first["answer"]
    assert "plum" in second["answer"]
    assert [item["text"] for [item] in response.metadata["ata"]["sources"]] == [
        FACTS[0],
        FACTS[2],
    ]


async def test_dependent_question_retrieves_second_passage(index):
    engine = ATAQueryEngine(index.as_retriever(similarity_top_k=2))
    response = await engine.aquery("Who is the captain of the ferry? Where was that person born?")
    assert FACTS[3] in [item["text"] for item in response.metadata["ata"]["sources"][1]]
    assert "Tromsø" in response.metadata["ata"]["subtasks"][1]["answer"]


def test_sub_question_engine_answers_both_subquestions(index):
    tool = QueryEngineTool.from_defaults(index.as_query_engine(similarity_top_k=1))
    engine = SubQuestionQueryEngine.from_defaults([tool], question_gen=ATAQuestionGenerator())
    text = str(engine.query(QUERY))
    assert "1874" in text
    assert "plum" in text


def test_chat_engine_streams_and_stores_history(index):
    chat = index.as_chat_engine(chat_mode="context")
    assert "Ingrid" in "".join(chat.stream_chat("Who is the captain of the ferry?").response_gen)
    assert "1874" in str(chat.chat("When was the Varnholm lighthouse built?"))
    assert len(chat.chat_history) == 4


def test_structured_predict_extracts_fields(model):
    class Building(BaseModel):
        name: str
        year: int

    item = model.structured_predict(Building, PromptTemplate("Extract: {text}"), text=FACTS[0])
    assert "Varnholm" in item.name
    assert item.year == 1874


async def test_function_agent_answers_from_tool_result(large_model, locker):
    tool, tool_arguments = locker
    answer = await FunctionAgent(tools=[tool], llm=large_model).run(
        "What is the code of Anna's locker?"
    )
    assert tool_arguments == ["Anna"]
    assert "7391" in str(answer)


async def test_react_agent_answers_from_tool_result(large_model):
    tool_arguments = []

    def multiply(a: int, b: int) -> int:
        """Multiply two integers."""
        tool_arguments.append((a, b))
        return a * b

    agent = ReActAgent(tools=[multiply], llm=large_model)
    answer = await agent.run("Use the tool to multiply 1234 by 567.", max_iterations=4)
    assert tool_arguments == [(1234, 567)]
    assert "699678" in str(answer).replace(",", "")
