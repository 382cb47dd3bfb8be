"""Linear layers on the CPU, where the layout and width of the weights decide the speed."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from ata_integrations.engine import host_memory
from ata_integrations.engine.cpu import has_half_weight_kernels, has_native_bfloat16

TYPICAL_TOKEN_COUNT = 16
MIN_BFLOAT16_TOKEN_COUNT = 4
"""oneDNN streams a 16-bit weight faster for this many tokens than for one or two."""
MAX_INT8_TOKEN_COUNT = 128
"""Above this, dequantizing the whole weight for one product is faster than the int8 kernel."""
MAX_PACKING_THREAD_COUNT = 8
MIN_TRIMMING_ELEMENT_COUNT = 2**20
MAX_PACKED_ELEMENT_COUNT = 2**24
"""``HalfLinear`` packs a larger weight in slices, as FBGEMM needs a float32 copy of each."""

type LinearGroup = tuple[nn.Module, tuple[str, ...]]
"""A module, and the names of linear layers in it that take the same inputs."""

# Calling the operator object would first search its arguments for fake tensors, in Python.
_multiply_half_weight = torch.ops.quantized.linear_dynamic_fp16.op


class PackedLinear(nn.Module):
    """Replaces an ``nn.Linear``, and holds its weight in another form."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.bias = linear.bias
        # Some models read the dtype or device of a layer's weight.
        self.weight = torch.empty(0, dtype=linear.weight.dtype, device="cpu")

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.requires_grad:
            return _InputGradient.apply(inputs, self)
        return self.multiply_inputs(inputs)

    def multiply_inputs(self, inputs: Tensor) -> Tensor:
        """inputs [..., in] -> [..., out]."""
        raise NotImplementedError

    def unpack_weight(self) -> Tensor:
        """Return the [out, in] weight."""
        raise NotImplementedError


class BlockedLinear(PackedLinear):
    """Keeps the weight in oneDNN's blocked layout, into which ``nn.Linear`` copies on each call."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__(linear)
        weight = linear.weight.detach()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_TOKEN_COUNT)

    def multiply_inputs(self, inputs: Tensor) -> Tensor:
        token_count = inputs.shape[-2] if inputs.dim() > 1 else 0
        if 0 < token_count < MIN_BFLOAT16_TOKEN_COUNT - 1 and inputs.dtype == torch.bfloat16:
            padded = nn.functional.pad(inputs, (0, 0, 0, MIN_BFLOAT16_TOKEN_COUNT - token_count))
            return self.multiply_inputs(padded).narrow(-2, 0, token_count).contiguous()
        return torch.ops.mkldnn._linear_pointwise(inputs, self.packed, self.bias, "none", [], "")

    def unpack_weight(self) -> Tensor:
        return self.packed.to_dense()


class HalfLinear(PackedLinear):
    """Multiplies in float32 by a float16 weight, for processors without 16-bit arithmetic.

    float16 holds a bfloat16 weight exactly, down to a magnitude of 2**-17, and to 3e-8 below.
    """

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__(linear)
        weights = linear.weight.detach().split(
            max(1, MAX_PACKED_ELEMENT_COUNT // linear.in_features)
        )
        self.packed = [torch.ops.quantized.linear_prepack_fp16(w.float(), None) for w in weights]

    def multiply_inputs(self, inputs: Tensor) -> Tensor:
        if inputs.dtype != torch.float32:
            return self.multiply_inputs(inputs.float()).to(inputs.dtype)
        if inputs.dim() == 1:
            return self.multiply_inputs(inputs[None])[0]
        outputs = [_multiply_half_weight(inputs, part) for part in self.packed]
        output = outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=-1)
        return output if self.bias is None else output + self.bias

    def unpack_weight(self) -> Tensor:
        return torch.cat([torch.ops.quantized.linear_unpack_fp16(part)[0] for part in self.packed])


class Int8Linear(PackedLinear):
    """Multiplies by torchao's int8 weight directly; torchao would dequantize it on each call."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__(linear)
        weight: Any = linear.weight
        self.levels, self.scales = weight.qdata, weight.scale.flatten().to(weight.dtype)

    def multiply_inputs(self, inputs: Tensor) -> Tensor:
        rows = inputs.reshape(-1, inputs.shape[-1]).contiguous()
        if len(rows) > MAX_INT8_TOKEN_COUNT:
            return nn.functional.linear(inputs, self.unpack_weight(), self.bias)
        output = torch._weight_int8pack_mm(rows, self.levels, self.scales)
        output = output.view(*inputs.shape[:-1], len(self.scales))
        return output if self.bias is None else output + self.bias

    def unpack_weight(self) -> Tensor:
        return self.levels.to(self.scales.dtype).mul_(self.scales[:, None])


class LinearSlice(PackedLinear):
    """Some outputs of a ``merged`` layer. It computes all, so a fast caller uses ``merged``."""

    def __init__(self, linear: nn.Linear, merged: PackedLinear, start: int) -> None:
        super().__init__(linear)
        self.merged, self._outputs = merged, slice(start, start + linear.out_features)

    def multiply_inputs(self, inputs: Tensor) -> Tensor:
        return self.merged.multiply_inputs(inputs)[..., self._outputs].contiguous()

    def unpack_weight(self) -> Tensor:
        return self.merged.unpack_weight()[self._outputs]


