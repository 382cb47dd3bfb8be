"""Scores, and gains over a baseline method with paired confidence intervals."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from statistics import fmean
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ata_integrations.evaluation.cases import Case, Outcome
from ata_integrations.evaluation.methods import DIRECT
from ata_integrations.evaluation.results import Result
from ata_integrations.utils.statistics import compute_bootstrap_interval

type Breakdown = Literal["size", "wording", "labels", "found"]
MEAN, POOLED = "mean of 3", "all"
MEAN_FAMILIES = ("chain", "branch", "parallel maths")
"""The families whose unweighted mean is the `MEAN` row."""
_UNPOOLED_FAMILIES = ("control", "tools", "retrieval", "identification")


@dataclass(frozen=True)
class SummaryRow:
    """One method on one suite or metric. Field names are the keys of `ata eval --json`.

    `score`, `gain`, `cut` and `same` are percentages.
    """

    model: str
    split: str
    suite: str
    method: str
    prompts: int
    subtasks: int
    """The denominator of `score`: sub-tasks and rules, tracked tokens, or a metric's units."""
    score: float | None
    gain: float | None
    """The difference from the baseline method on the same prompts."""
    interval: tuple[float, float] | None
    """The 95% interval of `gain`, or of `score` if there is no gain."""
    wrong: int
    mixed: int
    omitted: int
    cut: float
    """Replies truncated by the token limit."""
    same: float | None
    """Replies identical to the baseline's."""
    tokens: float
    """Mean output tokens per prompt."""
    seconds: float


class _Measurement(NamedTuple):
    result: Result
    numerator: int
    denominator: int
    outcome_counts: Counter[Outcome]


class _Pair(NamedTuple):
    actual: _Measurement
    baseline: _Measurement | None


class _RowKey(NamedTuple):
    suite: str
    subset: str
    metric: str
    method: str


def summarise(
    results: Iterable[Result], by: Breakdown | None = None, *, baseline: str = DIRECT
) -> list[SummaryRow]:
    """Return a row per suite, metric and method, then the `MEAN` and `POOLED` rows.

    If `baseline` has run on a suite, other methods count only on the prompts that it answered.
    Results from different weights are never combined, even under one model name.
    """
    runs: dict[tuple[str, str, str], list[Result]] = defaultdict(list)
    for result in results:
        if result.case.suite:
            runs[result.model, result.weights, result.case.split].append(result)
    version_counts = Counter(model for model, _ in {key[:2] for key in runs})
    rows = []
    for (model, weights, _), run in runs.items():
        if version_counts[model] > 1:
            model += f", weights {weights[:8] or 'unknown'}"
        rows += _summarise_run(model, _pair_measurements(run, by, baseline), baseline)
    return rows


def _pair_measurements(
    results: list[Result], by: Breakdown | None, baseline: str
) -> dict[_RowKey, list[_Pair]]:
    latest = {(result.method, _get_case_id(result.case)): result for result in results}
    measurements = {key: _measure_result(result) for key, result in latest.items()}
    structured_ids = {key[1] for key, r in latest.items() if r.report.get("kind", "none") != "none"}
    baseline_suites = {result.case.suite for result in results if result.method == baseline}
    pairs: dict[_RowKey, list[_Pair]] = defaultdict(list)
    for (method, case_id), result in latest.items():
        case = result.case
        is_compared = method != baseline and not result.tracked and case.suite in baseline_suites
        if is_compared and (baseline, case_id) not in latest:
            continue
        baselines = measurements[baseline, case_id] if is_compared else {}
        subset = _get_subset_name(case, by, case_id in structured_ids)
        for metric, measurement in measurements[method, case_id].items():
            key = _RowKey(case.suite, subset, metric, method)
            pairs[key].append(_Pair(measurement, baselines.get(metric)))
    return pairs


def _measure_result(result: Result) -> dict[str, _Measurement]:
    """Return the measurements by metric name, with the checks' outcomes under ""."""
    counts = Counter(result.compute_outcomes())
    measurements = {"": _Measurement(result, counts["right"], counts.total(), counts)}
    return (measurements if counts or not result.metrics else {}) | {
        name: _Measurement(result, *ratio, Counter()) for name, ratio in result.metrics.items()
    }


def _summarise_run(
    model: str, pairs: dict[_RowKey, list[_Pair]], baseline: str
) -> list[SummaryRow]:
    suites = list(dict.fromkeys(key.suite for key in pairs))
    metrics = list(dict.fromkeys(["", *(key.metric for key in pairs)]))
    methods = sorted(dict.fromkeys(key.method for key in pairs), key=lambda name: name != baseline)

    def get_sort_key(key: _RowKey) -> tuple[int, str, int, int]:
        suite, subset, metric, method = key
        return suites.index(suite), subset, metrics.index(metric), methods.index(method)

    rows = [
        _build_row(model, ", ".join(filter(None, key[:3])), [[pairs[key]]])
        for key in sorted(pairs, key=get_sort_key)
    ]
    totals = [row for method in methods for row in _build_total_rows(model, method, pairs)]
    return rows + sorted(totals, key=lambda row: row.suite != MEAN)


