"""HTML rendering of answers and their reports."""

from collections.abc import Sequence
from html import escape

from ata_integrations.display.reports import (
    TRUNCATION_NOTICE,
    format_report_summary,
    format_subtask_status,
    is_incomplete,
    split_answer,
)
from ata_integrations.protocol.outputs import Answer, Report
from ata_integrations.rendering.html import (
    MUTED_STYLE,
    render_badge,
    render_container,
    render_div,
    render_notes,
    render_segments,
)

_BOLD_STYLE = "font-weight:bold"


def render_result(text: str, report: Report, *, is_truncated: bool) -> str:
    """Render ``text`` with highlighted sub-task answers, followed by the legend."""
    return render_container(
        render_segments(split_answer(text, report)) if text else "",
        render_div(_BOLD_STYLE, TRUNCATION_NOTICE) if is_truncated else "",
        _render_legend(report),
    )


def render_comparison(columns: Sequence[tuple[str, Answer]], report: Report) -> str:
    """Render (caption, answer) ``columns``, which wrap on a narrow page, above the legend."""
    columns_html = "".join(
        render_div(
            "flex:1 1 18em;min-width:0",
            f"<b>{escape(caption)}</b>{render_segments(split_answer(answer.text, answer.report))}",
        )
        for caption, answer in columns
    )
    row = render_div("display:flex;flex-wrap:wrap;gap:0 1em", columns_html)
    return render_container(row, _render_legend(report))


def _render_legend(report: Report) -> str:
    rows = [render_notes([format_report_summary(report)])]
    for leaf_index, subtask in enumerate(report["subtasks"]):
        text = escape(subtask["text"])
        if subtask["status"] == "skipped":
            text = f"<s>{text}</s>"
        style = _BOLD_STYLE if is_incomplete(subtask) else MUTED_STYLE
        status = f'<span style="{style}">{escape(format_subtask_status(subtask))}</span>'
        rows.append(f"<div>{render_badge(leaf_index)}{text} {status}</div>")
    return "".join(rows) + render_notes(report["notes"])
