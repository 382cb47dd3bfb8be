"""A server that the benchmark starts on loopback and stops afterwards."""

import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from ata_integrations.benchmark.memory import measure_resident_memory
from ata_integrations.benchmark.results import Measurement
from ata_integrations.benchmark.tasks import Task
from ata_integrations.benchmark.worker import MeasureTask
from ata_integrations.errors import ModelError

HOST = "127.0.0.1"


def find_free_port() -> int:
    """Return a loopback port that is not in use."""
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def run_server_process(
    name: str,
    command: list[str],
    is_ready: Callable[[], bool],
    measure_task: Callable[[Task], Measurement],
) -> Iterator[MeasureTask]:
    """Start `command`, wait until `is_ready`, and yield `measure_task` with the server's memory."""
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as server,
    ):
        try:
            while not is_ready():
                if server.poll() is not None:
                    log.seek(0)
                    raise ModelError(f"{name} did not start: {log.read()[-250:]}")
                time.sleep(0.1)
            yield lambda _, task: measure_resident_memory(server.pid, partial(measure_task, task))
        finally:
            server.kill()
