import json
from itertools import count

import pytest
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult

from ata_integrations.errors import CutOffError
from ata_integrations.evaluation import evaluate, load_cases, load_results, summarise
from ata_integrations.evaluation.agent_loop import MAX_TURN_COUNT
from ata_integrations.evaluation.suites.tool_calls import compute_metrics
from ata_integrations.langchain import ChatATA
from ata_integrations.protocol.request import ToolCall

LOOKUP, CANCEL, EMAIL = (
    ToolCall(id="", name=name, arguments={"order_id": "1190"})
    for name in ("get_order", "cancel_order", "email_tracking")
)


def make_calls(name, *arguments):
    return [ToolCall(id="", name=name, arguments=values) for values in arguments]


def is_right(case, *turns):
    return compute_metrics(case, turns)["fully right"] == (1, 1)


@pytest.fixture
def order_case():
    """Its `then` arm, `CANCEL`, is selected."""
    return load_cases(["agent-branches"], 1, split="tune")[0]


@pytest.fixture
def scripted_turns(monkeypatch):
    """The calls or the exception of each turn of `ChatATA`, and the inputs of those turns."""
    turns, inputs, call_ids = [], [], count()

    def generate_turn(_, messages, **settings):
        inputs.append(messages)
        if isinstance(turn := turns.pop(0), Exception):
            raise turn
        calls = [{"id": str(next(call_ids)), "name": c.name, "args": c.arguments} for c in turn]
        usage = {"input_tokens": 10, "output_tokens": 3, "total_tokens": 13}
        message = AIMessage("", tool_calls=calls, usage_metadata=usage)
        return ChatResult(generations=[ChatGeneration(message=message)])

    monkeypatch.setattr(ChatATA, "_generate", generate_turn)
    return turns, inputs


def test_bfcl_calls_match_in_any_order_and_turn_with_accepted_values(data_directory):
    [case] = load_cases(["bfcl"], 1, data=data_directory)
    first = {"item": case.prompt.split()[1].upper()}
    assert is_right(case, make_calls("weigh", {"item": "fig", "scale": 1.0}, first))
    assert is_right(case, make_calls("weigh", first), make_calls("weigh", {"item": "fig"}))
    for arguments in ([first], [first, first], [first, {"item": "fig", "scale": True}]):
        assert not is_right(case, make_calls("weigh", *arguments))


@pytest.mark.parametrize(
    ("turns", "expected"),
    [
        ([[LOOKUP], [LOOKUP], [CANCEL]], (1, 0, 0, 3)),
        ([[LOOKUP, CANCEL]], (1, 0, 1, 2)),
        ([[LOOKUP, CANCEL, EMAIL]], (0, 1, 1, 3)),
        ([[], [CANCEL]], (0, 0, 1, 1)),
        ([[LOOKUP], []], (0, 0, 0, 1)),
        ([[LOOKUP], [CANCEL], [CANCEL]], (0, 0, 0, 3)),
        ([[LOOKUP], make_calls("cancel_order", {"order_id": "7"})], (0, 0, 0, 2)),
    ],
)
def test_branch_metrics(order_case, turns, expected):
    names = ("fully right", "wrong arm acted", "acted before lookup", "calls per 100")
    expected_metrics = {name: (value, 1) for name, value in zip(names, expected, strict=True)}
    assert compute_metrics(order_case, turns) == expected_metrics


def test_branch_splits_share_no_tool():
    tune, test = (load_cases(["agent-branches"], split=split) for split in ("tune", "test"))
    assert len({case.prompt for case in test}) == 60
    tune_names = {tool.name for case in tune for tool in case.tools}
    assert tune_names.isdisjoint(tool.name for case in test for tool in case.tools)


def test_no_tool_case_is_right_only_without_calls(data_directory):
    [case] = load_cases(["no-tool"], 1, data=data_directory)
    assert is_right(case, [])
    assert not is_right(case, make_calls("search_tasks", {"person": "A"}))


def test_workbench_metric_value_selects_the_expected_calls(data_directory):
    outcomes = set()
    for case in load_cases(["workbench"], split="tune", data=data_directory):
        value = float(case.reference["results"]["get_metric"].split()[3])
        is_satisfied = value > 10 if "more than" in case.prompt else value < 10
        turns = make_calls("get_metric", {}), make_calls("create_plot", {"metric": "any"})
        assert is_right(case, *turns) == is_satisfied
        outcomes.add(is_satisfied)
    assert outcomes == {False, True}


def test_dependent_call_must_take_the_earlier_result(data_directory):
    [case] = load_cases(["tool-steps"], 1, data=data_directory)
    grams = json.loads(case.reference["results"]["weigh"])["grams"]
    first_turn = make_calls("weigh", {"item": "any"})
    assert is_right(case, first_turn, make_calls("print", {"item": str(grams)}))
    assert not is_right(case, first_turn, make_calls("print", {"item": "its weight"}))


def test_agent_receives_results_and_all_turns_are_scored(tiny, order_case, scripted_turns):
    turns, inputs = scripted_turns
    turns += [[LOOKUP], [CANCEL], []]
    [result] = evaluate(tiny, [order_case], ["direct"])
    assert [messages[-1].text for messages in inputs[1:]] == [
        "Status: not shipped.",
        "cancel_order succeeded.",
    ]
    assert result.metrics["fully right"] == (1, 1)
    assert (result.input_tokens, result.output_tokens, result.cut) == (30, 9, False)


@pytest.mark.parametrize(
    ("script", "expected_call_count"),
    [([[EMAIL]] * 20, MAX_TURN_COUNT), ([[EMAIL], CutOffError("Truncated.")], 1)],
)
def test_truncated_loop_keeps_its_earlier_calls(
    tiny, order_case, scripted_turns, script, expected_call_count
):
    scripted_turns[0].extend(script)
    [result] = evaluate(tiny, [order_case], ["direct"])
    assert result.cut
    assert result.metrics["wrong arm acted"] == (1, 1)
    assert result.metrics["calls per 100"] == (expected_call_count, 1)


def test_tool_suite_runs_and_stores_its_metrics(tiny, data_directory, tmp_path):
    [case] = load_cases(["bfcl"], 1, data=data_directory)
    evaluate(tiny, [case.model_copy(update={"budget": 4})], out=tmp_path / "results")
    rows = summarise(load_results(tmp_path / "results"))
    assert [(row.suite, row.method, row.score, row.gain) for row in rows[:2]] == [
        ("bfcl, fully right", "direct", 0, None),
        ("bfcl, fully right", "auto", 0, 0),
    ]
