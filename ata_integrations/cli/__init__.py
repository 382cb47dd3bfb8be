"""The ``ata`` command. Each command is a plain function in its own module."""

import io
import logging
import sys

import typer

from ata_integrations.cli.ask import answer_prompt
from ata_integrations.cli.bench import benchmark_model
from ata_integrations.cli.calibrate import calibrate_model
from ata_integrations.cli.evaluate import evaluate_model
from ata_integrations.cli.identify import identify_structure
from ata_integrations.cli.serve import serve_model
from ata_integrations.errors import ATAError
from ata_integrations.utils.terminal import escape_control_characters

# Typer's tracebacks print local variables, which would expose prompts and API keys.
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def _describe_app() -> None:
    """Better, faster answers to multi-part prompts from local language models."""


app.command("ask")(answer_prompt)
app.command("bench")(benchmark_model)
app.command("calibrate")(calibrate_model)
app.command("eval")(evaluate_model)
app.command("identify")(identify_structure)
app.command("serve")(serve_model)


class _EscapingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return escape_control_characters(super().format(record))


def main() -> None:
    """Run the command line. An ``ATAError`` prints its message and exits with status 1."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # The encoding may not cover all of Unicode.
        sys.stdout.reconfigure(errors="backslashreplace")
    if logging.lastResort:  # It prints the package's warnings, which can contain file names.
        logging.lastResort.setFormatter(_EscapingFormatter())
    try:
        app(prog_name="ata")
    except ATAError as error:
        sys.exit(escape_control_characters(f"Error: {error}"))
