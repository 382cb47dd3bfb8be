"""A Ray Data stage that answers a column of prompts."""

import json
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from ata_integrations.errors import ATAError, DataError, RequestError
from ata_integrations.model import LocalModel, Messages
from ata_integrations.protocol.stream import Stream

if TYPE_CHECKING:
    from ray.data import Dataset

_OUTPUT_SCHEMA = pa.schema(
    {
        "reply": pa.string(),
        "finish_reason": pa.string(),
        "output_tokens": pa.int64(),
        "ata": pa.string(),
        "error": pa.string(),
    }
)


def answer_dataset(
    dataset: "Dataset",
    llm: LocalModel,
    *,
    column: str = "prompt",
    workers: int = 1,
    cpus: float = 1,
    gpus: float = 0,
    batch_size: int = 64,
) -> "Dataset":
    """Add the columns ``reply``, ``finish_reason``, ``output_tokens``, ``ata`` and ``error``.

    ``column`` contains a string or a list of chat messages. ``ata`` is the report as JSON. A
    failed row has only ``error`` set. Each worker loads the model and reserves ``cpus`` and
    ``gpus``.
    """
    from ray.data import ActorPoolStrategy

    if column_names := dataset.columns():
        _check_columns(column_names, column)
    return dataset.map_batches(
        InferenceWorker,
        fn_constructor_args=(llm, column),  # Pickling keeps the settings and omits the engine.
        batch_format="pyarrow",
        batch_size=batch_size,
        compute=ActorPoolStrategy(size=workers),
        num_cpus=cpus,
        num_gpus=gpus,
    )


class InferenceWorker:
    """A Ray actor that appends the output columns to each batch of rows."""

    def __init__(self, llm: LocalModel, column: str) -> None:
        self._llm, self._column = llm, column
        self._engine = llm.engine  # A load error must fail the job instead of each row.

    def __call__(self, table: pa.Table) -> pa.Table:
        """Submit all rows before reading any result, so that the engine batches them."""
        submissions = [self._submit_prompt(cell) for cell in table[self._column]]
        outputs = pa.Table.from_pylist(
            [_build_output_row(submission) for submission in submissions], _OUTPUT_SCHEMA
        )
        for field in _OUTPUT_SCHEMA:
            table = table.append_column(field, outputs[field.name])
        return table

    def _submit_prompt(self, cell: pa.Scalar) -> Stream | Exception:
        try:
            return self._engine.submit(
                self._llm.build_request(_convert_cell_to_messages(cell.as_py()))
            )
        except Exception as error:
            return error


def _check_columns(column_names: list[str], column: str) -> None:
    if column not in column_names:
        raise DataError(f"The dataset has no column {column!r}, only {', '.join(column_names)}.")
    if conflicts := [name for name in _OUTPUT_SCHEMA.names if name in column_names]:
        raise DataError(
            f"The answers would overwrite {', '.join(conflicts)}. Rename those columns."
        )


def _convert_cell_to_messages(cell: Any) -> Messages:
    if isinstance(cell, str):
        return cell
    if isinstance(cell, list) and all(isinstance(message, dict) for message in cell):
        # Arrow unifies the keys of all messages and fills the missing ones with null.
        return [
            {key: value for key, value in message.items() if value is not None} for message in cell
        ]
    description = "missing" if cell is None else f"of type {type(cell).__name__}"
    raise RequestError(f"The prompt is {description}; it must be text or a list of messages.")


def _build_output_row(submission: Stream | Exception) -> dict[str, object]:
    try:
        if isinstance(submission, Exception):
            raise submission
        answer = submission.result()
    except Exception as error:
        return {"error": str(error) if isinstance(error, ATAError) else repr(error)}
    return {
        "reply": answer.text,
        "finish_reason": answer.finish_reason,
        "output_tokens": answer.output_tokens,
        "ata": json.dumps(answer.report, ensure_ascii=False),
    }
