"""Every method on the tiny model, through `evaluate`."""

import pytest
from langchain_core.language_models import FakeListChatModel

from ata_integrations import LocalModel
from ata_integrations.errors import ProfileError, RequestError
from ata_integrations.evaluation import Check, evaluate, load_cases, load_results, summarise
from ata_integrations.evaluation.methods import ABLATIONS, ANSWER_METHODS, TRACKERS
from ata_integrations.protocol.request import Message
from tests.evaluation.examples import make_case
from tests.tiny import make_model, make_tokenizer

CASES = [c.model_copy(update={"budget": 12}) for c in load_cases(["maths:3", "branch"], 1)]


@pytest.fixture
def submitted_requests(tiny, monkeypatch):
    """The requests that reach the engine."""
    requests, submit = [], tiny.engine.submit

    def record_request(request, **options):
        requests.append(request)
        return submit(request, **options)

    monkeypatch.setattr(tiny.engine, "submit", record_request)
    return requests


def test_all_methods_run_and_steered_replies_differ_from_direct(tiny, monkeypatch):
    monkeypatch.setattr("ata_integrations.evaluation.prompting.EXTRA_TOKEN_COUNT", 4)
    structures = {case.prompt: case.structure for case in CASES}
    monkeypatch.setattr(
        "ata_integrations.execution.identification.identify", lambda text, **_: structures[text]
    )
    results = evaluate(tiny, CASES, ANSWER_METHODS)
    replies = {name: [r.answer for r in results if r.method == name] for name in ANSWER_METHODS}
    assert all(len(answers) == len(CASES) for answers in replies.values())
    direct_replies = [
        tiny.submit(c.prompt, steering="off", max_tokens=12).result().text for c in CASES
    ]
    assert replies["direct"] == direct_replies
    # A random model never passes the entropy gate, so only the mutual mask has an effect.
    unchanged = [
        name for name in ("paper", "pasta", "auto", *ABLATIONS) if replies[name] == direct_replies
    ]
    assert unchanged == ["no-mutual-mask"]
    for tracked in (result for result in results if result.method in TRACKERS):
        assert 0 <= tracked.tracked[0] <= tracked.tracked[1] == len(tracked.answer.encode())
    assert {row.method for row in summarise(results)} == set(ANSWER_METHODS)


def test_zero_alpha_matches_direct_reply(tiny):
    direct, paper = evaluate(tiny, CASES[:1], ["direct", "paper:alpha=0:structure=true"])
    assert direct.answer == paper.answer and paper.report["mode"] == "paper"


def test_rerun_generates_only_new_redone_or_truncated_results(tiny, submitted_requests, tmp_path):
    def count_requests(cases, methods, **options):
        submitted_requests.clear()
        evaluate(tiny, cases, methods, out=tmp_path / "out.jsonl", **options)
        return len(submitted_requests)

    assert count_requests(CASES[:1], ["direct", "auto"]) == 2
    assert count_requests(CASES, ["direct", "auto"]) == 2
    assert count_requests(CASES, ["direct", "auto"]) == 0
    assert count_requests(CASES, ["direct", "auto"], redo=["auto"]) == 2
    assert count_requests(CASES, ["auto:alpha=1"]) == 2
    assert count_requests([CASES[0].model_copy(update={"budget": 14})], ["direct"]) == 1
    assert len(load_results(tmp_path / "out.jsonl")) == 6


def test_retrained_tagger_invalidates_only_steered_results(tiny, monkeypatch, tmp_path):
    def compute_keys(weights):
        (path := tmp_path / "tagger.safetensors").write_bytes(weights)
        monkeypatch.setattr("ata_integrations.structure.tagger.WEIGHTS_PATH", path)
        return [result.key for result in evaluate(tiny, CASES[:1], ["direct", "auto"])]

    direct_key, auto_key = compute_keys(b"first")
    assert [key in (direct_key, auto_key) for key in compute_keys(b"second")] == [True, False]


def test_fine_tuned_model_does_not_reuse_base_model_results(tiny, tmp_path):
    tuned = make_model()
    tuned.model.layers[0].mlp.up_proj.weight.data *= -1
    tuned.save_pretrained(tmp_path / "tuned")
    other = LocalModel(model=tmp_path / "tuned", tokenizer=tiny.model, dtype="float32")
    [base], [fine_tuned] = (
        evaluate(m, CASES[:1], ["direct"], out=tmp_path / "r") for m in (tiny, other)
    )
    assert base.answer != fine_tuned.answer


def test_unanswered_history_turn_is_generated_first(tiny):
    follow_up = make_case("Shorten it.", history=[Message(role="user", content="Describe a fig.")])
    [result] = evaluate(tiny, [follow_up], ["auto"])
    first = tiny.submit("Describe a fig.", steering="off", max_tokens=9).result()
    assert result.case.history[-1] == Message(role="assistant", content=first.text)


def test_judged_checks_require_a_judge(tiny):
    judged = [make_case(checks=[Check(kind="judged", task="Polite?")])]
    with pytest.raises(RequestError, match="--judge"):
        evaluate(tiny, judged)
    [result] = evaluate(tiny, judged, ["direct"], judge=FakeListChatModel(responses=["Yes."]))
    assert result.compute_outcomes() == ["right"]


@pytest.mark.parametrize(
    ("method", "cause"),
    [
        ("best", "no method"),
        ("planner", "applies to none"),
        ("paper:alpha=-1", "alpha"),
        ("cot:heads=2", "no option"),
    ],
)
def test_invalid_method_is_rejected_before_generation(tiny, submitted_requests, method, cause):
    with pytest.raises(RequestError, match=cause):
        evaluate(tiny, CASES, ["direct", method])
    assert not submitted_requests


def test_missing_profile_error_names_calibrate_command():
    llm = LocalModel(model=make_model(hidden_size=32), tokenizer=make_tokenizer())
    with pytest.raises(ProfileError, match="ata calibrate"):
        evaluate(llm, CASES, ["paper"])


def test_overwritten_query_and_value_weights_invalidate_stored_results(tmp_path):
    def run_evaluation(results_path):
        llm = LocalModel(model=tmp_path / "model", dtype="float32", device="cpu")
        return evaluate(llm, CASES[:1], ["direct"], out=results_path)[0].answer

    model, results_path = make_model(), tmp_path / "results.jsonl"
    model.save_pretrained(tmp_path / "model")
    make_tokenizer().save_pretrained(tmp_path / "model")
    original_reply = run_evaluation(results_path)
    for layer in model.model.layers:
        layer.self_attn.q_proj.weight.data *= -1
        layer.self_attn.v_proj.weight.data *= -1
    model.save_pretrained(tmp_path / "model")
    assert run_evaluation(results_path) == run_evaluation(None) != original_reply
    assert len({row.model for row in summarise(load_results(results_path))}) == 2
