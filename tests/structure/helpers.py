"""Test doubles, strategies and assertions for the structure tests."""

import re
import zlib

import torch
from hypothesis import strategies as st
from transformers import BertConfig, BertModel

from ata_integrations.structure import Group, Structure
from ata_integrations.structure.encoder import Encoder
from ata_integrations.structure.network import LAYER_COUNT

VOCABULARY_SIZE = 2000


def format_tree(node):
    """Serialize a tree compactly, as in `p!(.,c(.,.))`.

    A group is the initial of its kind, then `!` if independent and `?` if not decidable. A leaf is
    `.`, or `w` for a fallback arm (`way_out`). A single task is `-`.
    """
    if not isinstance(node, Group):
        return "w" if node.way_out else "."
    if node.kind == "none":
        return "-"
    flags = "!" * node.independent + "?" * (not node.decidable)
    return f"{node.kind[0]}{flags}({','.join(map(format_tree, node.children))})"


def get_leaf_texts(structure):
    return [leaf.text for leaf in structure.leaves()]


PROMPT_FRAGMENTS = [
    *("Who wrote it?", "name a fruit", "Tom has 3 cats.", "double the result", "answer this:"),
    *("If 7 is even,", "if so", "Otherwise,", "unless", "then", "and", "Also,", "First,"),
    *("\n1. ", "\n2. ", " (a) ", " (b) ", "\n- ", "\n  - ", "①", "Context:", "Question:"),
    *("如果下雨，", "否则", "写一首诗", "然后", "。", "¿", "İ", "ß", "😀", "\ue000", "\ue001"),
    *("\n", "\r\n", "\n\n", " ", ".", "?", ":", ",", '"', "\n```", "**", "(", ")", "<a>", "</a>"),
]
FUZZED_PROMPTS = st.lists(st.sampled_from(PROMPT_FRAGMENTS) | st.text(max_size=3), max_size=30).map(
    " ".join
)


def assert_valid_spans(structure, text):
    previous_end = 0
    for leaf in structure.leaves():
        assert previous_end <= leaf.start < leaf.end <= len(text)
        assert leaf.text == text[leaf.start : leaf.end]
        previous_end = leaf.end
    assert Structure.model_validate_json(structure.model_dump_json()) == structure


def tokenize_words(text):
    """Split words into pieces of up to four characters, and hash those to ids."""
    return [
        (4 + zlib.crc32(match[0].encode()) % (VOCABULARY_SIZE - 4), *match.span())
        for match in re.finditer(r"\w{1,4}|\S", text)
    ]


def make_tiny_encoder():
    torch.manual_seed(0)
    sizes = {"hidden_size": 24, "intermediate_size": 24, "num_attention_heads": 12}
    config = BertConfig(vocab_size=VOCABULARY_SIZE, num_hidden_layers=LAYER_COUNT, **sizes)
    return Encoder(BertModel(config).state_dict(), tokenize_words)
