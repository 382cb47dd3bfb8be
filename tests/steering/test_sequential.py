"""Tracking the active sub-task by the output's labels, and the resulting masks."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ata_integrations.steering.sequential import (
    TRANSITION_WINDOW,
    SequentialConfig,
    SequentialSteerer,
)
from ata_integrations.steering.steerer import TokenLayout
from tests.prompts import CHAIN, PARALLEL

SPANS = {0: range(2, 4), 1: range(5, 7), 2: range(8, 10)}
PROMPT = 12


def create_steerer(text, structure=PARALLEL):
    config = SequentialConfig([0, 1, 2], alpha=4, strengths=np.ones((1, 1), np.float32))
    steerer = SequentialSteerer(TokenLayout(structure, SPANS, [0] * PROMPT, (1, 1)), config)
    for character in text:
        steerer.append_text(character)
    return steerer


def get_masked_subtasks(steerer):
    biases = steerer.get_span_biases(range(PROMPT, PROMPT + 1))
    masked_spans = [bias.keys for bias in biases if PROMPT in bias.queries]
    return [index for index, span in SPANS.items() if span in masked_spans]


@pytest.mark.parametrize(
    ("text", "active"),
    [
        ("1. Apple\n2. 144", 1),
        ("**Answer 1:** Apple\n\n**Answer 2:** 144\n\n**Answer 3:** Goe", 2),
        ("(a) Apple\r\n(b) 144", 1),
        ("①苹果\n②144", 1),
        ("1. Apple\n1. red\n2. round\n", 0),
        ("1. Apple\n2.5 kilos of them", 0),
        ("Step 1: think\nStep 2: think more", None),
    ],
)
def test_only_top_level_labels_switch_active_subtask(text, active):
    assert create_steerer(text).active_subtask == active


def test_parallel_masks_all_others_and_chain_masks_later_steps():
    text = "1. Apple\n2. The answer"
    assert get_masked_subtasks(create_steerer(text)) == [0, 2]
    assert get_masked_subtasks(create_steerer(text, CHAIN)) == [2]


def test_next_subtask_is_unmasked_during_transition_window():
    assert get_masked_subtasks(create_steerer("1. Apple\n")) == [2]
    assert get_masked_subtasks(create_steerer("1. Apple\n" + "x" * TRANSITION_WINDOW)) == [1, 2]


def test_inconsistent_labels_disable_masks():
    steerer = create_steerer("1. Apple\n2. 144\n7. what is this")
    assert get_masked_subtasks(steerer) == []


@given(st.lists(st.sampled_from(["1. ", "2. ", "3. ", "4. ", "a) ", "\n", "word", ". "])))
def test_active_subtask_is_monotonic(pieces):
    steerer = create_steerer("".join(pieces))
    trace = [leaf for leaf in steerer.subtask_trace if leaf is not None]
    assert trace == sorted(trace)
