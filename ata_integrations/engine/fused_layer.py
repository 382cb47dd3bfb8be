"""A decoder layer in few operations, for the model families that share Llama's layer.

On the CPU each matrix product flushes the processor's caches, so any other operation, even a
view, costs 10 microseconds or more. transformers' layer has about 90 of them.
"""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from ata_integrations.engine.attention.interface import ForwardContext, LayerOptions
from ata_integrations.engine.cpu_linear import LinearGroup, LinearSlice, PackedLinear

FUSED_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "granite", "smollm3")
_QKV_NAMES = ("q_proj", "k_proj", "v_proj")


class _RMSNorm:
    """Applies one of transformers' RMS normalization layers."""

    def __init__(self, norm: Any) -> None:
        self._weight, self._epsilon = norm.weight, norm.variance_epsilon
        self._root_width = len(self._weight) ** 0.5
        constants = [0, self._root_width * self._epsilon**0.5]
        self._zero, self._min_length = torch.tensor(constants, dtype=torch.float32, device="cpu")

    def __call__(self, inputs: Tensor) -> Tensor:
        if not inputs.is_cpu or inputs.dtype != torch.float32:
            return torch.rms_norm(inputs, self._weight.shape, self._weight, self._epsilon)
        # On the CPU `rms_norm` is composed of twice as many operations.
        lengths = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True).hypot(self._min_length)
        return self._zero.addcdiv(inputs * self._weight, lengths, value=self._root_width)


class FusedLayer:
    """Replaces the ``forward`` of a decoder layer. This class runs on the CPU, with gradients."""

    def __init__(self, layer: Any) -> None:
        # A strong reference would be a cycle, which delays freeing the weights.
        self._layer, self._stock_forward = weakref.proxy(layer), type(layer).forward
        attention, mlp = layer.self_attn, layer.mlp
        self._norms = _RMSNorm(layer.input_layernorm), _RMSNorm(layer.post_attention_layernorm)
        self._qkv = tuple(getattr(attention, name) for name in _QKV_NAMES)
        head_norms = (attention.q_norm, attention.k_norm) if "q_norm" in attention._modules else ()
        self._head_norms = [_RMSNorm(norm) for norm in head_norms]
        self._output, self._down = attention.o_proj, mlp.down_proj
        self._gate, self._up = mlp.gate_proj, mlp.up_proj
        self._index, self._scale = attention.layer_idx, attention.scaling
        self._head_dim = attention.head_dim
        kv_head_count = attention.config.num_key_value_heads
        self._head_counts = (attention.config.num_attention_heads, kv_head_count, kv_head_count)
        self._uses_rope = vars(attention).get("use_rope", True)
        dims, half_dim = torch.arange(self._head_dim, device="cpu"), self._head_dim // 2
        self._rotation = (
            dims.roll(half_dim),
            torch.where(dims < half_dim, -1, 1).to(layer.input_layernorm.weight.dtype),
        )
        """RoPE pairs each dimension with one in the other half of the head, and negates one."""
        self._multiplier = vars(layer).get("residual_multiplier", 1.0)

    @staticmethod
    def is_supported_linear(linear: Any) -> bool:
        """Whether this class can multiply by ``linear``."""
        return type(linear) is nn.Linear or isinstance(linear, PackedLinear)

    def __call__(self, hidden_states: Tensor, **keywords: Any) -> Tensor:
        """hidden_states [1, tokens, width] -> the same shape."""
        context = keywords.get("ata")
        if context is None or not self._can_run(context):
            return self._stock_forward(self._layer, hidden_states, **keywords)
        options = LayerOptions(self._index, self._scale, context.windows[self._index])
        rotary_embedding = keywords["position_embeddings"] if self._uses_rope else None
        inputs = self._norms[0](hidden_states)
        output = self._compute_attention(inputs, context, options, rotary_embedding)
        hidden_states = self._add_projection(hidden_states, output.flatten(1), self._output)
        activations = self._project_gated(self._norms[1](hidden_states))
        return self._add_projection(hidden_states, activations, self._down)

    def _can_run(self, context: ForwardContext) -> bool:
        return True

    def _compute_attention(
        self,
        inputs: Tensor,
        context: Any,
        options: LayerOptions,
        rotary_embedding: tuple[Tensor, Tensor] | None,
    ) -> Tensor:
        """inputs [1, tokens, width] -> [tokens, heads, dim]."""
        if isinstance(query_layer := self._qkv[0], LinearSlice):
            projections = query_layer.merged.forward(inputs)
        else:
            projections = torch.cat([layer.forward(inputs) for layer in self._qkv], dim=-1)
        heads = projections.view(inputs.shape[1], -1, self._head_dim).transpose(0, 1)
        query_count, kv_count, _ = self._head_counts
        query_and_key, value = heads.split_with_sizes((query_count + kv_count, kv_count))
        if self._head_norms:
            parts = query_and_key.split_with_sizes((query_count, kv_count))
            query_and_key = torch.cat(self._normalize_heads(*parts))
        if rotary_embedding:
            cos, sin = rotary_embedding
            partner_indices, signs = self._rotation
            partners = query_and_key.index_select(2, partner_indices)
            query_and_key = torch.addcmul(query_and_key * cos, partners, sin * signs)
        query, key = query_and_key.split_with_sizes((query_count, kv_count))
        return context.compute_attention(query, key, value, options)

    def _normalize_heads(self, *query_and_key: Tensor) -> list[Tensor]:
        pairs = zip(query_and_key, self._head_norms, strict=True)
        return [normalize(heads) for heads, normalize in pairs]

    def _project_gated(self, inputs: Tensor) -> Tensor:
        gates = nn.functional.silu(self._gate.forward(inputs), inplace=not inputs.requires_grad)
        return gates.mul_(self._up.forward(inputs))

    def _add_projection(self, hidden_states: Tensor, inputs: Tensor, layer: Any) -> Tensor:
        return hidden_states.add(layer.forward(inputs), alpha=self._multiplier)


