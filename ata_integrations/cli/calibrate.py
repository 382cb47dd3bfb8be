"""``ata calibrate``: create and store a head profile."""

from pathlib import Path
from typing import Annotated

import typer

from ata_integrations.cli.options import DeviceOption, DTypeOption, JsonOption, ModelOption
from ata_integrations.model import DEFAULT_MODEL, LocalModel
from ata_integrations.utils.terminal import escape_control_characters


def calibrate_model(
    model: ModelOption = DEFAULT_MODEL,
    dtype: DTypeOption = "auto",
    device: DeviceOption = "auto",
    learn: Annotated[bool, typer.Option("--learn", help="Also fit a strength per head.")] = False,
    output_path: Annotated[
        Path | None, typer.Option("--out", help="Write the profile here instead of under ATA_HOME.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Find the attention heads to steer in a model, and check that steering them helps."""
    from ata_integrations import calibration

    engine = LocalModel(model=model, dtype=dtype, device=device).engine
    profile = calibration.calibrate_model(engine, learn=learn)
    path = profile.save(output_path)
    if as_json:
        typer.echo(escape_control_characters(profile.model_dump_json(exclude_none=True)))
    elif check := profile.check:
        typer.echo(
            f"Of {check.subtasks} sub-tasks, {check.right_with_heads} were correct with head "
            f"steering and {check.right_without_heads} without, so steering='auto' will "
            f"{'use it' if check.helps else 'leave it off'}.\n"
            f"Saved to {escape_control_characters(str(path))}"
        )
