"""Triton kernels for the projections of a decoder layer.

With few tokens a projection is bound by memory bandwidth, and a small one cannot saturate it. So
sibling projections run as one kernel, which reads each weight where it lies: a caller's model is
neither copied nor changed.
"""

# Triton compiles these functions, and reads an annotation as a type of its own.
# mypy: disable-error-code="no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

TOKEN_BLOCKS = (16, 32, 64)
"""With more tokens than the last of these, the projections use cuBLAS."""
CONFIG = {"ROW_BLOCK": 32, "STEP": 128, "num_stages": 4, "num_warps": 4}
GATED_CONFIG = {"ROW_BLOCK": 32, "STEP": 128, "num_stages": 3, "num_warps": 4}
_ACTIVATION_BLOCK = 2048


def project_qkv(inputs: Tensor, layers: tuple[nn.Linear, ...]) -> list[Tensor]:
    """inputs [tokens, width] -> the outputs of the query, key and value ``layers``."""
    sizes = [layer.out_features for layer in layers]
    if not _can_fuse(inputs, layers, CONFIG):
        return [nn.functional.linear(inputs, layer.weight, layer.bias) for layer in layers]
    output = inputs.new_empty(len(inputs), sum(sizes))
    _qkv_kernel[(sum(sizes) // CONFIG["ROW_BLOCK"],)](
        inputs, *(layer.weight for layer in layers), *(layer.bias for layer in layers), output,
        len(inputs), inputs.shape[1], *sizes, _get_token_block(inputs), **CONFIG,
    )  # fmt: skip
    return list(output.split(sizes, dim=1))


def project_gated(inputs: Tensor, gate: nn.Linear, up: nn.Linear) -> Tensor:
    """inputs [tokens, width] -> ``silu(gate(inputs)) * up(inputs)``, for layers without bias."""
    if not _can_fuse(inputs, (gate, up), GATED_CONFIG):
        output, factors = (torch.mm(inputs, layer.weight.T) for layer in (gate, up))
        grid = (triton.cdiv(output.numel(), _ACTIVATION_BLOCK),)
        _activation_kernel[grid](output, factors, len(output), gate.out_features, _ACTIVATION_BLOCK)
        return output
    output = inputs.new_empty(len(inputs), gate.out_features)
    _gated_kernel[(gate.out_features // GATED_CONFIG["ROW_BLOCK"],)](
        inputs, gate.weight, up.weight, output, len(inputs), inputs.shape[1], gate.out_features,
        _get_token_block(inputs), **GATED_CONFIG,
    )  # fmt: skip
    return output


def _can_fuse(inputs: Tensor, layers: tuple[nn.Linear, ...], config: dict[str, int]) -> bool:
    return (
        len(inputs) <= TOKEN_BLOCKS[-1]
        and inputs.element_size() == 2
        and inputs.shape[1] % config["STEP"] == 0
        and all(layer.out_features % config["ROW_BLOCK"] == 0 for layer in layers)
    )


def _get_token_block(inputs: Tensor) -> int:
    return next(block for block in TOKEN_BLOCKS if block >= len(inputs))


@triton.jit(do_not_specialize=["token_count"])
def _qkv_kernel(
    inputs, query_weight, key_weight, value_weight, query_bias, key_bias, value_bias, outputs,
    token_count, WIDTH: tl.constexpr, QUERY_SIZE: tl.constexpr, KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    TOKEN_BLOCK: tl.constexpr, ROW_BLOCK: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    first_column = tl.program_id(0) * ROW_BLOCK
    is_query, is_key = first_column < QUERY_SIZE, first_column < QUERY_SIZE + KEY_SIZE
    columns = first_column + tl.arange(0, ROW_BLOCK)[:, None]
    rows = columns - tl.where(is_query, 0, tl.where(is_key, QUERY_SIZE, QUERY_SIZE + KEY_SIZE))
    if is_query:
        weight = query_weight
    elif is_key:
        weight = key_weight
    else:
        weight = value_weight
    tokens, dims = tl.arange(0, TOKEN_BLOCK)[None, :], tl.arange(0, STEP)
    output = tl.zeros((ROW_BLOCK, TOKEN_BLOCK), tl.float32)
    for first in range(0, WIDTH, STEP):
        block = tl.load(inputs + tokens * WIDTH + first + dims[:, None], tokens < token_count, 0.0)
        output = tl.dot(tl.load(weight + rows * WIDTH + first + dims[None, :]), block, output)
    if query_bias is not None:
        if is_query:
            bias = query_bias
        elif is_key:
            bias = key_bias
        else:
            bias = value_bias
        output += tl.load(bias + rows)
    targets = outputs + tokens * (QUERY_SIZE + KEY_SIZE + VALUE_SIZE) + columns
    tl.store(targets, output, tokens < token_count)


@triton.jit(do_not_specialize=["token_count"])
def _gated_kernel(
    inputs, gate_weight, up_weight, outputs, token_count, WIDTH: tl.constexpr, SIZE: tl.constexpr,
    TOKEN_BLOCK: tl.constexpr, ROW_BLOCK: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * ROW_BLOCK + tl.arange(0, ROW_BLOCK)[:, None]
    tokens, dims = tl.arange(0, TOKEN_BLOCK)[None, :], tl.arange(0, STEP)
    gate = tl.zeros((ROW_BLOCK, TOKEN_BLOCK), tl.float32)
    up = tl.zeros((ROW_BLOCK, TOKEN_BLOCK), tl.float32)
    for first in range(0, WIDTH, STEP):
        block = tl.load(inputs + tokens * WIDTH + first + dims[:, None], tokens < token_count, 0.0)
        weight_offsets = rows * WIDTH + first + dims[None, :]
        gate = tl.dot(tl.load(gate_weight + weight_offsets), block, gate)
        up = tl.dot(tl.load(up_weight + weight_offsets), block, up)
    tl.store(outputs + tokens * SIZE + rows, gate * tl.sigmoid(gate) * up, tokens < token_count)


@triton.jit(do_not_specialize=["token_count"])
def _activation_kernel(gates, factors, token_count, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    indices = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = indices < token_count * SIZE
    gate = tl.load(gates + indices, mask, 0.0).to(tl.float32)
    tl.store(gates + indices, gate * tl.sigmoid(gate) * tl.load(factors + indices, mask, 0.0), mask)
