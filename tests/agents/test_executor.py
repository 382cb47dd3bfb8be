"""Each framework's agent follows the plan. Without one, the scripted model runs both arms."""

import pytest

from tests.agents.scripted_agent import ORDER, get_probe_name
from tests.annotated import annotate

PARALLEL = annotate("<t>Look up order 7.</t> <t>Email Ann.</t>")
CHAIN = annotate("<t1>Look up order 7</t> and <t needs=1>email its owner</t>.")


def get_offered_names(turn):
    return sorted(tool["function"]["name"] for tool in turn["tools"])


@pytest.mark.parametrize(
    ("result", "arm", "prompt", "statuses"),
    [
        ("is late", "cancel", "Since order 1190 is late, cancel it.", ["done", "done", "skipped"]),
        (
            "on time",
            "email",
            "Since it is not true that order 1190 is late, email the tracking number.",
            ["done", "skipped", "done"],
        ),
    ],
)
async def test_only_the_selected_arm_acts_after_the_lookup(agent, result, arm, prompt, statuses):
    agent.results = {"look_up": [result]}
    assert await agent.run(ORDER) == f"Result: {result}.\n\nResult: ok."
    assert agent.calls == ["look_up", arm]
    assert agent.prompts == ["Look up order 1190.", prompt]
    assert [step["status"] for step in agent.progress[0]] == ["running", "pending", "pending"]
    assert agent.statuses == statuses
    assert get_offered_names(agent.turns[0]) == ["look_up"]
    assert get_offered_names(agent.turns[2]) == [arm, "look_up"]
    conversations = [turn["messages"] for turn in agent.turns]
    assert all(messages == conversations[-1][: len(messages)] for messages in conversations)


async def test_condition_without_a_lookup_step_gets_a_turn_without_arms(agent):
    agent.results = {"look_up": ["on time"]}
    reply = await agent.run(
        annotate("I am Ann. <t arm=1>Cancel order 1190</t> if <c1>it is late</c>.")
    )
    assert agent.prompts == ["I am Ann.\n\nCheck whether order 1190 is late."]
    assert (agent.calls, agent.statuses) == (["look_up"], ["skipped"])
    assert reply.endswith('it is not true that order 1190 is late: "Cancel order 1190"')


@pytest.mark.parametrize("lookup", ["", "<t3>Look up order 1190.</t> "])
async def test_lookup_is_first_offered_only_its_own_tool(agent, lookup):
    agent.results = {"look_up": ["running", "is late"]}
    needs = " needs=3" if lookup else ""
    await agent.run(annotate(f"{lookup}If <c1{needs}>it is late</c>, <t arm=1>cancel it</t>."))
    assert list(map(get_offered_names, agent.turns[:2])) == [["look_up"], ["email", "look_up"]]
    assert agent.calls == ["look_up", "look_up", "cancel"]


async def test_undetermined_condition_takes_neither_arm(agent):
    reply = await agent.run(ORDER)
    assert "I could not determine whether order 1190 is late" in reply
    assert reply.count("Result: ok.") == 1
    assert (agent.calls, agent.statuses) == (["look_up"] * 2, ["done", "failed", "failed"])


@pytest.mark.parametrize(("result", "arms"), [("is late", []), ("on time", ["cancel"])])
@pytest.mark.parametrize(
    "markup",
    [
        "<t arm=1>Cancel order 1190</t> if <c1>it is not late</c>.",
        "<t arm=2>Cancel order 1190</t> <e2 alt=1>unless</e> <c1>it is late</c>.",
        "<e2 alt=1>Unless</e> <c1>it is late</c>, <t arm=2>cancel order 1190</t>.",
    ],
)
async def test_negated_condition_or_exception_acts_on_the_opposite_answer(
    agent, markup, result, arms
):
    agent.results = {"look_up": [result]}
    reply = await agent.run(annotate(markup))
    assert agent.calls == ["look_up", *arms]
    assert ("Not done, because" in reply) == (not arms)
    assert all("unless" not in prompt.lower() for prompt in agent.prompts)


@pytest.mark.parametrize(
    ("result", "comparison", "arms"),
    [
        ("9 days", "Limit: > 5. Value: 9", ["cancel"]),
        ("5 days", "Limit: > 5. Value: 5", ["email"]),
        ("$1,250", "Limit: <= $900.5. Value: $1,250", ["email"]),
        ("-3 days", "Limit: < -2 days. Value: -3 days", ["cancel"]),
        ("9 days", "Limit: 5. Value: 9", []),
        ("90 minutes", "Limit: > 2 hours. Value: 90 minutes", []),
        (".3", "Limit: > 1. Value: .3", []),
        ("9 days, on time", "Limit: > 5. Value: 9", []),
    ],
)
async def test_comparison_is_calculated_unless_a_certain_answer_contradicts_it(
    agent, result, comparison, arms
):
    agent.results, agent.comparison = {"look_up": [result] * 2}, comparison
    await agent.run(ORDER)
    assert [name for name in agent.calls if name != "look_up"] == arms


async def test_reply_without_the_expected_call_is_redirected(agent):
    agent.results, agent.needs_redirect = {"look_up": ["is late"]}, True
    assert "I cannot" not in await agent.run(ORDER)
    assert (agent.calls, agent.statuses) == (["look_up", "cancel"], ["done", "done", "skipped"])


