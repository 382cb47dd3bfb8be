"""Models with random weights, to time a model shape without a download.

A random model repeats itself, which speculative decoding would turn into a false speed-up. So the
LM head is set to emit `ANSWER_TOKEN_COUNT` distinct tokens, the last of them end-of-sequence.
"""

from copy import deepcopy
from functools import cache
from itertools import product
from random import Random
from typing import TYPE_CHECKING, Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from ata_integrations.benchmark.workloads import ANSWER_TOKEN_COUNT
from ata_integrations.evaluation.suites import build_suite
from ata_integrations.steering.profile import Head, HeadProfile

if TYPE_CHECKING:
    from ata_integrations.backends.loaded_model import LoadedModel

PROFILE_HEAD_COUNT = 20
_SPECIAL_TOKENS = ["<|pad|>", "<|end|>", "<|answer|>"]
_PAD_ID, _EOS_ID, _ANSWER_ID = range(3)
_ANSWER_WORDS = [f" word{index:02}" for index in range(ANSWER_TOKEN_COUNT - 1)]
_TEMPLATE = "{% for m in messages %}{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}<|answer|>"
_EMBEDDING_SCALE = 5000
"""Makes the embedding dominate the residual stream, so the last token decides the next."""


def _create_llama_config(**sizes: Any) -> LlamaConfig:
    return LlamaConfig(
        **sizes,
        num_key_value_heads=sizes["num_attention_heads"] // 4,
        max_position_embeddings=65_536,
        pad_token_id=_PAD_ID,
        bos_token_id=None,
        eos_token_id=_EOS_ID,
    )


CONFIGS = {
    "random-8b": _create_llama_config(
        vocab_size=128_256,
        hidden_size=4096,
        intermediate_size=14_336,
        num_hidden_layers=32,
        num_attention_heads=32,
    ),
    "random-tiny": _create_llama_config(
        vocab_size=2048,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
    ),
}


@cache
def train_tokenizer() -> Any:
    """Return a BPE tokenizer trained on the generated prompts, for realistic token counts."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=1900,
        special_tokens=_SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    cases = (case for suite in ("maths", "questions") for case in build_suite(suite, 100))
    backend.train_from_iterator([case.prompt for case in cases], trainer)
    backend.add_tokens(_ANSWER_WORDS)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token=_SPECIAL_TOKENS[_PAD_ID],
        eos_token=_SPECIAL_TOKENS[_EOS_ID],
        chat_template=_TEMPLATE,
    )


@torch.no_grad()
def create_random_model(name: str, dtype: torch.dtype, device: str) -> Any:
    """Return a model of the shape `name`, initialized on `device`."""
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(deepcopy(CONFIGS[name]), dtype=dtype).eval()
    quote_id, *word_ids = train_tokenizer().convert_tokens_to_ids(['"', *_ANSWER_WORDS])
    embeddings, lm_head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    lm_head[[*word_ids, _EOS_ID]] = embeddings[[_ANSWER_ID, *word_ids]] * 2
    lm_head[word_ids[0]] += embeddings[quote_id] * 2  # The words also fill a JSON string.
    embeddings *= _EMBEDDING_SCALE
    return model


def create_random_profile(model: "LoadedModel") -> HeadProfile:
    """Return a profile of `PROFILE_HEAD_COUNT` seeded random heads, or all if there are fewer."""
    positions = list(product(*map(range, model.head_shape)))
    selected = Random(0).sample(positions, min(PROFILE_HEAD_COUNT, len(positions)))
    return HeadProfile(
        model="random",
        fingerprint=model.weight_signature.fingerprint,
        magnitudes=model.weight_signature.magnitudes,
        heads=tuple(Head(layer=layer, head=head, score=1) for layer, head in selected),
    )
