"""``ata identify``: show the structure of a prompt."""

from typing import Annotated

import typer

from ata_integrations.cli.options import FileOption, JsonOption, PromptArgument
from ata_integrations.cli.prompt_input import read_prompt
from ata_integrations.structure import identify
from ata_integrations.utils.terminal import escape_control_characters

RulesOption = Annotated[
    bool, typer.Option("--rules", help="Read only the layout: no download and no torch.")
]


def identify_structure(
    prompt: PromptArgument = None,
    file: FileOption = None,
    use_rules: RulesOption = False,
    as_json: JsonOption = False,
) -> None:
    """Show a prompt's sub-tasks and their dependencies. Loads no language model."""
    from ata_integrations.display.terminal import print_structure

    structure = identify(read_prompt(prompt, file), method="rules" if use_rules else "auto")
    if as_json:
        typer.echo(escape_control_characters(structure.model_dump_json()))
    else:
        print_structure(structure)
