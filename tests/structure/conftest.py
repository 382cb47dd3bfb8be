"""Fixtures that replace the downloaded encoder and the trained tagger."""

import pytest

from ata_integrations.structure import identifier
from ata_integrations.structure.network import TaggerNetwork
from ata_integrations.structure.tagger import StructureTagger
from tests.structure.helpers import make_tiny_encoder


@pytest.fixture(scope="module")
def random_tagger():
    """An untrained tagger whose heads are scaled up, so that it emits arbitrary spans and links."""
    encoder = make_tiny_encoder()
    network = TaggerNetwork(encoder.weights).requires_grad_(False)
    network.tag.weight *= 30
    network.link[-1].weight *= 30
    network.conversation[-1].bias += 5
    return StructureTagger(network, encoder.tokenizer)


@pytest.fixture(scope="module")
def use_random_tagger(random_tagger):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("ATA_IDENTIFY")
        patch.setattr(identifier, "_load_tagger", lambda: random_tagger)
        yield
