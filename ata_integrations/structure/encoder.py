"""Downloading and loading the multilingual encoder that the tagger is fine-tuned from."""

from typing import NamedTuple

from safetensors.torch import load_file
from sentencepiece import SentencePieceProcessor
from torch import Tensor

from ata_integrations.structure.tokens import Piece, Tokenizer
from ata_integrations.utils.downloads import download_file

NAME = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
REVISION = "e8f8c211226b894fcb81acc59f3b34ba3efd5f42"
_UNKNOWN_TOKEN_ID = 3


class Encoder(NamedTuple):
    """The memory-mapped weights of a BERT model, and its tokenizer."""

    weights: dict[str, Tensor]
    tokenizer: Tokenizer


def load_encoder() -> Encoder:
    """Load the encoder, downloading its 480 MB if they are not in the cache."""
    # The `tokenizers` form of this vocabulary takes 300 MB of memory, and SentencePiece 60 MB.
    processor = SentencePieceProcessor(download_file(NAME, REVISION, "sentencepiece.bpe.model"))

    def encode_text(text: str) -> list[Piece]:
        """XLM-R's ids are SentencePiece's plus one, except that of the unknown token."""
        encoded = processor.encode(text, return_type="offset_mapping")
        return [
            (piece_id + 1 if piece_id else _UNKNOWN_TOKEN_ID, start, end)
            for piece_id, (start, end) in zip(encoded["ids"], encoded["offsets"], strict=True)
        ]

    return Encoder(load_file(download_file(NAME, REVISION, "model.safetensors")), encode_text)
