"""Splitting of text into highlighted segments, and the colors and labels that all views share."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ata_integrations.utils.list_labels import Label

if TYPE_CHECKING:
    from ata_integrations.structure.tree import Group, Structure

# Each color has a contrast ratio of at least 4:1 against both white and black.
_COLORS = ("#2f7de1", "#c9620a", "#198a5a", "#b455c8", "#0f8b9e", "#d9486a", "#8a7d12", "#776ddf")


@dataclass(frozen=True)
class Segment:
    """A substring that belongs to a sub-task, to a branch condition, or to neither."""

    text: str
    leaf_index: int | None = None
    is_condition: bool = False
    has_number_label: bool = False
    """Whether a list label directly before the segment already shows its sub-task number."""


type Highlight = tuple[int, Segment]
"""A segment and the character offset at which it starts."""


def get_subtask_color(leaf_index: int) -> str:
    """Return the hex color of the sub-task at ``leaf_index``."""
    return _COLORS[leaf_index % len(_COLORS)]


def split_prompt(structure: "Structure") -> list[Segment]:
    """Split ``structure.text`` at the boundaries of its sub-tasks and conditions."""
    leaves = enumerate([] if structure.kind == "none" else structure.leaves())
    highlights = [(leaf.start, Segment(leaf.text, index)) for index, leaf in leaves]
    highlights += [
        (condition.start, Segment(condition.text, is_condition=True))
        for group in structure.get_groups()
        for condition in group.get_condition_spans()
    ]
    return split_text(structure.text, highlights)


def split_text(text: str, highlights: Iterable[Highlight]) -> list[Segment]:
    """Return segments that concatenate to ``text``: ``highlights`` and the gaps between them."""
    segments, offset = [], 0
    for start, segment in _remove_overlaps(highlights):
        gap = text[offset:start]
        has_number_label = _is_number_label(gap.rpartition("\n")[2], segment.leaf_index)
        segments += [Segment(gap), replace(segment, has_number_label=has_number_label)]
        offset = start + len(segment.text)
    return [segment for segment in (*segments, Segment(text[offset:])) if segment.text]


def format_group_label(group: "Group") -> str:
    """Return ``group.kind``, qualified by its ``independent`` or ``decidable`` flag."""
    if group.kind == "parallel" and group.independent:
        return "parallel, independent"
    return group.kind if group.decidable else "branch, not decidable"


def format_condition_labels(group: "Group") -> list[str]:
    """Return one label per child of ``group``; the labels are empty unless it is a branch."""
    otherwise = f"unless {group.exception.text}" if group.exception else "otherwise"
    labels = [f"if {span.text}" if span else otherwise for span in group.conditions]
    return labels or [""] * len(group.children)


def format_constraint_lines(structure: "Structure") -> list[str]:
    """Return the line that shows ``structure.binding``, or no line if it is unset."""
    return [f"Global constraint: {structure.binding.text}"] if structure.binding else []


def _is_number_label(text: str, leaf_index: int | None) -> bool:
    """Whether ``text`` is a list label whose digits give the number of leaf ``leaf_index``."""
    label = Label.parse_prefix(f"{text.strip()} ")
    if label is None or label.length < len(text.strip()):
        return False
    return label.ordinal.isdecimal() and label.number - 1 == leaf_index


def _remove_overlaps(highlights: Iterable[Highlight]) -> list[Highlight]:
    """Sort by offset. Of two overlapping highlights keep the first, unless it is a condition."""
    disjoint: list[Highlight] = []
    for start, segment in sorted(highlights, key=lambda highlight: highlight[0]):
        if not disjoint or start >= disjoint[-1][0] + len(disjoint[-1][1].text):
            disjoint.append((start, segment))
        elif disjoint[-1][1].is_condition:
            disjoint[-1] = (start, segment)
    return disjoint
