"""Chat templates over a byte-level and a SentencePiece-style tokenizer."""

from transformers import LlamaTokenizer

from ata_integrations.engine.chat_template import ChatTemplate
from tests.tiny import make_tokenizer

CHAT_TEMPLATE = ChatTemplate(make_tokenizer())


def create_sentencepiece_template():
    """Like Llama 2's tokenizer: it prepends a space and has byte fallback."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁ab<", "▁a"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    template = "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}"
    return ChatTemplate(
        LlamaTokenizer(vocab=vocabulary, merges=[("▁", "a")], chat_template=template)
    )
