"""The retrieval pipelines that the retrieval suites compare.

All share the model, embeddings, token limit and total number of passages.
"""

from functools import lru_cache

from langchain_core.documents import Document
from langchain_core.runnables import RunnableLambda
from llama_index.core import VectorStoreIndex
from llama_index.core.base.base_query_engine import BaseQueryEngine
from llama_index.core.base.embeddings.base import BaseEmbedding
from llama_index.core.output_parsers.base import OutputParserException
from llama_index.core.query_engine import SubQuestionQueryEngine
from llama_index.core.question_gen import LLMQuestionGenerator
from llama_index.core.schema import TextNode
from llama_index.core.tools import QueryEngineTool
from pydantic import BaseModel, Field

from ata_integrations.errors import ATAError, CutOffError, RequestError
from ata_integrations.evaluation.client import EvaluationClient
from ata_integrations.evaluation.suites.retrieval import (
    PASSAGES_PER_SEARCH,
    QUESTION_COUNT,
    compute_metrics,
    read_corpus,
)
from ata_integrations.langchain import ChatATA, create_ata_chain
from ata_integrations.llama_index import ATA, ATAQueryEngine, ATAQuestionGenerator
from ata_integrations.steering.settings import Steering
from ata_integrations.structure import Structure
from ata_integrations.utils.locks import LOADING_LOCK

EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


# The schema, including its title and docstring, is sent to the model.
class Questions(BaseModel):
    """A planner's output."""

    questions: list[str] = Field(min_length=1, max_length=QUESTION_COUNT)


def run_pipeline(client: EvaluationClient, name: str, steering: Steering) -> str:
    """Answer `client.case` with the pipeline `name`. Only the final reply's tokens are counted."""
    case = client.case
    with LOADING_LOCK:
        index = _build_index(read_corpus(case))
    with client.measure_time():
        if name in ("retrieval-chain", "planner", "planner-off"):
            reply, passages = _run_chain(client, index, name, steering)
        else:
            reply, passages = _run_query_engine(client, index, name, steering)
    client.output_tokens = client.llm.engine.count_tokens(reply)
    client.is_truncated = client.output_tokens >= case.budget
    client.report["passage_count"] = len(set(passages))
    client.metrics = compute_metrics(case, reply, passages)
    return reply


def _run_chain(
    client: EvaluationClient, index: VectorStoreIndex, name: str, steering: Steering
) -> tuple[str, list[str]]:
    retriever = index.as_retriever(similarity_top_k=PASSAGES_PER_SEARCH)

    def retrieve_documents(query: str) -> list[Document]:
        return [Document(node.text) for node in retriever.retrieve(query)]

    def plan_questions(query: str) -> Structure:
        planner = client.create_model(ChatATA).with_structured_output(Questions)
        prompt = f"{query}\n\nDo not answer. Copy out each of the questions above, word for word."
        try:
            steps = Questions.model_validate(planner.invoke(prompt)).questions
        except CutOffError:
            steps = []
        return Structure.from_steps(list(filter(str.strip, steps)) or [query], kind="parallel")

    reply = create_ata_chain(
        client.create_model(ChatATA, None if name == "planner-off" else steering),
        retriever=RunnableLambda(retrieve_documents),
        planner=None if name == "retrieval-chain" else RunnableLambda(plan_questions),
    ).invoke(client.case.prompt)
    sources = reply.response_metadata["sources"]
    return reply.text, [source["page_content"] for group in sources for source in group]


def _run_query_engine(
    client: EvaluationClient, index: VectorStoreIndex, name: str, steering: Steering
) -> tuple[str, list[str]]:
    llm = client.create_model(ATA, steering if name == "auto" else None)
    engine: BaseQueryEngine
    if name == "direct":
        engine = index.as_query_engine(llm, similarity_top_k=client.case.reference["total_count"])
    elif name == "auto":
        engine = ATAQueryEngine(index.as_retriever(similarity_top_k=PASSAGES_PER_SEARCH), llm)
    else:
        inner_engine = index.as_query_engine(llm, similarity_top_k=PASSAGES_PER_SEARCH)
        tool = QueryEngineTool.from_defaults(
            inner_engine, "wikipedia", "Answers a factual question."
        )
        generator = (
            ATAQuestionGenerator()
            if name == "sub-question"
            else LLMQuestionGenerator.from_defaults(llm)
        )
        engine = SubQuestionQueryEngine.from_defaults([tool], llm, generator, verbose=False)
    try:
        response = engine.query(client.case.prompt)
    except (ValueError, KeyError, OutputParserException) as error:
        if name != "sub-question-llm" or isinstance(error, ATAError):
            raise
        client.report = {"notes": [f"The generated sub-questions are invalid: {error!r}"]}
        return "", []
    report = (response.metadata or {}).get("ata", {})
    client.report = {key: report[key] for key in ("subtasks", "notes") if key in report}
    return str(response), [node.text for node in response.source_nodes]


@lru_cache(maxsize=4)
def _build_index(corpus: tuple[str, ...]) -> VectorStoreIndex:
    nodes = [TextNode(text=passage) for passage in corpus]
    return VectorStoreIndex(nodes, embed_model=_load_embedding_model())


def _load_embedding_model() -> BaseEmbedding:
    try:
        from llama_index.embeddings.huggingface import HuggingFaceEmbedding
    except ImportError as error:
        raise RequestError(
            "The retrieval suites require `pip install 'ata-integrations[bench]'`."
        ) from error
    return HuggingFaceEmbedding(EMBEDDING_MODEL)
