"""A condition is evaluated on its context, and only the selected arm is answered."""

import pytest

from ata_integrations.execution.conditions import REASONING_PREFILL
from tests.scripted_model import get_statuses

BRANCH = (
    "The cat sat on the mat.\nIf <c1>the text mentions a cat</c>, <t arm=1>name a dog</t>. "
    "<e2 alt=1>Otherwise</e>, <t arm=2>name a river</t>."
)
PARITY = (
    "If <c2 needs=1>the result is even</c>, <t arm=2>halve it</t>. "
    "<e3 alt=2>Otherwise</e>, <t arm=3>triple it</t>."
)
SUM = "<t1>Add 4 and 9.</t>"
STAGED = f"1. {SUM}\n2. {PARITY}"


@pytest.fixture
def scripted_sums(scripted):
    scripted.replies = {"Otherwise": "Both.", "4 and 9": "That is 13.", "triple": "39."}
    scripted.probabilities = {"even": 0.01}
    return scripted


@pytest.mark.parametrize(
    ("probability", "expected_statuses", "expected_ending"),
    [
        (0.99, ["answered", "skipped"], "\nSince the text mentions a cat, name a dog."),
        (0.01, ["skipped", "answered"], "not true that the text mentions a cat, name a river."),
        (0.5, ["unknown", "unknown"], "name a dog. Otherwise, name a river."),
    ],
)
def test_arm_is_removed_only_after_a_confident_decision(
    scripted, probability, expected_statuses, expected_ending
):
    scripted.probabilities = {"cat": probability}
    assert get_statuses(scripted.answer_markup(BRANCH)) == expected_statuses
    [prompt] = scripted.prompts
    assert prompt.startswith("The cat sat on the mat.") and prompt.strip().endswith(expected_ending)


def test_classifier_sees_every_turn_but_no_arm_and_no_prefill(scripted):
    prefill = {"role": "assistant", "content": "A poodle"}
    markup = f"@system\nYou are Tom.\n@user\nHello.\n@assistant\nHi.\n@user\n{BRANCH}"
    scripted.answer_markup(markup, extra_messages=[prefill], continue_final_message=True)
    text = scripted.probes[0].get_prompt_text()
    assert text.startswith("You are Tom.Hello.Hi.") and "The cat sat on the mat." in text
    assert not any(word in text for word in ("poodle", "dog", "river"))


@pytest.mark.parametrize(("probability", "expected_count"), [(0.99, 1), (0.7, 2)])
def test_model_reasons_only_if_its_direct_answer_is_unsure(scripted, probability, expected_count):
    scripted.probabilities = {"cat": probability}
    scripted.replies = {"Is it true": f"{REASONING_PREFILL} A cat.", "": "Poodle."}
    assert scripted.answer_markup(BRANCH).text == "Poodle."
    assert len(scripted.probes) == expected_count
    assert ("A cat." in scripted.probes[-1].get_prompt_text()) == (expected_count == 2)


@pytest.mark.parametrize(("revised", "expected_count"), [(0.6, 0), (0.9, 1)])
def test_only_confident_reasoning_reverses_the_direct_answer(scripted, revised, expected_count):
    scripted.probabilities = {"So, ": revised, "cat": 0.3}
    assert get_statuses(scripted.answer_markup(BRANCH)).count("skipped") == expected_count


def test_implausible_output_is_replaced_by_that_of_the_whole_prompt(scripted):
    scripted.probabilities, scripted.regrets = {"cat": 0.99}, [30.0]
    scripted.replies = {"Otherwise": "From the whole prompt.", "": "Implausible."}
    *deltas, answer = scripted.submit_markup(BRANCH)
    assert "".join(delta.text for delta in deltas) == "From the whole prompt."
    assert "skipped" not in get_statuses(answer) and "implausible" in answer.report["notes"][-1]


def test_output_resumes_after_the_plausibility_check(scripted):
    scripted.probabilities, scripted.replies = {"cat": 0.99}, {"": "A poodle. " * 8}
    assert scripted.answer_markup(BRANCH).text == "A poodle. " * 8


