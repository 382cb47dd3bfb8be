import json
from unittest.mock import Mock

import pytest
from llama_index.core import Settings
from llama_index.core.callbacks import CallbackManager, TokenCountingHandler
from llama_index.core.chat_engine import CondenseQuestionChatEngine
from llama_index.core.postprocessor import SimilarityPostprocessor
from llama_index.core.prompts import PromptTemplate
from llama_index.core.schema import NodeWithScore, QueryBundle, TextNode
from pydantic import BaseModel, Field

from ata_integrations.errors import GenerationError, PromptTooLongError, RequestError
from ata_integrations.execution.search import DECLINE_INSTRUCTION
from ata_integrations.llama_index import ATAQueryEngine
from tests.annotated import annotate_list
from tests.llama_index.utils import PASSAGES, KeywordRetriever, create_default_engine
from tests.scripted_model import ENDLESS_REPLY, SUPPORT_PROBE, assert_generation_stops

QUERY = annotate_list("Who wrote Emma?", "What is the capital of Peru?")


@pytest.fixture
def scripted(scripted, llm):
    llm.max_tokens = None
    scripted.replies = {"Emma?": "Austen", "Peru?": "Lima"}
    scripted.probabilities = {SUPPORT_PROBE: 1}
    return scripted


def create_ata_engine(llm, **options):
    return ATAQueryEngine(KeywordRetriever(), llm, **options)


@pytest.mark.parametrize("streaming", [False, True])
async def test_sources_are_returned_per_subquestion(llm, scripted, streaming):
    engine = create_ata_engine(llm, streaming=streaming)
    responses = [engine.query(QUERY), await engine.aquery(QUERY)]
    for response in responses:
        assert [item.node_id for item in response.source_nodes] == ["Emma", "Peru"]
    if streaming:
        responses = [responses[0].get_response(), await responses[1].get_response()]
    for response in responses:
        assert response.response == "1. Austen\n\n2. Lima"
        sources = response.metadata["ata"]["sources"]
        assert [[item["id"] for item in nodes] for nodes in sources] == [["Emma"], ["Peru"]]
        assert [part["answer"] for part in response.metadata["ata"]["subtasks"]] == [
            "Austen",
            "Lima",
        ]


def test_max_tokens_limits_combined_reply(llm):
    metadata = create_ata_engine(llm).query(QUERY).metadata["ata"]
    assert metadata["finish_reason"] == "length"
    assert 0 < metadata["usage"]["completion_tokens"] <= 12


def test_llm_and_callback_manager_default_to_settings(llm, scripted):
    counter = TokenCountingHandler(tokenizer=str.split)
    Settings.llm, Settings.callback_manager = llm, CallbackManager([counter])
    response = ATAQueryEngine(KeywordRetriever()).query(QUERY)
    assert counter.total_llm_token_count == response.metadata["ata"]["usage"]["total_tokens"]


def test_missing_llm_is_rejected():
    with pytest.raises(RequestError, match="requires an LLM"):
        ATAQueryEngine(KeywordRetriever())


async def test_postprocessors_and_template_apply_per_subquestion(llm, scripted):
    engine = create_ata_engine(
        llm, node_postprocessors=[SimilarityPostprocessor(similarity_cutoff=0.3)]
    )
    engine.update_prompts({"text_qa_template": PromptTemplate("{context_str}|{query_str}")})
    engine.query(QUERY)
    await engine.aquery(QUERY)
    expected = [
        f"{PASSAGES['Emma']}|Who wrote Emma?",
        f"|What is the capital of Peru?\n{DECLINE_INSTRUCTION}",
    ]
    assert scripted.prompts == expected * 2


def test_interface_matches_retriever_query_engine(llm, scripted):
    engine = create_ata_engine(llm, node_postprocessors=None, text_qa_template=None)
    name, template = "response_synthesizer:text_qa_template", PromptTemplate("Z {query_str}")
    engine.update_prompts({name: template})
    assert engine.get_prompts() == {name: template}
    metadata = engine.query(QUERY).metadata
    assert scripted.prompts[0] == "Z Who wrote Emma?"
    assert json.loads(json.dumps(metadata)) == metadata
    assert not any(metadata.get("file_name") for metadata in metadata.values())
    assert isinstance(engine.retriever, KeywordRetriever)
    with pytest.raises(RequestError, match="refine_template"):
        engine.update_prompts({"response_synthesizer:refine_template": template})


