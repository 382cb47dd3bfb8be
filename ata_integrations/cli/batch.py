"""`ata ask --rows`: answer a template for each row of a file."""

import asyncio
import json
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer
from rich.console import Console

from ata_integrations.cli.batch_output import COLUMN_PREFIX, BatchOutput, Reply
from ata_integrations.cli.progress import show_loading_progress
from ata_integrations.cli.row_template import RowTemplate
from ata_integrations.errors import (
    BusyError,
    DataError,
    GenerationError,
    PromptTooLongError,
    StructureError,
)
from ata_integrations.model import LocalModel
from ata_integrations.protocol.request import Request
from ata_integrations.utils.jsonl_store import compute_key
from ata_integrations.utils.row_reader import Table, normalize_column_name, read_table
from ata_integrations.utils.terminal import create_progress_bar, escape_control_characters

if TYPE_CHECKING:
    from ata_integrations.backends.local_engine import Engine

MAX_PRINTED_ERROR_COUNT = 5
_ROW_ERRORS = (StructureError, PromptTooLongError, GenerationError, BusyError)
"""Any other error, such as an invalid schema, would fail every row, so it ends the run."""


def answer_rows(
    llm: LocalModel, source: str, rows_path: Path, out: Path | None, settings: dict[str, Any]
) -> None:
    """Write the reply to the template `source` for each row. Exit with 1 if any row failed."""
    template = RowTemplate(source)
    table = _read_rows(rows_path, template)
    row_values = [template.get_values(*row) for row in table.rows]
    suffix = {None: ".jsonl", "\t": ".tsv"}.get(table.delimiter, ".csv")
    output = BatchOutput(out or rows_path.with_suffix(f".answers{suffix}"), table)
    has_schema = settings["response_schema"] is not None
    with show_loading_progress(Console(stderr=True)):
        structure, engine = template.structure, llm.engine
    for note in structure.notes:
        _print_status(note)
    if structure.kind != "none" and not has_schema:
        for number, leaf in enumerate(structure.leaves(), 1):
            _print_status(f"{COLUMN_PREFIX}reply.{number}: {leaf.text}")

    def build_request(values: dict[str, str]) -> Request:
        filled = template.fill_structure(values)
        return llm.build_request(filled.text, structure=filled, **settings)

    stored_count = len(output.replies)
    builders = [partial(build_request, values) for values in row_values]
    try:
        results = asyncio.run(_answer_requests(engine, builders, output))
    except KeyboardInterrupt:
        _print_status("Interrupted. Run the same command to resume.")
        raise
    verb = "Replaced" if output.path.exists() else "Wrote"
    output.write_rows(results, has_schema=has_schema)
    new_count = len(output.replies) - stored_count
    _print_status(f"{verb} {output.path}. Rows: {len(results)}. New replies: {new_count}.")
    _report_failures(table, results)


def _read_rows(path: Path, template: RowTemplate) -> Table:
    table = read_table(path, template.has_columns, ",".join(template.column_names))
    if not table.rows:
        raise DataError(f"{path} contains no rows.")
    names = list(dict.fromkeys(name for _, row in table.rows for name in row))
    if not template.has_columns(set(map(normalize_column_name, names))):
        raise DataError(
            f"The template names the columns {template.column_names}, but {path} has {names[:50]}."
        )
    return table


async def _answer_requests(
    engine: "Engine", request_builders: Sequence[Callable[[], Request]], output: BatchOutput
) -> list[Reply | str]:
    """Return each request's reply or error message. Equal requests are generated once."""
    model_key = [engine.loaded_model.digest, engine.profile_digest, version("ata-integrations")]
    results: list[Reply | str] = [""] * len(request_builders)
    pending = enumerate(request_builders)
    tasks: dict[str, asyncio.Task[None]] = {}

    async def generate_reply(key: str, request: Request) -> None:
        answer = await engine.submit(request).aresult()
        output.add_reply(Reply.from_answer(key, answer))

    async def get_result(build_request: Callable[[], Request]) -> Reply | str:
        try:
            request = build_request()
            key = compute_key([*model_key, _serialize_request(request)])
            if key not in output.replies:
                if key not in tasks:
                    tasks[key] = asyncio.create_task(generate_reply(key, request))
                await tasks[key]
        except _ROW_ERRORS as error:
            return str(error)
        return output.replies[key]

    async def run_worker() -> None:
        for index, build_request in pending:
            results[index] = await get_result(build_request)
            progress.advance(task_id)

    with create_progress_bar() as progress:
        task_id = progress.add_task("Answering", total=len(results))
        await asyncio.gather(*(run_worker() for _ in range(engine.capacity)))
    return results


def _serialize_request(request: Request) -> list[object]:
    """Omit the structure's probabilities, whose last digits may depend on the hardware."""
    structure = json.loads(request.model_dump_json(include={"structure"}), parse_float=lambda _: 0)
    return [request.model_dump(mode="json", exclude={"structure"}), structure]


def _report_failures(table: Table, results: list[Reply | str]) -> None:
    if count := sum(isinstance(r, Reply) and r.finish_reason == "length" for r in results):
        _print_status(f"Rows truncated at the token limit: {count}.")
    messages = [
        f"{location}: {result}"
        for (location, _), result in zip(table.rows, results, strict=True)
        if isinstance(result, str)
    ]
    for message in messages[:MAX_PRINTED_ERROR_COUNT]:
        _print_status(message)
    if messages:
        _print_status(f"Failed rows: {len(messages)} (see {COLUMN_PREFIX}error). Rerun to retry.")
        raise typer.Exit(1)


def _print_status(text: str) -> None:
    typer.echo(escape_control_characters(text), err=True)
