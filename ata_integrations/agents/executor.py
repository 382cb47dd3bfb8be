"""`AgentExecutor`, which runs a plan from one batch of tool results to the next tool calls.

The model sees a conversation in which the user asks for one stage at a time. That conversation
only grows, so its prefix stays cached. The agent's stored messages are never changed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress, dropwhile
from typing import Any, NamedTuple

from ata_integrations.agents import probes, prompts, tool_selection
from ata_integrations.agents.conditions import decide_condition
from ata_integrations.agents.state import AgentState, Stage
from ata_integrations.agents.tool_log import (
    MAX_RETRY_COUNT,
    ToolResult,
    collect_results,
    count_errors,
    count_failed_turns,
    format_log,
)
from ata_integrations.execution.backend import Backend, Model, Program, gather_programs
from ata_integrations.execution.conditions import select_arms
from ata_integrations.execution.coverage import MAX_SKIPPED_PROBABILITY, estimate_coverage
from ata_integrations.protocol.request import Message, Request, Tool
from ata_integrations.structure.segmenter import is_question


class Turn(NamedTuple):
    """One call of the agent's model."""

    request_text: str
    prompt: str
    """Replaces ``request_text`` in its user message."""
    messages: list[Message | int]
    """What follows it. An ``int`` indexes the stored messages after the request."""
    hidden_tool_names: set[str]
    is_closing: bool
    """Whether it writes the whole reply, so that a response format applies."""

    def replace_request(self, content: str) -> str:
        """Return the user message ``content`` as the model sees it."""
        before, _, after = content.rpartition(self.request_text)
        return before + self.prompt + after


