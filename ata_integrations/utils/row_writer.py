"""Formatting of rows as JSON Lines, or as CSV whose text a spreadsheet does not evaluate."""

import csv
import io
import json
import re
from collections.abc import Iterable, Sequence

from ata_integrations.utils.row_reader import Row
from ata_integrations.utils.terminal import escape_control_characters

_FORMULA_START = re.compile(r"\s*[-+=@－＋＝＠]")
_SIGNED_NUMBER = re.compile(r"[-+]\d[\d.,]*(?:[eE][-+]?\d+)?%?")


def format_value(value: object) -> str:
    """Return a string unchanged, `None` as empty text, and any other value as JSON."""
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False)


def format_json_lines(rows: Iterable[Row]) -> str:
    """Return one line per row, which parses to the same row."""
    return escape_control_characters("".join(f"{format_value(row)}\n" for row in rows))


def format_csv(rows: Sequence[Row], delimiter: str) -> str:
    """Return a header and `rows`, after the byte order mark by which Excel detects UTF-8."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    writer = csv.writer(output := io.StringIO(), delimiter=delimiter, quoting=csv.QUOTE_ALL)
    writer.writerow(map(_format_cell, names))
    writer.writerows([_format_cell(row.get(name)) for name in names] for row in rows)
    return f"\ufeff{output.getvalue()}"


def _format_cell(value: object) -> str:
    text = escape_control_characters(format_value(value))
    is_formula = _FORMULA_START.match(text) and not _SIGNED_NUMBER.fullmatch(text)
    return f"'{text}" if is_formula else text
