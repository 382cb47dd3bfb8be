"""A process that holds one model, so that its memory and threads are its own."""

import gc
import multiprocessing
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, Literal

import psutil
import torch
from tqdm import tqdm

from ata_integrations.benchmark.memory import measure_resident_memory
from ata_integrations.benchmark.results import Measurement
from ata_integrations.benchmark.setup import Setup
from ata_integrations.benchmark.tasks import Task
from ata_integrations.errors import GenerationError

type MeasureTask = Callable[[str, Task], Measurement]
"""Times the named contestant on a task."""
type Library = Literal["ata", "transformers"]

MAX_IDLE_CUDA_BYTES = 4 * 2**30
"""A worker that has reserved more unused device memory releases it for the other worker."""


@contextmanager
def start_worker(library: Library, setup: Setup) -> Iterator[MeasureTask]:
    """Start a process that loads the model at its first task, and kill it on exit."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _replace_tqdm_lock) as pool:
        process = psutil.Process(pool.submit(os.getpid).result())

        def measure_task(name: str, task: Task) -> Measurement:
            try:
                future = pool.submit(_measure_in_worker, library, setup, name, task)
                return measure_resident_memory(process.pid, future.result)
            except BrokenExecutor:
                raise GenerationError("The worker process died, possibly out of memory.") from None

        try:
            yield measure_task
        finally:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def _replace_tqdm_lock() -> None:
    """tqdm's own lock is a named semaphore, which a killed process would leak."""
    tqdm.set_lock(threading.RLock())


class _Worker:
    """The state of the worker process. It imports only its own library's contestants."""

    def __init__(self, library: Library, setup: Setup, is_first_call: bool) -> None:
        self._setup, self._process_peak = setup, 0
        self._contestants: Any
        if library == "ata":
            from ata_integrations.benchmark.ata_contestants import ATAContestants

            self._contestants = ATAContestants(setup, is_first_call)
        else:
            from ata_integrations.benchmark.transformers_contestants import TransformersContestants

            self._contestants = TransformersContestants(setup)

    def measure_task(self, name: str, task: Task) -> Measurement:
        gc.collect()  # Frees the previous call's tensors, which would count towards this peak.
        if not self._setup.is_cuda:
            return self._contestants.measure_task(name, task)
        device = self._setup.device
        torch.cuda.init()  # ATA loads a named model lazily, and the statistics need a context.
        self._process_peak = max(self._process_peak, torch.cuda.max_memory_allocated(device))
        torch.cuda.reset_peak_memory_stats(device)
        measurement = self._contestants.measure_task(name, task)
        peak = torch.cuda.max_memory_allocated(device)
        gc.collect()
        idle_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        if idle_bytes > MAX_IDLE_CUDA_BYTES:
            torch.cuda.empty_cache()
        peaks = {"peak": peak, "process_peak": max(self._process_peak, peak)}
        return measurement.model_copy(update=peaks)


_get_worker = cache(_Worker)


def _measure_in_worker(library: Library, setup: Setup, name: str, task: Task) -> Measurement:
    try:
        return _get_worker(library, setup, task.is_first_call).measure_task(name, task)
    except Exception as error:  # Some of torch's exceptions cannot be pickled.
        raise GenerationError(f"{type(error).__name__}: {error}") from error
