"""The one decode loop. It batches all requests, on a thread that lives while there are any."""

import atexit
import threading
import weakref
from collections import deque
from collections.abc import Generator
from dataclasses import dataclass

import torch

from ata_integrations.engine.cpu import release_threads
from ata_integrations.engine.cpu_linear import get_memory_bound_token_count
from ata_integrations.engine.decoding import advance_sequences
from ata_integrations.engine.model_runner import ModelRunner
from ata_integrations.engine.sampler import NonFiniteLogitsError
from ata_integrations.engine.sequence import ScheduledTokens, Sequence
from ata_integrations.engine.sequence_group import SequenceGroup
from ata_integrations.engine.weight_updates import count_weight_updates
from ata_integrations.errors import ATAError, BusyError, GenerationError, PromptTooLongError
from ata_integrations.protocol.stream import Channel

type Program = Generator[list[Sequence]]
"""Yields sequences to run together, and is resumed when all of them have finished."""

MAX_DRAFT_COUNT = 5
IDLE_TIMEOUT_SECONDS = 0.25


@dataclass(frozen=True)
class SchedulerConfig:
    """The limits on one step."""

    max_prefill_tokens: int
    max_mixed_prefill_tokens: int
    """The limit while other sequences are decoding, so that a long prompt does not stall them."""
    memory_bound_token_count: int
    """Up to this many tokens a step costs about as much as one, so spare ones are drafts."""
    max_running_count: int = 32


def _get_default_config(runner: ModelRunner) -> SchedulerConfig:
    if runner.device.type == "cpu":
        # FBGEMM multiplies 120 tokens for each pass over a weight.
        return SchedulerConfig(240, 120, get_memory_bound_token_count(runner.model))
    if runner.device.type == "cuda":
        return SchedulerConfig(4096, 2048, 16, max_running_count=256)
    return SchedulerConfig(2048, 512, 16)


def _create_too_long_error(token_count: int, max_slots: int) -> PromptTooLongError:
    return PromptTooLongError(
        f"The request needs {token_count} KV cache slots, but the cache holds {max_slots}. "
        "Send a shorter prompt, lower max_tokens, or increase ATA_KV_GB."
    )


@dataclass(eq=False)
class _Task:
    program: Program
    channel: Channel
    group: SequenceGroup | None = None


type _Batch = dict[_Task, list[ScheduledTokens]]


