import pytest

from ata_integrations.evaluation.attribution import COMPLETE_SYNTAX
from ata_integrations.utils.list_labels import Label, is_partial_label, parse_ordinal


@pytest.mark.parametrize("ordinal", ["3", "３", "③", "三", "c", "C"])
def test_ordinal_is_parsed_in_every_notation(ordinal):
    assert parse_ordinal(ordinal) == 3


@pytest.mark.parametrize(
    ("line", "streaming_number", "complete_number"),
    [
        ("2. Lyon", 2, 2),
        ("**Problem 2:** 42", 2, 2),
        ("(b) Lyon", 2, 2),
        ("2.", None, 2),
        ("Problem 2", None, 2),
        ("2.5 metres", None, None),
    ],
)
def test_streaming_syntax_waits_until_the_label_is_certain(line, streaming_number, complete_number):
    labels = Label.parse_prefix(line), Label.parse_prefix(line, COMPLETE_SYNTAX)
    assert [label and label.number for label in labels] == [streaming_number, complete_number]


@pytest.mark.parametrize(
    ("line", "expected"),
    [("2", True), ("2.", True), ("Vraag", True), ("2. ", False), ("The cat", False), ("\n", False)],
)
def test_partial_label_is_a_line_that_may_still_become_one(line, expected):
    assert is_partial_label(line) == expected
