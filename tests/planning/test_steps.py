from types import SimpleNamespace

import pytest

from ata_integrations import Structure
from ata_integrations.errors import StructureError
from ata_integrations.planning.steps import convert_plan


@pytest.mark.parametrize(
    "plan", [[], (), [" "], {"steps": []}, {"steps": None}, [{"task": ""}], Structure(text="")]
)
def test_plan_without_steps_is_empty(plan):
    assert convert_plan(plan, "Hello") is None


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        (["A", "", "B", "C"], [(), (0,), (1,)]),
        ([{"text": text, "depends_on": None} for text in "ABC"], [(), (), ()]),
        (
            [
                SimpleNamespace(task=t, depends_on=d)
                for t, d in [("A", []), ("B", []), ("C", [0, 1])]
            ],
            [(), (), (0, 1)],
        ),
        (
            [{"step": t, "dependencies": d} for t, d in [("A", []), ("B", [1]), ("C", 1)]],
            [(), (0,), (0,)],
        ),
        (
            [
                {"id": t.lower(), "question": t, "depends_on": d}
                for t, d in zip("ABC", ["b", [], []], strict=True)
            ],
            [(1,), (), ()],
        ),
        (
            [
                {"text": t, "depends_on": d}
                for t, d in [(" ", []), ("A", [0]), ("B", [1]), ("C", [])]
            ],
            [(), (0,), ()],
        ),
    ],
)
def test_dependencies_are_converted_to_indices(steps, expected):
    leaves = convert_plan(SimpleNamespace(steps=steps)).leaves()
    assert [leaf.text for leaf in leaves] == ["A", "B", "C"]
    assert [leaf.depends_on for leaf in leaves] == expected


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ({"tasks": ["A"]}, "list of steps"),
        ([1, 2], "must be a string"),
        (["A", {"text": "B", "depends_on": [7]}], "depends on 7"),
        ([{"text": "A", "depends_on": [1]}, {"text": "B", "depends_on": [0]}], "cycle"),
    ],
)
def test_malformed_plan_is_rejected(plan, message):
    with pytest.raises(StructureError, match=message):
        convert_plan(plan)
