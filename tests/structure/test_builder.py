from dataclasses import replace
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ata_integrations.errors import StructureLimitError
from ata_integrations.structure.annotations import Annotation
from ata_integrations.structure.builder import build_structure
from ata_integrations.structure.limits import MAX_DEPTH
from ata_integrations.structure.tags import RELATIONS, Role, TaggedSpan, Tags
from ata_integrations.utils.ranges import strip_range
from tests.prompts import parse_structure
from tests.structure.helpers import FUZZED_PROMPTS, assert_valid_spans, format_tree, get_leaf_texts

PAIR = "<t>Name a river.</t> <t>Name a fruit.</t>"
BRANCH = "If <c1>it rains</c>, <t arm=1>read.</t> <e2 alt=1>Otherwise</e>, <t arm=2>walk.</t>"


@pytest.mark.parametrize(
    ("markup", "expected"),
    [
        ("<t>Sing.</t> Keep it short.", "-"),
        (PAIR, "p!(.,.)"),
        ("<t1>Who was Ada?</t> <t refers=1>Where did she live?</t>", "p(.,.)"),
        ("<t1>Pick one.</t> <t needs=1>Double it.</t>", "c(.,.)"),
        ("<t needs=1>Restart</t>, but first <t1>back up</t>", "c(.,.)"),
        ("<t1>Pick one.</t> <t needs=1>Double it.</t> <t>Sing.</t>", "p!(c(.,.),.)"),
        ("<t1>Pick one.</t> <t>Sing.</t> <t needs=1>Double it.</t>", "c(.,.,.)"),
        (BRANCH, "b(.,.)"),
        ("If <c1>it rains</c>, <t arm=1>read</t>, <e2 alt=1>else</e> do nothing", "b(.,.)"),
        (BRANCH.replace("c1", "c1 open"), "b?(.,.)"),
        (BRANCH.replace("arm=2", "arm=2 fallback"), "b?(.,w)"),
        ("If <c1>it rains</c>, <t arm=1>read.</t>", "b(.)"),
        ("<t arm=1>Read</t> if <c1>it rains</c>, <e2 alt=1>else</e> <t arm=2>walk</t>", "b(.,.)"),
        ("<t9>Check the sky.</t> " + BRANCH.replace("c1", "c1 needs=9"), "c(.,b(.,.))"),
        (BRANCH + " If <c3 arm=2>it is hot</c>, <t arm=3>swim.</t>", "b(.,p(.,b(.)))"),
        ("If <c1>A</c>, <t arm=1>read.</t> If <c2>B</c>, <t arm=2>sing.</t>", "p(b(.),b(.))"),
        (f"1. <t>Sing.</t>\n2. {BRANCH}", "p!(.,b(.,.))"),
        ("<t>Read.</t> <e1>Otherwise</e> <t arm=1>walk.</t>", "p(.,.)"),
    ],
)
def test_links_determine_tree(markup, expected):
    assert format_tree(parse_structure(markup).root) == expected


@pytest.mark.parametrize(
    "template",
    [
        "Solve:\n1. {}\n2. {}\nThanks.",
        "Q1: {}\n\nQ2: {}\n\nThanks.",
        "Solve a) {} b) {}",
        "{}\n\n{}",
    ],
)
def test_subtask_includes_the_facts_of_its_item(template):
    markup = template.format(
        "Tom has 3 cats. <t>How many legs?</t>", "Ann is 9. <t>And next year?</t>"
    )
    expected = ["Tom has 3 cats. How many legs?", "Ann is 9. And next year?"]
    assert get_leaf_texts(parse_structure(markup)) == expected


def test_introduction_on_the_first_line_stays_shared():
    structure = parse_structure("I am vegan. <t>What is tofu?</t>\n<t>What is seitan?</t>")
    assert get_leaf_texts(structure) == ["What is tofu?", "What is seitan?"]


def test_item_includes_its_options_and_inner_subtasks():
    markup = "1. <t>Pick:</t>\n  a) x\n  b) y\n2. <t>Who?</t> <t>When?</t>\n  a) z\n  b) w\n\nGo."
    expected = ["Pick:\n  a) x\n  b) y", "Who? When?\n  a) z\n  b) w"]
    assert get_leaf_texts(parse_structure(markup)) == expected


def test_arms_inherit_the_dependencies_of_their_condition():
    structure = parse_structure("<t9>Check the sky.</t> " + BRANCH.replace("c1", "c1 needs=9"))
    assert [leaf.depends_on for leaf in structure.leaves()] == [(), (0,), (0,)]


@pytest.mark.parametrize(
    ("markup", "changes", "expected"),
    [
        (PAIR, {"structure_probability": 0.3}, "-"),
        (PAIR, {"structure_probability": 0.87}, "p(.,.)"),
        (PAIR, {"links": {("refers", 1, 0): 0.4}}, "p(.,.)"),
        (BRANCH, {"links": {("arm", 1, 0): 0.6, ("arm", 3, 2): 1, ("alt", 2, 0): 1}}, "b?(.,.)"),
    ],
)
def test_low_confidence_prevents_isolation_and_decisions(markup, changes, expected):
    annotation = Annotation.parse(markup)
    structure = build_structure(annotation.text, replace(annotation.tags, **changes))
    assert format_tree(structure.root) == expected


