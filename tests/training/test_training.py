"""The tagger's training data and training loop."""

import json
from importlib.resources import files

import pytest
import torch

from ata_integrations.structure.annotations import Annotation
from ata_integrations.structure.network import TaggerNetwork
from ata_integrations.structure.tagger import StructureTagger
from ata_integrations.training import fitting, public_data
from ata_integrations.training.composer import Composer
from ata_integrations.training.fitting import calibrate_network, compute_loss, fit_network
from ata_integrations.training.targets import Example
from tests.structure.helpers import make_tiny_encoder, tokenize_words


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    """Placeholder rows in the shape of the public data."""
    directory = tmp_path_factory.mktemp("data")
    lines = (files(public_data.__package__) / "labels.jsonl").read_text().splitlines()
    lengths = {row["id"]: max([0, *(s[2] for s in row["spans"])]) for row in map(json.loads, lines)}
    step = {"question": "How many now?", "answer": "4", "expression": "4+1"}
    hops = [{"question": "Emma >> author"}, {"question": "Where was #1 born?"}]
    row = {
        "id": "",
        "text": "",
        "query": "",
        "request": "",
        "decomposition": hops,
        "steps": [step] * 2,
    }
    row |= {
        "question": "Tom has 3 cats. How many?",
        "context": "It rains.",
        "solution": "",
        "questions": [step],
    }
    names = ["real_labelled", "structure", "workbench", "tool_steps", "multihop", "gsm8k_train"]
    for name in [*names, "gsm8k_steps", "xquad_en", "xquad_de", "xquad_es", "xquad_zh"]:
        (directory / f"{name}.jsonl").write_text(f"{json.dumps(row)}\n" * 2)
    rows = (json.dumps({"id": key, "text": "x" * length}) for key, length in lengths.items())
    (directory / "real_prompts.jsonl").write_text("\n".join(rows))
    return directory


def build_example(markup):
    return Example.from_annotation(Annotation.parse(markup), tokenize_words)


def test_splits_are_disjoint(data_directory):
    splits = [
        public_data.load_labelled_prompts(data_directory, s) for s in ("train", "tune", "test")
    ]
    assert all(splits)
    assert len(set().union(*splits)) == sum(map(len, splits))


def test_composed_conversations_are_reproducible_and_well_formed(data_directory):
    first, second = (Composer(data_directory, "train") for _ in range(2))
    for _ in range(300):
        markup = first.add_noise(first.compose_conversation())
        assert markup == second.add_noise(second.compose_conversation())
        text = Annotation.parse(markup).text
        assert not any(residue in text for residue in ("</t>", "</c>", "</g>", "{data}", "@user"))


def test_indirect_links_are_unknown_and_unrelated_pairs_negative():
    example = build_example("<t1>Aa.</t> <t2 needs=1>Bb.</t> <t needs=2>Cc.</t> <t>Dd.</t>")
    needs, refers = example.link_targets.nan_to_num(-1)[..., :2].unbind(-1)
    assert needs[:, 0].tolist() == refers[:, 0].tolist() == [-1, 1, -1, 0]


def test_training_lowers_the_loss_and_the_saved_delta_restores_it(monkeypatch, tmp_path):
    monkeypatch.setattr(fitting, "BATCH_TOKEN_COUNT", 20)
    markups = ["<t1>Pick one.</t> <t needs=1>Double it.</t>", "Hello there. <t>Who is it?</t>"]
    examples, encoder = list(map(build_example, markups)), make_tiny_encoder()
    network = TaggerNetwork(encoder.weights).eval()
    initial_loss = compute_loss(network, examples)
    fit_network(network, examples * 40)
    calibrate_network(network, examples)
    trained_loss = compute_loss(network, examples)
    assert trained_loss < 0.9 * initial_loss
    network.save_delta(tmp_path / "tagger.safetensors")
    rng_state = torch.get_rng_state()
    loaded = StructureTagger.load(encoder, tmp_path / "tagger.safetensors")
    assert torch.equal(rng_state, torch.get_rng_state())
    torch.testing.assert_close(
        compute_loss(loaded.network, examples), trained_loss, atol=0, rtol=0.01
    )
