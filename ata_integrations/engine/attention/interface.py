"""The attention function that transformers' layers call, and the context that it delegates to.

A forward pass gets one packed row of tokens from many sequences, and a ``ForwardContext`` in the
keyword ``ata``. No request state is kept on the model.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor
from transformers import AttentionInterface

from ata_integrations.errors import ModelError

BACKEND_NAME = "ata"


class LayerOptions(NamedTuple):
    """The attention parameters of one layer."""

    layer_index: int
    scale: float
    window: int = 0
    """The sliding window in tokens, or 0."""
    softcap: float | None = None
    sinks: Tensor | None = None
    """[heads] logits of an extra key that has no value."""


@dataclass
class ForwardContext:
    """Computes attention for one forward pass."""

    windows: tuple[int, ...]
    """Each layer's sliding window, or 0."""
    saved_queries: dict[int, tuple[Tensor, LayerOptions]] = field(default_factory=dict, init=False)
    """[heads, tokens, dim] queries by layer, kept for the steerers that observe heads."""

    def compute_attention(
        self, query: Tensor, key: Tensor, value: Tensor, options: LayerOptions
    ) -> Tensor:
        """query, key, value [heads, tokens, dim] -> [tokens, heads, value dim]."""
        raise NotImplementedError


def run_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    ata: ForwardContext | None = None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """query [1, heads, tokens, dim] -> [1, tokens, heads, dim], as transformers expects."""
    if ata is None:
        raise ModelError("its layers do not pass keywords on to the attention function")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    options = LayerOptions(module.layer_idx, scale, ata.windows[module.layer_idx], softcap, s_aux)
    output = ata.compute_attention(query[0], key[0], value[0], options)
    return output[None].contiguous(), None  # Some layers call `view` on it.


def get_sliding_windows(config: Any) -> tuple[int, ...]:
    """Return each layer's window, or 0, by the rule with which transformers builds its masks."""
    window = getattr(config, "sliding_window", None) or 0
    layer_types = getattr(config, "layer_types", None) or ["sliding"] * config.num_hidden_layers
    return tuple(window if "sliding" in layer_type else 0 for layer_type in layer_types)


AttentionInterface.register(BACKEND_NAME, run_attention)
