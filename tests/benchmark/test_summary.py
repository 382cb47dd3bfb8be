import pytest

from ata_integrations.benchmark.summary import summarize_timings
from ata_integrations.benchmark.table import format_markdown
from tests.benchmark.examples import create_timing


def test_truncated_answer_is_excluded_with_its_pair():
    baseline = [create_timing("ChatATA", *pair) for pair in enumerate([2, 4, 6, 1])]
    peer = [create_timing("generate", *pair) for pair in enumerate([6, 8, 24])]
    truncated = create_timing("generate", 3, 99, cut=True)
    first, second = summarize_timings([*peer, truncated, *baseline])
    assert (first.contestant, first.seconds, first.lead) == ("ChatATA", 3, None)
    assert (second.n, second.left_out, second.pairs, second.spread) == (3, 1, 3, (6, 24))
    assert (second.lead, second.interval) == (2, (2, 4))


@pytest.mark.parametrize(
    ("row", "measure", "lead"),
    [
        ("plain", "decoding rate", (9 / 50) / (4 / 100)),
        ("mixed", "throughput", (12 / 51) / (5 / 101)),
        ("agent", "first token", 3),
        ("long", "peak memory", 0.5),
    ],
)
def test_each_workload_compares_its_measure(row, measure, lead):
    baseline = create_timing("ChatATA", 0, 5, row, measure, tokens=101, peak=8, cut=True)
    peer = create_timing("generate", 0, 12, row, measure, tokens=51, first=3, peak=4, cut=True)
    summary_row = summarize_timings([baseline, peer])[1]
    assert (summary_row.lead, summary_row.interval) == (pytest.approx(lead), None)


def test_different_setups_and_tasks_are_not_compared():
    others = [create_timing("generate", 0, 9, setup="n"), create_timing("ATA", 1, 9)]
    summary_rows = summarize_timings([create_timing("ChatATA", 0, 3), *others])
    assert [row.lead for row in summary_rows] == [None] * 3
    assert format_markdown(summary_rows).count("Bandwidth limit: 20.0") == 2


def test_contestant_with_only_truncated_answers_has_no_figures():
    timings = [create_timing("ChatATA", 0, 3), create_timing("generate", 0, 9, cut=True)]
    summary_rows = summarize_timings(timings)
    assert (summary_rows[1].n, summary_rows[1].seconds, summary_rows[1].lead) == (0, None, None)
    assert "generate" in format_markdown(summary_rows)


def test_failure_is_reported_until_a_retry_replaces_it():
    failed = create_timing("generate", 0, 0, error="out of memory")
    [row] = summarize_timings([failed])
    assert (row.n, row.left_out, row.failed, row.note) == (0, 0, 1, "failed: out of memory")
    [row] = summarize_timings([failed, create_timing("generate", 0, 9)])
    assert (row.n, row.failed, row.note) == (1, 0, "")


def test_each_server_has_its_own_row():
    timings = [create_timing("url a at x", 0, 6), create_timing("url b at x", 0, 9)]
    summary_rows = summarize_timings([create_timing("ChatATA", 0, 3), *timings])
    assert [row.lead for row in summary_rows] == [None, 2, 3]
