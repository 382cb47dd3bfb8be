"""The engine's probes equal the stock model's logits, and sequences share and reuse KV."""

import pytest
import torch

from ata_integrations.backends.engine_backend import EngineBackend
from ata_integrations.execution.generation import Generation
from ata_integrations.protocol.stream import Channel, Stream
from ata_integrations.steering.steerer import Steerer
from tests.prompts import build_list_structure
from tests.tiny import make_model


@pytest.fixture
def backend(tiny):
    return EngineBackend(tiny.engine.loaded_model, lambda *_: Steerer())


@pytest.fixture
def token_counts(tiny, monkeypatch):
    """The number of tokens in each forward pass, without draft tokens."""
    runner, counts = tiny.engine.loaded_model.runner, []
    compute_logits = runner.compute_logits

    def count_tokens(batch):
        counts.append(sum(len(tokens.token_ids) - tokens.draft_count for tokens in batch))
        return compute_logits(batch)

    tiny.engine.scheduler.clear_prefix_cache()
    monkeypatch.setattr(runner, "compute_logits", count_tokens)
    return counts


def run_program(engine, program):
    channel, results = Channel(), []

    def store_result():
        results.append((yield from program))

    with Stream(channel) as stream:
        engine.scheduler.submit(store_result(), channel)
        list(stream)
    return results[0]


def test_probabilities_and_regrets_match_the_stock_model(tiny, backend, token_counts):
    request, encode = tiny.build_request("Is it so?"), tiny.engine.tokenizer.encode
    prompt_ids, reply_ids = backend.render_prompt(request).tokens, encode("Yes, it is.")
    with torch.no_grad():
        logits = make_model()(torch.tensor([prompt_ids + reply_ids])).logits[0]
    logits = logits[len(prompt_ids) - 1 : -1]
    regrets = run_program(tiny.engine, backend.compute_regrets(request, "Yes, it is."))
    expected = logits.max(-1).values - logits[range(len(reply_ids)), reply_ids]
    assert regrets == pytest.approx(expected.tolist(), abs=1e-3)
    assert len(token_counts) <= 2
    probabilities = run_program(tiny.engine, backend.classify_options(request, ["Yes", "No"]))
    expected = [float(logits[0].softmax(-1)[encode(forms)].sum()) for forms in ("Yy", "Nn")]
    assert probabilities == pytest.approx(expected, rel=1e-3)


def test_paused_generation_resumes_with_the_same_tokens(tiny, backend):
    settings = {"max_tokens": 20, "temperature": 1, "seed": 1}
    generation = Generation(tiny.build_request("Hello", **settings), pause_token_count=5)
    run_program(tiny.engine, backend.generate_text(generation))
    assert (generation.token_count, generation.is_finished) == (5, False)
    generation.pause_token_count = None
    run_program(tiny.engine, backend.generate_text(generation))
    assert generation.text == tiny.submit("Hello", **settings).result().text


def test_passage_after_the_subtasks_is_computed_once(tiny, token_counts):
    passage = "\n\n" + "The ferry leaves at seven. " * 60
    structure = build_list_structure([f"Why {n}?" for n in range(12)], suffix=passage)
    answer = tiny.submit(structure.text, structure=structure, max_tokens=12).result()
    assert answer.report["mode"] == "concurrent"
    assert sum(token_counts) < 1.25 * answer.input_tokens
