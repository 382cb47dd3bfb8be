"""Checkpoints, streams and the other features of each framework, in the middle of a plan."""

import json

import pytest
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain.agents.structured_output import ToolStrategy
from langchain_core.messages import RemoveMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from llama_index.core.agent.workflow import AgentWorkflow
from llama_index.core.memory import ChatMemoryBuffer
from llama_index.core.workflow import Context, HumanResponseEvent, InputRequiredEvent
from pydantic import BaseModel

from ata_integrations.langchain import ATAMiddleware
from tests.agents.scripted_agent import ORDER, ScriptedAgent
from tests.annotated import annotate, annotate_constraint
from tests.chat_server import PROMPT_TOKEN_COUNT

CONFIG = {"configurable": {"thread_id": "1"}}
REPLY = "Result: is late.\n\nResult: ok."


@pytest.fixture
def agent(chat_server):
    agent = ScriptedAgent(chat_server, "langchain")
    agent.results = {"look_up": ["is late"]}
    return agent


def test_model_runs_both_arms_without_the_middleware(agent):
    agent.create_langchain_agent(middleware=[]).invoke({"messages": [ORDER]})
    assert sorted(agent.calls) == ["cancel", "email", "look_up"]


def test_stored_messages_have_the_request_the_report_and_the_usage_of_every_turn(agent):
    messages = agent.create_langchain_agent().invoke({"messages": [ORDER]})["messages"]
    assert [message.type for message in messages] == ["human", "ai", "tool", "ai", "tool", "ai"]
    assert (messages[0].text, messages[-1].text) == (ORDER, REPLY)
    subtasks = messages[-1].response_metadata["ata"]["subtasks"]
    assert [subtask["status"] for subtask in subtasks] == ["called", "called", "skipped"]
    input_count = sum(message.usage_metadata["input_tokens"] for message in messages[1::2])
    assert input_count == PROMPT_TOKEN_COUNT * len(agent.turns)


def test_message_stream_has_each_reply_once_and_no_probe(agent):
    events = agent.create_langchain_agent().stream({"messages": [ORDER]}, stream_mode="messages")
    text = "".join(message.text for message, _ in events if message.type != "tool")
    assert text == REPLY.replace("\n", "")


@pytest.mark.parametrize("is_async", [False, True])
async def test_new_graph_resumes_from_a_checkpoint_in_mid_plan(agent, is_async):
    checkpointer = InMemorySaver()

    async def invoke_new_graph(inputs):
        middleware = [HumanInTheLoopMiddleware({"cancel": True}), ATAMiddleware()]
        graph = agent.create_langchain_agent(middleware, checkpointer=checkpointer)
        return await graph.ainvoke(inputs, CONFIG) if is_async else graph.invoke(inputs, CONFIG)

    assert "__interrupt__" in await invoke_new_graph({"messages": [ORDER]})
    assert agent.calls == ["look_up"]
    state = await invoke_new_graph(Command(resume={"decisions": [{"type": "approve"}]}))
    assert (agent.calls, state["messages"][-1].text) == (["look_up", "cancel"], REPLY)


def test_new_user_message_replaces_an_unfinished_plan(agent):
    graph = agent.create_langchain_agent(checkpointer=InMemorySaver(), interrupt_after=["tools"])
    graph.invoke({"messages": [ORDER]}, CONFIG)
    graph.invoke({"messages": ["Just email Ann."]}, CONFIG)
    graph.invoke(None, CONFIG)
    assert (agent.calls, agent.prompts) == (["look_up", "email"], [ORDER, "Just email Ann."])


def test_request_whose_replies_were_removed_is_planned_again(agent):
    agent.results = {"look_up": ["is late", "on time"]}
    graph = agent.create_langchain_agent(checkpointer=InMemorySaver())
    _, *replies = graph.invoke({"messages": [ORDER]}, CONFIG)["messages"]
    graph.invoke({"messages": [RemoveMessage(reply.id) for reply in replies]}, CONFIG)
    assert agent.calls == ["look_up", "cancel", "look_up", "email"]


def test_unparsable_call_fails_its_step_and_keeps_the_earlier_replies(agent, chat_server):
    def create_reply(messages):
        reply = agent.create_reply(messages)
        if isinstance(reply, list) and agent.calls:
            reply[0]["tool_calls"][0]["function"]["arguments"] = "not JSON"
        return reply

    chat_server.reply = create_reply
    reply = agent.create_langchain_agent().invoke({"messages": [ORDER]})["messages"][-1]
    assert reply.text.startswith("Result: is late.\n\nNot done")
    subtasks = reply.response_metadata["ata"]["subtasks"]
    assert [subtask["status"] for subtask in subtasks] == ["called", "unanswered", "skipped"]


