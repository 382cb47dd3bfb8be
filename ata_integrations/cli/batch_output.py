"""The output file of `ata ask --rows`, and the stored replies from which a run resumes."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict

from ata_integrations.errors import DataError, RequestError
from ata_integrations.protocol.outputs import Answer, FinishReason
from ata_integrations.utils.files import write_atomically
from ata_integrations.utils.jsonl_store import JsonlStore
from ata_integrations.utils.row_reader import Row, Table
from ata_integrations.utils.row_writer import format_csv, format_json_lines

COLUMN_PREFIX = "ata_"
_SUFFIXES = (".csv", ".tsv", ".jsonl")


class Reply(BaseModel):
    """The reply to one prompt."""

    model_config = ConfigDict(extra="forbid")

    key: str
    """A digest of the model and the request."""
    text: str
    finish_reason: FinishReason
    answers: list[str | None]
    """By sub-task; empty for a single task."""
    reasoning: str

    @classmethod
    def from_answer(cls, key: str, answer: Answer) -> Self:
        """Keep the fields of `answer` that the output file has."""
        return cls(
            key=key,
            text=answer.text,
            finish_reason=answer.finish_reason,
            answers=[subtask["answer"] for subtask in answer.report["subtasks"]],
            reasoning=answer.reasoning,
        )

    def get_parts(self, *, has_schema: bool) -> Row:
        """Return the properties of a JSON object, or else the sub-task answers by number."""
        if not has_schema:
            return {str(number): answer for number, answer in enumerate(self.answers, 1)}
        return value if isinstance(value := json.loads(self.text), dict) else {}


class _OutputVersion(BaseModel):
    model_config = ConfigDict(extra="forbid")

    key: str
    """The SHA-256 digest of an output file that a run wrote."""


class BatchOutput:
    """Replaces `path` only if an earlier run wrote it and it is unchanged since."""

    def __init__(self, path: Path, table: Table) -> None:
        if path.suffix.lower() not in _SUFFIXES:
            raise RequestError(f"--out must end in one of {', '.join(_SUFFIXES)}; got {path}.")
        for location, row in table.rows:
            if name := next((name for name in row if name.startswith(COLUMN_PREFIX)), None):
                raise DataError(
                    f"{location} has the column {name!r}, but the prefix {COLUMN_PREFIX!r} is "
                    "reserved for the output. Rename the column."
                )
        self.path, self._table = path, table
        self.store = JsonlStore[Reply | _OutputVersion](
            path.with_name(f"{path.name}.replies"), [Reply, _OutputVersion], "a reply of `ata ask`"
        )
        records = self.store.read_rows()
        self.replies = {record.key: record for record in records if isinstance(record, Reply)}
        self._digests = {record.key for record in records if isinstance(record, _OutputVersion)}
        self._check_replaceable()
        self.store.append_rows()

    def add_reply(self, reply: Reply) -> None:
        """Store `reply` on disk."""
        self.store.append_rows(reply)
        self.replies[reply.key] = reply

    def write_rows(self, results: Sequence[Reply | str], *, has_schema: bool) -> None:
        """Write each input row with its reply, or with its error message."""
        added_rows = [_build_columns(result, has_schema=has_schema) for result in results]
        names = ["reply", "finish_reason", "error"]
        names[1:1] = dict.fromkeys(name for row in added_rows for name in row if name not in names)
        rows = [
            row | {COLUMN_PREFIX + name: added.get(name) for name in names}
            for (_, row), added in zip(self._table.rows, added_rows, strict=True)
        ]
        match self.path.suffix.lower():
            case ".jsonl":
                text = format_json_lines(rows)
            case ".tsv":
                text = format_csv(rows, "\t")
            case _:
                text = format_csv(rows, ";" if self._table.delimiter == ";" else ",")
        self._check_replaceable()
        self.store.append_rows(_OutputVersion(key=hashlib.sha256(text.encode()).hexdigest()))
        try:
            write_atomically(self.path, text)
        except OSError as error:
            raise DataError(
                f"Cannot write to {self.path}: {error.strerror}. Close it if it is open, and rerun."
            ) from error

    def _check_replaceable(self) -> None:
        try:
            digest = hashlib.sha256(self.path.read_bytes()).hexdigest()
        except FileNotFoundError:
            return
        except OSError as error:
            raise DataError(f"Cannot read {self.path}: {error.strerror}.") from error
        if digest not in self._digests:
            raise DataError(
                f"{self.path} exists, and was edited or was not written by `ata ask`. "
                "Move it, or pass another --out."
            )


def _build_columns(result: Reply | str, *, has_schema: bool) -> Row:
    if isinstance(result, str):
        return {"error": result}
    parts = result.get_parts(has_schema=has_schema)
    columns = {f"reply.{name}": value for name, value in parts.items()}
    columns |= {"reasoning": result.reasoning} if result.reasoning else {}
    return columns | {"reply": result.text, "finish_reason": result.finish_reason}
