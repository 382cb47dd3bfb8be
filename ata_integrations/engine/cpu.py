"""The processor's capabilities and its OpenMP threads."""

import ctypes
import multiprocessing
import os
import sys
from collections.abc import Callable
from functools import cache

import torch

_OMP_PAUSE_SOFT = 1
_INITIAL_PROCESS_ID = os.getpid()


def has_native_bfloat16() -> bool:
    """Whether the processor multiplies bfloat16 in hardware."""
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


def has_half_weight_kernels() -> bool:
    """Whether FBGEMM can multiply float32 inputs by 16-bit weights, which needs AVX2."""
    has_avx = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return has_avx and torch.backends.quantized.engine in ("x86", "fbgemm")


def release_threads() -> None:
    """End the OpenMP workers of the calling thread. torch starts new ones when it next needs them.

    Each thread that has used torch keeps its own. Once they outnumber the cores, GNU OpenMP puts
    all to sleep between operations, and waking them slows the decode loop by a fifth.
    """
    # A fork copies no workers, and OpenMP would wait for them for ever.
    is_forked = os.getpid() != _INITIAL_PROCESS_ID or (
        multiprocessing.parent_process() and multiprocessing.get_start_method() == "fork"
    )
    if sys.platform == "linux" and not is_forked and (pause := _find_openmp_pause()):
        pause(_OMP_PAUSE_SOFT)


@cache
def _find_openmp_pause() -> Callable[[int], int] | None:
    return getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)
