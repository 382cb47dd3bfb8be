"""Identify a model's weights from a sample of rows of every tensor.

A sample keeps the cost low: about 0.5% of an 8B model is read, one tensor at a time.
"""

import hashlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from accelerate.utils import has_offloaded_params
from torch import Tensor, nn

from ata_integrations.backends.peft_layers import get_adapter_scalings, get_unused_adapter_prefixes
from ata_integrations.engine.model_loader import get_head_shape
from ata_integrations.steering.profile import WeightSignature

# Stored head profiles depend on these values and on the order of the tensors.
MIN_SAMPLE_ROWS = 32
MIN_SAMPLE_ELEMENTS = 32_768
EMBEDDING_SAMPLE_ROWS = 256
FINGERPRINT_LENGTH = 16


def compute_weight_signature(model: Any) -> WeightSignature:
    """Compute the signature of all weights that affect the output, enabled adapters included.

    The fingerprint hashes sign bits, the only part of a value that every floating-point cast
    preserves. Signs miss a rescaled tensor, so each tensor's magnitude is recorded as well.
    """
    config = model.config.get_text_config()
    architecture = repr((config.model_type, *get_head_shape(config)))
    sign_hash = hashlib.sha256(f"{architecture}{get_adapter_scalings(model)}".encode())
    value_hash, magnitudes = sign_hash.copy(), []
    for tensor in _iterate_weights(model):
        sample = _sample_rows(tensor)
        sample_bytes = sample.view(torch.uint8).numpy()
        value_hash.update(sample_bytes.data)
        sign_hash.update(repr(tuple(tensor.shape)).encode())
        if sample.is_floating_point() and sample.element_size() > 1:
            values = sample.float().numpy()
            sign_hash.update(np.packbits(np.signbit(values)).data)
            magnitudes.append(float(f"{np.nan_to_num(np.abs(values).mean()):.4g}"))
        else:  # Quantized values are never cast.
            sign_hash.update(sample_bytes.data)
    return WeightSignature(
        fingerprint=sign_hash.hexdigest()[:FINGERPRINT_LENGTH],
        magnitudes=tuple(magnitudes),
        embedding_fingerprint=_compute_embedding_fingerprint(model, architecture),
        value_digest=value_hash.hexdigest(),
    )


def _compute_embedding_fingerprint(model: Any, architecture: str) -> str:
    """Compute the fingerprint that a format 1 head profile stores."""
    embeddings = _get_tensor(model.get_input_embeddings(), "weight").detach()
    signs = embeddings[:: max(1, len(embeddings) // EMBEDDING_SAMPLE_ROWS)].signbit().cpu().numpy()
    return hashlib.sha256(architecture.encode() + signs.tobytes()).hexdigest()[:FINGERPRINT_LENGTH]


def _iterate_weights(model: nn.Module) -> Iterator[Tensor]:
    """Yield the parameters and persistent buffers in use, sorted by their names without PEFT.

    A tied weight is yielded under each of its names, so untying it changes nothing.
    """
    unused_prefixes, locations = get_unused_adapter_prefixes(model), []
    for module_name, module in model.named_modules(remove_duplicate=False):
        for name, tensor in (module._parameters | module._buffers).items():
            path = f"{module_name}.{name}."
            is_persistent = name not in module._non_persistent_buffers_set
            if tensor is not None and is_persistent and not path.startswith(unused_prefixes):
                base_path = path.replace(".base_layer.", ".").replace(".original_module.", ".")
                locations.append((base_path, module, name))
    for _, module, name in sorted(locations, key=lambda location: location[0]):
        yield from _unwrap_tensor(_get_tensor(module, name))


def _get_tensor(module: Any, name: str) -> Tensor:
    """Return a module's tensor, from accelerate's offload store if it is on the meta device."""
    tensor = getattr(module, name)
    if tensor.is_meta and has_offloaded_params(module):
        return module._hf_hook.weights_map[name]
    return tensor


def _unwrap_tensor(tensor: Any) -> Iterator[Tensor]:
    """Yield the plain tensors that hold the data of ``tensor``, which may be a torchao subclass."""
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            yield from _unwrap_tensor(getattr(tensor, name))
    elif isinstance(tensor, Tensor) and tensor.numel() and not tensor.is_meta:
        yield tensor.detach()


def _sample_rows(tensor: Tensor) -> Tensor:
    """Return evenly spaced rows, flattened on the CPU; at least one from each stacked expert."""
    matrix = torch.atleast_2d(tensor)
    sample_row_count = max(MIN_SAMPLE_ROWS, MIN_SAMPLE_ELEMENTS // matrix.shape[-1])
    stride = max(1, math.prod(matrix.shape[:-1]) // sample_row_count)
    return matrix[..., ::stride, :].clone(memory_format=torch.contiguous_format).cpu().view(-1)
