"""Capturing a step as a CUDA graph."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch

type Step = Callable[[], object]

_CAPTURE_LOCK = threading.Lock()
"""torch allows one capture at a time in a process."""


class CUDAGraphRecorder:
    """Captures steps on ``device``. Their graphs share one memory pool."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def capture_step(self, step: Step) -> Step:
        """Run ``step`` once, capture it, and return a function that replays it."""
        graph, current_stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current_stream)
        try:
            # `torch.cuda.graph` would synchronize and empty the allocator's cache at each capture.
            with _CAPTURE_LOCK, torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                step()
                try:
                    self._capture_graph(graph, step, self._pool)
                except RuntimeError:
                    self._recover_from_failed_capture()
                    raise
        finally:
            current_stream.wait_stream(self._stream)
        return graph.replay

    def _capture_graph(self, graph: torch.cuda.CUDAGraph, step: Step, pool: Any) -> None:
        # The cuBLAS workspace must be in the graph's pool, as `torch.compile` frees shared ones.
        torch._C._cuda_clearCublasWorkspaces()
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            step()
        finally:
            graph.capture_end()
            torch._C._cuda_clearCublasWorkspaces()

    def _recover_from_failed_capture(self) -> None:
        """An invalidated capture leaves the allocator and the default generator capturing."""
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), self._pool)
        with suppress(RuntimeError):
            allocate = partial(torch.zeros, 1, device=self._device)
            self._capture_graph(torch.cuda.CUDAGraph(), allocate, None)
