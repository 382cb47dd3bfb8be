"""The results file."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest

from ata_integrations.errors import DataError
from ata_integrations.evaluation import load_results, summarise
from ata_integrations.evaluation.results import ResultStore
from tests.evaluation.examples import make_result

FIXTURES = Path(__file__).parent / "fixtures"
"""`results_v1.jsonl` and its summary, as written by release 0.1.0."""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new" / "results.jsonl"


def test_last_row_wins_and_tombstone_removes_result(path):
    store = ResultStore(path)
    for answer, key in [("old", "a"), ("歌\u2028\n", "b"), ("new", "a"), ("gone", "c")]:
        store.add_result(make_result(answer, key=key))
    store.invalidate_results(["c"])
    assert load_results(path) == [make_result("歌\u2028\n", key="b"), make_result("new", key="a")]
    assert {json.loads(line)["format"] for line in path.read_bytes().splitlines()} == {2}


def test_row_truncated_at_any_byte_is_skipped_with_warning(path, caplog, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)
    first, truncated, later = (
        make_result(key="a"),
        make_result("歌德", key="b"),
        make_result(key="c"),
    )
    ResultStore(path).add_result(first)
    stored, line = path.read_bytes(), truncated.model_dump_json().encode()
    for size in range(1, len(line)):
        path.write_bytes(stored + line[:size])
        ResultStore(path).add_result(later)
        caplog.clear()
        assert load_results(path) == [first, later]
        assert "results.jsonl, line 2" in caplog.text


@pytest.mark.parametrize(
    "line",
    [
        "prompt,answer",
        '{"prompt": "Hi", "answer": 1}',
        make_result().model_dump_json().replace('"format":2', '"format":3'),
        "[" * 100_000,
    ],
    ids=["table", "prompts", "newer", "deep"],
)
def test_unrelated_file_is_rejected(tmp_path, line):
    (path := tmp_path / "notes.txt").write_text(line)
    with pytest.raises(DataError, match=r"notes\.txt, line 1, is not a result"):
        ResultStore(path)


def test_missing_or_unwritable_file_raises_data_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(DataError, match="no file"):
        load_results(tmp_path / "missing")
    with pytest.raises(DataError, match="Cannot write"):
        ResultStore(tmp_path / "file" / "results.jsonl").check_writable()


@pytest.mark.parametrize("partial_row", [b"", b'{"format":2,"key":"c'])
def test_trailing_nul_bytes_keep_complete_rows_and_allow_appending(path, partial_row):
    first, second, later = (make_result(key=key) for key in "abc")
    for result in (first, second):
        ResultStore(path).add_result(result)
    path.write_bytes(path.read_bytes() + partial_row + bytes(4096))
    assert load_results(path) == [first, second]
    ResultStore(path).add_result(later)
    assert load_results(path) == [first, second, later]


def is_contained(stored, loaded):
    """Whether `loaded` equals `stored`, except for additional keys at any depth."""
    if isinstance(stored, dict):
        return all(key in loaded and is_contained(stored[key], loaded[key]) for key in stored)
    if isinstance(stored, list):
        return len(stored) == len(loaded) and all(map(is_contained, stored, loaded, strict=True))
    return stored == loaded


def test_format_1_file_loads_every_field_and_accepts_new_rows(tmp_path):
    path = Path(shutil.copy(FIXTURES / "results_v1.jsonl", tmp_path))
    rows = [json.loads(line) for line in path.read_bytes().splitlines()]
    assert {row["format"] for row in rows} == {1} and any("forget" in row for row in rows)
    expected = {row["key"]: row | {"format": 2} for row in rows if "key" in row}
    results = load_results(path)
    assert len(results) == len(expected) == 8
    for result in results:
        assert is_contained(expected[result.key], result.model_dump(mode="json"))
    ResultStore(path).add_result(make_result())
    assert load_results(path) == [*results, make_result()]


def test_format_1_file_gives_the_original_summary():
    rows = summarise(load_results(FIXTURES / "results_v1.jsonl"))
    expected_rows = json.loads((FIXTURES / "summary_v1.json").read_text())
    for row, expected in zip(map(asdict, rows), expected_rows, strict=True):
        assert row.pop("interval") == pytest.approx(expected.pop("interval"))
        assert row == pytest.approx(expected)
