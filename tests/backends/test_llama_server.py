"""A live `llama-server`, through `ChatOpenAI` and `OpenAILike`.

It serves SmolLM2-360M-Instruct, or the GGUF file that `ATA_TEST_GGUF` names.
"""

import json
import os
import shutil

import pytest
from llama_index.core.retrievers import BaseRetriever
from llama_index.core.schema import NodeWithScore, TextNode
from transformers import AutoModelForCausalLM, AutoTokenizer

from ata_integrations.backends.chat_backend import ESTIMATED_USAGE_NOTE, UNSTEERED_NOTE
from ata_integrations.benchmark.http_client import is_available
from ata_integrations.benchmark.server_process import HOST, find_free_port, run_server_process
from ata_integrations.display.sources import create_source
from ata_integrations.langchain import create_ata_chain
from ata_integrations.llama_index import ATAQueryEngine
from tests.chat_server import create_langchain_model, create_llama_index_model
from tests.prompts import parse_structure

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not shutil.which("llama-server"),
        reason="llama-server is not on PATH; install conda-forge's llama.cpp",
    ),
]
MODEL_ID = "HuggingFaceTB/SmolLM2-360M-Instruct"
SETTINGS = {"temperature": 0, "max_tokens": 24}
FACTS = {"lighthouse": "The lighthouse was built in 1874.", "bakery": "The bakery sells plum cake."}
RETRIEVAL_QUESTION = "What does the bakery sell?"


def write_gguf_file(path):
    """Convert the model to Q8_0."""
    gguf = pytest.importorskip("gguf")
    model = AutoModelForCausalLM.from_pretrained(MODEL_ID)
    tokenizer, config = AutoTokenizer.from_pretrained(MODEL_ID), model.config
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    token_ids, writer = range(config.vocab_size), gguf.GGUFWriter(path, "llama")
    for name, value in {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "head_count": config.num_attention_heads,
        "head_count_kv": config.num_key_value_heads,
        "layer_norm_rms_eps": config.rms_norm_eps,
        "rope_freq_base": float(config.rope_parameters["rope_theta"]),
        "tokenizer_model": "gpt2",
        "tokenizer_pre": "smollm",
        "token_list": tokenizer.convert_ids_to_tokens(token_ids),
        "token_merges": [" ".join(pair) for pair in merges],
        "token_types": [
            gguf.TokenType.CONTROL if n in tokenizer.added_tokens_decoder else gguf.TokenType.NORMAL
            for n in token_ids
        ],
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "add_bos_token": False,
        "chat_template": tokenizer.chat_template,
    }.items():
        getattr(writer, f"add_{name}")(value)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # GGUF interleaves the rotary pairs.
            halves = weight.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
            weight = halves.transpose(1, 2).reshape(weight.shape)
        dtype = gguf.GGMLQuantizationType["Q8_0" if weight.dim() == 2 else "F32"]
        data = gguf.quantize(weight.detach().float().numpy(), dtype)
        writer.add_tensor(names.get_name(name, (".weight",)), data, raw_dtype=dtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture(scope="module")
def server_url(tmp_path_factory):
    if not (path := os.environ.get("ATA_TEST_GGUF")):
        write_gguf_file(path := tmp_path_factory.mktemp("gguf") / "model.gguf")
    url = f"http://{HOST}:{(port := find_free_port())}"
    options = f"--host {HOST} --port {port} --threads 1 --parallel 2 --ctx-size 2048".split()
    command = ["llama-server", "--model", str(path), *options]
    with run_server_process(command[0], command, lambda: is_available(f"{url}/health", ""), None):
        yield f"{url}/v1"


@pytest.fixture(params=[create_langchain_model, create_llama_index_model])
def llm(request, server_url):
    return request.param(server_url, **SETTINGS)


def search_facts(query):
    return [fact for key, fact in FACTS.items() if key in query]


class FactRetriever(BaseRetriever):
    def _retrieve(self, query_bundle):
        return [NodeWithScore(node=TextNode(text=t)) for t in search_facts(query_bundle.query_str)]


def assert_answers_contain(report, *expected_texts):
    """``None`` is expected of a skipped sub-task."""
    is_skipped = [subtask["status"] == "skipped" for subtask in report["subtasks"]]
    assert is_skipped == [text is None for text in expected_texts], report
    assert UNSTEERED_NOTE in report["notes"] and ESTIMATED_USAGE_NOTE not in report["notes"]
    assert not any("without log-probabilities" in note for note in report["notes"])
    for subtask, expected in zip(report["subtasks"], expected_texts, strict=True):
        assert expected is None or expected in subtask["answer"], report


def generate_report(llm, markup):
    structure = parse_structure(markup)
    return create_source(llm, structure.text).generate_answer(structure=structure).report


def test_parallel_prompt(llm):
    markup = "1. <t>What is the capital of Japan?</t>\n2. <t>Who wrote Hamlet?</t>"
    report = generate_report(llm, markup)
    assert_answers_contain(report, "Tokyo", "Shakespeare")
    assert report["mode"] == "concurrent"


def test_branch(llm):
    """The condition is false, as the 360M model also calls true statements false."""
    markup = (
        "If <c1>cats can fly</c>, <t arm=1>name a metal</t>. "
        "<e2 alt=1>Otherwise</e>, <t arm=2>name the capital of France</t>."
    )
    assert_answers_contain(generate_report(llm, markup), None, "Paris")


def test_retrieval_chain(server_url):
    chain = create_ata_chain(create_langchain_model(server_url, **SETTINGS), retriever=search_facts)
    assert "plum" in chain.invoke(RETRIEVAL_QUESTION).text


async def test_query_engine(server_url):
    llm = create_llama_index_model(server_url, **SETTINGS)
    response = await ATAQueryEngine(retriever=FactRetriever(), llm=llm).aquery(RETRIEVAL_QUESTION)
    assert "plum" in str(response)
    assert UNSTEERED_NOTE in response.metadata["ata"]["notes"]
