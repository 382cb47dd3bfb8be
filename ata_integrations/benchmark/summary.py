"""Medians and paired ratios of timings."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from statistics import median

import numpy as np

from ata_integrations.benchmark.results import Timing
from ata_integrations.benchmark.workloads import WORKLOADS, Measure
from ata_integrations.utils.statistics import compute_bootstrap_interval

MIN_PAIRS_FOR_INTERVAL = 3

COST_FUNCTIONS: dict[Measure, Callable[[Timing], float | None]] = {
    "total time": lambda t: None if t.cut else t.seconds,
    "decoding rate": lambda t: (
        (t.seconds - t.first) / (t.tokens - 1) if t.first and t.tokens > 1 else None
    ),
    "throughput": lambda t: t.seconds / t.tokens if t.tokens else None,
    "first token": lambda t: t.first,
    "peak memory": lambda t: t.peak,
}
"""Lower is better. `None` excludes a timing: a truncated answer has no total time."""


@dataclass(frozen=True)
class SummaryRow:
    """One contestant's medians in one workload. Field names are the keys of `--json`."""

    setup: str
    limit: float
    row: str
    measure: Measure
    contestant: str
    n: int
    left_out: int
    failed: int
    tokens: float | None
    first: float | None
    seconds: float | None
    spread: tuple[float, float] | None
    rate: float | None
    """Tokens per second: after the first token if the measure is the decoding rate."""
    limit_share: float | None
    """The decoding rate over the limit for reading the weights and this context's KV."""
    peak: float | None
    process_peak: float | None
    lead: float | None
    """This contestant's cost over the baseline's, on the `pairs` tasks that both completed."""
    interval: tuple[float, float] | None
    pairs: int
    note: str


def summarize_timings(timings: Iterable[Timing]) -> list[SummaryRow]:
    """Return one summary row per setup, workload and contestant."""
    by_setup: dict[str, dict[tuple[str, str], list[Timing]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for timing in {timing.key: timing for timing in timings}.values():
        by_setup[timing.setup][timing.row, timing.contestant].append(timing)
    summary_rows = []
    for groups in by_setup.values():
        limit = max(timing.limit for group in groups.values() for timing in group)
        for workload_name, workload in WORKLOADS.items():
            baseline = groups.get((workload_name, workload.contestants[0]), [])
            for name in workload.contestants:
                for (row, label), group in groups.items():
                    if (row, label.partition(" ")[0]) == (workload_name, name):
                        is_compared = group is not baseline and row != "start"
                        compared_with = baseline if is_compared else []
                        summary_rows.append(_summarize_group(group, compared_with, limit))
    return summary_rows


def _summarize_group(timings: list[Timing], baseline: list[Timing], limit: float) -> SummaryRow:
    measure = timings[0].measure
    get_cost, is_decoding = COST_FUNCTIONS[measure], measure == "decoding rate"
    get_token_seconds = COST_FUNCTIONS["decoding rate" if is_decoding else "throughput"]
    errors = [f"failed: {t.error}" for t in timings if t.error]
    included = [t for t in timings if get_cost(t)]
    baseline_costs = {t.task: get_cost(t) for t in baseline}
    pairs = np.array(
        [(get_cost(t), baseline_costs[t.task]) for t in included if baseline_costs.get(t.task)]
    )
    seconds = [t.seconds for t in included]
    rates = [(1 / cost, t.kv_ratio) for t in included if (cost := get_token_seconds(t))]
    return SummaryRow(
        setup=timings[0].setup,
        limit=limit,
        row=timings[0].row,
        measure=measure,
        contestant=timings[0].contestant,
        n=len(included),
        left_out=len(timings) - len(included) - len(errors),
        failed=len(errors),
        tokens=_compute_median(t.tokens for t in included),
        first=_compute_median(t.first for t in included),
        seconds=_compute_median(seconds),
        spread=(min(seconds), max(seconds)) if included else None,
        rate=_compute_median(rate for rate, _ in rates),
        limit_share=_compute_median(
            rate * (1 + kv_ratio) / limit for rate, kv_ratio in rates if is_decoding
        ),
        peak=_compute_median(t.peak for t in included),
        process_peak=_compute_median(t.process_peak for t in included),
        lead=float(_compute_median_ratio(pairs)) if len(pairs) else None,
        interval=(
            compute_bootstrap_interval([pairs], _compute_median_ratio)
            if len(pairs) >= MIN_PAIRS_FOR_INTERVAL
            else None
        ),
        pairs=len(pairs),
        note=", ".join([*sorted({t.note for t in included} - {""}), *errors[:1]]),
    )


def _compute_median(values: Iterable[float | None]) -> float | None:
    return median(present) if (present := [value for value in values if value]) else None


def _compute_median_ratio(pairs: np.ndarray) -> np.ndarray:
    """pairs [..., pair_count, 2] -> [...], the ratio of the two columns' medians."""
    medians = np.median(pairs, axis=-2)
    return medians[..., 0] / medians[..., 1]
