"""Tiny random models and a byte-level ChatML tokenizer, so that most tests download nothing."""

import itertools

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from ata_integrations import HeadProfile
from ata_integrations.steering.profile import Head, SelfCheck

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]


def make_tokenizer(template=CHATML):
    alphabet = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL_TOKENS)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=template,
    )


def make_model(kind="llama", **overrides):
    defaults = {
        "vocab_size": 259,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 4096,
        "initializer_range": 0.2,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    config = AutoConfig.for_model(kind, **defaults | overrides)
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def make_profile(engine):
    """Return a profile with half of the heads, covering both layers and both KV groups."""
    layer_count, head_count = engine.loaded_model.head_shape
    pairs = [
        pair for pair in itertools.product(range(layer_count), range(head_count)) if sum(pair) % 2
    ]
    return HeadProfile(
        model="tiny",
        fingerprint=engine.loaded_model.fingerprint,
        heads=[Head(layer=layer, head=head, score=1) for layer, head in pairs],
        check=SelfCheck(subtasks=2, right_without_heads=1, right_with_heads=2, helps=True),
    )
