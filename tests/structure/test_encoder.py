import pytest

from ata_integrations.structure import encoder


@pytest.mark.slow
def test_token_ids_match_published_tokenizer():
    from transformers import AutoTokenizer

    reference = AutoTokenizer.from_pretrained(encoder.NAME, revision=encoder.REVISION)
    encode_text = encoder.load_encoder().tokenizer
    for text in (
        "Who wrote  Faust?",
        "Übersetze ½ Satz\n",
        "先写诗，再翻译 🙂",
        "a \U00013000 b",
        "",
    ):
        token_ids = [token_id for token_id, *_ in encode_text(text)]
        assert token_ids == reference.encode(text, add_special_tokens=False)