class _InputGradient(torch.autograd.Function):
    """Passes calibration's gradients through a packed layer, to its inputs."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, layer: PackedLinear) -> Tensor:
        ctx.layer = layer
        return layer.multiply_inputs(inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        weight = ctx.layer.unpack_weight()
        return (gradients[0].to(weight.dtype) @ weight).to(gradients[0].dtype), None


def pack_linear_layers(model: nn.Module, mergeable_groups: Iterable[LinearGroup] = ()) -> None:
    """Replace each linear layer on the CPU with a faster one, holding one copy of the weights."""
    groups = [group for group in mergeable_groups if _can_merge(group)]
    merged_locations = {(module, name) for module, names in groups for name in names}
    groups += [
        (module, (name,))
        for module in model.modules()
        for name, child in module.named_children()
        if _select_packed_class(child) and (module, name) not in merged_locations
    ]
    if not groups:
        return
    file_mappings = host_memory.find_mappings(is_file_backed=True)
    earlier_blocks = host_memory.find_resident_blocks()

    def pack_group(group: LinearGroup) -> None:
        module, names = group
        linears = [getattr(module, name) for name in names]
        for name, linear, packed in zip(names, linears, _pack_layers(linears), strict=True):
            setattr(module, name, packed)
            if not isinstance(packed, Int8Linear):
                host_memory.release_mapped_pages(linear.weight, file_mappings)
        if linears[0].weight.numel() >= MIN_TRIMMING_ELEMENT_COUNT:
            host_memory.trim_heap()

    # FBGEMM packs a weight on one thread, at about 80 million values a second.
    with ThreadPoolExecutor(min(torch.get_num_threads(), MAX_PACKING_THREAD_COUNT)) as pool:
        list(pool.map(pack_group, groups))
        # Each step streams all weights, which takes about a tenth less time from huge pages.
        list(
            pool.map(
                host_memory.collapse_block, host_memory.find_resident_blocks() - earlier_blocks
            )
        )
    # A mapped weight may be unaligned, which changes rounding. Embeddings are only looked up.
    for module in [module for module in model.modules() if not isinstance(module, nn.Embedding)]:
        for weight in module.parameters(recurse=False):
            if weight.is_cpu and type(weight) is nn.Parameter:
                mapped, weight.data = weight.data, weight.data.clone()
                host_memory.release_mapped_pages(mapped, file_mappings)


def widen_activations(model: nn.Module) -> bool:
    """Compute in float32 if every matrix is a ``HalfLinear``, which saves two casts a product.

    Return whether the model was changed.
    """
    modules = [module for module in model.modules() if not isinstance(module, nn.Embedding)]
    weights = [weight for module in modules for weight in module.parameters(recurse=False)]
    if any(w.dim() > 1 for w in weights) or not any(isinstance(m, HalfLinear) for m in modules):
        return False
    for weight in weights:
        weight.data = weight.data.float()
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            module.register_forward_hook(lambda _, __, output: output.float())
    return True


def get_memory_bound_token_count(model: Any) -> int:
    """Return up to how many tokens a step on the CPU costs little more than one token."""
    classes = {type(module) for module in model.modules()}
    if Int8Linear in classes:
        return 4
    if HalfLinear in classes:
        return 6
    if BlockedLinear in classes:
        return 6 if model.dtype == torch.float32 else 16
    return 1 if model.dtype == torch.float32 else 6


def _can_merge(group: LinearGroup) -> bool:
    module, names = group
    classes = {_select_packed_class(getattr(module, name)) for name in names}
    return classes in ({HalfLinear}, {BlockedLinear})


def _pack_layers(linears: list[nn.Linear]) -> list[PackedLinear]:
    """Return a replacement for each of ``linears``. Several become slices of one layer."""
    first = linears[0]
    packed_class = _select_packed_class(first)
    assert packed_class is not None
    if len(linears) == 1:
        return [packed_class(first)]
    *starts, output_count = accumulate((linear.out_features for linear in linears), initial=0)
    merged = nn.Linear(first.in_features, output_count, first.bias is not None, device="meta")
    for name, _ in list(merged.named_parameters()):
        values = torch.cat([getattr(linear, name).detach() for linear in linears])
        setattr(merged, name, nn.Parameter(values))
    packed = packed_class(merged)
    return [
        LinearSlice(linear, packed, start) for linear, start in zip(linears, starts, strict=True)
    ]


def _select_packed_class(layer: nn.Module) -> type[PackedLinear] | None:
    if type(layer) is not nn.Linear or not layer.weight.is_cpu:
        return None
    weight: Any = layer.weight
    if type(weight).__name__ == "Int8Tensor":
        is_per_row = weight.scale.numel() == len(weight) and weight.act_quant_kwargs is None
        is_symmetric = weight.zero_point is None or not weight.zero_point.any()
        is_aligned = layer.in_features % 16 == 0  # The kernel reads 16 values at a time.
        return Int8Linear if is_per_row and is_symmetric and is_aligned else None
    if type(weight) is not nn.Parameter:
        return None
    if weight.dtype == torch.float32:
        has_avx = torch.backends.cpu.get_cpu_capability().startswith("AVX")
        return BlockedLinear if has_avx and torch.backends.mkldnn.is_available() else None
    if weight.dtype == torch.bfloat16 and has_native_bfloat16():
        return BlockedLinear
    return HalfLinear if weight.element_size() == 2 and has_half_weight_kernels() else None
