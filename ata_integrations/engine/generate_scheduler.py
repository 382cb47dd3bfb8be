"""Scheduling sequences on a ``GenerateRunner``, with the engine's sampler and programs."""

import sys
import time

from torch import Tensor

from ata_integrations.engine.decoding import advance_sequences
from ata_integrations.engine.generate_runner import GenerateRunner
from ata_integrations.engine.scheduler import Scheduler, _Task
from ata_integrations.engine.sequence import ScheduledTokens, Sequence
from ata_integrations.errors import ModelError

MAX_BATCH_SIZE = 32
MAX_BATCH_TOKEN_COUNT = 16_384
"""The limit on a padded batch of prompts, which ``generate`` prefills in one pass."""

type _Batch = dict[Sequence, _Task]


class GenerateScheduler(Scheduler):
    """Each step is one call of ``generate``, whose batch is fixed.

    To admit or remove sequences, the call is ended and the next one prefills the batch again. That
    happens only after it has decoded for as long as it prefilled, which bounds the overhead.
    """

    runner: GenerateRunner

    def _run_step(self) -> None:
        self._resume_programs()
        if batch := self._select_batch():
            self._generate_batch(batch)

    def _get_runnable_sequences(self) -> _Batch:
        return {
            sequence: task
            for task in self._running
            if task.group and not task.channel.cancelled
            for sequence in task.group.sequences
            if not sequence.is_finished
        }

    def _select_batch(self) -> _Batch:
        """Return the oldest sequences that fit. Fail a task that needs attention steering."""
        for sequence, task in self._get_runnable_sequences().items():
            if sequence.steerer.first_steered_position < sys.maxsize:
                message = f"Attention cannot be steered in this model: {self.runner.reason}."
                self._fail_task(task, ModelError(message))
        batch: _Batch = {}
        max_size, width = MAX_BATCH_SIZE if self.runner.is_batching_exact else 1, 0
        for sequence, task in self._get_runnable_sequences().items():
            width = max(width, len(sequence.token_ids))
            if batch and len(batch) >= min(max_size, MAX_BATCH_TOKEN_COUNT // width):
                break
            batch[sequence] = task
        return batch

    def _generate_batch(self, batch: _Batch) -> None:
        rows = {sequence: row for row, sequence in enumerate(batch)}
        lengths = {sequence: len(sequence.token_ids) for sequence in batch}
        """How many tokens the model has read, for the sequences that are still in the batch."""
        start_time, restart_time = time.monotonic(), 0.0

        def select_tokens(logits: Tensor) -> list[int] | None:
            nonlocal restart_time
            restart_time = restart_time or 2 * time.monotonic() - start_time
            # A sequence with pending tokens, such as a grammar's forced ones, samples none.
            ready = {s: rows[s] for s, length in lengths.items() if length == len(s.token_ids)}
            self._sample_tokens(ready, batch, logits)
            runnable, token_ids = (
                self._get_runnable_sequences(),
                [self.runner.pad_token_id] * len(rows),
            )
            for sequence, length in list(lengths.items()):
                if sequence in runnable and length < len(sequence.token_ids):
                    token_ids[rows[sequence]] = sequence.token_ids[length]
                    lengths[sequence] += 1
                else:
                    del lengths[sequence]
            is_outdated = (
                2 * len(lengths) <= len(rows) or self._select_batch().keys() - lengths.keys()
            )
            if not lengths or (is_outdated and time.monotonic() > restart_time):
                return None
            return token_ids

        try:
            self.runner.generate_tokens([sequence.token_ids for sequence in batch], select_tokens)
        except BaseException as error:
            if len(batch) == 1:
                self._fail_task(next(iter(batch.values())), error)
                return
        else:
            return
        for sequence, task in batch.items():  # The batch may be too large, or one row may be bad.
            if sequence in self._get_runnable_sequences():
                self._generate_batch({sequence: task})

    def _sample_tokens(self, rows: dict[Sequence, int], batch: _Batch, logits: Tensor) -> None:
        """Extend the sequences of ``rows``, then advance the programs and admit queued ones."""
        scheduled = [
            ScheduledTokens(sequence, range(0), [], 0, 1, first_logit_row=row)
            for sequence, row in rows.items()
        ]
        errors = advance_sequences(scheduled, logits, self.runner.compute_scores)
        for sequence, error in errors.items():
            self._fail_task(batch[sequence], error)
        if self.pending:  # Otherwise this would wait for a request.
            self._dequeue_tasks()
        self._resume_programs()

    def _fail_task(self, task: _Task, error: BaseException) -> None:
        if task in self._running:
            self._finish_task(task, error)
