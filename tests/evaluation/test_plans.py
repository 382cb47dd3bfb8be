import pytest

from ata_integrations import LocalModel
from ata_integrations.evaluation import evaluate, load_cases, summarise


def test_plan_method_reports_shares_without_loading_a_model(monkeypatch):
    cases = load_cases(["maths:2", "chain", "branch"], 4)
    structures = {case.prompt: case.structure for case in cases}
    monkeypatch.setattr(
        "ata_integrations.evaluation.plans.identify_request",
        lambda request: structures[request.user_text],
    )
    rows = summarise(evaluate(LocalModel(model="/nonexistent"), cases, ["plan"]))
    scores = {row.suite: row.score for row in rows}
    assert len(scores) == 3 * 4  # A plan is not scored as a reply, and is not pooled.
    assert (scores["branch, masked"], scores["branch, isolated"]) == (100, 0)
    assert (scores["chain, isolated or masked"], scores["chain, structure found"]) == (0, 100)
    assert scores["maths:2, isolated"] > 0
    [interval] = [row.interval for row in rows if row.suite == "chain, isolated"]
    assert interval == pytest.approx((0, 49), abs=0.1)  # Wilson's interval for 0 of 4.
