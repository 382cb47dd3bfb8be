"""The summary as Markdown."""

from collections.abc import Sequence
from itertools import groupby

from ata_integrations.benchmark.summary import SummaryRow
from ata_integrations.benchmark.workloads import WORKLOADS


def format_markdown(summary_rows: Sequence[SummaryRow]) -> str:
    """Return one table per setup, padded for a terminal and without empty columns."""
    blocks = []
    for (setup, limit), setup_rows in groupby(summary_rows, lambda row: (row.setup, row.limit)):
        records = [
            {"Work": "" if index else f"{WORKLOADS[name].title}: {measure}"} | _format_cells(row)
            for (name, measure), rows in groupby(setup_rows, lambda row: (row.row, row.measure))
            for index, row in enumerate(rows)
        ]
        columns = [[header, *(record[header] for record in records)] for header in records[0]]
        padded = [[cell.ljust(max(map(len, c))) for cell in c] for c in columns if any(c[1:])]
        lines = [f"| {' | '.join(cells)} |" for cells in zip(*padded, strict=True)]
        lines.insert(1, "".join(char if char == "|" else "-" for char in lines[0]))
        blocks += [f"{setup}. Bandwidth limit: {limit:.1f} tokens/s.", "\n".join(lines)]
    return "\n\n".join(blocks)


def _format_cells(row: SummaryRow) -> dict[str, str]:
    lead = f"{row.lead:.2f}x{_format_range(row.interval)}, n={row.pairs}" if row.lead else ""
    return {
        "Contestant": row.contestant,
        "n": str(row.n),
        "Left out": str(row.left_out or ""),
        "Failed": str(row.failed or ""),
        "Tokens": _format_number(row.tokens, ".0f"),
        "First token, s": _format_number(row.first, ".3f"),
        "Total, s (range)": _format_number(row.seconds, ".2f") + _format_range(row.spread),
        "Tokens/s": _format_number(row.rate, ".1f"),
        "Of limit": _format_number(row.limit_share, ".0%"),
        "Peak GB": _format_number(row.peak, ".2f", 1e9),
        "Since start GB": _format_number(row.process_peak, ".2f", 1e9),
        "Lead (95% interval)": lead,
        "Note": row.note.replace("|", "\\|"),
    }


def _format_number(value: float | None, format_spec: str, unit: float = 1) -> str:
    return "" if value is None else format(value / unit, format_spec)


def _format_range(bounds: tuple[float, float] | None) -> str:
    return f" ({bounds[0]:.2f} to {bounds[1]:.2f})" if bounds else ""
