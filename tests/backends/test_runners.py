"""A tiny Qwen3.5 serves every kind of request, on our engine and on its own `generate`."""

import json
from unittest.mock import Mock

import pytest
import torch

from ata_integrations.backends.engine_backend import EngineBackend
from ata_integrations.engine.self_test import SelfTestError
from ata_integrations.engine.sequence import Sequence
from ata_integrations.protocol.stream import Channel, Stream
from ata_integrations.steering.steerer import Steerer
from tests.backends.models import create_llm
from tests.engine.family_configs import make_family_model
from tests.prompts import BRANCH, PARALLEL, generate_answer, generate_reference
from tests.scripted_engine import wait_until_idle
from tests.scripted_model import ScriptedModel, get_statuses
from tests.tiny import make_tokenizer

PROMPTS = [
    "Hi",
    "Hello there, hello there, hello",
    "Name a river that flows through two countries.",
]
FLAG_SCHEMA = {"type": "object", "properties": {"flag": {"type": "boolean"}}, "required": ["flag"]}


@pytest.fixture(scope="module")
def model():
    return make_family_model("qwen3_5_text")


@pytest.fixture(scope="module", params=["engine", "generate"])
def llm(request, model):
    llm = create_llm(model, max_tokens=20)
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "generate":
            reject_model = Mock(side_effect=SelfTestError("forced by the test"))
            patch.setattr(
                "ata_integrations.engine.runner_selection.install_attention_backend", reject_model
            )
        assert bool(llm.engine.loaded_model.fallback_reason) == (request.param == "generate")
    return llm


def generate_expected(model, prompt, max_tokens=20):
    messages = [{"role": "user", "content": prompt}]
    return generate_reference(model, make_tokenizer(), messages, max_tokens)[0]


def test_text_matches_generate_alone_and_in_batch(llm, model):
    expected = [generate_expected(model, prompt) for prompt in PROMPTS]
    assert [llm.submit(prompt).result().text for prompt in PROMPTS] == expected
    streams = [llm.submit(prompt) for prompt in PROMPTS]
    assert [stream.result().text for stream in streams] == expected


def test_isolated_subtasks_match_generate_on_each_alone(llm, model, monkeypatch):
    prompts, sequences = [], []

    def record_sequence(token_ids, *arguments):
        prompts.append(torch.tensor([token_ids]))
        sequences.append(Sequence(token_ids, *arguments))
        return sequences[-1]

    monkeypatch.setattr("ata_integrations.backends.token_processor.Sequence", record_sequence)
    report = generate_answer(llm, PARALLEL, max_tokens=40).report
    assert (report["mode"], len(sequences)) == ("concurrent", 3)
    for prompt, sequence in zip(prompts, sequences, strict=True):
        assert (
            model.generate(prompt, max_length=len(sequence.token_ids))[0].tolist()
            == sequence.token_ids
        )
    has_note = any("its own `generate`" in note for note in report["notes"])
    assert has_note == bool(llm.engine.loaded_model.fallback_reason)


def test_condition_probe_matches_stock_probabilities(llm, model):
    backend = EngineBackend(llm.engine.loaded_model, lambda *_: Steerer())
    request, results = llm.build_request("Is it so?"), []

    def run_probes():
        results.append((yield from backend.classify_options(request, ["1", "2"])))
        results.append((yield from backend.compute_regrets(request, "123")))

    channel = Channel()
    with Stream(channel) as stream:
        llm.engine.scheduler.submit(run_probes(), channel)
        list(stream)
    digit_ids = llm.engine.tokenizer.encode("123")
    with torch.no_grad():
        logits = model(torch.tensor([backend.render_prompt(request).tokens + digit_ids])).logits[
            0, -4:-1
        ]
    assert results[0] == pytest.approx(logits[0].softmax(-1)[digit_ids[:2]].tolist(), rel=1e-3)
    regrets = logits.max(-1).values - logits[range(3), digit_ids]
    assert results[1] == pytest.approx(regrets.tolist(), abs=1e-4)


def test_branch_answers_selected_arm(llm, monkeypatch):
    scripted = ScriptedModel(llm, monkeypatch)
    scripted.probabilities, scripted.replies = {"": 0.99}, {"dog breed": "Beagle"}
    answer = generate_answer(llm, BRANCH)
    assert (answer.text, get_statuses(answer)) == ("Beagle", ["answered", "skipped"])


def test_schema_and_tool_call_are_enforced(llm):
    result = llm.submit("Hi", response_schema=FLAG_SCHEMA, max_tokens=200).result()
    assert json.loads(result.text).keys() == {"flag"}
    tool = {"name": "lamp", "parameters": FLAG_SCHEMA}
    settings = {"tool_choice": "lamp", "parallel_tool_calls": False, "max_tokens": 200}
    [call] = llm.submit("Hi", tools=[tool], **settings).result().tool_calls
    assert (call.name, list(call.arguments)) == ("lamp", ["flag"])


def test_stream_ends_at_stop_string(llm, model):
    text = generate_expected(model, "Hi")
    stop = next(char for char in text[3:] if char not in (*text[:3], "\ufffd"))
    *deltas, answer = llm.submit("Hi", stop=stop)
    assert "".join(delta.text for delta in deltas) == text[: text.index(stop)] == answer.text
    assert len(deltas) > 1


def test_cancelled_request_stops_and_does_not_delay_others(llm, model):
    endless = llm.submit("Hi", max_tokens=4000, logit_bias={2: -100})
    next(endless)
    assert llm.submit(PROMPTS[1]).result().text == generate_expected(model, PROMPTS[1])
    assert llm.engine.pending
    endless.close()
    wait_until_idle(llm.engine)
