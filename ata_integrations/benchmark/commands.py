"""The contestants that are a new Python process: `ata ask`, `ata serve` and the imports."""

import secrets
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ata_integrations.benchmark.memory import measure_resident_memory
from ata_integrations.benchmark.openai_server import OpenAIServer
from ata_integrations.benchmark.results import Measurement
from ata_integrations.benchmark.server_process import HOST, find_free_port, run_server_process
from ata_integrations.benchmark.setup import Setup
from ata_integrations.benchmark.tasks import Task
from ata_integrations.benchmark.worker import MeasureTask
from ata_integrations.errors import GenerationError

STARTUP_PROGRAMS = {
    "identifier": "from ata_integrations.langchain import StructureIdentifier as S; S()",
    "construction": "from ata_integrations.langchain import ChatATA; ChatATA(model=sys.argv[1])",
}
_PRINT_IMPORTS = (
    "print('torch imported' if 'torch' in sys.modules else 'no torch, so no weights', end='')"
)
_PYTHON = [sys.executable, "-X", "utf8", "-c"]


def measure_startup(setup: Setup, name: str) -> Measurement:
    """Time a new Python process that runs `STARTUP_PROGRAMS[name]`."""
    program = f"import sys; {STARTUP_PROGRAMS[name]}; {_PRINT_IMPORTS}"
    measurement, stdout, _ = _run_command([*_PYTHON, program, setup.model])
    return measurement.model_copy(update={"note": stdout})


def measure_ask_command(setup: Setup, task: Task, tokenizer: Any) -> Measurement:
    """Time `ata ask` from the start of Python to its exit, so loading is included."""
    command = _build_ata_command("ask", setup)
    command += ["--temperature", "0", "--max-tokens", str(task.max_tokens)]
    measurement, stdout, stderr = _run_command(command, task.chats[0][-1]["content"])
    token_count, is_truncated = len(tokenizer.tokenize(stdout)), "token limit" in stderr
    fields = {"tokens": token_count, "cut": is_truncated, "note": "with loading"}
    return measurement.model_copy(update=fields)


@contextmanager
def start_ata_server(setup: Setup) -> Iterator[MeasureTask]:
    """Run `ata serve` on loopback."""
    port, api_key = find_free_port(), secrets.token_hex()
    server = OpenAIServer(f"http://{HOST}:{port}/v1", setup.model, api_key)
    command = [*_build_ata_command("serve", setup), "--port", str(port), "--api-key", api_key]
    with run_server_process("ata serve", command, server.is_ready, server.measure_task) as measure:
        yield measure


def _build_ata_command(subcommand: str, setup: Setup) -> list[str]:
    options = ["--model", setup.model, "--dtype", setup.dtype, "--device", setup.device]
    return [*_PYTHON, "from ata_integrations.cli import main; main()", subcommand, *options]


def _run_command(command: list[str], stdin: str = "") -> tuple[Measurement, str, str]:
    """Return the measurement, standard output and standard error of `command`."""
    start, pipe, outputs = time.perf_counter(), subprocess.PIPE, list[str]()
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, encoding="utf-8") as child:

        def wait_for_exit() -> Measurement:
            outputs.extend(child.communicate(stdin))
            return Measurement(seconds=time.perf_counter() - start)

        try:
            measurement = measure_resident_memory(child.pid, wait_for_exit)
        finally:
            child.kill()
    stdout, stderr = outputs
    if child.returncode:
        raise GenerationError(
            f"The command exited with {child.returncode}: {stderr.strip()[-250:]}"
        )
    return measurement, stdout, stderr
