import pytest

from ata_integrations.rendering.segments import get_subtask_color, split_prompt
from ata_integrations.structure import Group, Span, Structure
from tests.display.examples import find_span


def test_subtask_takes_precedence_over_overlapping_condition():
    text = "say yes if so, or say no"
    children = [find_span(text, "yes"), find_span(text, "say no")]
    conditions = [find_span(text, "say yes if so", Span), None]
    root = Group(kind="branch", children=children, conditions=conditions)
    segments = split_prompt(Structure(text=text, root=root))
    assert "".join(segment.text for segment in segments) == text
    leaf_texts = [segment.text for segment in segments if segment.leaf_index is not None]
    assert leaf_texts == ["yes", "say no"]


@pytest.mark.parametrize("leaf_index", range(8))
def test_colors_contrast_with_white_and_black(leaf_index):
    channels = [value / 255 for value in bytes.fromhex(get_subtask_color(leaf_index)[1:])]
    red, green, blue = (((value + 0.055) / 1.055) ** 2.4 for value in channels)
    luminance = 0.2126 * red + 0.7152 * green + 0.0722 * blue
    assert min(1.05 / (luminance + 0.05), (luminance + 0.05) / 0.05) >= 4
