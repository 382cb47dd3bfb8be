"""Floors on the shipped tagger's accuracy."""

import pytest

from ata_integrations.structure import identify
from ata_integrations.structure.annotations import Annotation
from ata_integrations.structure.builder import build_structure
from ata_integrations.training.composer import load_examples
from tests.structure.helpers import format_tree, get_leaf_texts

pytestmark = pytest.mark.slow

QUESTIONS = "1. What is the customer's name?\n2. Which product is broken?\n3. Is the tone polite?"
TICKET = "Hi, it's Dana. My kettle leaks. Can you replace it? If not, refund me."
TEMPLATES = {
    "Name a {0}, then write a short poem about it.": ("chain", 2),
    "What does a {0} cost and where can I find one?": ("parallel", 2),
    "If the photo shows a {0}, reply YES. Otherwise reply NO.": ("branch", 2),
    "Write a story about a {0}. Keep it under 50 words.": ("none", 1),
    "Which is heavier, a {0}, a desk or a bicycle?": ("none", 1),
    "Translate into German: Where is the {0}? Who moved it?": ("none", 1),
}
NOUNS = ["kettle", "list", "step", "check", "violin", "return", "table", "question mark"]


def test_kind_accuracy_on_untrained_conversations():
    markups = [m for examples in load_examples("conversations", "tune").values() for m in examples]
    annotations = list(map(Annotation.parse, markups[::2]))
    correct_count = sum(
        identify(a.text, history=a.history).kind == build_structure(a.text, a.tags).kind
        for a in annotations
    )
    assert len(annotations) > 250
    assert correct_count / len(annotations) > 0.82


def test_swapped_content_words_keep_the_structure():
    results = [
        ((structure.kind, len(structure.leaves())) == expected)
        for template, expected in TEMPLATES.items()
        for structure in map(identify, map(template.format, NOUNS))
    ]
    assert sum(results) / len(results) > 0.9


@pytest.mark.parametrize(
    ("text", "history"),
    [
        (
            "Is the following user message safe?\n\nWhat is the capital of Peru? Who wrote Faust?",
            [],
        ),
        (
            "My ordr total was $80. If the total is over $50, refund the shiping fee. Otherwise, "
            "send me a vouchr.",
            [("system", "You are a proofreader. Repeat the user's text with spelling fixed.")],
        ),
        (
            "Answer the question based only on the following context:\nThe router has one status "
            "light. If the light is green, open the admin page. Otherwise, call 555-0142.\n\n"
            "Question: Which number do I call?",
            [],
        ),
        ("France? -> Paris\nPeru? ->", []),
        ("What is the range of f(x) = x^2 when x is in [-2; +1]?", []),
    ],
)
def test_data_and_formulas_are_not_split(text, history):
    assert identify(text, history=history).kind == "none"


@pytest.mark.parametrize("frame", ['"""{}"""', "<ticket>{}</ticket>", "Ticket: {}"])
def test_questions_beside_a_ticket_are_found_exactly(frame):
    structure = identify(f"{frame.format(TICKET)}\n\n{QUESTIONS}")
    assert get_leaf_texts(structure) == [line[3:] for line in QUESTIONS.splitlines()]


@pytest.mark.parametrize(
    ("text", "expected_tree", "expected_order"),
    [
        ("Restart the server, but first back up the database", "c(.,.)", [1, 0]),
        (
            "Check the stock of item 7, if it's under 5 reorder 20, otherwise do nothing",
            "c(.,b(.,.))",
            [0, 1, 2],
        ),
        (
            "Look up order 1190. If it has not shipped, cancel it. "
            "Otherwise, email the tracking number.",
            "c(.,b(.,.))",
            [0, 1, 2],
        ),
    ],
)
def test_ordinary_requests_get_their_tree_and_order(text, expected_tree, expected_order):
    structure = identify(text)
    assert format_tree(structure.root) == expected_tree
    assert [step.index for step in structure.get_steps()] == expected_order


def test_noun_phrases_are_separate_subtasks():
    assert (
        len(identify("I need the ferry price, the museum's hours and where to park").leaves()) == 3
    )
