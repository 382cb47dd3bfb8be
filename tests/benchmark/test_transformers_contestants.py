from dataclasses import replace

import pytest
import torch

from ata_integrations.benchmark.transformers_contestants import TransformersContestants
from tests.benchmark.examples import (
    HELLO,
    SETUP,
    assert_counts_tokens_and_truncation,
    build_tasks,
)


@pytest.fixture(scope="module")
def contestants():
    return TransformersContestants(SETUP)


@pytest.mark.parametrize(
    "name", ["ChatHuggingFace", "HuggingFaceLLM", "generate", "generate_batch"]
)
def test_counts_tokens_and_truncation(contestants, name):
    if "HuggingFace" in name:
        pytest.importorskip("langchain_huggingface")
        pytest.importorskip("llama_index.llms.huggingface")
    assert_counts_tokens_and_truncation(contestants.measure_task, name)


@pytest.mark.parametrize("name", ["generate", "generate_batch"])
def test_sampled_task_is_not_decoded_greedily(contestants, name):
    """Greedy decoding ends at token 96; the tiny model's samples leave that path."""
    torch.manual_seed(0)
    assert contestants.measure_task(name, replace(HELLO, max_tokens=96, is_sampled=True)).cut


def test_schema_task_is_marked_unconstrained(contestants):
    task = replace(build_tasks("schema")[0], max_tokens=2)
    assert contestants.measure_task("generate", task).note == "unconstrained"


def test_short_tasks_share_one_compiled_graph(contestants, monkeypatch):
    graphs, compile_function = [], torch.compile

    def compile_without_codegen(function, dynamic, **_):
        return compile_function(
            function, backend=lambda graph, _: graphs.append(graph) or graph, dynamic=dynamic
        )

    monkeypatch.setattr(torch, "compile", compile_without_codegen)
    tasks = [build_tasks(row)[0] for row in ("eight", "plain")]
    token_counts = [contestants.measure_task("generate-compiled", task).tokens for task in tasks]
    assert (token_counts, len(graphs)) == ([96, 64], 1)