@pytest.mark.parametrize(
    ("probabilities", "expected_indices"),
    [((0.9, 0.1), [1, 2]), ((0.1, 0.9), [0, 2]), ((0.1, 0.1), [0, 1]), ((0.9, 0.9), [])],
)
def test_several_conditions_select_one_arm_or_none(scripted, probabilities, expected_indices):
    scripted.probabilities = dict(zip(("red", "blue"), probabilities, strict=True))
    answer = scripted.answer_markup(
        "Look at the flag.\n- If <c1>it is red</c>, <t arm=1>stop</t>.\n"
        "- If <c2 alt=1>it is blue</c>, <t arm=2>wait</t>.\n"
        "- <e3 alt=1>Otherwise</e>, <t arm=3>go</t>."
    )
    statuses = get_statuses(answer)
    assert [n for n, status in enumerate(statuses) if status == "skipped"] == expected_indices


@pytest.mark.parametrize(
    ("markup", "expected"),
    [
        (STAGED, "1. That is 13.\n\n2. 39."),
        (STAGED.replace("\n", "\r\n\r\n"), "1. That is 13.\n\n2. 39."),
        (f"Step 1: {SUM}\nStep 2: {PARITY}", "Step 1: That is 13.\n\nStep 2: 39."),
        (f"{SUM} Then, i{PARITY[1:]}", "That is 13.\n\n39."),
    ],
)
def test_dependent_condition_is_evaluated_on_the_earlier_answer(scripted_sums, markup, expected):
    answer = scripted_sums.answer_markup(markup)
    first, second = scripted_sums.prompts
    assert first == "Add 4 and 9." and second.endswith("that the result is even, triple it.")
    assert scripted_sums.probes[0].messages[1].content == "That is 13."
    assert scripted_sums.requests[1].messages[1].content == "That is 13."
    assert (answer.text, get_statuses(answer)) == (expected, ["answered", "skipped", "answered"])


def test_independent_subtask_decodes_while_a_branch_waits(scripted_sums):
    answer = scripted_sums.answer_markup(f"{STAGED}\n3. <t>Name a river.</t>")
    assert [prompt[:6] for prompt in scripted_sums.prompts] == ["Add 4 ", "Name a", "Since "]
    assert answer.text == "1. That is 13.\n\n2. 39.\n\n3. Fine."


def test_false_condition_without_alternative_adds_no_output(scripted_sums):
    answer = scripted_sums.answer_markup(f"{SUM} {PARITY.partition(' <e3')[0]}")
    assert (answer.text, answer.finish_reason) == ("That is 13.", "stop")
    assert get_statuses(answer) == ["answered", "skipped"]


def test_max_tokens_applies_across_segments(scripted_sums):
    complete = scripted_sums.answer_markup(STAGED)
    for limit in range(1, complete.output_tokens):
        answer = scripted_sums.answer_markup(STAGED, max_tokens=limit)
        assert (answer.finish_reason, complete.text.startswith(answer.text)) == ("length", True)
        assert answer.output_tokens <= limit


def test_segment_over_context_window_finishes_with_length(scripted_sums, monkeypatch):
    scripted_sums.replies["4 and 9"] = "That is 13, " + "yes " * 12
    scripted_sums.probabilities = {}
    context_window = scripted_sums.answer_markup(STAGED).input_tokens + 30
    monkeypatch.setattr(scripted_sums.model.engine.loaded_model, "context_window", context_window)
    answer = scripted_sums.answer_markup(STAGED)
    assert (answer.finish_reason, get_statuses(answer)[0]) == ("length", "answered")


@pytest.mark.parametrize(("steering", "call_count"), [("auto", 1), ("off", 2)])
def test_bound_tools_are_not_called_for_both_arms_in_one_turn(scripted, steering, call_count):
    calls = ", ".join(f'{{"name": "{name}", "arguments": {{}}}}' for name in ("dog", "river"))
    scripted.replies = {"": f"<tool_call>[{calls}]</tool_call>"}
    tools = [{"name": "dog"}, {"name": "river"}]
    answer = scripted.answer_markup(BRANCH, tools=tools, steering=steering)
    assert len(answer.tool_calls) == call_count
