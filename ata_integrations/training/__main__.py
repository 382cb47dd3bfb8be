"""Train the tagger: ``python -m ata_integrations.training DATA_DIRECTORY OUTPUT``."""

from pathlib import Path
from random import Random
from typing import Annotated

import torch
import typer

from ata_integrations.structure.annotations import Annotation
from ata_integrations.structure.encoder import load_encoder
from ata_integrations.structure.network import TaggerNetwork
from ata_integrations.structure.tokens import Tokenizer
from ata_integrations.training.composer import Composer
from ata_integrations.training.fitting import calibrate_network, fit_network
from ata_integrations.training.targets import Example

COMPOSED_COUNT = 10_000
"""The composed conversations in each epoch."""
REPEATED_FILES = ("actions", "chatbot", "experts", "general", "links")
"""The conversation files that count twice in each epoch."""


def build_examples(
    composer: Composer, tokenizer: Tokenizer, epochs: float, composed_count: int
) -> list[Example]:
    """Return ``epochs`` times the whole prompts, with fresh noise, and composed conversations."""
    whole = composer.real + [markup for markups in composer.written.values() for markup in markups]
    # Few of people's prompts have several sub-tasks, so those are repeated.
    whole += 3 * [markup for markup in composer.real if markup.count("</t>") > 1]
    whole += [markup for name in REPEATED_FILES for markup in composer.written[name]]
    markups = whole * int(epochs) + Random(0).sample(whole, int(len(whole) * (epochs % 1)))
    markups += [composer.compose_conversation() for _ in range(int(composed_count * epochs))]
    annotations = (Annotation.parse(composer.add_noise(markup)) for markup in markups)
    return [
        e for annotation in annotations if (e := Example.from_annotation(annotation, tokenizer))
    ]


def train_tagger(
    data_directory: Annotated[Path, typer.Argument(help="The public data, as JSON Lines.")],
    output_path: Annotated[Path, typer.Argument(help="The safetensors file to write.")],
    epochs: Annotated[float, typer.Option(min=0.01)] = 2.0,
    resume_path: Annotated[
        Path | None, typer.Option("--resume", help="Weights to start from.")
    ] = None,
) -> None:
    """Fine-tune the encoder, calibrate it on the tuning split, and save the changed weights."""
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    encoder = load_encoder()
    training = build_examples(
        Composer(data_directory, "train"), encoder.tokenizer, epochs, COMPOSED_COUNT
    )
    tuning = build_examples(
        Composer(data_directory, "tune"), encoder.tokenizer, 1, COMPOSED_COUNT // 30
    )
    network = TaggerNetwork(encoder.weights)
    if resume_path:
        network.load_delta(resume_path)
    fit_network(network, training)
    calibrate_network(network, tuning)
    network.save_delta(output_path)


if __name__ == "__main__":
    typer.run(train_tagger)
