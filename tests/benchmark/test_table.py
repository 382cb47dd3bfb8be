import pytest

from ata_integrations.benchmark.summary import summarize_timings
from ata_integrations.benchmark.table import format_markdown
from tests.benchmark.examples import create_timing


@pytest.mark.parametrize(("kv_ratio", "share"), [(0, "75%"), (0.2, "90%")])
def test_table_shows_tokens_rate_and_share_of_the_limit(kv_ratio, share):
    fields = {"tokens": 151, "kv_ratio": kv_ratio, "process_peak": 2 * 10**9}
    timing = create_timing("ChatATA", 0, 11, "plain", "decoding rate", **fields)
    lines = format_markdown(summarize_timings([timing])).splitlines()[2:]
    header, _, row = ([cell.strip() for cell in line.split("|")] for line in lines)
    cells = dict(zip(header, row, strict=True))
    assert (cells["Tokens"], cells["Tokens/s"], cells["Of limit"]) == ("151", "15.0", share)
    assert cells["Since start GB"] == "2.00"
