"""Scores, paired gains and their intervals."""

import pytest

from ata_integrations.evaluation import markdown, summarise
from ata_integrations.evaluation.summary import MEAN, POOLED
from tests.evaluation.examples import make_case, make_result


def make_results(method, correctness, **fields):
    return [
        make_result("4" if is_right else "5", method, case=make_case(f"Sum {'x' * n}?", **fields))
        for n, is_right in enumerate(correctness)
    ]


def test_gain_uses_only_prompts_with_a_baseline_result():
    direct, auto = summarise(
        make_results("auto", [1, 1, 1, 0, 1, 1]) + make_results("direct", [1, 0, 0, 0])
    )
    assert (direct.method, direct.score, direct.gain, direct.wrong) == ("direct", 25, None, 3)
    assert (auto.prompts, auto.score, auto.gain, auto.same) == (4, 75, 50, 50)


def test_identical_replies_have_zero_gain_and_interval():
    _, auto = summarise(make_results("direct", [1, 0] * 5) + make_results("auto", [1, 0] * 5))
    assert (auto.gain, auto.interval) == (0, (0, 0))


def test_mean_weights_families_equally_and_excludes_controls():
    results = []
    for family, correctness in [("chain", [1] * 6), ("branch", [0]), ("parallel maths", [0, 1])]:
        results += make_results("direct", correctness, suite=family, family=family)
    results += make_results("direct", [0] * 9, suite="formats", family="control")
    scores = {row.suite: row.score for row in summarise(results)}
    assert (scores[MEAN], scores[POOLED]) == pytest.approx((50, 700 / 9))


def test_interval_resamples_whole_prompts():
    """400 prompts at 50% give ±4.9 points, regardless of the number of correlated sub-tasks."""
    for size in (1, 4):
        [row] = summarise(
            make_result(case=make_case(f"Sum {n}?"), tracked=(size * (n % 2), size))
            for n in range(400)
        )
        assert row.interval == pytest.approx((45.1, 54.9), abs=0.3)


def test_breakdown_splits_suite_and_markdown_escapes_its_name():
    results = [
        make_result(case=make_case(f"Sum {size}?", size=size, suite="a|b")) for size in (2, 5)
    ]
    rows = summarise(results, "size")
    assert [row.suite for row in rows] == ["a|b, 2 sub-tasks", "a|b, 4+ sub-tasks"]
    assert "| a\\|b, 2 sub-tasks | direct | 1 | 1 | 100.0 |" in markdown(rows)


def test_baseline_can_be_any_method():
    results = make_results("auto", [1, 1]) + make_results("cot", [1, 0])
    cot, auto = summarise(results, baseline="cot")
    assert (cot.method, cot.gain, auto.gain) == ("cot", None, 50)


def test_results_of_different_weights_are_not_paired():
    results = [make_result(weights="aa"), make_result("5", "auto", weights="bb")]
    assert [(row.model, row.gain) for row in summarise(results)] == [
        ("m, weights aa", None),
        ("m, weights bb", None),
    ]


def test_each_metric_is_a_pooled_ratio_with_its_own_gain():
    results = [
        make_result(method=method, case=make_case(prompt, ()), metrics={"recall": ratio})
        for method, ratios in [("direct", [(0, 1), (1, 3)]), ("auto", [(1, 1), (2, 3)])]
        for prompt, ratio in zip("ab", ratios, strict=True)
    ]
    assert [(row.suite, row.subtasks, row.score, row.gain) for row in summarise(results)] == [
        ("sums, recall", 4, 25, None),
        ("sums, recall", 4, 75, 50),
    ]