async def test_question_to_the_user_is_not_redirected(agent):
    def create_reply(messages):
        is_arm = not get_probe_name(messages) and "Since" in messages[-1]["content"]
        return "Shall I cancel it?" if is_arm else agent.create_reply(messages)

    agent.results, agent.server.reply = {"look_up": ["is late"]}, create_reply
    assert (await agent.run(ORDER)).endswith("Shall I cancel it?")
    assert (agent.calls, len(agent.turns)) == (["look_up"], 3)


@pytest.mark.parametrize(("result", "arm"), [("is late", "cancel"), ("on time", "email")])
async def test_separated_else_arm_follows_the_first_decision(agent, result, arm):
    agent.results = {"look_up": [result], "cancel": ["on time"]}
    markup = (
        "If <c1>it is late</c>, <t arm=1>cancel it</t>. <t>Write a haiku.</t> "
        "<e2 alt=1>Otherwise</e>, <t arm=2>email Ann</t>."
    )
    await agent.run(annotate(markup))
    assert agent.calls == ["look_up", arm]


async def test_step_whose_tool_is_never_called_fails(agent):
    def create_reply(messages):
        is_arm = not get_probe_name(messages) and "Since" in messages[-1]["content"]
        return "I have cancelled it." if is_arm else agent.create_reply(messages)

    agent.results, agent.server.reply = {"look_up": ["is late"]}, create_reply
    assert 'the model did not call cancel: "cancel it"' in await agent.run(ORDER)
    assert (agent.statuses, len(agent.turns)) == (["done", "failed", "skipped"], 4)


async def test_independent_steps_share_a_turn_that_sees_the_unchanged_request(agent):
    await agent.run(PARALLEL)
    assert (sorted(agent.calls), agent.statuses) == (["email", "look_up"], ["done", "done"])
    assert (agent.prompts, len(agent.turns)) == ([PARALLEL], 2)


async def test_dependent_step_waits_for_its_input(agent):
    await agent.run(CHAIN)
    assert agent.prompts == ["Look up order 7", "And email its owner."]
    assert agent.calls == ["look_up", "email"]


async def test_linked_step_with_the_same_tool_shares_the_turn(agent):
    text = annotate("<t1>Look up order 7.</t> <t needs=1>Look up order 8 in the same way.</t>")
    await agent.run(text)
    assert agent.turns[0]["messages"][-1]["content"] == text


async def test_missed_step_is_shown_alone(agent):
    agent.max_call_count, agent.results = 1, {"email": ["sent"]}
    assert await agent.run(PARALLEL) == "Result: ok.\n\nResult: sent."
    assert agent.prompts == ["Look up order 7.", "Email Ann."]
    assert (agent.calls, agent.statuses) == (["look_up", "email"], ["done", "done"])


async def test_step_that_needs_no_tool_is_offered_none(agent):
    await agent.run(annotate("<t1>Look up order 7.</t> <t needs=1>Write a haiku about it.</t>"))
    assert agent.prompts[-1] == "Write a haiku about it." and not agent.turns[-1].get("tools")
    assert agent.statuses == ["done", "done"]


async def test_tool_error_is_retried(agent):
    agent.results = {"look_up": [TimeoutError(), "is late"]}
    await agent.run(ORDER)
    assert agent.calls == ["look_up", "look_up", "cancel"]


@pytest.mark.parametrize(("can_retry", "call_count"), [(True, 2), (False, 1)])
async def test_failed_step_blocks_its_dependents_and_is_reported(agent, can_retry, call_count):
    agent.results, agent.can_retry = {"look_up": [TimeoutError()] * 9}, can_retry
    reply = await agent.run(ORDER)
    assert (agent.calls, agent.statuses) == (["look_up"] * call_count, ["failed"] * 3)
    assert 'a tool call failed: "Look up order 1190."' in reply and '"cancel it"' in reply


async def test_polling_repeats_a_call_until_its_step_is_served(agent):
    agent.results = {"look_up": ["running", "running", "finished"]}
    await agent.run(CHAIN)
    assert agent.calls == ["look_up"] * 3 + ["email"]


async def test_tool_output_adds_no_step(agent):
    agent.results = {"look_up": [ORDER]}
    await agent.run(CHAIN)
    assert (agent.calls, len(agent.statuses)) == (["look_up", "email"], 2)


@pytest.mark.parametrize(
    "text",
    [
        "Look up order 7.",
        annotate("For each order, if <c1 open>it is late</c>, <t arm=1>cancel it</t>."),
    ],
)
async def test_single_task_or_per_item_condition_runs_unchanged(agent, text):
    await agent.run(text)
    assert len(agent.server.requests) == 2 + ("each" in text)
    assert (agent.prompts, len(agent.turns), agent.progress) == ([text], 2, [])


async def test_nested_branch_and_later_step_keep_their_order(agent):
    agent.results = {"look_up": ["is late", "is late"]}
    markup = (
        "If <c1>it is late</c>, then if <c2 arm=1>it is large</c>, <t arm=2>cancel it</t>. "
        "Finally, <t>email Ann</t>."
    )
    await agent.run(annotate(markup))
    assert agent.prompts == [
        "Check whether order 1190 is late.",
        "Check whether order 1190 is large.",
        "Since order 1190 is large, cancel it. Finally, email Ann.",
    ]
