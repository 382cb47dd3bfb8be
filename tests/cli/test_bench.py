import json
import re

import pytest
from typer.testing import CliRunner

from ata_integrations.benchmark.results import open_timing_store
from ata_integrations.benchmark.workloads import CONTESTANTS, WORKLOADS
from ata_integrations.cli import app
from ata_integrations.cli.bench import CONTESTANTS_HELP, ROWS_HELP
from ata_integrations.errors import DataError
from tests.benchmark.examples import create_timing

TIMING_FROM_0_1_0 = (
    '{"seconds":3.0,"first":1.0,"tokens":100,"cut":false,"peak":null,"note":"","setup":"m",'
    '"limit":20.0,"row":"four","measure":"total time","task":"0","contestant":"ChatATA"}\n'
)


def test_show_summarizes_old_and_new_timings(tmp_path):
    (path := tmp_path / "t.jsonl").write_text(TIMING_FROM_0_1_0)
    open_timing_store(path).append_rows(create_timing("ATA", 0, 6))
    result = CliRunner().invoke(app, ["bench", "--show", str(path), "--json"])
    assert [row["lead"] for row in json.loads(result.stdout)] == [None, 2]


def test_show_rejects_a_missing_file(tmp_path):
    with pytest.raises(DataError, match="Cannot read"):
        CliRunner().invoke(app, ["bench", "--show", str(tmp_path / "x")], catch_exceptions=False)


def test_help_lists_every_row_and_contestant():
    assert re.findall(r"[\w-]+", ROWS_HELP)[1:] == list(WORKLOADS)
    assert set(CONTESTANTS) <= set(re.findall(r"[\w-]+(?:\.cpp)?", CONTESTANTS_HELP))