@dataclass
class AgentExecutor:
    """Advances ``state`` in place."""

    state: AgentState
    model: Model
    tools: Sequence[Tool]
    messages: Sequence[Message]
    """The stored messages after the request."""
    take_turn: Callable[[Turn], Program[str | None]]
    """Calls the agent's model, and returns its text, or ``None`` if it called tools."""
    send_progress: Callable[[], None]
    has_response_format: bool = False
    handoff_name: str | None = None
    """A tool that passes the stage to another agent, and so serves no step."""

    def run(self) -> Program[str | None]:
        """Return the final reply, or ``None`` if the last turn's message is to be used as it is."""
        state, is_resumed = self.state, True
        while stage := (yield from self.model.use_backend(partial(self._advance, is_resumed))):
            self.send_progress()
            reply = yield from self.take_turn(self._build_turn(stage))
            if reply is None:
                return None
            stage.reply, is_resumed = reply.strip(), False
        self.send_progress()
        replies: list[str] = []
        for stage in state.stages:  # A look-up may repeat the step before it.
            if stage.reply and (stage.step_indices or stage.reply not in replies):
                replies.append(stage.reply)
        structure = state.plan.structure
        is_constrained = len(replies) > 1 and (structure.binding or structure.is_constrained)
        if self.has_response_format or is_constrained or is_resumed:
            yield from self.take_turn(self._build_turn(None))
            return None
        return "\n\n".join([*replies, *state.notes])

    def _advance(self, is_resumed: bool, backend: Backend) -> Program[Stage | None]:
        """Record what the last turn served, and return the stage of the next turn."""
        yield from tool_selection.update_selections(backend, self.state, self._step_tools)
        stage = self.state.stages[-1] if self.state.stages else None
        if stage and stage.reply is None:
            yield from self._review_results(backend, stage)
            return stage
        if stage and not is_resumed:
            if not stage.missed_tool_name and (
                name := (yield from self._find_missed_tool(backend, stage))
            ):
                stage.reply, stage.missed_tool_name = None, name
                return stage
            yield from self._finish_stage(backend, stage)
        return (yield from self._start_stage(backend))

    def _find_missed_tool(self, backend: Backend, stage: Stage) -> Program[str | None]:
        """Return the one tool of a stage that only replied, unless the reply asks the user."""
        names = self.state.get_stage_tools(stage)
        if len(stage.step_indices) > 1 or len(names) != 1 or self._collect_results(stage):
            return None
        called_names = {call.name for message in self.messages for call in message.tool_calls}
        is_excluded = names[0] in called_names | self.state.get_blocked_tools()
        if is_excluded or is_question(stage.reply or ""):
            return None
        tools = self._step_tools
        is_confirmed = yield from tool_selection.confirm_tools(backend, tools, stage.prompt, names)
        return names[0] if is_confirmed else None

    def _review_results(self, backend: Backend, stage: Stage) -> Program[None]:
        """Withdraw the tools from a stage once it has been served, or its retry has failed."""
        batches = self._collect_results(stage)
        failure_count = count_failed_turns(batches)
        if not (batches and stage.can_call) or 0 < failure_count <= MAX_RETRY_COUNT:
            return
        if not stage.step_indices:
            [is_served] = yield from probes.find_served(backend, batches, [stage.prompt])
            stage.can_call = not (failure_count or is_served)
            return
        indices = yield from self._record_calls(backend, stage)
        stage.can_call = not indices
        if indices and indices != stage.step_indices:  # The reply must not invent the others.
            is_first = stage is self.state.stages[0]
            stage.prompt = prompts.build_step_prompt(self.state.plan, indices, is_first=is_first)

    def _record_calls(self, backend: Backend, stage: Stage) -> Program[tuple[int, ...]]:
        """Finish and return the steps of ``stage`` whose calls succeeded or failed."""
        state, batches = self.state, self._collect_results(stage)
        open_indices, error_count = list(stage.step_indices), count_errors(batches[-1])
        if not (error_count and len(open_indices) == 1):
            tasks = [state.plan.steps[index].text for index in open_indices]
            verdicts = yield from probes.find_served(backend, batches, tasks)
            for index in compress(stage.step_indices, verdicts):
                state.execution.steps[index].set_outcome("called")
                open_indices.remove(index)
        if len(open_indices) <= error_count:
            state.fail_steps(open_indices, "a tool call failed")
        return tuple(index for index in stage.step_indices if state.is_finished(index))

    def _finish_stage(self, backend: Backend, stage: Stage) -> Program[None]:
        """Finish the steps that the reply serves. The others are pending again."""
        state, batches = self.state, self._collect_results(stage)
        if stage.can_call and batches and count_errors(batches[-1]):  # The model did not retry.
            yield from self._record_calls(backend, stage)
        if stage.missed_tool_name and not batches:
            state.fail_steps(stage.step_indices, f"the model did not call {stage.missed_tool_name}")
        indices = [index for index in stage.step_indices if not state.is_finished(index)]
        served_indices = indices if stage.reply or batches else []
        if len(stage.step_indices) > 1:
            is_narrowed = len(indices) < len(stage.step_indices)
            request = Request(messages=(Message(role="user", content=stage.prompt),))
            probabilities = yield from gather_programs(
                estimate_coverage(backend, request, stage.reply or "", state.plan.steps[index].text)
                for index in ([] if is_narrowed else indices)
            )
            verdicts = (probability > MAX_SKIPPED_PROBABILITY for probability in probabilities)
            served_indices = list(compress(indices, verdicts))
        for index in indices:
            if index in served_indices:
                state.execution.steps[index].set_outcome("called" if batches else "answered")
            elif len(stage.step_indices) > 1:
                state.execution.steps[index].status = "pending"
            else:
                state.fail_steps([index], "the model gave no reply")
        if len(stage.step_indices) == 1:
            state.execution.steps[stage.step_indices[0]].answer = stage.reply or None

    def _start_stage(self, backend: Backend) -> Program[Stage | None]:
        """Decide the branches that come next, and start the ready steps or a look-up."""
        state, tools, is_first = self.state, self._step_tools, not self.state.stages
        while indices := state.get_ready_steps():
            if state.has_failed_input(indices[0]):
                state.fail_steps(indices[:1], "it depends on a sub-task that failed")
            elif (branch_index := state.find_open_branch(indices[0])) is None:
                prompt = prompts.build_step_prompt(state.plan, indices, is_first=is_first)
                can_hand_off = len(tools) < len(self.tools)
                can_call = can_hand_off or any(state.step_tool_names[n] != [] for n in indices)
                return self._add_stage(prompt, step_indices=indices, can_call=can_call)
            elif branch_index in state.else_branches:
                state.copy_decision(branch_index)
            elif not (yield from self._decide_branch(backend, branch_index)):
                prompt = prompts.build_lookup_prompt(state.plan, branch_index, is_first=is_first)
                names = yield from tool_selection.select_lookup_tools(
                    backend, state, tools, branch_index
                )
                return self._add_stage(prompt, branch_index=branch_index, lookup_tool_names=names)
        return None

    def _decide_branch(self, backend: Backend, index: int) -> Program[bool]:
        """Select an arm or fail all of them. Return ``False`` if a look-up must come first."""
        state = self.state
        lookup = next((stage for stage in state.stages if stage.branch_index == index), None)
        if not (lookup or state.has_input(index)):
            return False
        facts, conditions = self._format_facts(), state.plan.branches[index].conditions
        attempts = [facts]
        if lookup and count_failed_turns(self._collect_results(lookup)):
            attempts = []
        elif lookup and lookup.reply and lookup.reply not in facts:
            attempts.append(f"{facts}\n{lookup.reply}")  # It may draw on the earlier conversation.
        for text in attempts:
            arms = yield from select_arms(conditions, partial(self._evaluate, backend, text))
            if len(arms) < 2:
                state.select_arm(index, arms[0] if arms else None)
                return True
        if lookup:
            state.fail_branch(index)
        return bool(lookup)

    def _evaluate(self, backend: Backend, facts: str, statement: str) -> Program[float]:
        return decide_condition(backend, facts, self.state.conditions[statement])

    @property
    def _step_tools(self) -> list[Tool]:
        return [tool for tool in self.tools if tool.name != self.handoff_name]

    def _add_stage(self, prompt: str, **fields: Any) -> Stage:
        stage = Stage(prompt=prompt, start=len(self.messages), **fields)
        self.state.stages.append(stage)
        for index in stage.step_indices:
            self.state.execution.steps[index].status = "running"
            self.state.execution.steps[index].outcome = "unknown"
        return stage

    def _get_message_indices(self, stage: Stage) -> range:
        later = dropwhile(lambda other: other is not stage, self.state.stages)
        starts = [*(other.start for other in later), len(self.messages)]
        return range(starts[0], min(starts[1], starts[-1]))

    def _collect_results(self, stage: Stage) -> list[list[ToolResult]]:
        messages = [self.messages[index] for index in self._get_message_indices(stage)]
        return collect_results(messages, self.handoff_name)

    def _format_facts(self) -> str:
        """Return the context of the request, and each stage's results or else its reply."""
        texts = [prompts.get_context(self.state.plan)]
        for stage in self.state.stages:
            texts.append(format_log(self._collect_results(stage)) or stage.reply or "")
        return "\n".join(filter(None, texts))

    def _build_turn(self, current: Stage | None) -> Turn:
        """Return the next turn of the stage ``current``, or the closing turn."""
        state, messages = self.state, list[Message | int]()
        for stage in state.stages:
            text = prompts.add_reminder(stage.prompt, stage.missed_tool_name)
            messages.append(Message(role="user", content=text))
            messages += self._get_message_indices(stage)
            if stage.reply is not None:  # Some providers reject an empty message.
                messages.append(Message(role="assistant", content=stage.reply or "..."))
        hidden_names = {tool.name for tool in self.tools}
        if current is None:
            prompt = prompts.build_closing_prompt(state.plan, state.notes)
            messages.append(Message(role="user", content=prompt))
        elif current.can_call:
            is_first_call = not self._collect_results(current)
            hidden_names = state.get_hidden_tools(current, is_first_call=is_first_call)
        first, *later = messages
        assert isinstance(first, Message)
        return Turn(state.plan.message, first.content, later, hidden_names, current is None)
