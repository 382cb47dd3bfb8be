"""``ata serve``: serve one model over the OpenAI chat-completions API."""

from typing import Annotated

import typer

from ata_integrations.cli.options import (
    DeviceOption,
    DTypeOption,
    ModelOption,
    ReasoningOption,
    SteeringOption,
)
from ata_integrations.errors import ATAError
from ata_integrations.model import DEFAULT_MODEL, LocalModel
from ata_integrations.serving import API_KEY_VARIABLE, DEFAULT_MAX_PENDING


def serve_model(
    model: ModelOption = DEFAULT_MODEL,
    host: Annotated[str, typer.Option(help="A non-loopback host requires a key.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 selects a free port.")] = 8000,
    api_key: Annotated[
        str, typer.Option(envvar=API_KEY_VARIABLE, help="The key that clients must send.")
    ] = "",
    max_pending: Annotated[
        int, typer.Option(min=1, help="Maximum queued or running requests; more get status 429.")
    ] = DEFAULT_MAX_PENDING,
    steering: SteeringOption = "auto",
    reasoning: ReasoningOption = None,
    dtype: DTypeOption = "auto",
    device: DeviceOption = "auto",
) -> None:
    """Serve a model over the OpenAI chat-completions API."""
    try:
        from ata_integrations.serving.server import run_server
    except ModuleNotFoundError as error:
        raise ATAError(
            f"The server requires {error.name}. Install ata-integrations with its `serve` extra."
        ) from None
    llm = LocalModel(
        model=model, steering=steering, reasoning=reasoning, dtype=dtype, device=device
    )
    run_server(llm, host, port, api_key, max_pending)
