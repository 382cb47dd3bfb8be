"""The `tune` and `test` rows of the public datasets. The tagger is trained on no `test` row."""

import hashlib
import re
import zlib
from collections.abc import Callable
from pathlib import Path

from ata_integrations.errors import DataError
from ata_integrations.evaluation.cases import Split
from ata_integrations.utils.row_reader import Row, read_dataset_rows

_FIRST_TEST_INDICES = {"xquad": 60, "multihop": 70, "gsm8k_steps": 200, "ifeval": 200}
"""For files that are split by position. A short file is split in the middle."""
_IS_TEST_ROW: dict[str, Callable[[Row], bool]] = {
    "svamp": lambda row: _has_test_checksum(get_variant_key(row["body"])),
    "mt_bench": lambda row: _has_test_checksum(row["turns"][0]),
    "bfcl": lambda row: _has_test_checksum(str(row["id"])),
    "tool_steps": lambda row: _has_test_checksum(row["id"]),
    "workbench": lambda row: compute_sha256(row["template"]) >= "a",
}


def read_split(data: Path, name: str, split: Split) -> list[Row]:
    """Return the rows of the dataset `name` that belong to `split`."""
    is_test = split == "test"
    if name == "gsm8k":
        rows = _read_gsm8k_test_rows(data) if is_test else read_dataset_rows(data, "gsm8k_train")
    elif name in _IS_TEST_ROW:
        rows = [row for row in read_dataset_rows(data, name) if _IS_TEST_ROW[name](row) == is_test]
    else:
        rows = read_dataset_rows(data, name)
        index = min(_FIRST_TEST_INDICES[re.sub(r"^xquad_.*", "xquad", name)], len(rows) // 2)
        rows = rows[index:] if is_test else rows[:index]
    if not rows:
        raise DataError(f"{name} in {data} has too few rows: none is in the {split} split.")
    return rows


def get_variant_key(problem: str) -> str:
    """Return a key that the SVAMP variants of one problem share."""
    return " ".join(re.findall(r"[a-z]+", problem.lower())[:3])


def compute_sha256(text: str) -> str:
    """Return the hexadecimal SHA-256 digest of `text`."""
    return hashlib.sha256(text.encode()).hexdigest()


def _has_test_checksum(key: str) -> bool:
    return zlib.crc32(key.encode()) % 3 != 0


def _read_gsm8k_test_rows(data: Path) -> list[Row]:
    """Return GSM8K's test rows, without the problems that `gsm8k_steps` repeats."""
    has_steps = (data / "gsm8k_steps.jsonl").exists()
    repeated = (
        {row["question"] for row in read_dataset_rows(data, "gsm8k_steps")} if has_steps else set()
    )
    return [row for row in read_dataset_rows(data, "gsm8k_test") if row["question"] not in repeated]
