"""`PlanExecutor`, which runs the ready segments of a plan on a backend."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import batched
from typing import Any

from ata_integrations.execution import conditions, coverage
from ata_integrations.execution.backend import Backend, Program, gather_programs
from ata_integrations.execution.conversation import (
    append_turn,
    disable_reasoning,
    replace_user_text,
)
from ata_integrations.execution.generation import Generation
from ata_integrations.execution.output_processor import OutputProcessor, OutputSlot
from ata_integrations.execution.report import build_report, record_outcomes
from ata_integrations.execution.search import SearchRunner
from ata_integrations.execution.state import ExecutionState
from ata_integrations.planning.plan import Plan, Segment
from ata_integrations.planning.prompt_view import PromptView, build_view
from ata_integrations.protocol.outputs import Answer, Delta
from ata_integrations.protocol.request import Request
from ata_integrations.steering.labels import LabelTracker

MAX_BATCH_SIZE = 16
"""Segments that decode together. Each reads the KV of all, so more would be slower."""


class PlanExecutor:
    """Answers one request. ``send`` receives the deltas; ``searcher`` runs the searches."""

    def __init__(
        self,
        plan: Plan,
        request: Request,
        backend: Backend,
        send: Callable[[Delta], None],
        notes: Iterable[str] = (),
        searcher: SearchRunner[Any] | None = None,
    ) -> None:
        self.plan, self.request, self.backend = plan, request, backend
        self.state = ExecutionState.from_plan(plan)
        self._notes, self._searcher = list(notes), searcher
        if request.tools and plan.mode != "off" and any(b.arm_ranges[1:] for b in plan.branches):
            self.request = request.model_copy(update={"parallel_tool_calls": False})
            self._notes.append("At most one tool call: the arms of a branch exclude each other.")
        self._output = OutputProcessor(request, send)
        is_joined = len(plan.segments) > 1
        self._slots = [self._output.add_slot(s.label, is_joined=is_joined) for s in plan.segments]

    def run(self) -> Program[Answer]:
        """Search, evaluate the conditions, generate the reply, add what it skipped, and report."""
        plan, state = self.plan, self.state
        while ready_indices := state.get_ready_segments(plan):
            for indices in batched(ready_indices, MAX_BATCH_SIZE, strict=False):
                yield from self._run_searches(indices)
                yield from gather_programs(map(self._decide_branches, indices))
                yield from gather_programs(map(self._generate_segment, indices))
        for slot in self._slots:
            record_outcomes(state, slot)
        if plan.can_redirect:
            for slot in self._slots:
                yield from self._redirect_model(slot)
        calls, finish_reason = self._output.finish_reply()
        for slot in self._slots if self.request.stop else ():  # The stop filter held text back.
            record_outcomes(state, slot)
        if self._searcher:
            yield from self._searcher.mark_declined(state)
            self._notes += self._searcher.notes
        report = build_report(plan, state, self._notes)
        return Answer(
            self._output.text,
            calls,
            finish_reason,
            *self._count_usage(),
            report,
            reasoning=self._output.reasoning,
            logprobs=self._output.get_logprobs() if self.request.has_logprobs else None,
        )

    def _count_usage(self) -> tuple[int, int]:
        """Return the input and output tokens. With retrieval, each sequence has its own input."""
        count_tokens, output_count = self.backend.count_prompt_tokens, self._output.token_count
        if not self._searcher:
            return count_tokens(self.request), output_count
        generations = [slot.generation for slot in self._slots if slot.generation]
        input_count = sum(count_tokens(each.request) for each in generations if each.token_count)
        writer = self._searcher.writer
        return input_count + writer.input_token_count, output_count + writer.output_token_count

    def _run_searches(self, segment_indices: Iterable[int]) -> Program[None]:
        if not self._searcher:
            return
        segments = [self.plan.segments[index] for index in segment_indices]
        indices = [n for each in segments if not self._is_blocked(each) for n in each.step_indices]
        outputs = zip(self.plan.segments, self.state.outputs, strict=True)
        answers = {n: text.strip() for each, text in outputs if text for n in each.step_indices}
        yield from self._searcher.run_searches(indices, answers)

    def _decide_branches(self, segment_index: int) -> Program[None]:
        plan, state, segment = self.plan, self.state, self.plan.segments[segment_index]
        for index in plan.get_branch_indices(segment):
            branch = plan.branches[index]
            is_reached = branch.parent is None or state.is_selected(branch.parent)
            if not (branch.is_evaluated and is_reached) or self._is_blocked(segment):
                continue
            outermost = index
            while parent := plan.branches[outermost].parent:
                outermost = parent[0]
            view = build_view(plan, segment, {outermost: None})
            context = self._build_request(segment, view)
            evaluate = partial(conditions.evaluate_condition, self.backend, context)
            arms = yield from conditions.select_arms(branch.conditions, evaluate)
            if len(arms) > 1:
                condition = next(filter(None, branch.conditions))
                self._notes.append(f"No arm was masked: the model is unsure of {condition!r}.")
            else:
                state.selected_arms[index] = arms[0] if arms else None

    def _generate_segment(self, segment_index: int) -> Program[None]:
        plan, state, segment = self.plan, self.state, self.plan.segments[segment_index]
        generation = self._create_generation(segment)
        is_empty = bool(segment.step_indices) and not generation.step_indices
        if self._is_blocked(segment):
            generation.cancel()
        elif is_empty and segment.previous_index is not None:
            generation.finish_reason = "stop"
        elif is_empty or not (yield from self._check_decisions(segment, generation)):
            for index in plan.get_branch_indices(segment):
                state.selected_arms.pop(index, None)
            generation = self._create_generation(segment)
        for index in segment.step_indices:
            if index in generation.step_indices:
                state.steps[index].status = "running"
            else:
                state.steps[index].set_outcome("skipped")
        yield from self._stream_generation(self._slots[segment_index], generation)
        state.outputs[segment_index] = generation.text

    def _check_decisions(self, segment: Segment, generation: Generation) -> Program[bool]:
        """Generate the first tokens, and return whether they are plausible without the masks."""
        is_unmasked = generation.step_indices == segment.step_indices
        if is_unmasked or self.request.steering.mode == "sequential":
            return True
        opening = yield from self._generate_opening(generation)
        original = self._build_request(segment, build_view(self.plan, segment))
        if (yield from conditions.is_plausible(self.backend, disable_reasoning(original), opening)):
            return True
        self._notes.append("No arm was masked: the output was implausible for the whole prompt.")
        return False

    def _redirect_model(self, slot: OutputSlot) -> Program[None]:
        """Ask for each step that the slot's output skipped, as a further turn."""
        generation, steps = slot.generation, self.state.steps
        if not generation or not generation.is_ordered or len(generation.step_indices) < 2:
            return
        if self._output.is_full or slot.is_truncated:
            return
        request, reply = generation.request, generation.text
        indices = [index for index in generation.step_indices if steps[index].outcome != "answered"]
        probabilities = yield from gather_programs(
            coverage.estimate_coverage(self.backend, request, reply, self.plan.steps[index].text)
            for index in indices
        )
        for index, probability in zip(indices, probabilities, strict=True):
            if (
                probability >= coverage.MIN_ANSWERED_PROBABILITY
                and steps[index].outcome == "unknown"
            ):
                steps[index].set_outcome("answered", steps[index].answer)
            if probability > coverage.MAX_SKIPPED_PROBABILITY or self._output.is_full:
                continue
            step = self.plan.steps[index]
            addition = Generation(append_turn(request, reply, step.text), step_indices=(index,))
            yield from self.backend.generate_text(addition)
            addition.truncate_text(coverage.find_repetition(addition.text, self._output.text))
            if not addition.text.strip():
                continue
            new_slot = self._output.add_slot("" if index in slot.answers else step.label)
            yield from self._stream_generation(new_slot, addition)
            record_outcomes(self.state, new_slot)
            self._notes.append(f"Redirected the model to a skipped sub-task: {step.text!r}.")
            request, reply = addition.request, addition.text

    def _generate_opening(self, generation: Generation) -> Program[str]:
        """Start ``generation``, and return the first text of its answer.

        If it reasons first, that text comes from a separate generation without reasoning.
        """
        generation.pause_token_count = conditions.CHECKED_TOKEN_COUNT
        yield from self.backend.generate_text(generation)
        generation.pause_token_count = None
        if generation.has_reasoning and generation.request.reasoning is not False:
            direct = replace(generation, request=disable_reasoning(generation.request), labels=None)
            return (yield from self._generate_opening(direct))
        return generation.text

    def _stream_generation(self, slot: OutputSlot, generation: Generation) -> Program[None]:
        is_silent = self.request.tools or (generation.is_finished and not generation.text)
        label_token_count = 0 if is_silent else self.backend.count_tokens(slot.label)
        self._output.attach_generation(slot, generation, label_token_count)
        if not generation.is_finished:
            yield from self.backend.generate_text(generation)
            generation.on_update()

    def _create_generation(self, segment: Segment) -> Generation:
        """Return the generation of ``segment`` under the decisions so far."""
        plan, state = self.plan, self.state
        live_indices = state.get_live_steps(plan, segment)
        view = self._build_view(segment)
        is_ordered = all(state.is_selected(a) for n in live_indices for a in plan.steps[n].arms)
        labels = {index: plan.steps[index].label for index in live_indices}
        request = self._build_request(segment, view)
        shift = request.user_text.rfind(view.text)  # A prompt with passages surrounds the view.
        ranges = {n: (start + shift, end + shift) for n, (start, end) in view.step_ranges.items()}
        return Generation(
            request,
            ranges if shift >= 0 else {},
            live_indices,
            is_ordered,
            masked_indices=tuple(index for index in view.step_ranges if index not in live_indices),
            labels=LabelTracker.from_labels(labels, view.text) if is_ordered else None,
            can_append_label=plan.mode not in ("off", "paper") and not plan.is_constrained,
        )

    def _build_view(self, segment: Segment) -> PromptView:
        """Return the segment's message, without the unselected arms unless they are masked."""
        is_masked = self.backend.supports_masks and self.request.steering.mode == "sequential"
        return build_view(self.plan, segment, None if is_masked else self.state.selected_arms)

    def _build_request(self, segment: Segment, view: PromptView) -> Request:
        if self._searcher:
            request = self._searcher.build_request(view.text, segment.step_indices)
            return self.backend.prepare_request(request)
        if (index := segment.previous_index) is None:
            return replace_user_text(self.request, view.text)
        previous = self._slots[index].generation
        assert previous is not None
        if not previous.text:  # None of its arms applied.
            return replace_user_text(previous.request, view.text)
        return append_turn(previous.request, previous.text, view.text)

    def _is_blocked(self, segment: Segment) -> bool:
        """Whether the reply is full, or the answer that ``segment`` waits for was truncated."""
        index = segment.previous_index
        previous = None if index is None else self._slots[index].generation
        return self._output.is_full or bool(previous and previous.finish_reason == "length")