def _build_total_rows(
    model: str, method: str, pairs: dict[_RowKey, list[_Pair]]
) -> list[SummaryRow]:
    suite_pairs: dict[str, list[_Pair]] = defaultdict(list)
    for key, row_pairs in pairs.items():
        if (
            key.method == method
            and not key.metric
            and _get_family(row_pairs) not in _UNPOOLED_FAMILIES
        ):
            suite_pairs[key.suite] += row_pairs
    suites = list(suite_pairs.values())
    families = [[s for s in suites if _get_family(s) == family] for family in MEAN_FAMILIES]
    rows = [_build_row(model, MEAN, families)] if all(families) else []
    return rows + ([_build_row(model, POOLED, [suites])] if len(suites) > 1 else [])


def _get_family(pairs: list[_Pair]) -> str:
    return pairs[0].actual.result.case.family


def _get_case_id(case: Case) -> tuple[str, ...]:
    return case.suite, *(message.content for message in case.messages)


def _get_subset_name(case: Case, by: Breakdown | None, has_structure: bool) -> str:
    names = {
        "size": f"{case.size} sub-tasks" if case.size < 4 else "4+ sub-tasks",
        "wording": case.wording or "as given",
        "labels": "labelled" if case.labelled else "unlabelled",
        "found": "structure found" if has_structure else "none found",
    }
    return names[by] if by else ""


def _build_row(model: str, name: str, groups: Sequence[Sequence[list[_Pair]]]) -> SummaryRow:
    """Average `groups` equally. Each is a list of suites, weighted by their denominators."""
    pairs = [pair for group in groups for suite in group for pair in suite]
    results = [pair.actual.result for pair in pairs]
    counts = sum((pair.actual.outcome_counts for pair in pairs), Counter[Outcome]())
    baseline_answers = [pair.baseline.result.answer for pair in pairs if pair.baseline]
    is_paired = len(baseline_answers) == len(pairs)
    score = gain = interval = same = None
    if all(any(pair.actual.denominator for suite in group for pair in suite) for group in groups):

        def compute_mean(*tables: NDArray[np.int64]) -> NDArray[Any]:
            return _compute_mean_percentage(tables, [len(group) for group in groups])

        suites = [suite for group in groups for suite in group]
        tables = [_build_table(suite, subtract_baseline=is_paired) for suite in suites]
        score = float(compute_mean(*(_build_table(s, subtract_baseline=False) for s in suites)))
        gain = float(compute_mean(*tables)) if is_paired else None
        if not is_paired and len(tables) == 1 and _is_binary(tables[0]):
            interval = _compute_wilson_interval(int(tables[0][:, 0].sum()), len(pairs))
        elif len(pairs) > 1:
            interval = compute_bootstrap_interval(tables, compute_mean)
    if is_paired:
        same = 100 * fmean(r.answer == a for r, a in zip(results, baseline_answers, strict=True))
    return SummaryRow(
        model=model,
        split=results[0].case.split,
        suite=name,
        method=results[0].method,
        prompts=len(pairs),
        subtasks=sum(pair.actual.denominator for pair in pairs),
        score=score,
        gain=gain,
        interval=interval,
        wrong=counts["wrong"],
        mixed=counts["mixed"],
        omitted=counts["omitted"],
        cut=100 * fmean(result.cut for result in results),
        same=same,
        tokens=fmean(result.output_tokens for result in results),
        seconds=fmean(result.seconds for result in results),
    )


def _build_table(pairs: list[_Pair], *, subtract_baseline: bool) -> NDArray[np.int64]:
    """Return [prompts, 2] numerators and denominators."""
    offsets = (p.baseline.numerator if subtract_baseline and p.baseline else 0 for p in pairs)
    return np.array(
        [
            (actual.numerator - offset, actual.denominator)
            for (actual, _), offset in zip(pairs, offsets, strict=True)
        ]
    )


def _is_binary(table: NDArray[np.int64]) -> bool:
    """Whether `table` has several prompts, each of which is one success or one failure."""
    return len(table) > 1 and bool((table[:, 1] == 1).all() and (table[:, 0] <= 1).all())


def _compute_wilson_interval(success_count: int, trial_count: int) -> tuple[float, float]:
    """Return the 95% interval in percent. Unlike the bootstrap's, it is not empty at 0%."""
    from scipy.stats import binomtest  # Slow to import.

    low, high = binomtest(success_count, trial_count).proportion_ci(method="wilson")
    return 100 * float(low), 100 * float(high)


def _compute_mean_percentage(
    tables: Sequence[NDArray[np.int64]], group_sizes: Sequence[int]
) -> NDArray[Any]:
    """tables [..., prompts, 2] -> [...] the mean over groups of each group's pooled ratio."""
    suite_sums = (table.sum(-2) for table in tables)
    sums = np.array([np.sum(list(islice(suite_sums, size)), axis=0) for size in group_sizes])
    return np.mean(100 * sums[..., 0] / np.maximum(sums[..., 1], 1), axis=0)
