"""Readers of JSON and CSV rows, whose errors name the file and line."""

import csv
import io
import json
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from ata_integrations.errors import DataError
from ata_integrations.utils.files import read_text

type Row = dict[str, Any]
MAX_FILE_MEGABYTES = 128
_MAX_HEADER_LINE_NUMBER = 20
_DELIMITERS = "\0,;\t|"
"""NUL never occurs in the text, so the lines of a one-column file are not split."""
_CSV_SUFFIXES = (".csv", ".tsv", ".txt")
_WORKBOOK_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers")

logger = logging.getLogger(__name__)


class Table(NamedTuple):
    """The location and value of each row of a file."""

    rows: list[tuple[str, Row]]
    delimiter: str | None = None
    """`None` for JSON."""


class _Header(NamedTuple):
    line_index: int
    line_count: int
    delimiter: str
    names: list[str]


def normalize_column_name(name: str) -> str:
    """Remove case and separators, so that `Answer 1`, `answer_1` and `answer.1` are equal."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold()) or name.strip()


def read_table(path: Path, is_header: Callable[[set[str]], bool], header_example: str) -> Table:
    """Read a user's CSV, JSON or JSON Lines file, according to its suffix.

    A CSV file's header is the first line whose normalized names satisfy `is_header`.
    """
    if path.suffix.lower() in _WORKBOOK_SUFFIXES:
        raise DataError(f"{path} is a workbook. Export its sheet as CSV in UTF-8.")
    if path.suffix.lower() not in _CSV_SUFFIXES:
        return Table(read_json_rows(path))
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FILE_MEGABYTES * 2**20))
    lines = io.StringIO(read_text(path, MAX_FILE_MEGABYTES)).readlines()
    if not (header := _find_header(path, lines, is_header)):
        first_line = next(filter(None, map(str.strip, lines)), "")
        raise DataError(
            f"{path} needs a header line such as {header_example!r}; "
            f"its first line is {first_line[:200]!r}."
        )
    return Table(_read_csv_rows(path, lines, header), header.delimiter)


def read_dataset_rows(data_directory: Path, name: str) -> list[Row]:
    """Return the rows of `name.jsonl` in `data_directory`."""
    return [row for _, row in read_json_rows(data_directory / f"{name}.jsonl")]


def read_json_rows(path: Path) -> list[tuple[str, Row]]:
    """Return the location and value of each object in a JSON Lines file or JSON array."""
    text = read_text(path, MAX_FILE_MEGABYTES)
    if text.lstrip().startswith("["):
        items = enumerate(parse_json(text, str(path)), 1)
        rows = [(f"{path}, item {number}", row) for number, row in items]
    else:
        lines = ((f"{path}, line {n}", line) for n, line in enumerate(text.split("\n"), 1))
        rows = [(location, parse_json(line, location)) for location, line in lines if line.strip()]
    for location, row in rows:
        if not isinstance(row, dict):
            raise DataError(f"{location} is not a JSON object.")
    return rows


def _find_header(
    path: Path, lines: list[str], is_header: Callable[[set[str]], bool]
) -> _Header | None:
    headers = [
        header
        for header in _iter_header_candidates(lines)
        if is_header(set(map(normalize_column_name, header.names)))
    ]
    if not headers:
        return None
    header = headers[0]
    if len(header.names) == 1 and (other := next((h for h in headers if h.names[1:]), None)):
        raise DataError(
            f"{path}: line {header.line_index + 1} or line {other.line_index + 1} may be the "
            "header. Remove the title, or quote the cell of a one-column file."
        )
    name_counts = Counter(name.lower() for name in header.names if name)
    if duplicates := [name for name, count in name_counts.items() if count > 1]:
        raise DataError(f"{path} has two columns named {duplicates[0]!r}. Number them.")
    if any(line.strip() and not line.startswith("sep=") for line in lines[: header.line_index]):
        logger.warning("%s: skipped the text above the header.", path)
    return header


def _iter_header_candidates(lines: list[str]) -> Iterator[_Header]:
    """Parse each of the first lines with each delimiter, most columns first."""
    for line_index in range(min(len(lines), _MAX_HEADER_LINE_NUMBER)):
        headers = []
        for delimiter in _DELIMITERS:
            reader = _create_reader(lines, line_index, delimiter, is_strict=False)
            with suppress(csv.Error):
                names = [name.strip() for name in next(reader)]
                headers.append(_Header(line_index, reader.line_num, delimiter, names))
        yield from sorted(headers, key=lambda header: -len(header.names))


def _create_reader(lines: list[str], start: int, delimiter: str, *, is_strict: bool) -> Any:
    remaining_lines = islice(lines, start, None)
    return csv.reader(remaining_lines, delimiter=delimiter, skipinitialspace=True, strict=is_strict)


def _read_csv_rows(path: Path, lines: list[str], header: _Header) -> list[tuple[str, Row]]:
    """Skip blank rows, repeated headers, and columns that have neither a name nor a value."""
    start, names = header.line_index + header.line_count, header.names
    reader = _create_reader(lines, start, header.delimiter, is_strict=True)
    repeated_header = [name.lower() for name in names] if len(names) > 1 else None
    records: list[tuple[str, list[str]]] = []
    location = f"{path}, line {start + 1}"
    try:
        for cells in reader:
            if any(map(str.strip, cells[len(names) :])):
                raise DataError(
                    f"{location} has more cells than the header. "
                    f"Quote text that contains {header.delimiter!r}."
                )
            if any(map(str.strip, cells)) and [c.strip().lower() for c in cells] != repeated_header:
                records.append((location, cells + [""] * (len(names) - len(cells))))
            location = f"{path}, line {start + reader.line_num + 1}"
    except csv.Error as error:
        raise DataError(f"{location}, is not valid CSV: {error}.") from error
    indices: dict[str, int] = {}
    for index, name in enumerate(names):
        if name or any(cells[index].strip() for _, cells in records):
            indices[name or (f"(column {index + 1})" if "" in indices else "")] = index
    return [(location, {n: cells[i] for n, i in indices.items()}) for location, cells in records]


def parse_json(text: str, location: str) -> Any:
    """Parse `text`, rejecting duplicate keys. Error messages start with `location`."""

    def build_object(pairs: list[tuple[str, Any]]) -> Row:
        row: Row = {}
        for key, value in pairs:
            if key in row:
                raise DataError(f"{location} has the key {key!r} twice.")
            row[key] = value
        return row

    try:
        # pandas writes NaN for an empty cell.
        value = json.loads(text, object_pairs_hook=build_object, parse_constant=lambda _: None)
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise DataError(f"{location} is not valid Unicode: it has a lone surrogate.") from None
    except (ValueError, RecursionError) as error:
        raise DataError(f"{location} is not valid JSON: {error}.") from error
    return value
