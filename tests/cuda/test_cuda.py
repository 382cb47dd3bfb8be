"""The engine on a GPU, on random models. Run with ``pytest tests/cuda``."""

import numpy as np
import pytest
import torch

from ata_integrations import LocalModel
from ata_integrations.benchmark.runner import run_benchmark
from ata_integrations.engine.sequence import Sequence
from ata_integrations.steering.sequential import SequentialConfig, SequentialSteerer
from ata_integrations.steering.steerer import SpanBias, Steerer, TokenLayout
from tests.prompts import BRANCH, CHAIN, PARALLEL, compute_logits, generate_answer, run_sequences
from tests.tiny import make_model, make_profile, make_tokenizer

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")

MODES = [
    *[(PARALLEL, mode) for mode in ("concurrent", "sequential")],
    *[(CHAIN, mode) for mode in ("off", "auto")],
    *[(BRANCH, mode) for mode in ("auto", "paper")],
]
WIDE = {"hidden_size": 512, "intermediate_size": 1024, "head_dim": 128, "initializer_range": 0.02}


def create_llm(device, model=None):
    model = model or make_model("mistral", sliding_window=64)
    llm = LocalModel(model=model.to(device), tokenizer=make_tokenizer())
    llm.engine.profile = make_profile(llm.engine)
    runner = llm.engine.scheduler.runner
    runner.wait_until_optimized()
    assert (runner.fused_runner is None) == (device == "cpu")
    return llm


def generate_texts(llm):
    streams = [llm.submit(s.text, structure=s, steering=mode, max_tokens=30) for s, mode in MODES]
    return [stream.result().text for stream in streams]


def compute_steered_logits(llm):
    """Return the logits along an answer whose labels move the mask."""
    chat_template, logits = llm.engine.loaded_model.chat_template, []
    spans = [(leaf.start, leaf.end) for leaf in PARALLEL.leaves()]
    prompt = chat_template.render([{"role": "user", "content": PARALLEL.text}], None, 0, spans)
    layout = TokenLayout(PARALLEL, dict(enumerate(prompt.spans)), prompt.tokens, (2, 4))
    config = SequentialConfig([0, 1, 2], strengths=np.full((2, 4), 4, np.float32))
    steerer, reply = SequentialSteerer(layout, config), iter("1. Cherry\n2. 144\n3. Goethe")

    def select_tokens(prediction):
        logits.append(prediction.logits.cpu())
        steerer.append_text(character := next(reply, ""))
        return chat_template.encode(character)

    run_sequences(llm.engine, [Sequence(list(prompt.tokens), select_tokens, steerer)])
    assert steerer.active_subtask == 2
    return torch.stack(logits)


@pytest.mark.parametrize("path", ["graphs", "eager_kernels", "portable"])
def test_answers_match_cpu(path):
    llm = create_llm("cuda")
    runner = llm.engine.scheduler.runner
    if path == "eager_kernels":
        runner.fused_runner.capture_step = None
    if path == "portable":
        runner.fused_runner = None
    assert generate_texts(llm) == generate_texts(create_llm("cpu"))
    assert path != "graphs" or (runner.fused_runner.graphs and runner.fused_runner.capture_step)


def test_request_during_compilation_matches_cpu():
    llm = LocalModel(model=make_model().cuda(), tokenizer=make_tokenizer(), max_tokens=300)
    expected = create_llm("cpu", make_model()).submit("Hi", max_tokens=300).result()
    assert llm.submit("Hi").result() == expected


def test_steered_logits_match_cpu():
    actual, expected = (compute_steered_logits(create_llm(device)) for device in ("cuda", "cpu"))
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


def test_graphs_survive_cache_growth():
    llm, reference = create_llm("cuda"), create_llm("cpu")
    graphs, previous_graphs = llm.engine.scheduler.runner.fused_runner.graphs, {}
    for prompt in ("Hi", "x" * 3000, "Hello"):
        assert (
            llm.submit(prompt, max_tokens=12).result()
            == reference.submit(prompt, max_tokens=12).result()
        )
        assert graphs and all(graphs[key] is graph for key, graph in previous_graphs.items())
        previous_graphs = dict(graphs)


