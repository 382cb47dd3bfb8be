"""Terminal rendering of structures and answers. Every color is paired with a sub-task number."""

import io
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from textwrap import indent

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text
from rich.tree import Tree

from ata_integrations.display.reports import (
    TRUNCATION_NOTICE,
    format_report_summary,
    format_subtask_status,
    is_incomplete,
    split_answer,
)
from ata_integrations.protocol.outputs import Answer, Report
from ata_integrations.rendering.segments import (
    Segment,
    format_condition_labels,
    format_constraint_lines,
    format_group_label,
    get_subtask_color,
    split_prompt,
)
from ata_integrations.structure import Node, Structure, SubTask
from ata_integrations.utils.terminal import escape_control_characters


def print_structure(structure: Structure, console: Console | None = None) -> None:
    """Print the prompt with highlighted sub-tasks, followed by the tree and the notes."""
    console = console or Console()
    if structure.kind == "none":
        console.print(Text.assemble(("none", "bold"), ": a single task"))
    else:
        console.print(_render_segments(split_prompt(structure)), end="\n\n", soft_wrap=True)
        console.print(_render_node(structure.root, "", count()))
    for line in format_constraint_lines(structure):
        console.print(render_text(line))
    for note in structure.notes:
        console.print(_render_note(note))


def render_text(text: str, style: str = "") -> Text:
    """Render untrusted ``text`` literally: no markup, and control characters are escaped."""
    return Text(escape_control_characters(text), style)


def render_result(text: str, report: Report, *, is_truncated: bool) -> Text:
    """Render ``text`` with highlighted sub-task answers, followed by the legend."""
    notices = [Text(TRUNCATION_NOTICE, "bold")] if is_truncated else []
    answer = _render_segments(split_answer(text, report))
    return Text("\n\n").join([answer, *notices, render_legend(report)])


def render_comparison(columns: Sequence[tuple[str, Answer]], report: Report) -> RenderableType:
    """Render (caption, answer) ``columns`` as a table above the legend."""
    table = Table(box=box.ROUNDED, expand=True)
    for caption, _ in columns:
        table.add_column(Text(caption), ratio=1, overflow="fold")
    cells = (split_answer(answer.text, answer.report) for _, answer in columns)
    table.add_row(*map(_render_segments, cells))
    return Group(table, render_legend(report))


def render_legend(report: Report, *, include_answers: bool = False) -> Text:
    """Render each sub-task of ``report`` with its status, followed by the notes."""
    lines = [Text(format_report_summary(report), "dim")]
    for leaf_index, subtask in enumerate(report["subtasks"]):
        text = render_text(subtask["text"], "strike" if subtask["status"] == "skipped" else "")
        status_style = "bold" if is_incomplete(subtask) else "dim"
        status = render_text(format_subtask_status(subtask), status_style)
        lines.append(Text.assemble(_render_badge(leaf_index), text, " ", status))
        if include_answers and subtask["answer"]:
            answer = indent(escape_control_characters(subtask["answer"]), "    ")
            lines.append(Text(answer, get_subtask_color(leaf_index)))
    lines += map(_render_note, report["notes"])
    return Text("\n").join(lines)


def render_plain_text(renderable: RenderableType) -> str:
    """Return the terminal output of ``renderable`` without ANSI styles."""
    output = io.StringIO()
    console = Console(file=output, color_system=None, force_jupyter=False, width=100)
    console.print(renderable, soft_wrap=isinstance(renderable, Text))
    return output.getvalue().rstrip()


def _render_note(note: str) -> Text:
    return render_text(f"Note: {note}", "dim")


def _render_badge(leaf_index: int) -> Text:
    return Text.assemble((f"[{leaf_index + 1}]", f"bold {get_subtask_color(leaf_index)}"), " ")


def _render_segment(segment: Segment) -> Text:
    if segment.leaf_index is None:
        return render_text(segment.text, "italic underline" if segment.is_condition else "")
    badge = "" if segment.has_number_label else _render_badge(segment.leaf_index)
    return Text.assemble(badge, render_text(segment.text, get_subtask_color(segment.leaf_index)))


def _render_segments(segments: Iterable[Segment]) -> Text:
    return Text.assemble(*map(_render_segment, segments))


def _render_node(node: Node, condition_label: str, leaf_indices: Iterator[int]) -> Tree:
    label = Text.assemble(render_text(f"{condition_label}: " if condition_label else "", "italic"))
    if isinstance(node, SubTask):
        label.append(_render_segment(Segment(node.text, next(leaf_indices))))
        if dependencies := ", ".join(f"[{index + 1}]" for index in node.depends_on):
            label.append(f"  needs {dependencies}", "dim")
        return Tree(label)
    tree = Tree(label.append(format_group_label(node), "bold"))
    for child, child_label in zip(node.children, format_condition_labels(node), strict=True):
        tree.children.append(_render_node(child, child_label, leaf_indices))
    return tree
