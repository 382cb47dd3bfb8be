from hypothesis import given, settings
from hypothesis import strategies as st

from ata_integrations.display.reports import split_answer
from tests.display.examples import build_answered_report


def test_numeric_answer_is_distinguished_from_its_list_label():
    segments = split_answer("1. 1\n2. 2", build_answered_report("1", "2"))
    actual = [(segment.text, segment.leaf_index) for segment in segments]
    assert actual == [("1. ", None), ("1", 0), ("\n2. ", None), ("2", 1)]


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    st.text("ab. \n"), st.lists(st.none() | st.text("ab.\n", max_size=3), min_size=2, max_size=2)
)
def test_segments_concatenate_to_answer_text(text, answers):
    segments = split_answer(text, build_answered_report(*answers))
    assert "".join(segment.text for segment in segments) == text
