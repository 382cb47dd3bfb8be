"""Measurements, and the JSON Lines file that stores them. Field names are the stored keys."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict

from ata_integrations.benchmark.workloads import Measure
from ata_integrations.utils.jsonl_store import JsonlStore


class Measurement(BaseModel):
    """The duration, output size and memory of one call."""

    model_config = ConfigDict(extra="forbid")

    seconds: float
    first: float | None = None
    """Seconds to the first token, where it is observable."""
    tokens: int = 0
    cut: bool = False
    """Whether an answer was truncated at the token limit."""
    peak: int | None = None
    """Peak bytes during the call: allocated on a CUDA device, else the process's resident set."""
    note: str = ""
    process_peak: int | None = None
    """Like `peak`, but since the start of the process, so loading is included."""
    error: str | None = None
    """Why the call failed. The other fields then hold no data."""


class Timing(Measurement):
    """A measurement with the setup, workload, task and contestant that it belongs to."""

    setup: str
    """`Setup.description`."""
    limit: float
    """Tokens per second if each token took one read of the weights at the measured bandwidth."""
    kv_ratio: float = 0
    """The KV bytes that the mean decode step reads, divided by the weight bytes."""
    row: str
    """The name of the workload."""
    measure: Measure
    task: str
    """The repeat index and a hash of the task."""
    contestant: str
    """The contestant's name. That of `url` is followed by a space, its model and its URL."""

    @property
    def key(self) -> tuple[str, str, str, str]:
        """Identifies the call. A later timing with the same key replaces an earlier one."""
        return self.setup, self.row, self.task, self.contestant


def open_timing_store(path: Path) -> JsonlStore[Timing]:
    """Return the store of timings at `path`."""
    return JsonlStore(path, [Timing], "a timing of `ata bench`")
