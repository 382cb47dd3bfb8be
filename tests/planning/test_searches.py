import pytest

from ata_integrations.planning.plan import Plan
from ata_integrations.planning.searches import (
    build_independent_questions,
    build_retrieval_plan,
    build_searches,
)
from ata_integrations.protocol.request import Request
from ata_integrations.structure import Group, Structure, SubTask
from tests.prompts import parse_structure


def get_question_texts(markup):
    return [search.question for search in build_searches(parse_structure(markup))]


def test_single_question_is_unchanged():
    assert get_question_texts("Who wrote Emma?") == ["Who wrote Emma?"]


def test_question_keeps_shared_context_and_omits_other_subtasks():
    text = "This is about Super Bowl 50.\n1. <t>Who won?</t>\n2. <t>Who sang?</t>\n\nBe brief."
    assert get_question_texts(text) == [
        "This is about Super Bowl 50.\nWho won?\nBe brief.",
        "This is about Super Bowl 50.\nWho sang?\n\nBe brief.",
    ]


def test_every_item_of_one_sentence_keeps_its_opening():
    text = "I need <t>the price</t>, <t>the weight</t> and <t>where the shop is</t>."
    assert [question.split() for question in get_question_texts(text)] == [
        question.split()
        for question in ("I need the price", "I need the weight", "I need and where the shop is")
    ]


def test_chinese_questions_are_split():
    assert get_question_texts("1. <t>谁写了《红楼梦》？</t>\n2. <t>秘鲁的首都是哪里？</t>") == [
        "谁写了《红楼梦》？",
        "秘鲁的首都是哪里？",
    ]


def test_duplicate_text_yields_two_questions():
    structure = Structure.from_steps(["Name a river.", "Name a river."], kind="parallel")
    assert [search.question for search in build_searches(structure)] == ["Name a river."] * 2


def test_chain_step_has_all_predecessors_as_context_and_last_as_search_dependency():
    searches = build_searches(Structure.from_steps(["Find A.", "Find B.", "Find C."]))
    assert [search.context_indices for search in searches] == [(), (0,), (0, 1)]
    assert [search.dependency_indices for search in searches] == [(), (0,), (1,)]


def test_dependent_parallel_subtask_has_context_but_no_search_dependency():
    structure = Structure.from_steps(["Name a fruit.", "Name a colour."], kind="parallel")
    root = structure.root.model_copy(update={"independent": False})
    second = build_searches(structure.model_copy(update={"root": root}))[1]
    assert (second.context_indices, second.dependency_indices) == ((0,), ())


def test_dependent_question_is_merged_with_its_dependency():
    structure = Structure.from_steps(
        ["Who wrote Emma?", "What is the capital of Peru?", "Where was she born?"], kind="parallel"
    )
    first, second, third = structure.leaves()
    children = (first, second, third.model_copy(update={"depends_on": (0,)}))
    root = structure.root.model_copy(update={"children": children})
    assert build_independent_questions(structure.model_copy(update={"root": root})) == [
        "Who wrote Emma?\nWhere was she born?",
        "What is the capital of Peru?",
    ]


@pytest.mark.parametrize(
    "markup",
    [
        "Who wrote Emma?",
        "If <c1>it is open</c>, <t arm=1>go</t>. <e2 alt=1>Else</e> <t arm=2>wait</t>.",
    ],
)
def test_branch_or_single_question_is_not_split(markup):
    structure = parse_structure(markup)
    assert build_independent_questions(structure) == [structure.text]


def test_plan_has_a_search_and_a_segment_per_subtask_and_round_trips():
    structure = Structure.from_steps(["Find A.", "Find B.", "Find C."], depends_on=[[], [0], []])
    request = Request.build(messages=[{"role": "user", "content": structure.text}])
    plan = build_retrieval_plan(request, structure)
    assert [search.question for search in plan.searches] == ["Find A.", "Find B.", "Find C."]
    assert [segment.step_indices for segment in plan.segments] == [(0,), (1,), (2,)]
    assert [segment.context_indices for segment in plan.segments[:2]] == [(), (0,)]
    assert Plan.model_validate_json(plan.model_dump_json()) == plan


def test_heading_applies_only_to_following_questions():
    text = "Be brief.\nTesla:\nWho was his father?\nName a patent.\nEdison:\nWho was his wife?"
    leaves = [
        SubTask.from_range(text, text.index(line), text.index(line) + len(line))
        for line in text.splitlines()
        if line.startswith(("Who", "Name"))
    ]
    structure = Structure(text=text, root=Group(kind="parallel", children=leaves))
    assert [" ".join(search.question.split()) for search in build_searches(structure)] == [
        "Be brief. Tesla: Who was his father?",
        "Be brief. Tesla: Name a patent.",
        "Be brief. Edison: Who was his wife?",
    ]
