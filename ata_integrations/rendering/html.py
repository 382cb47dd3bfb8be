"""HTML rendering of a structure, and the elements that the HTML of an answer reuses.

Text inherits the page color and backgrounds are translucent, so the same markup works in light
and dark themes. Styles are inline because notebook viewers strip style sheets. Every color is
paired with a sub-task number.
"""

from collections.abc import Iterable, Iterator
from html import escape
from itertools import count
from typing import TYPE_CHECKING, cast

from ata_integrations.rendering.segments import (
    Segment,
    format_condition_labels,
    format_constraint_lines,
    format_group_label,
    get_subtask_color,
    split_prompt,
)

if TYPE_CHECKING:
    from ata_integrations.structure.tree import Node, Structure, SubTask

MUTED_STYLE = "opacity:.8;font-size:.9em"
_TEXT_BOX_STYLE = (
    "border:1px solid #8886;border-radius:6px;padding:.6em .8em;margin:.4em 0;"
    "white-space:pre-wrap;overflow-wrap:anywhere"
)
_SUBTREE_STYLE = "border-left:2px solid #8886;margin-left:.4em;padding-left:.8em"


def render_structure(structure: "Structure") -> str:
    """Render the prompt with highlighted sub-tasks, followed by the tree and the notes."""
    is_single = structure.kind == "none"
    return render_container(
        render_segments(split_prompt(structure)),
        "<b>none</b>: a single task" if is_single else _render_node(structure.root, "", count()),
        render_notes([*format_constraint_lines(structure), *structure.notes]),
    )


def render_container(*fragments: str) -> str:
    """Wrap HTML ``fragments`` in the root element of a view."""
    # The classes stop MathJax from typesetting the text between two dollar signs.
    return (
        '<div class="tex2jax_ignore mathjax_ignore" '
        f'style="font-family:system-ui,sans-serif;line-height:1.6">{"".join(fragments)}</div>'
    )


def render_div(style: str, inner_html: str) -> str:
    """Wrap ``inner_html``, which must already be escaped, in a styled ``div``."""
    return f'<div style="{style}">{inner_html}</div>'


def render_badge(leaf_index: int) -> str:
    """Render the one-based number of a sub-task in its color."""
    style = (
        f"border:2px solid {get_subtask_color(leaf_index)};border-radius:1em;padding:0 .4em;"
        "font-size:.8em;white-space:nowrap;user-select:none"
    )
    return f'<b style="{style}">{leaf_index + 1}</b> '


def render_segments(segments: Iterable[Segment]) -> str:
    """Render ``segments`` in a bordered text box."""
    inner_html = "".join(map(_render_segment, segments))
    return f'<div dir="auto" style="{_TEXT_BOX_STYLE}">{inner_html}</div>'


def render_notes(notes: Iterable[str]) -> str:
    """Render each of ``notes`` as a line of muted text."""
    return "".join(render_div(MUTED_STYLE, escape(note)) for note in notes)


def _render_segment(segment: Segment) -> str:
    text = escape(segment.text).replace("\n", "<br>")  # Some viewers strip inline styles too.
    if segment.leaf_index is not None:
        color = get_subtask_color(segment.leaf_index)
        style = f"background:{color}38;border-radius:3px;padding:.1em 0"
        badge = "" if segment.has_number_label else render_badge(segment.leaf_index)
        return f'{badge}<span style="{style}">{text}</span>'
    return f'<i style="border-bottom:2px dotted #888">{text}</i>' if segment.is_condition else text


def _render_node(node: "Node", condition_label: str, leaf_indices: Iterator[int]) -> str:
    prefix = f"<i>{escape(condition_label)}</i>: " if condition_label else ""
    if hasattr(node, "depends_on"):  # A SubTask; the class cannot be imported at run time.
        leaf = cast("SubTask", node)
        dependencies = ", ".join(str(index + 1) for index in leaf.depends_on)
        suffix = f' <span style="{MUTED_STYLE}">(needs {dependencies})</span>'
        content = f"{render_badge(next(leaf_indices))}{escape(leaf.text)}"
        return f"<div>{prefix}{content}{suffix if dependencies else ''}</div>"
    children = "".join(
        _render_node(child, label, leaf_indices)
        for child, label in zip(node.children, format_condition_labels(node), strict=True)
    )
    subtree = render_div(_SUBTREE_STYLE, children)
    return f"<div>{prefix}<b>{format_group_label(node)}</b>{subtree}</div>"
