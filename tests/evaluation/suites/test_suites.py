"""The built-in suites are deterministic and scorable, and their splits are disjoint."""

from collections import Counter

import pytest

from ata_integrations.errors import DataError, RequestError
from ata_integrations.evaluation import load_cases, score_reply
from ata_integrations.evaluation.suites import SUITES
from ata_integrations.evaluation.suites.wordings import LAYOUTS

GENERATED_SUITES = [name for name, suite in SUITES.items() if suite.generator]
SCORED_SUITES = [name for name in GENERATED_SUITES if SUITES[name].family != "control"]
PUBLIC_SUITES = [
    *("svamp", "gsm8k", "svamp-rest", "gsm8k-rest", "layouts", "dependent-steps", "conditionals"),
    *("xquad", "xquad-branch", "ifeval", "mt-bench", "retrieval-prose", "retrieval-multihop"),
]


@pytest.mark.parametrize("name", GENERATED_SUITES)
def test_smaller_sample_is_a_prefix_and_splits_are_disjoint(name):
    test, tune = (load_cases([name], 12, split=split) for split in ("test", "tune"))
    assert load_cases([name], 5) == test[:5]
    assert len({case.prompt for case in test + tune}) == 24


@pytest.mark.parametrize("split", ["tune", "test"])
@pytest.mark.parametrize("name", SCORED_SUITES)
def test_reference_reply_is_right_and_echoed_prompt_is_not(name, split):
    for case in load_cases([name], 16, split=split):
        parts = [text for _, text in case.ideal]
        numbered = "\n".join(f"{n}. {text}" for n, text in enumerate(parts, 1))
        for reply in (numbered, "\n\n".join(parts), " ".join(parts)):
            assert set(score_reply(case, reply)) == {"right"}, reply
        assert set(score_reply(case, case.prompt)) != {"right"}
        assert len(case.structure.leaves()) == case.size


@pytest.mark.parametrize("name", PUBLIC_SUITES)
def test_public_suites_are_built_from_their_files(name, data_directory):
    cases = load_cases([name], 4, data=data_directory)
    assert len(cases) == 4
    for case in cases:
        reply = "\n".join(f"{n}. {''.join(k.answers)}" for n, k in enumerate(case.checks, 1))
        assert score_reply(case, reply) == ["right"] * len(case.checks)


def test_rest_suite_has_the_benchmark_layout(data_directory):
    [case] = load_cases(["svamp-rest:2"], 1, data=data_directory)
    first, second = (check.task for check in case.checks)
    assert case.prompt.startswith(f"Q1: {first}\n\nQ2: {second}\n\n\nAnswer the above questions")
    reply = "\n".join(rf"Q{n}: \boxed{{{k.answers[0]}}}" for n, k in enumerate(case.checks, 1))
    assert score_reply(case, reply) == ["right", "right"]


def test_layouts_suite_renders_the_same_problems_in_every_layout(data_directory):
    cases = load_cases(["layouts:3"], len(LAYOUTS), data=data_directory)
    assert [case.wording for case in cases] == [layout.name for layout in LAYOUTS]
    assert len({tuple(check.task for check in case.checks) for case in cases}) == 1


def test_dependent_steps_state_their_facts_in_item_one_or_in_a_passage(data_directory):
    in_item, in_passage = load_cases(["dependent-steps"], 2, data=data_directory)
    assert "figs a day" in in_item.structure.leaves()[0].text and not in_item.context
    assert "figs a day" in in_passage.context
    assert in_item.structure.kind == in_passage.structure.kind == "chain"


def test_conditionals_select_each_arm_equally_often(data_directory):
    cases = load_cases(["conditionals"], 24, data=data_directory)
    answers = Counter(case.checks[0].answers[0] for case in cases if case.wording == "workbench")
    assert answers == {"Dmitri": 2, "Aisha": 2}
    for case in cases:
        [check] = case.checks
        assert score_reply(case, f"{check.answers[0]} or {check.rivals[0]}") == ["mixed"]


def test_people_suites_partition_the_labelled_prompts(data_directory):
    multiple = load_cases(["multi-request"], data=data_directory)
    single, ifeval = load_cases(["single-tasks"], 2, data=data_directory)
    assert [(case.wording, case.size) for case in multiple] == [("parallel", 2), ("chain", 2)]
    assert (single.prompt, ifeval.wording) == ("Name a fruit.", "ifeval")


def test_wrapped_suite_states_the_task_in_each_kind_of_turn(data_directory):
    cases = load_cases(["wrapped"], 100, data=data_directory)
    roles = {case.wording: {role for role, _ in case.turns} for case in cases}
    assert roles == {"same turn": set(), "system": {"system"}, "history": {"user", "assistant"}}
    assert not any("{data}" in case.prompt for case in cases)


def test_conversation_checks_reject_one_draft_per_edit():
    cases = load_cases(["conversations"], split="tune")
    [case] = [case for case in cases if case.wording == "edits of one draft"]
    draft = "Hi Anna, the meeting is on Friday in room 9."
    assert score_reply(case, draft) == ["right", "right"]
    assert score_reply(case, f"{draft}\n{draft}") == ["right", "wrong"]


@pytest.mark.parametrize("name", ["svamp", "xquad", "dependent-steps"])
def test_public_splits_share_no_row(name, data_directory):
    tune, test = (
        {
            case.context or case.checks[0].task
            for case in load_cases([name], 30, split=split, data=data_directory)
        }
        for split in ("tune", "test")
    )
    assert tune and test and not tune & test


@pytest.mark.parametrize(
    ("name", "cause"), [("math", "no suite"), ("maths:9", "2 to 8"), ("maths@x", "follow the @")]
)
def test_invalid_suite_name_is_rejected_with_cause(name, cause):
    with pytest.raises(RequestError, match=cause):
        load_cases([name])


def test_missing_or_malformed_data_raises_data_error(tmp_path):
    (tmp_path / "svamp.jsonl").write_text('{"Body": "x"}')
    for directory, cause in [
        (None, "--data"),
        (tmp_path / "no", "Cannot read"),
        (tmp_path, "fields"),
    ]:
        with pytest.raises(DataError, match=cause):
            load_cases(["svamp"], data=directory)
