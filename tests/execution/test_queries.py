"""The checks on queries that a model wrote."""

import pytest

from ata_integrations.execution.queries import has_added_word


@pytest.mark.parametrize(
    ("rewritten", "expected"),
    [("Where was Ingrid born?", True), ("Where was the person born?", False)],
)
def test_rewrite_must_take_a_word_from_the_answer(rewritten, expected):
    answer = "The captain is Ingrid Maalo."
    assert has_added_word(rewritten, "Where was that person born?", answer) is expected