@pytest.mark.parametrize(
    ("markup", "binding"),
    [
        (f"{PAIR} <g>In one line.</g>", "In one line."),
        (f"@system\n<g>One line.</g>\n@user\n{PAIR}", None),
        (f"joint\n{PAIR}", None),
    ],
)
def test_constraint_in_any_turn_constrains_the_reply(markup, binding):
    structure = parse_structure(markup)
    assert structure.is_constrained
    assert (structure.binding and structure.binding.text) == binding


def test_nesting_over_limit_is_rejected():
    def nest_branches(depth):
        conditions = (f"if <c{n} {f'arm={n - 1}' * (n > 1)}>x</c> " for n in range(1, depth + 1))
        return "".join(conditions).replace(" >", ">") + f"<t arm={depth}>sing</t>"

    assert len(parse_structure(nest_branches(MAX_DEPTH)).get_groups()) == MAX_DEPTH
    with pytest.raises(StructureLimitError, match="levels of nesting"):
        parse_structure(nest_branches(MAX_DEPTH + 1))


@settings(max_examples=400)
@given(FUZZED_PROMPTS, st.randoms(use_true_random=True), st.integers())
def test_any_tags_give_a_valid_tree_and_step_order(text, random, seed):
    random.seed(seed)
    offsets = sorted(random.sample(range(len(text) + 1), min(len(text) + 1, random.randint(0, 12))))
    ranges = [strip_range(text, *pair) for pair in zip(offsets[::2], offsets[1::2], strict=False)]
    roles = [Role.SUBTASK, Role.SUBTASK, Role.CONDITION, Role.ELSE]
    spans = [TaggedSpan(a, b, random.choice(roles)) for a, b in ranges if a < b]
    keys = product(RELATIONS, range(len(spans)), range(len(spans)))
    links = {key: random.random() for key in keys if random.random() < 0.5}
    structure = build_structure(text, Tags(spans, links))
    assert_valid_spans(structure, text)
    finished = set()
    for step in structure.get_steps():
        assert finished.issuperset(step.depends_on)
        finished.add(step.index)
    assert len(finished) == len(structure.leaves())


def test_text_after_an_inline_list_stays_shared():
    structure = parse_structure("a) <t>Who won?</t> b) <t>What is tin?</t> Use one word each.")
    assert get_leaf_texts(structure) == ["Who won?", "What is tin?"]


def test_list_with_an_untagged_item_is_not_independent():
    structure = parse_structure("1. <t>Who won?</t>\n2. <t>What is tin?</t>\n3. the moon's age")
    assert format_tree(structure.root) == "p(.,.)"


def test_untagged_question_in_a_task_list_is_a_subtask_of_low_confidence():
    structure = parse_structure("1. Who won?\n2. <t>What is tin?</t>\n3. <t>Where is Oslo?</t>")
    assert format_tree(structure.root) == "p(.,.,.)"


def build_changed_structure(markup, links=None, **fields):
    annotation = Annotation.parse(markup)
    tags = replace(annotation.tags, links=annotation.tags.links | (links or {}), **fields)
    return build_structure(annotation.text, tags)


@pytest.mark.parametrize(
    ("markup", "expected"),
    [
        ("If <c1>it is more than</c> 1,200.5, <t arm=1>read.</t>", "it is more than 1,200.5"),
        ("If <c1>it is over</c> 9%, <t arm=1>read.</t>", "it is over 9%"),
        ("If <c1>it rains</c>, please, <t arm=1>read.</t>", "it rains"),
        ("<c1>Does it rain?</c> Then, <t arm=1>read.</t>", "Does it rain?"),
    ],
)
def test_condition_extends_to_the_comma_before_its_arm(markup, expected):
    assert parse_structure(markup).root.conditions[0].text == expected


def test_lone_unless_is_an_exception():
    structure = parse_structure("<t arm=2>Walk</t> <e2 alt=1>unless</e> <c1>it rains</c>.")
    assert (structure.root.exception.text, structure.root.conditions) == ("it rains", (None,))
    assert structure.get_steps()[0].conditions == {"it rains": False}


@pytest.mark.parametrize(("flag", "expected"), [("", "b?(.)"), (" open", "-")])
def test_unlinked_condition_gets_its_most_probable_arm_unless_it_is_open(flag, expected):
    structure = build_changed_structure(
        f"<t>Read</t> if <c{flag}>it rains</c>.", {("arm", 0, 1): 0.2}
    )
    assert format_tree(structure.root) == expected


def test_subtask_that_a_condition_needs_is_not_its_arm():
    markup = "<t1>Check the sky</t> and <t arm=2>read</t> if <c2 needs=1>it rains</c>."
    assert format_tree(build_changed_structure(markup, {("arm", 0, 2): 0.9}).root) == "c(.,b(.))"


@pytest.mark.parametrize(("probability", "expected"), [(0.4, "-"), (0.6, "p(.,.)")])
def test_certain_spans_need_only_a_probable_structure_but_are_not_isolated(probability, expected):
    structure = build_changed_structure(PAIR, structure_probability=probability)
    assert format_tree(structure.root) == expected
