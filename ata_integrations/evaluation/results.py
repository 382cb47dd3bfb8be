"""Evaluation results and their JSON Lines file."""

import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict

from ata_integrations.errors import DataError
from ata_integrations.evaluation.cases import Case, Metrics, Outcome
from ata_integrations.evaluation.scoring import score_reply
from ata_integrations.utils.jsonl_store import JsonlStore

PLAN = "plan"
"""The method whose `Result.answer` is a plan, not a reply."""


def _migrate_format(version: object) -> object:
    """Format 2 only adds optional fields, so a format 1 row is a valid format 2 row."""
    return 2 if version == 1 else version


type _Format = Annotated[Literal[2], BeforeValidator(_migrate_format)]


class Result(BaseModel):
    """One method's reply to one case. Outcomes are recomputed from the reply, not stored."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    format: _Format = 2
    key: str
    """A digest of the weights, dtype, method, settings and prompt."""
    model: str
    weights: str = ""
    """A digest of all model weights. Empty in format 1 and for methods that use no model."""
    method: str
    answer: str
    cut: bool
    """Whether the token limit truncated the reply."""
    input_tokens: int
    output_tokens: int
    """Like `input_tokens`, summed over the method's requests."""
    seconds: float
    """Wall time, with each interval divided equally among the requests then in flight."""
    report: dict[str, Any]
    case: Case
    tracked: tuple[int, int] | None = None
    """For a forced answer: the number of correctly tracked tokens, and of all tokens."""
    metrics: Metrics = {}
    judge: str | None = None
    verdicts: tuple[Outcome, ...] = ()

    def compute_outcomes(self) -> list[Outcome]:
        """Return the outcome of each sub-task, rule and judged question, or of each token."""
        if self.method.partition(":")[0] == PLAN:
            return []
        if self.tracked:
            right_count, token_count = self.tracked
            return ["right" if index < right_count else "wrong" for index in range(token_count)]
        return [*score_reply(self.case, self.answer), *self.verdicts]


class _Tombstone(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format: _Format = 2
    forget: list[str]


class ResultStore:
    """Results by key, persisted to `path` if it is given. The last row with a key wins."""

    def __init__(self, path: str | Path | None = None) -> None:
        self.results: dict[str, Result] = {}
        self._lock = threading.Lock()
        self._file: JsonlStore[Result | _Tombstone] | None = None
        if path is not None:
            description = "a result of `ata eval` in format 1 or 2"
            self._file = JsonlStore(Path(path), [Result, _Tombstone], description)
            self._apply_rows(self._file.read_rows())

    def add_result(self, result: Result) -> None:
        """Store `result`, replacing any result with the same key."""
        self._write_rows(result)

    def invalidate_results(self, keys: Iterable[str]) -> None:
        """Remove results by appending a tombstone; their rows remain in the file."""
        if keys := list(keys):
            self._write_rows(_Tombstone(forget=keys))

    def check_writable(self) -> None:
        """Raise `DataError` if the file cannot be written."""
        self._write_rows()

    def _write_rows(self, *rows: Result | _Tombstone) -> None:
        with self._lock:
            if self._file:
                self._file.append_rows(*rows)
            self._apply_rows(rows)

    def _apply_rows(self, rows: Iterable[Result | _Tombstone]) -> None:
        for row in rows:
            for key in row.forget if isinstance(row, _Tombstone) else [row.key]:
                self.results.pop(key, None)
            if isinstance(row, Result):
                self.results[row.key] = row


def load_results(path: str | Path) -> list[Result]:
    """Return the results stored in `path`."""
    if not Path(path).exists():
        raise DataError(f"There is no file {path}.")
    return list(ResultStore(path).results.values())