def test_custom_embedding_strings_are_passed_to_each_retrieval(llm, scripted, monkeypatch):
    embedding_strings = []
    monkeypatch.setattr(
        KeywordRetriever, "_retrieve", lambda _, q: embedding_strings.append(q.embedding_strs) or []
    )
    create_ata_engine(llm).query(QueryBundle(QUERY, custom_embedding_strs=["A guess", QUERY]))
    assert embedding_strings == [
        ["Who wrote Emma?", "A guess"],
        ["What is the capital of Peru?", "A guess"],
        ["A guess", QUERY],
    ]


def test_closing_stream_cancels_all_subrequests(llm, scripted):
    scripted.replies = {"": ENDLESS_REPLY}
    tokens = create_ata_engine(llm, streaming=True).query(QUERY).response_gen
    next(tokens)
    tokens.close()
    assert_generation_stops(scripted)


@pytest.mark.parametrize("create_engine", [create_default_engine, create_ata_engine])
@pytest.mark.parametrize("streaming", [False, True])
def test_generation_error_is_not_converted_to_empty_response(
    llm, scripted, create_engine, streaming
):
    scripted.predict_token = Mock(side_effect=GenerationError("out of memory"))
    with pytest.raises(GenerationError, match="out of memory"):
        str(create_engine(llm, streaming=streaming).query(QUERY))


@pytest.mark.parametrize("create_engine", [create_default_engine, create_ata_engine])
def test_oversized_prompt_is_not_converted_to_empty_response(llm, create_engine, monkeypatch):
    monkeypatch.setitem(PASSAGES, "Peru", "Lima" * llm.engine.context_window)
    Settings.tokenizer = str.split
    with pytest.raises(PromptTooLongError):
        create_engine(llm).query(QUERY)


def test_invalid_schema_is_not_converted_to_empty_response(llm):
    class InvalidSchema(BaseModel):
        name: str = Field(json_schema_extra={"type": "text"})

    with pytest.raises(RequestError, match="text"):
        create_default_engine(llm, output_cls=InvalidSchema).query(QUERY)


@pytest.mark.parametrize("streaming", [False, True])
async def test_synthesize_answers_from_given_nodes(llm, scripted, streaming):
    node, additional_node = (NodeWithScore(node=TextNode(text=text)) for text in ("Tin", "Zinc"))
    engine = create_ata_engine(
        llm, streaming=streaming, text_qa_template=PromptTemplate("{context_str}|{query_str}")
    )
    arguments = QueryBundle(QUERY), [node], [additional_node]
    responses = [engine.synthesize(*arguments), await engine.asynthesize(*arguments)]
    if streaming:
        responses = [responses[0].get_response(), await responses[1].get_response()]
    for response in responses:
        assert response.response == "1. Austen\n\n2. Lima"
        assert response.source_nodes == [node, additional_node]
    assert scripted.prompts == ["Tin|Who wrote Emma?", "Tin|What is the capital of Peru?"] * 2


@pytest.mark.parametrize("streaming", [False, True])
async def test_chat_engine_selects_streaming_for_each_call(llm, scripted, streaming):
    Settings.tokenizer = str.split
    chat_engine = CondenseQuestionChatEngine.from_defaults(
        create_ata_engine(llm, streaming=streaming), llm=llm
    )
    replies = []
    for method in (chat_engine.chat, chat_engine.stream_chat):
        response = method(QUERY)
        replies.append(
            "".join(response.response_gen) if method != chat_engine.chat else str(response)
        )
        chat_engine.reset()
    replies.append(str(await chat_engine.achat(QUERY)))
    chat_engine.reset()
    response = await chat_engine.astream_chat(QUERY)
    replies.append("".join([token async for token in response.async_response_gen()]))
    assert replies == ["1. Austen\n\n2. Lima"] * 4


def test_from_args_and_with_retriever_return_an_ata_engine(llm):
    engine, retriever = ATAQueryEngine.from_args(KeywordRetriever(), llm), KeywordRetriever()
    other = engine.with_retriever(retriever)
    assert (type(other), other.retriever) == (ATAQueryEngine, retriever)
    assert engine.retriever is not retriever