@torch.inference_mode(False)  # Calibration needs constants that autograd can save.
def install_fused_layers(model: nn.Module, layer_class: type[FusedLayer] = FusedLayer) -> None:
    """Make each supported layer of ``model`` run as a ``layer_class``."""
    for layer in _find_supported_layers(model, layer_class):
        layer.forward = layer_class(layer)


def remove_fused_layers(model: nn.Module) -> int:
    """Restore transformers' code in each fused layer, and return how many there were."""
    layers = [layer for layer in model.modules() if isinstance(layer.forward, FusedLayer)]
    for layer in layers:
        del layer.forward
    return len(layers)


def find_qkv_groups(model: nn.Module) -> list[LinearGroup]:
    """Return the projections that ``FusedLayer`` computes in one product if they are merged."""
    return [(layer.self_attn, _QKV_NAMES) for layer in _find_supported_layers(model, FusedLayer)]


def _find_supported_layers(model: nn.Module, layer_class: type[FusedLayer]) -> list[Any]:
    return [layer for layer in model.modules() if _is_supported(layer, layer_class)]


def _is_supported(layer: Any, layer_class: type[FusedLayer]) -> bool:
    """Whether ``layer`` is stock: no adapter or hook would be bypassed."""
    modules = [f"transformers.models.{name}.modeling_{name}" for name in FUSED_FAMILIES]
    if type(layer).__module__ not in modules or not type(layer).__name__.endswith("DecoderLayer"):
        return False
    attention, mlp = layer.self_attn, layer.mlp
    biased = [getattr(attention, name) for name in _QKV_NAMES]
    unbiased = [attention.o_proj, mlp.gate_proj, mlp.up_proj, mlp.down_proj]
    return (
        all(map(layer_class.is_supported_linear, biased + unbiased))
        and all(linear.bias is None for linear in unbiased)
        and len({linear.bias is None for linear in biased}) == 1
        and attention.is_causal
        and mlp.config.hidden_act == "silu"
        and not any(map(_is_customized, layer.modules()))
    )


def _is_customized(module: nn.Module) -> bool:
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    # transformers' own hooks only record outputs, on request.
    has_user_hook = any(not getattr(h, "__module__", "").startswith("transformers.") for h in hooks)
    return has_user_hook or "forward" in vars(module)
