"""Read the adapter state of PEFT layers, without importing PEFT.

The state is read from the layers, not from ``PeftModel``, so adapters that were added through
transformers' ``add_adapter`` or ``load_adapter`` are covered too.
"""

from typing import Any

from torch import nn

from ata_integrations.errors import ModelError


def find_adapter_layers(model: nn.Module) -> dict[str, Any]:
    """Return the PEFT tuner layers and ``modules_to_save`` wrappers of ``model``, by name."""
    modules = model.named_modules()
    return {name: layer for name, layer in modules if hasattr(type(layer), "adapter_layer_names")}


def get_enabled_adapters(layer: Any) -> list[str]:
    """Return the names of the adapters that affect the output of ``layer``."""
    return [] if layer.disable_adapters else layer.merged_adapters or layer.active_adapters


def get_adapter_state(layer: Any) -> tuple[Any, ...]:
    """Return references to the attributes that select and scale the adapters of ``layer``."""
    scaling = vars(layer).get("scaling")
    return layer.disable_adapters, layer.active_adapters, layer.merged_adapters, scaling


def get_adapter_scalings(model: nn.Module) -> list[float]:
    """Return the scaling factor, such as LoRA's ``alpha / r``, of each enabled adapter layer."""
    return [
        float(scaling[adapter])
        for layer in find_adapter_layers(model).values()
        if isinstance(scaling := vars(layer).get("scaling"), dict)
        for adapter in get_enabled_adapters(layer)
        if adapter in scaling
    ]


def get_unused_adapter_prefixes(model: nn.Module) -> tuple[str, ...]:
    """Return the qualified names, each with a trailing dot, of the adapters that are not in use."""
    prefixes: list[str] = []
    for name, layer in find_adapter_layers(model).items():
        enabled_adapters = get_enabled_adapters(layer)
        for attribute in (*layer.adapter_layer_names, *layer.other_param_names):
            container = vars(layer)["_modules"].get(attribute)
            if isinstance(container, nn.ModuleDict | nn.ParameterDict):
                unused_adapters = (key for key in container if key not in enabled_adapters)
                prefixes += (f"{name}.{attribute}.{adapter}." for adapter in unused_adapters)
    return tuple(prefixes)


def validate_adapter_state(model: nn.Module) -> None:
    """Reject a disabled adapter that is still merged.

    PEFT would unmerge it in our forward pass. That would edit the weights shared with the caller,
    whose own layers would still be marked as merged.
    """
    layers = find_adapter_layers(model).values()
    if any(layer.disable_adapters and layer.merged_adapters for layer in layers):
        raise ModelError("A merged adapter cannot be disabled; call `unmerge_adapter()` first.")
