"""Tiny configs of current model families, grouped by the runner that they get."""

from tests.tiny import make_model

_MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 16}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_ROUTED = _EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1}
_ROUTED |= {"first_k_dense_replace": 1}
_LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "v_head_dim": 16, "num_key_value_heads": 4}
_LATENT |= {"qk_rope_head_dim": 16, "qk_nope_head_dim": 8}
_SHARED_KV = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "sliding_window": 16}
_SHARED_KV |= {"layer_types": _MIXED["layer_types"] * 2, "vocab_size_per_layer_input": 259}
_SHARED_KV |= {"hidden_size_per_layer_input": 8}
_LINEAR = {"layer_types": ["linear_attention", "full_attention"]}
_DELTA_NET = _LINEAR | {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
_DELTA_NET |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_DELTA_NET_EXPERTS = _DELTA_NET | _EXPERTS | {"num_experts": 4}
_DELTA_NET_EXPERTS |= {"shared_expert_intermediate_size": 32}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}

ATTENTION_FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 16},
    "ministral3": {},
    "mixtral": {"num_local_experts": 4, "sliding_window": 16},
    "qwen2": _MIXED | {"use_sliding_window": True},
    "qwen3": {},
    "qwen3_moe": _EXPERTS | {"num_experts": 4},
    "gemma2": _MIXED | {"attn_logit_softcapping": 2.0},
    "gemma3_text": _MIXED,
    "gemma4_text": _SHARED_KV | {"global_head_dim": 32},
    "phi3": {"sliding_window": 16},
    "gpt2": {},
    "gpt_oss": _MIXED | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "granite": {},
    "smollm3": {"no_rope_layer_interval": 2},
    "olmo3": _MIXED,
    "deepseek_v3": _ROUTED | _LATENT,
    "glm4_moe": _ROUTED,
    "cohere2": _MIXED,
    "afmoe": _MIXED | _EXPERTS | {"num_experts": 4},
}
HYBRID_FAMILIES = {
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": _DELTA_NET_EXPERTS,
    "qwen3_next": _DELTA_NET_EXPERTS,
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "granitemoehybrid": _LINEAR | _MAMBA | {"num_local_experts": 4, "shared_intermediate_size": 32},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 128},
    "nemotron_h": {
        "hybrid_override_pattern": "M*-",
        "num_hidden_layers": 3,
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "ssm_state_size": 8,
        "chunk_size": 16,
    },
}
GENERATE_FAMILIES = {
    "llama4_text": {
        "attention_chunk_size": 16,
        "num_local_experts": 4,
        "intermediate_size_mlp": 32,
    },
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 4},
    "falcon_mamba": {},
    "bloom": {},
    "rwkv": {},
}
FAMILIES = ATTENTION_FAMILIES | HYBRID_FAMILIES | GENERATE_FAMILIES


def make_family_model(family):
    return make_model(family, **FAMILIES[family])
