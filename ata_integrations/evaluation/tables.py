"""Rendering of summary rows as terminal or Markdown tables."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ata_integrations.evaluation.summary import SummaryRow
from ata_integrations.utils.terminal import escape_control_characters

_HEADER = (
    "Suite",
    "Method",
    "Prompts",
    "n",
    "Right %",
    "Gain",
    "95% interval",
    "Wrong",
    "Mixed",
    "Omitted",
    "Truncated %",
    "Same %",
    "Tokens",
    "Seconds",
)
_TRUNCATION_WARNING_PERCENT = 5


def markdown(rows: Sequence[SummaryRow]) -> str:
    """Return one Markdown table per model and split."""
    blocks = []
    for title, table in _format_tables(rows):
        escaped = ([cell.replace("|", r"\|") for cell in cells] for cells in table)
        alignments = ["---"] * 2 + ["--:"] * (len(_HEADER) - 2)
        body = "\n".join(f"| {' | '.join(cells)} |" for cells in (_HEADER, alignments, *escaped))
        blocks.append(f"{title}\n\n{body}")
    return "\n\n".join(blocks)


def print_tables(rows: Sequence[SummaryRow]) -> None:
    """Print one table per model and split, at full width so that no cell is truncated."""
    console = Console(width=1000)
    for title, cell_rows in _format_tables(rows):
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for index, name in enumerate(_HEADER):
            table.add_column(name, justify="left" if index < 2 else "right")
        for cells in cell_rows:
            table.add_row(*map(Text, cells))
        console.print(Text(title, style="bold"), table, "")
    if any(row.cut >= _TRUNCATION_WARNING_PERCENT for row in rows):
        console.print(
            f"In some rows the token limit truncated {_TRUNCATION_WARNING_PERCENT}% of replies or "
            "more. Unless the model is looping, raise --budget."
        )


def escape_name(name: str) -> str:
    """Make a suite, method or model name printable on one line."""
    return escape_control_characters(name).replace("\n", r"\n").replace("\t", r"\t")


def format_title(row: SummaryRow) -> str:
    """Return the title of the table or plot panel that holds `row`."""
    return escape_name(f"{row.model}, {row.split} split")


def _format_tables(rows: Sequence[SummaryRow]) -> Iterator[tuple[str, list[list[str]]]]:
    for title, table_rows in groupby(rows, format_title):
        cell_rows = [
            ["" if index else escape_name(suite), *_format_cells(row)]
            for suite, suite_rows in groupby(table_rows, lambda row: row.suite)
            for index, row in enumerate(suite_rows)
        ]
        yield title, cell_rows


def _format_cells(row: SummaryRow) -> list[str]:
    interval_format = ".1f" if row.gain is None else "+.1f"
    return [
        escape_name(row.method),
        str(row.prompts),
        str(row.subtasks),
        _format_number(row.score, ".1f"),
        _format_number(row.gain, "+.1f"),
        " to ".join(format(bound, interval_format) for bound in row.interval or ()),
        *map(str, (row.wrong, row.mixed, row.omitted)),
        _format_number(row.cut, ".0f"),
        _format_number(row.same, ".0f"),
        _format_number(row.tokens, ".0f"),
        _format_number(row.seconds, ".2f"),
    ]


def _format_number(value: float | None, format_spec: str) -> str:
    return "" if value is None else format(value, format_spec)
