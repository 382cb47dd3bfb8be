"""`AgentExecutor` in a `FunctionAgent`, alone or in an `AgentWorkflow`."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import Any

from llama_index.core.agent.workflow import AgentOutput, FunctionAgent, ToolCallResult
from llama_index.core.agent.workflow.agent_context import AgentContext
from llama_index.core.base.llms.types import ChatMessage, TextBlock, ToolCallBlock
from llama_index.core.memory import BaseMemory
from llama_index.core.tools import AsyncBaseTool
from llama_index.core.workflow import Context, Event

from ata_integrations.agents.executor import AgentExecutor, Turn
from ata_integrations.agents.planner import create_state
from ata_integrations.agents.state import AgentState, StepProgress
from ata_integrations.errors import RequestError
from ata_integrations.execution.backend import Model
from ata_integrations.execution.driver import arun_program, await_function
from ata_integrations.execution.identification import identify_request
from ata_integrations.llama_index.backend import adapt_model
from ata_integrations.llama_index.messages import convert_message, convert_tool
from ata_integrations.protocol.request import Message, Request

_STATE_KEY, _TURN_SCRATCHPAD_KEY = "ata_state", "ata_scratchpad"


class PlanProgress(Event):
    """The status of each step of the request."""

    steps: list[StepProgress]


class ATAFunctionAgent(FunctionAgent):
    """A `FunctionAgent` that follows the plan of the user's request, with any function-calling LLM.

    The model sees only the sub-tasks that are ready, and an arm of a branch only after its
    condition has been decided. The agents of one `AgentWorkflow` share the plan.
    """

    async def take_step(
        self,
        ctx: AgentContext,
        llm_input: list[ChatMessage],
        tools: Sequence[AsyncBaseTool],
        memory: BaseMemory,
    ) -> AgentOutput:
        """Run the plan until the model calls a tool, or the final reply is complete."""
        scratchpad = await ctx.store.get(self.scratchpad_key, default=[])
        messages = [*llm_input, *scratchpad]
        index = max((n for n, message in enumerate(messages) if message.role == "user"), default=0)
        model = adapt_model(self.llm)
        state = await _load_state(ctx, model, messages[: index + 1])
        if not (state and tools and state.plan.message in _convert_text(messages[index]).content):
            return await super().take_step(ctx, llm_input, tools, memory)
        *history, user_message = messages[: index + 1]
        stored, outputs = messages[index + 1 :], list[AgentOutput]()

        async def take_turn(turn: Turn) -> str | None:
            text = turn.replace_request(convert_message(user_message).content)
            first = user_message.model_copy(update={"blocks": [TextBlock(text=text)]})
            later = (
                stored[item]
                if isinstance(item, int)
                else ChatMessage(role=item.role, content=item.content)
                for item in turn.messages
            )
            # The copy has an empty scratchpad, so the model sees nothing but the turn's messages.
            settings: dict[str, Any] = {"scratchpad_key": _TURN_SCRATCHPAD_KEY}
            offered = [tool for tool in tools if tool.metadata.name not in turn.hidden_tool_names]
            if turn.messages or not offered or self.initial_tool_choice in turn.hidden_tool_names:
                settings["initial_tool_choice"] = None
            await ctx.store.set(_TURN_SCRATCHPAD_KEY, [])
            output = await FunctionAgent.take_step(
                self.model_copy(update=settings),
                ctx,
                [*history, first, *later],
                offered,
                memory,
            )
            outputs.append(output)
            return None if output.tool_calls else output.response.content or ""

        executor = AgentExecutor(
            state,
            model,
            list(map(convert_tool, tools)),
            list(map(_convert_text, stored)),
            lambda turn: await_function(partial(take_turn, turn)),
            lambda: ctx.write_event_to_stream(PlanProgress(steps=state.get_progress())),
            handoff_name="handoff",
        )
        final_text = await arun_program(executor.run())
        output = outputs[-1]
        if final_text is not None:
            output.response = ChatMessage(role="assistant", content=final_text)
        await ctx.store.set(_STATE_KEY, state.model_dump_json())
        await ctx.store.set(self.scratchpad_key, [*scratchpad, output.response])
        return output

    async def handle_tool_call_results(
        self, ctx: Context, results: list[ToolCallResult], memory: BaseMemory
    ) -> None:
        """Also mark the results that are errors, which `FunctionAgent` does not record."""
        await super().handle_tool_call_results(ctx, results, memory)
        failed_ids = {result.tool_id for result in results if result.tool_output.is_error}
        if failed_ids and await ctx.store.get(_STATE_KEY, default=None):
            scratchpad = await ctx.store.get(self.scratchpad_key)
            for message in scratchpad[-len(results) :]:
                if message.additional_kwargs.get("tool_call_id") in failed_ids:
                    message.additional_kwargs["is_error"] = True
            await ctx.store.set(self.scratchpad_key, scratchpad)


async def _load_state(
    ctx: AgentContext, model: Model, messages: Sequence[ChatMessage]
) -> AgentState | None:
    """Return the stored state, or plan the last of ``messages`` in the first step of a run."""
    if await ctx.store.get("num_iterations", default=0):
        state_json = await ctx.store.get(_STATE_KEY, default=None)
        return AgentState.model_validate_json(state_json) if state_json else None
    await ctx.store.set(_STATE_KEY, None)
    try:
        convert_message(messages[-1])
    except RequestError:  # The tagger reads no media.
        return None
    instruction = await ctx.store.get("user_msg_str", default=None)
    request = Request.model_construct(
        messages=tuple(map(_convert_text, messages)), instruction=instruction
    )
    structure = await asyncio.to_thread(identify_request, request)
    return await arun_program(create_state(model, structure))


def _convert_text(message: ChatMessage) -> Message:
    """Convert ``message`` for the tagger or a probe, which read no media."""
    try:
        return convert_message(message)
    except RequestError:
        blocks = [b for b in message.blocks if isinstance(b, TextBlock | ToolCallBlock)]
        return convert_message(message.model_copy(update={"blocks": blocks}))
