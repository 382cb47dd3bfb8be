"""The treatment of each sub-task, and the text that each sequence sees."""

import random

import pytest

from ata_integrations.execution.state import ExecutionState
from ata_integrations.planning.plan import Plan
from ata_integrations.planning.planner import build_plan
from ata_integrations.planning.prompt_view import build_view
from ata_integrations.protocol.request import Request
from tests.prompts import parse_structure

PERU, FAUST = "What is the capital of Peru?", "Who wrote Faust?"
FIRST, SECOND = f"<t>{PERU}</t>", f"<t>{FAUST}</t>"
NUMBERED = f"1. {FIRST}\n2. {SECOND}"
PASSAGE = "The ferry to Skarvo leaves at seven and costs twelve crowns. " * 5 + "It is slow."
ARMS = "<t arm=2>halve it</t>. <e3 alt=2>Otherwise</e>, <t arm=3>triple it</t>."


def plan_markup(markup, template="{}", **fields):
    structure = parse_structure(markup)
    messages = [{"role": "user", "content": template.format(structure.text)}]
    return build_plan(Request(messages=messages, **fields), structure)


def get_prompts(plan):
    return [build_view(plan, segment).text for segment in plan.segments]


@pytest.mark.parametrize(
    ("prefix", "suffix"),
    [
        ("Solve these:\n", ""),
        ("Ann is tall.\n", "\n\nAnswer the questions above one by one."),
        ("", "\n... --- ..."),
    ],
)
def test_isolated_subtask_sees_the_shared_text_in_position(prefix, suffix):
    plan = plan_markup(prefix + NUMBERED + suffix)
    assert get_prompts(plan) == [prefix + question + suffix for question in (PERU, FAUST)]


def test_long_trailing_context_becomes_a_shared_prefix():
    plan = plan_markup(NUMBERED, template=f"Be exact.\nQuestions:\n{{}}\n\n{PASSAGE}\nAnswer:")
    assert get_prompts(plan) == [
        f"Be exact.\n{PASSAGE}\n\nQuestions:\n{question}\nAnswer:" for question in (PERU, FAUST)
    ]


def test_subtask_keeps_the_rest_of_its_own_sentence():
    plan = plan_markup("Two things: can you <t>name a river</t> for me? Also, <t>sing</t>, please.")
    assert get_prompts(plan) == [
        "Two things: can you name a river for me?",
        "Two things: Also, sing, please.",
    ]


@pytest.mark.parametrize(
    ("markup", "fields", "expected_reason"),
    [
        (f"{NUMBERED}\n<g>Use one paragraph.</g>", {}, "'Use one paragraph.' is a global"),
        (f"@system\n<g>Reply as JSON.</g>\n@user\n{NUMBERED}", {}, "may constrain"),
        (f"joint\n{NUMBERED}", {}, "may constrain"),
        (NUMBERED, {"stop": ["END"]}, "stop strings"),
        (NUMBERED, {"tools": [{"name": "look"}]}, "tool calls"),
        (NUMBERED, {"response_schema": {}, "steering": "concurrent"}, "response_schema"),
        ("<t1>Who wrote Faust?</t> <t refers=1>When?</t>", {}, "may be dependent"),
        ("<t1>Pick a number.</t> <t needs=1>Double it.</t>", {}, "chain"),
        ("<t>Name a river</t> and <t>sing a song</t>.", {}, "share a sentence"),
        (f"{NUMBERED}\n\n<t>Translate that into Swedish.</t>", {}, "outside the list"),
        (f"{FIRST}\nAnn is tall.\n{SECOND}", {"steering": "concurrent"}, "context between"),
        (f"{FIRST}\n... --- ...\n{SECOND}", {}, "context between"),
    ],
)
def test_doubt_gives_one_sequence_with_the_whole_prompt(markup, fields, expected_reason):
    plan = plan_markup(markup, **fields)
    assert get_prompts(plan) == [plan.message] and not plan.has_isolation
    assert all(s.treatment == "shared" and expected_reason in s.reason for s in plan.steps)


def test_concurrent_mode_isolates_despite_a_constraint_or_a_shared_sentence():
    markup = "joint\n<t>Name a river</t> and <t>sing a song</t>."
    plan = plan_markup(markup, steering="concurrent")
    assert get_prompts(plan) == ["Name a river", "and sing a song."]


@pytest.mark.parametrize(
    ("markup", "fields", "expected_reason"),
    [
        (f"If <c2 open>a number is even</c>, {ARMS}", {}, "once for the whole reply"),
        (f"If <c2>4 is even</c>, {ARMS}", {"tools": [{"name": "look"}]}, "tool result"),
        (f"If <c2>4 is even</c>, {ARMS}".replace("arm=3", "arm=3 fallback"), {}, "fallback"),
        (f"If <c2>4 is even</c>, {PASSAGE[:50]}, {ARMS}", {}, "context"),
        ("If <c2>4 is even</c>, <t arm=2>halve it</t>.", {}, "no alternative"),
        (f"joint\n<t1>Add 4 and 9.</t> If <c2 needs=1>it is even</c>, {ARMS}", {}, "same sequence"),
    ],
)
def test_condition_is_not_evaluated(markup, fields, expected_reason):
    plan = plan_markup(markup, **fields)
    assert not plan.has_conditions and get_prompts(plan) == [plan.message]
    assert expected_reason in plan.steps[-1].reason


