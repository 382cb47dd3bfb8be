"""The arguments and options that commands share."""

from pathlib import Path
from typing import Annotated

import typer

from ata_integrations.model import DType
from ata_integrations.steering.settings import Mode

_PROMPT_HELP = (
    "The prompt. Text piped to standard input is placed before it, as in: "
    "cat doc | ata ask \"Summarize this\". If omitted or '-', standard input is the whole prompt."
)
_FILE_HELP = "Read the prompt from a UTF-8 text file; '-' is standard input."

ModelOption = Annotated[str, typer.Option("--model", help="A hub id or a directory.")]
DTypeOption = Annotated[DType, typer.Option("--dtype", help="The precision of the weights.")]
DeviceOption = Annotated[
    str, typer.Option("--device", help="auto, cpu, cuda:1, mps, or balanced for all GPUs.")
]
SteeringOption = Annotated[Mode, typer.Option("--steering", help="The steering mode.")]
ReasoningOption = Annotated[
    bool | None,
    typer.Option("--reasoning/--no-reasoning", help="Default: as the chat template decides."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
PromptArgument = Annotated[str | None, typer.Argument(help=_PROMPT_HELP)]
FileOption = Annotated[Path | None, typer.Option("--file", "-f", help=_FILE_HELP)]
