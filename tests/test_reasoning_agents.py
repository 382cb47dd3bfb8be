"""Agents on trained reasoning models. Run with `pytest -m large`; each model needs 8 GB."""

import asyncio

import pytest
from langchain.agents import create_agent
from llama_index.core.agent.workflow import AgentStream, FunctionAgent

from ata_integrations.langchain import ChatATA
from ata_integrations.llama_index import ATA

pytestmark = pytest.mark.large

MODEL_IDS = ["HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-3.3-2b-instruct"]
SYSTEM_PROMPT = "Be brief."
QUESTION = "How many lamps are in stock?"


def create_tool(calls):
    def get_stock(item: str) -> str:
        """Get an item's stock count."""
        calls.append(item)
        return "37"

    return get_stock


async def run_langchain_agent(settings, tool):
    agent = create_agent(ChatATA(**settings), [tool], system_prompt=SYSTEM_PROMPT)
    inputs = {"messages": [("user", QUESTION)]}
    async for state in agent.astream(inputs, {"recursion_limit": 4}, stream_mode="values"):
        print(state["messages"][-1].content_blocks)
    reasoning = [m.additional_kwargs.get("reasoning_content", "") for m in state["messages"]]
    return state["messages"][-1].text, "".join(reasoning)


async def run_llama_index_agent(settings, tool):
    agent = FunctionAgent(llm=ATA(**settings), tools=[tool], system_prompt=SYSTEM_PROMPT)
    handler = agent.run(QUESTION, max_iterations=3)
    events = [event async for event in handler.stream_events() if isinstance(event, AgentStream)]
    return (await handler).response.content, "".join(e.thinking_delta or "" for e in events)


@pytest.mark.parametrize("model_id", MODEL_IDS)
async def test_agents_call_tool_and_answer_with_reasoning_on_and_off(model_id):
    async def run_agent(run, reasoning):
        calls = []
        settings = {"model": model_id, "reasoning": reasoning, "temperature": 0, "max_tokens": 400}
        text, reasoning_text = await run(settings, create_tool(calls))
        print(f"{run.__name__} {reasoning=}: {calls=} {text=} {reasoning_text=}")
        return reasoning, calls, text, reasoning_text

    # The four runs share each forward pass.
    runs = [
        run_agent(run, reasoning)
        for run in (run_langchain_agent, run_llama_index_agent)
        for reasoning in (False, True)
    ]
    for reasoning, calls, text, reasoning_text in await asyncio.gather(*runs):
        assert [item.lower().rstrip("s") for item in calls] == ["lamp"]
        assert "37" in text
        assert "<" not in text
        assert bool(reasoning_text) == reasoning