@pytest.mark.parametrize(
    ("markup", "arm_index", "expected"),
    [
        (f"With x = 5, if <c2>x is even</c>, {ARMS}", None, "With x = 5, "),
        (f"Take 4. If <c2>it is even</c>, {ARMS}", 0, "Take 4. Since it is even, halve it."),
        (f"If <c2>5 is even</c>, {ARMS}", 1, "Since it is not true that 5 is even, triple it."),
        (f"<c2>Is 5 even?</c> If so, {ARMS}", 1, "Is 5 even? No. triple it."),
        (
            "Take 4. <t arm=1>Halve it</t> if <c1>it is even</c>; "
            "<e2 alt=1>else</e> <t arm=2>stop</t>.",
            0,
            "Take 4. Since it is even, Halve it",
        ),
    ],
)
def test_branch_is_replaced_by_its_decision_and_arm(markup, arm_index, expected):
    plan = plan_markup(markup)
    assert build_view(plan, plan.segments[0], {0: arm_index}).text == expected


def test_chain_splits_before_a_dependent_branch_and_keeps_data_with_its_step():
    plan = plan_markup(
        f"1. <t1>Add these:</t>\n4 and 9\n2. If <c2 needs=1>the sum is even</c>, {ARMS}\n"
        "3. <t needs=1>Spell the result.</t>"
    )
    first, second = get_prompts(plan)
    assert first == "Add these:\n4 and 9"
    assert second.startswith("2. If the sum") and second.endswith("\n3. Spell the result.")
    treatments = [step.treatment for step in plan.steps]
    assert treatments == ["shared", "conditional", "conditional", "deferred"]


def test_plan_and_state_round_trip_through_json():
    plan = plan_markup(f"<t1>Add 4 and 9.</t> If <c2 needs=1>it is even</c>, {ARMS}")
    assert Plan.model_validate_json(plan.model_dump_json()) == plan
    state = ExecutionState.from_plan(plan)
    assert state.get_ready_segments(plan) == [0]
    state.outputs[0], state.selected_arms[0] = "13", 1
    restored = ExecutionState.model_validate_json(state.model_dump_json())
    assert restored.get_ready_segments(plan) == [1]
    assert restored.get_live_steps(plan, plan.segments[1]) == (2,)


def build_random_markup(generator):
    """Return annotated text, and the pieces of context that were put around its sub-tasks."""
    contexts = []

    def add_context(probability):
        if generator.random() > probability:
            return ""
        number = len(contexts)
        choices = [f"Fact{number} holds.", f"背景{number}。", "._" * (number + 2) + " .-!"]
        choices += [f"Note{number} says:", f"Long{number} " + "text " * 50 + "ends."]
        contexts.append(generator.choice(choices))
        return f"\n{contexts[-1]}\n"

    label = generator.choice(["{}. ", "Q{}: ", "- ", ""])
    separator = generator.choice(["\n", "\n\n", "\r\n"] if label else ["\n", " "])
    items = ["<t1>Name a river.</t>"]
    for n in range(10, 10 * generator.randint(2, 5), 10):
        link = generator.choice(["", "", " needs=1", " refers=1"])
        branch = (
            f"If <c{n}{link}>it is long</c>, <t arm={n}>sing</t>.{add_context(0.2) or ' '}"
            f"<e{n + 1} alt={n}>Otherwise</e>, <t arm={n + 1}>hum</t>."
        )
        items.append(branch if generator.random() < 0.3 else f"<t{link}>What is {n} + 1?</t>")
        contexts[:] = [text for text in contexts if text in "".join(items)]
    lines = [label.format(n) + item + add_context(0.15) for n, item in enumerate(items, 1)]
    return add_context(0.6) + separator.join(lines) + add_context(0.6), contexts


@pytest.mark.parametrize("steering", ["auto", "concurrent"])
def test_text_outside_the_subtasks_always_reaches_the_model(steering):
    segment_counts = set()
    for seed in range(300):
        generator = random.Random(seed)
        markup, contexts = build_random_markup(generator)
        plan = plan_markup(markup, template="Before. {}\nAfter.", steering=steering)
        arms = {n: generator.randrange(2) for n, b in enumerate(plan.branches) if b.is_evaluated}
        views = [build_view(plan, segment, arms).text for segment in plan.segments]
        assert all(any(text in view for view in views) for text in contexts), markup
        openings = [
            v for v, s in zip(views, plan.segments, strict=True) if s.previous_index is None
        ]
        assert all("Before." in view and "After." in view for view in openings), markup
        indices = [index for segment in plan.segments for index in segment.step_indices]
        assert indices == list(range(len(plan.steps)))
        segment_counts.add(len(views))
    assert segment_counts >= {1, 2, 3, 4}
