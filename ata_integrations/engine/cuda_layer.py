"""A decoder layer in nine CUDA kernels."""

from typing import Any

from torch import Tensor, nn

from ata_integrations.engine.attention.cuda import CUDAContext
from ata_integrations.engine.attention.interface import ForwardContext, LayerOptions
from ata_integrations.engine.fused_layer import FusedLayer
from ata_integrations.engine.kernels.linear import project_gated, project_qkv


class CUDALayer(FusedLayer):
    """Runs under a ``CUDAContext`` only, and updates the hidden states in place."""

    @staticmethod
    def is_supported_linear(linear: Any) -> bool:
        return (
            type(linear) is nn.Linear
            and type(linear.weight) is nn.Parameter
            and linear.weight.is_contiguous()
        )

    def _can_run(self, context: ForwardContext) -> bool:
        return isinstance(context, CUDAContext)

    def _compute_attention(
        self,
        inputs: Tensor,
        context: CUDAContext,
        options: LayerOptions,
        rotary_embedding: tuple[Tensor, Tensor] | None,
    ) -> Tensor:
        projections = project_qkv(inputs[0], self._qkv)
        query, key, value = (part.unflatten(1, (-1, self._head_dim)) for part in projections)
        if self._head_norms:
            query, key = self._normalize_heads(query, key)
        return context.compute_attention(
            query.transpose(0, 1),
            key.transpose(0, 1),
            value.transpose(0, 1),
            options,
            rotary_embedding,
        )

    def _project_gated(self, inputs: Tensor) -> Tensor:
        return project_gated(inputs[0], self._gate, self._up)

    def _add_projection(self, hidden_states: Tensor, inputs: Tensor, layer: Any) -> Tensor:
        hidden_states[0].addmm_(inputs, layer.weight.T, alpha=self._multiplier)
        return hidden_states
