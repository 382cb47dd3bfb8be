"""Every model class that transformers lists as causal gives stock logits, unless it is not."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ata_integrations import LocalModel
from ata_integrations.engine.scheduler import SchedulerConfig
from ata_integrations.errors import ModelError
from tests.prompts import create_forced_sequence, run_sequences
from tests.tiny import make_tokenizer

SIZES = {
    0: ["pad_token_id", "num_kv_shared_layers"],
    1: ["bos_token_id", "n_group", "topk_group", "first_k_dense_replace"],
    2: ["eos_token_id", "num_key_value_heads", "num_experts_per_tok"],
    3: ["num_experts", "num_local_experts", "n_routed_experts"],
    4: ["num_hidden_layers", "num_attention_heads"],
    8: ["qk_rope_head_dim", "qk_nope_head_dim", "rotary_dim", "hidden_size_per_layer_input"],
    16: ["head_dim", "v_head_dim", "global_head_dim", "kv_lora_rank", "q_lora_rank"],
    32: ["intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"],
    40: ["sliding_window", "attention_chunk_size"],
    64: ["hidden_size", "intermediate_size_mlp", "ffn_dim", "word_embed_proj_dim"],
    259: ["vocab_size", "vocab_size_per_layer_input"],
    512: ["max_position_embeddings"],
    0.1: ["initializer_range"],
}
TOKENS = torch.randint(3, 259, (90,), generator=torch.Generator().manual_seed(0)).tolist()
NO_REFERENCE = {"moshi", "prophetnet"}
"""Their plain forward pass differs from their own cached decoding."""


def create_small_model(family):
    """A small random model and its logits, if the family can be shrunk by the usual names."""
    try:
        base = AutoConfig.for_model(family)
        if base.get_text_config() is not base:
            return None
        sizes = {
            name: size for size, names in SIZES.items() for name in names if has_field(base, name)
        }
        if "kv_lora_rank" in sizes:
            sizes["num_key_value_heads"] = 4
            sizes.pop("head_dim", None)
        config = AutoConfig.for_model(family, **sizes)
        with torch.device("meta"):
            if AutoModelForCausalLM.from_config(config).num_parameters() > 3e7:
                return None
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
        with torch.no_grad():
            model.generate(torch.tensor([TOKENS[:4]]), max_new_tokens=2)  # The config is usable.
            return model, model(torch.tensor([TOKENS]), use_cache=False).logits[0, 79:]
    except Exception:
        return None


def has_field(config, name):
    if isinstance(getattr(type(config), name, None), property):
        return False
    return name in vars(config) or name in config.attribute_map


@pytest.mark.slow
def test_every_family_matches_stock_logits_or_is_rejected():
    errors, rejected, tokenizer = {}, [], make_tokenizer()
    for family in sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - NO_REFERENCE):
        if (result := create_small_model(family)) is None:
            continue
        model, expected = result
        try:
            engine = LocalModel(model=model, tokenizer=tokenizer).engine
        except ModelError as error:
            assert "not causal" in str(error)
            rejected.append(family)
            continue
        engine.scheduler.config = SchedulerConfig(33, 33, 1)
        (other, _), (sequence, logits) = (
            create_forced_sequence(TOKENS[::-1], 70),
            create_forced_sequence(TOKENS, 80),
        )
        run_sequences(engine, [other, sequence])
        errors[family] = float((torch.stack(logits) - expected).abs().max() / expected.std())
    print(f"{len(errors)} run: {' '.join(errors)}\n{len(rejected)} rejected: {' '.join(rejected)}")
    assert len(errors) >= 60
    assert {family: error for family, error in errors.items() if not error < 1e-3} == {}
