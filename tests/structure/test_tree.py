import pytest

from ata_integrations.errors import StructureError
from ata_integrations.structure import Group, Structure, SubTask
from tests.prompts import parse_structure
from tests.structure.helpers import format_tree, get_leaf_texts

STEPS = ["Find the author.", "Find her birthplace."]


@pytest.mark.parametrize(
    ("kind", "expected", "depends_on"), [("chain", "c(.,.)", (0,)), ("parallel", "p!(.,.)", ())]
)
def test_from_steps_builds_prompt_and_tree(kind, expected, depends_on):
    plan = Structure.from_steps(STEPS, kind=kind, context="The book is Emma.")
    assert plan.text == "The book is Emma.\n\n1. Find the author.\n2. Find her birthplace."
    assert (format_tree(plan.root), get_leaf_texts(plan), plan.leaves()[1].depends_on) == (
        expected,
        STEPS,
        depends_on,
    )


def test_from_steps_with_one_step_has_no_tree():
    assert Structure.from_steps(STEPS[:1]) == Structure(text=STEPS[0])


@pytest.mark.parametrize("steps", [[], "Find the author.", ["Find the author.", " "], ["a", 2]])
def test_from_steps_rejects_invalid_steps(steps):
    with pytest.raises(StructureError):
        Structure.from_steps(steps)


@pytest.mark.parametrize(
    ("second_leaf", "cause"),
    [
        (SubTask.from_range("ab cd", 1, 4), "overlaps"),
        (SubTask(text="xy", start=3, end=5), "is not at characters"),
        (SubTask.from_range("ab cd", 3, 5, depends_on=(1,)), "has a cycle"),
    ],
)
def test_invalid_tree_is_rejected(second_leaf, cause):
    root = Group(kind="chain", children=(SubTask.from_range("ab cd", 0, 2), second_leaf))
    with pytest.raises(StructureError, match=cause):
        Structure(text="ab cd", root=root)


def test_from_steps_accepts_dependencies_in_any_order():
    structure = Structure.from_steps(["Pack.", "Buy a bag.", "Sing."], depends_on=[[1], [], []])
    assert [(step.index, step.depends_on) for step in structure.get_steps()] == [
        (1, ()),
        (0, (1,)),
        (2, ()),
    ]


@pytest.mark.parametrize(
    ("depends_on", "cause"),
    [([[1], [0]], "cycle"), ([[], [2]], "range from 0 to 1"), ([[]], "1 items")],
)
def test_from_steps_rejects_invalid_dependencies(depends_on, cause):
    with pytest.raises(StructureError, match=cause):
        Structure.from_steps(STEPS, depends_on=depends_on)


@pytest.mark.parametrize("fields", [{}, {"root": None}])
def test_single_task_fans_out_to_one_step(fields):
    structure = Structure.model_validate({"text": " Who wrote Emma?\n", **fields})
    assert (structure.kind, structure.root.independent, structure.get_groups()) == (
        "none",
        True,
        [],
    )
    assert (
        get_leaf_texts(structure)
        == [step.prompt for step in structure.get_steps()]
        == ["Who wrote Emma?"]
    )


def test_step_prompt_has_shared_context_and_linked_subtasks_only():
    markup = (
        "Be brief.\n1. <t1>Who was Ada?</t>\n2. <t>What is tin?</t>\n3. <t refers=1>Her age?</t>"
    )
    assert [step.prompt for step in parse_structure(markup).get_steps()] == [
        "Be brief.\nWho was Ada?",
        "Be brief.\nWhat is tin?",
        "Be brief.\nWho was Ada?\nHer age?",
    ]


def test_step_has_the_conditions_of_its_arm():
    markup = (
        "It is May. If <c1>it rains</c>, <t arm=1>read.</t> <e2 alt=1>Else</e> <t arm=2>walk.</t>"
    )
    assert [(step.prompt, step.conditions) for step in parse_structure(markup).get_steps()] == [
        ("It is May.\nread.", {"it rains": True}),
        ("It is May.\nwalk.", {"it rains": False}),
    ]
