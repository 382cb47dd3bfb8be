"""An append-only JSON Lines file of pydantic rows that survives a crash."""

import hashlib
import json
import logging
import os
import re
import threading
from collections.abc import Sequence
from functools import reduce
from operator import or_
from pathlib import Path

from pydantic import BaseModel, TypeAdapter, ValidationError

from ata_integrations.errors import DataError

logger = logging.getLogger(__name__)


def compute_key(value: object) -> str:
    """Return a digest of the JSON-serializable `value`, to identify a stored row."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:24]


class JsonlStore[Row: BaseModel]:
    """One row per line, synced to disk before `append_rows` returns.

    Each row is an instance of one of `row_types`, which share their first field.
    `row_description` names a row in error messages, as in "a result of `ata eval`".
    """

    def __init__(self, path: Path, row_types: Sequence[type[Row]], row_description: str) -> None:
        self.path = path
        self._adapter = TypeAdapter[Row](reduce(or_, row_types))
        self._row_prefix = f'{{"{next(iter(row_types[0].model_fields))}":'.encode()
        self._row_description = row_description
        self._lock = threading.Lock()

    def read_rows(self) -> list[Row]:
        """Return every complete row in file order; a missing file has none.

        A crash can leave a truncated row, or NUL bytes in place of unwritten data. Both are
        skipped with a warning. Any other content raises `DataError`, so that a caller never
        appends to an unrelated file.
        """
        rows: list[Row] = []
        damaged_line_numbers: set[int] = set()
        row_tail_line_numbers: list[int] = []
        for line_number, line in enumerate(self._read_lines(), 1):
            if b"\0" in line:
                damaged_line_numbers.add(line_number)
            for index, fragment in enumerate(re.split(rb"\0+", line)):
                if not fragment:
                    continue
                try:
                    rows.append(self._adapter.validate_python(json.loads(fragment)))
                except (ValueError, RecursionError) as error:
                    if self._has_row_prefix(fragment) and not isinstance(error, ValidationError):
                        damaged_line_numbers.add(line_number)
                    elif index > 0 and not self._has_row_prefix(fragment):
                        row_tail_line_numbers.append(line_number)
                    else:
                        raise self._create_row_error(line_number) from error
        if row_tail_line_numbers and not rows:  # A binary or UTF-16 file.
            raise self._create_row_error(row_tail_line_numbers[0])
        for line_number in sorted(damaged_line_numbers):
            logger.warning("%s, line %d: skipped incomplete data.", self.path, line_number)
        return rows

    def append_rows(self, *rows: Row) -> None:
        """Append `rows`, creating the file if needed. With no rows, only check for write access."""
        data = "".join(f"{row.model_dump_json()}\n" for row in rows).encode()
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self._lock, self.path.open("a+b") as file:
                file.seek(max(file.tell() - 1, 0))
                is_unterminated = file.read(1) not in (b"", b"\n")
                file.write(b"\n" + data if is_unterminated else data)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise DataError(f"Cannot write to {self.path}: {error.strerror}.") from error

    def _read_lines(self) -> list[bytes]:
        try:
            return self.path.read_bytes().splitlines() if self.path.exists() else []
        except OSError as error:
            raise DataError(f"Cannot read {self.path}: {error.strerror}.") from error

    def _has_row_prefix(self, fragment: bytes) -> bool:
        return self._row_prefix.startswith(fragment[: len(self._row_prefix)])

    def _create_row_error(self, line_number: int) -> DataError:
        return DataError(
            f"{self.path}, line {line_number}, is not {self._row_description}. "
            "Choose another results file."
        )