class Scheduler:
    """Runs programs concurrently. One that fails or is cancelled does not affect the others.

    Failures are caught as ``BaseException``, which is how a panic in a Rust library arrives.
    """

    def __init__(self, runner: ModelRunner) -> None:
        self.runner = runner
        self.capacity = 256
        self.config = _get_default_config(runner)
        self._queued: deque[_Task] = deque()
        self._running: list[_Task] = []
        self._is_stalled = False
        """Whether a group could not grow. It then gets free slots before any that waits."""
        self._condition = threading.Condition()
        self._thread: threading.Thread | None = None
        self._weights = [w for w in runner.model.parameters() if not w.is_inference()]
        self._update_count = count_weight_updates(self._weights)
        _schedulers.add(self)
        release_threads()

    @property
    def pending(self) -> int:
        """The number of programs that are queued or running."""
        with self._condition:
            return len(self._queued) + len(self._running)

    def validate_token_count(self, token_count: int) -> None:
        """Raise ``PromptTooLongError`` if a request of ``token_count`` tokens can never fit."""
        if token_count > (max_slots := self.runner.kv_cache.max_slots):
            raise _create_too_long_error(token_count, max_slots)

    def submit(self, program: Program, channel: Channel, *, wait: bool = True) -> None:
        """Queue a program. At ``capacity``, block if ``wait``, and else raise ``BusyError``."""
        release_threads()
        with self._condition:
            if not wait and self.pending >= self.capacity:
                raise BusyError(f"The queue is full, with {self.capacity} requests. Retry later.")
            self._condition.wait_for(lambda: self.pending < self.capacity)
            self._queued.append(_Task(program, channel))
            self._condition.notify_all()
            if self._thread is None or not self._thread.is_alive():  # A fork copies no thread.
                self._thread = threading.Thread(target=self._run_loop, name="ata", daemon=True)
                self._thread.start()
                _threads.add(self._thread)

    def clear_prefix_cache(self) -> None:
        """Drop the KV of finished requests. Call it only while no request is pending."""
        self.runner.kv_cache.clear_prefixes()

    def shut_down(self) -> None:
        """Cancel all requests and wait for the thread to end."""
        with self._condition:
            thread = self._thread
            for task in (*self._queued, *self._running):
                task.channel.cancel()
        if thread:
            thread.join()

    @torch.inference_mode()
    def _run_loop(self) -> None:
        while self._dequeue_tasks():
            try:
                self._run_step()
            except BaseException as error:  # No caller may be left waiting.
                for task in list(self._running):
                    self._finish_task(task, error)

    def _dequeue_tasks(self) -> bool:
        """Move queued tasks to ``_running``. Return False after ``IDLE_TIMEOUT_SECONDS`` idle."""
        with self._condition:
            if not self._condition.wait_for(lambda: self.pending, IDLE_TIMEOUT_SECONDS):
                self._thread = None
                return False
            for task in [task for task in self._queued if task.channel.cancelled]:
                self._queued.remove(task)
                self._condition.notify_all()
            while self._queued and len(self._running) < self.config.max_running_count:
                self._running.append(self._queued.popleft())
            return True

    def _run_step(self) -> None:
        self._resume_programs()
        if batch := self._schedule_batch():
            self._run_batch(batch)
        elif self._is_stalled:
            self._preempt_group()

    def _resume_programs(self) -> None:
        """Give each task whose group has finished its next group, or finish the task."""
        has_new_group = False
        for task in list(self._running):
            try:
                if task.channel.cancelled:
                    self._finish_task(task)
                elif task.group is None or task.group.is_finished:
                    self._release_group(task)
                    if (sequences := next(task.program, None)) is None:
                        self._finish_task(task)
                    else:
                        task.group = SequenceGroup(sequences, self.runner.kv_cache)
                        has_new_group = True
            except BaseException as error:
                self._finish_task(task, error)
        if has_new_group and (count := count_weight_updates(self._weights)) != self._update_count:
            self._update_count = count
            self._invalidate_prefixes()

    def _invalidate_prefixes(self) -> None:
        """Keep all KV that has been computed so far from being reused."""
        self.runner.kv_cache.clear_prefixes()
        for _, group in self._get_admitted_groups():
            group.disable_prefix_caching()

    def _schedule_batch(self) -> _Batch:
        """Admit waiting groups in arrival order, and choose each group's tokens."""
        config, batch = self.config, {}
        decoding_count = sum(group.decoding_count for _, group in self._get_admitted_groups())
        budget = config.max_mixed_prefill_tokens if decoding_count else config.max_prefill_tokens
        spare_count = config.memory_bound_token_count // decoding_count - 1 if decoding_count else 0
        can_admit, self._is_stalled = not self._is_stalled, False
        for task in list(self._running):
            group = task.group
            assert group is not None
            try:
                if not group.is_admitted:
                    self.validate_token_count(group.token_count)
                    # A group that waits for prefill budget may find more of its prefix cached.
                    can_admit = can_admit and budget > 0 and group.allocate_slots()
                    if not can_admit:
                        continue
                scheduled, budget = group.schedule_tokens(budget, min(spare_count, MAX_DRAFT_COUNT))
                self._is_stalled |= group.is_stalled
                if scheduled:
                    batch[task] = scheduled
            except BaseException as error:
                self._finish_task(task, error)
        return batch

    def _run_batch(self, batch: _Batch) -> None:
        scheduled = [tokens for group_tokens in batch.values() for tokens in group_tokens]
        try:
            logits = self.runner.compute_logits(scheduled)
        except BaseException as error:
            if len(batch) == 1:
                self._finish_task(next(iter(batch)), error)
                return
            logits = None
        if logits is None:  # Nothing is committed yet, so each group can be retried alone.
            for task, group_tokens in batch.items():
                self._run_batch({task: group_tokens})
            return
        errors = advance_sequences(scheduled, logits, self.runner.compute_scores)
        for task, group_tokens in batch.items():
            if errors and (failed := [s.sequence for s in group_tokens if s.sequence in errors]):
                if any(isinstance(errors[sequence], NonFiniteLogitsError) for sequence in failed):
                    self._invalidate_prefixes()  # A NaN may have reached a shared prefix.
                self._finish_task(task, errors[failed[0]])
            elif task.group and not group_tokens[0].logit_count:
                task.group.cache_prefix()  # Requests that are still waiting can reuse it.

    def _preempt_group(self) -> None:
        """Preempt the newest recomputable group, as no admitted group can grow.

        It keeps its position in the queue. If none is recomputable, fail the newest.
        """
        admitted = self._get_admitted_groups()
        recomputable = [(task, group) for task, group in admitted if group.is_recomputable]
        max_slots = self.runner.kv_cache.max_slots
        if len(admitted) == 1:
            self._finish_task(admitted[0][0], _create_too_long_error(max_slots + 1, max_slots))
        elif recomputable:
            task, group = recomputable[-1]
            task.group = group.preempt_sequences()
        elif admitted:
            message = (
                f"The KV cache is full, with {max_slots} slots. Send fewer or shorter requests "
                "at once, or increase ATA_KV_GB."
            )
            self._finish_task(admitted[-1][0], BusyError(message))

    def _get_admitted_groups(self) -> list[tuple[_Task, SequenceGroup]]:
        return [(t, t.group) for t in self._running if t.group and t.group.is_admitted]

    def _release_group(self, task: _Task) -> None:
        group, task.group = task.group, None
        if group:
            group.release_slots()

    def _finish_task(self, task: _Task, error: BaseException | None = None) -> None:
        self._release_group(task)
        task.program.close()
        with self._condition:
            self._running.remove(task)
            self._condition.notify_all()
        if not (error is None or isinstance(error, ATAError)):
            cause, error = error, GenerationError(f"Generation failed: {error!r}")
            error.__cause__ = cause
        task.channel.send(error)


_schedulers: weakref.WeakSet[Scheduler] = weakref.WeakSet()
_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


@atexit.register
def _shut_down_schedulers() -> None:
    """A thread that is inside torch when the interpreter exits would abort the process."""
    for scheduler in list(_schedulers):
        scheduler.shut_down()
    for thread in list(_threads):  # One that has left its loop may still be freeing the weights.
        thread.join()
