"""The tagger's decoding and its network, with random weights."""

import pytest
import torch
from hypothesis import given, settings
from transformers import BertConfig, BertModel

from ata_integrations.structure import identify
from ata_integrations.structure.network import LAYER_COUNT, WINDOW_LENGTH, TaggerNetwork
from ata_integrations.structure.segmenter import split_sentences
from ata_integrations.structure.tagger import WEIGHTS_PATH
from ata_integrations.structure.tokens import encode_conversation
from tests.structure.helpers import FUZZED_PROMPTS, assert_valid_spans, tokenize_words

pytestmark = pytest.mark.usefixtures("use_random_tagger")
TEXT = "Summarise everything carefully. Afterwards translate the remaining paragraphs! " * 3


def encode_text(text):
    return encode_conversation([], text, split_sentences(text), tokenize_words)


@settings(max_examples=60)
@given(FUZZED_PROMPTS)
def test_spans_are_exact_ordered_and_disjoint(text):
    assert_valid_spans(identify(text), text)


def test_spans_cover_whole_words_outside_data(random_tagger):
    data_range = (TEXT.index("Afterwards"), TEXT.index("!"))
    spans = random_tagger.tag_conversation(TEXT, split_sentences(TEXT, [data_range]), [], 0).spans
    assert len(spans) > 2
    for start, end, *_ in spans:
        assert end <= data_range[0] or start >= data_range[1]
        assert not any(f" {TEXT} "[edge : edge + 2].isalpha() for edge in (start, end))


def test_padding_does_not_change_the_output(random_tagger):
    batch = [encode_text("Who wrote Emma?"), encode_text(TEXT)]
    [expected] = random_tagger.network(batch[:1])
    torch.testing.assert_close(random_tagger.network(batch)[0], expected, atol=1e-3, rtol=1e-3)


def test_input_longer_than_one_window_is_encoded(random_tagger):
    tokens = encode_text("Why is that? " * WINDOW_LENGTH)
    [output] = random_tagger.network([tokens])
    assert len(output.states) == len(tokens.ids) > 2 * WINDOW_LENGTH


def test_untrained_layers_match_bert():
    sizes = {"hidden_size": 24, "intermediate_size": 48, "num_attention_heads": 12}
    config = BertConfig(
        vocab_size=50, num_hidden_layers=LAYER_COUNT, initializer_range=0.3, **sizes
    )
    bert = BertModel(config).eval()
    network = TaggerNetwork(bert.state_dict()).eval()
    ids = torch.tensor([[0, 7, 8, 9, 2]])
    actual = network._encode_window(ids[:, 1:], torch.ones(1, 4, network.layout.in_features))
    torch.testing.assert_close(actual, bert(ids).last_hidden_state[:, 1:], atol=1e-4, rtol=1e-4)


def test_shipped_weights_are_under_15_megabytes():
    assert WEIGHTS_PATH.stat().st_size < 15_000_000
