"""Peak memory of a contestant's process."""

import re
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from ata_integrations.benchmark.results import Measurement

SAMPLE_INTERVAL_SECONDS = 0.05


def measure_resident_memory(pid: int, call: Callable[[], Measurement]) -> Measurement:
    """Run `call`, and fill the peaks that it leaves empty from the resident set of `pid`."""
    process, sizes, has_ended = psutil.Process(pid), [0], threading.Event()

    def sample_sizes() -> None:
        with suppress(psutil.NoSuchProcess):
            while not has_ended.wait(SAMPLE_INTERVAL_SECONDS):
                sizes.append(process.memory_info().rss)
            sizes.append(process.memory_info().rss)

    sampler = threading.Thread(target=sample_sizes)
    sampler.start()
    try:
        measurement = call()
    finally:
        has_ended.set()
        sampler.join()
    if measurement.peak:
        return measurement
    peaks = {"peak": max(sizes), "process_peak": _read_process_peak(pid)}
    return measurement.model_copy(update=peaks)


def _read_process_peak(pid: int) -> int | None:
    """Return Linux's high-water mark. `ru_maxrss` would include that of the parent process."""
    with suppress(OSError):
        if match := re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text()):
            return int(match[1]) * 1024
    return None
