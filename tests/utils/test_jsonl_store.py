import pytest
from pydantic import BaseModel

from ata_integrations.errors import DataError
from ata_integrations.utils.jsonl_store import JsonlStore


class Row(BaseModel):
    value: int


@pytest.fixture
def store(tmp_path):
    return JsonlStore(tmp_path / "rows.jsonl", [Row], "a row")


def read_values(store):
    return [row.value for row in store.read_rows()]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b'{"value":1}\n' + b"\0" * 4096, [1]),
        (b'{"value":1}' + b"\0" * 9, [1]),
        (b'{"value":1}\n{"val\0\0\0', [1]),
        (b'{"value":1}\n\0\0\0{"value":2}\n', [1, 2]),
        (b'{"va\0\0\0e":1}\n{"value":2}\n', [2]),
        (b'{"value":1}\n{"value":2', [1]),
        (b"\0" * 100, []),
    ],
    ids=lambda value: str(value)[:40],
)
def test_crash_damage_keeps_complete_rows_and_allows_appending(store, caplog, content, expected):
    store.path.write_bytes(content)
    assert read_values(store) == expected
    assert "skipped incomplete data" in caplog.text
    store.append_rows(Row(value=7), Row(value=8))
    assert read_values(store) == [*expected, 7, 8]


@pytest.mark.parametrize(
    "content",
    [b"notes", b'{"prompt": "x"}', b'{"value":"x"}', b"\0\1\2", '{"value":1}'.encode("utf-16-le")],
)
def test_unrelated_file_is_rejected(store, content):
    store.path.write_bytes(content)
    with pytest.raises(DataError, match="line 1, is not a row"):
        store.read_rows()


def test_missing_file_has_no_rows(store):
    assert store.read_rows() == []
