"""``ata ask``: answer one prompt, or a template for each row of a file."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from ata_integrations.cli.options import (
    DeviceOption,
    DTypeOption,
    FileOption,
    JsonOption,
    ModelOption,
    PromptArgument,
    ReasoningOption,
    SteeringOption,
)
from ata_integrations.cli.prompt_input import MAX_PROMPT_MEGABYTES, read_prompt
from ata_integrations.errors import DataError, RequestError
from ata_integrations.model import DEFAULT_MODEL, LocalModel
from ata_integrations.protocol.outputs import Answer
from ata_integrations.utils.files import read_text
from ata_integrations.utils.row_reader import parse_json

_ROWS_HELP = "A CSV or JSON Lines file. The prompt is answered for each row; {name} is a column."
_OUT_HELP = (
    "With --rows: the .csv, .tsv or .jsonl file to write; a rerun resumes. "
    "Default: NAME.answers.csv for NAME.csv."
)


def answer_prompt(
    prompt: PromptArgument = None,
    file: FileOption = None,
    rows: Annotated[Path | None, typer.Option(help=_ROWS_HELP)] = None,
    out: Annotated[Path | None, typer.Option(help=_OUT_HELP)] = None,
    schema: Annotated[
        Path | None, typer.Option(help="A JSON Schema file that each reply must match.")
    ] = None,
    should_compare: Annotated[
        bool, typer.Option("--compare", help="Also show the unsteered answer, and time both.")
    ] = False,
    steering: SteeringOption = "auto",
    reasoning: ReasoningOption = None,
    max_tokens: Annotated[
        int | None, typer.Option(help="The output token limit. Default: the model's own.")
    ] = None,
    temperature: Annotated[
        float | None, typer.Option(help="0 is greedy. Default: the model's own.")
    ] = None,
    model: ModelOption = DEFAULT_MODEL,
    dtype: DTypeOption = "auto",
    device: DeviceOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Answer a prompt and highlight the answer by sub-task, or answer it for each row."""
    from ata_integrations.cli.batch import answer_rows
    from ata_integrations.cli.progress import show_loading_progress
    from ata_integrations.display import compare
    from ata_integrations.display.live import print_stream
    from ata_integrations.display.reports import TRUNCATION_NOTICE

    if rows and (should_compare or as_json):
        raise RequestError("--rows excludes --compare and --json. For JSON, pass --out NAME.jsonl.")
    if out and not rows:
        raise RequestError("--out requires --rows.")
    text = read_prompt(prompt, file)
    llm = LocalModel(
        model=model, steering=steering, reasoning=reasoning, dtype=dtype, device=device
    )
    settings: dict[str, Any] = {"max_tokens": max_tokens, "temperature": temperature}
    settings["response_schema"] = _read_schema(schema) if schema else None
    if rows:
        answer_rows(llm, text, rows, out, settings)
        return
    stderr_console = Console(stderr=True)
    if should_compare:
        with show_loading_progress(stderr_console):
            comparison = compare(llm, text, **settings)
        if as_json:
            plain = _serialize_answer(comparison.plain, seconds=comparison.plain_seconds)
            steered = _serialize_answer(comparison.steered, seconds=comparison.steered_seconds)
            print(json.dumps(steered | {"plain": plain}))
        else:
            Console().print(comparison)
        return
    with show_loading_progress(stderr_console):
        stream = llm.submit(text, **settings)
    if as_json:
        answer = stream.result()
        print(json.dumps(_serialize_answer(answer)))
        if answer.finish_reason == "length":
            print(TRUNCATION_NOTICE, file=sys.stderr)
    else:
        print_stream(stream, Console(), stderr_console)


def _read_schema(path: Path) -> dict[str, Any]:
    if isinstance(schema := parse_json(read_text(path, MAX_PROMPT_MEGABYTES), str(path)), dict):
        return schema
    raise DataError(f"{path} is not a JSON object, so it is not a JSON Schema.")


def _serialize_answer(answer: Answer, **extra_fields: object) -> dict[str, object]:
    fields = {"text": answer.text, "finish_reason": answer.finish_reason, "ata": answer.report}
    reasoning = {"reasoning": answer.reasoning} if answer.reasoning else {}
    return {**fields, **reasoning, **extra_fields}