def test_200_requests_with_shared_prefix_match_cpu():
    def generate_batch(llm):
        streams = [llm.submit("ab " * 100 + str(n), max_tokens=3 + n % 9) for n in range(200)]
        return [stream.result().text for stream in streams]

    actual, expected = (generate_batch(create_llm(d, make_model())) for d in ("cuda", "cpu"))
    assert actual == expected


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        ("llama", torch.bfloat16),
        ("qwen2", torch.float16),
        ("qwen3", torch.bfloat16),
        ("gemma2", torch.bfloat16),
    ],
)
def test_16_bit_logits_are_close_to_float32(family, dtype):
    model, token_ids = make_model(family, **WIDE), list(range(3, 259)) * 3
    expected = model(torch.tensor([token_ids])).logits[0, 749:].detach()
    llm = create_llm("cuda", model.to(dtype))
    actual = compute_logits(llm.engine, token_ids, 750)
    torch.testing.assert_close(actual, expected, atol=0.05, rtol=0)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_mixture_of_experts_matches_cpu_and_leaves_device_usable(family):
    def generate_text(device):
        model = make_model(family, num_local_experts=4, num_experts_per_tok=2, sliding_window=16)
        return create_llm(device, model).submit("Hello there", max_tokens=20).result().text

    assert generate_text("cuda") == generate_text("cpu")
    assert 0 < torch.rand(100, device="cuda").mean() < 1


def test_model_that_cannot_be_captured_runs_eagerly_and_leaves_device_usable():
    def create_dynamic_rope_llm(device):
        rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
        return create_llm(device, make_model(rope_parameters=rope))

    llm = create_dynamic_rope_llm("cuda")
    assert generate_texts(llm) == generate_texts(create_dynamic_rope_llm("cpu"))
    assert llm.engine.scheduler.runner.fused_runner.capture_step is None
    assert 0 < torch.rand(100, device="cuda").mean() < 1


def test_steered_prefill_memory_is_linear_in_context():
    llm = create_llm("cuda", make_model(max_position_embeddings=2**16, **WIDE).bfloat16())
    peaks = []
    for length in (8_000, 32_000):
        steerer = Steerer()
        steerer.strengths, steerer.first_steered_position = np.ones((2, 4), np.float32), 0
        steerer.get_span_biases = lambda queries: [SpanBias(queries, range(10, 500), 1.0, 1.0)]
        baseline = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        compute_logits(llm.engine, [5] * length, length, steerer)
        peaks.append(torch.cuda.max_memory_allocated() - baseline)
    assert peaks[1] <= 4 * peaks[0]


def test_seed_reproduces_sampled_answer():
    llm = create_llm("cuda")
    first, again, other = (
        generate_answer(llm, PARALLEL, temperature=1, seed=seed).text for seed in (1, 1, 2)
    )
    assert first == again != other


def test_schema_constrains_sampled_answer():
    schema = {"enum": ["yes", "no"]}
    answer = create_llm("cuda").submit("Hi", response_schema=schema, temperature=1).result()
    assert answer.text.strip() in ('"yes"', '"no"')


@two_gpus
def test_second_gpu_matches_cpu():
    assert generate_texts(create_llm("cuda:1")) == generate_texts(create_llm("cpu"))


@two_gpus
def test_layers_on_two_gpus_match_cpu(tiny_model_directory, tiny):
    from transformers import AutoModelForCausalLM

    device_map = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.layers.0": 0}
    device_map |= {"model.layers.1": 1, "model.norm": 1, "lm_head": 1}
    llm = LocalModel(
        model=AutoModelForCausalLM.from_pretrained(tiny_model_directory, device_map=device_map)
    )
    llm.engine.profile = tiny.engine.profile
    assert generate_texts(llm) == generate_texts(tiny)


def test_benchmark_reports_device_memory(tmp_path):
    names = ["ChatATA", "generate"]
    timings = run_benchmark(
        "random-tiny", tmp_path / "t", rows=["plain"], contestants=names, repeats=1
    )
    assert [timing.tokens for timing in timings] == [64, 64]
    assert all(0 < timing.peak < 2**29 for timing in timings)
