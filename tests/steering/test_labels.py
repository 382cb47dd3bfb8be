"""Attributing a reply's text to sub-tasks by its labels."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ata_integrations.steering.labels import LabelTracker


def create_tracker(template="{}.", prompt="Solve each problem."):
    return LabelTracker.from_labels({n: template.format(n + 1) for n in range(3)}, prompt)


@pytest.mark.parametrize(
    ("template", "reply", "expected"),
    [
        ("{}.", "1. A", "\n2."),
        ("{}.", "1. A\n\n2. B\n", "\n3."),
        ("{}.", "**Problem 1:** A", "\n**Problem 2:**"),
        ("Q{}:", "Question 1: A", "\nQuestion 2:"),
        ("Vraag {}:", "Vraag 1: A", "\nVraag 2:"),
        ("{}.", "Step 1: A", None),
        ("{}.", "A.", None),
        ("{}.", "1. A\n2. B\n3. C", None),
        ("{}.", "1. A\n7. B", None),
    ],
)
def test_next_label_follows_the_style_of_the_reply(template, reply, expected):
    tracker = create_tracker(template)
    tracker.add_text(reply)
    assert tracker.take_next_label() == expected


@given(st.lists(st.sampled_from(["1", "2", "3", "4", ". ", "a) ", "\n", "\r", "word", " "])))
def test_no_text_is_lost_and_forced_labels_terminate(pieces):
    tracker = create_tracker()
    output = [line for piece in pieces for line in tracker.add_text(piece)]
    for _ in range(3):
        pieces.append(tracker.take_next_label() or "")
        output += tracker.add_text(pieces[-1])
    assert tracker.take_next_label() is None
    output += tracker.flush()
    assert "".join(line.text for line in output) == "".join(pieces)
    indices = [line.subtask_index for line in output if line.subtask_index is not None]
    assert indices == sorted(indices)