def test_constraint_in_the_system_prompt_gets_a_closing_turn(agent):
    system_prompt = annotate_constraint("Reply with exactly one line.")
    graph = agent.create_langchain_agent(system_prompt=system_prompt)
    assert graph.invoke({"messages": [ORDER]})["messages"][-1].text == "Result: none."
    assert agent.prompts[-1].endswith(ORDER) and not agent.turns[-1].get("tools")
    assert all(turn["messages"][0]["content"] == system_prompt for turn in agent.turns)


def test_response_format_applies_only_to_a_closing_turn(agent, chat_server):
    class Outcome(BaseModel):
        action: str

    def create_reply(messages):
        if "Outcome" in json.dumps(chat_server.requests[-1].get("tools")):
            return [agent.create_call(0, "Outcome", action=agent.calls[-1])]
        return agent.create_reply(messages)

    chat_server.reply = create_reply
    graph = agent.create_langchain_agent(response_format=ToolStrategy(Outcome))
    assert graph.invoke({"messages": [ORDER]})["structured_response"] == Outcome(action="cancel")


async def test_global_constraint_gets_one_reply_instead_of_joined_ones(agent):
    text = annotate("<t1>Look up order 7.</t> <t needs=1>Email its owner.</t> <g>Use one word.</g>")
    assert await agent.run(text) == "Result: none."
    assert agent.prompts[-1].endswith(text) and not agent.turns[-1].get("tools")


async def test_new_function_agent_resumes_from_a_serialized_context_in_mid_plan(agent):
    async def cancel(ctx: Context) -> str:
        """Cancel, once a person has agreed."""
        await ctx.wait_for_event(HumanResponseEvent, InputRequiredEvent(), waiter_id="cancel")
        return agent.create_tool("cancel")()

    tools = [agent.create_tool("look_up"), cancel, agent.create_tool("email")]
    memory = ChatMemoryBuffer.from_defaults()
    handler = agent.create_function_agent(tools).run(user_msg=ORDER, memory=memory)
    async for event in handler.stream_events():
        if isinstance(event, InputRequiredEvent):
            checkpoint = json.dumps(handler.ctx.to_dict())
            await handler.cancel_run()
    assert agent.calls == ["look_up"]
    resumed = agent.create_function_agent(tools)
    handler = resumed.run(ctx=Context.from_dict(resumed, json.loads(checkpoint)))
    await handler.ctx.store.set("memory", memory)  # `to_dict` omits what it cannot serialize.
    handler.ctx.send_event(HumanResponseEvent())
    assert ((await handler).response.content, agent.calls) == (REPLY, ["look_up", "cancel"])


async def test_next_run_in_a_context_has_its_own_plan(agent):
    function_agent = agent.create_function_agent(initial_state={"user": "Ann"})
    context = Context(function_agent)
    await function_agent.run(user_msg=ORDER, ctx=context)
    assert "Ann" in agent.prompts[0] and "cancel" not in agent.prompts[0]
    await function_agent.run(user_msg="Email Bo.", ctx=context)
    assert agent.calls == ["look_up", "cancel", "email"] and "Email Bo." in agent.prompts[-1]


async def test_tool_that_both_arms_use_is_offered_after_a_handoff(agent):
    agents = [
        agent.create_function_agent([agent.create_tool(name)], name=key, description=key)
        for key, name in {"reader": "look_up", "clerk": "email"}.items()
    ]
    text = annotate(
        "If <c1>it is late</c>, <t arm=1>email Ann</t>. <e2 alt=1>Else</e> <t arm=2>email Bo</t>."
    )
    await AgentWorkflow(agents, root_agent="reader").run(user_msg=text)
    assert agent.calls == ["look_up", "email"]


async def test_plan_continues_after_a_handoff(agent):
    tools = {"reader": ["look_up"], "clerk": ["cancel", "email"]}
    agents = [
        agent.create_function_agent(list(map(agent.create_tool, names)), name=key, description=key)
        for key, names in tools.items()
    ]
    output = await AgentWorkflow(agents, root_agent="reader").run(user_msg=ORDER)
    assert (output.response.content, agent.calls) == (REPLY, ["look_up", "cancel"])
