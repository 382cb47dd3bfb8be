"""The weight signature covers every tensor, and is the same in every dtype."""

import pytest
import torch
from peft import get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from ata_integrations import HeadProfile
from ata_integrations.backends.weight_sampling import compute_weight_signature
from tests.backends.models import create_llm, create_lora_config, merge_low_rank_update
from tests.steering.fixed_model import create_fixed_model
from tests.tiny import make_model


def create_profile(model):
    signature = compute_weight_signature(model)
    return HeadProfile(
        model="tiny", fingerprint=signature.fingerprint, magnitudes=signature.magnitudes, heads=()
    )


def compute_fingerprint(model):
    return create_llm(model).engine.loaded_model.fingerprint


def test_fingerprint_is_stable_across_releases():
    assert compute_fingerprint(create_fixed_model()) == "7ff4813ce766bf73"


@pytest.mark.parametrize("factor", [-1, 0, 1.05])
@torch.no_grad()
def test_scaling_any_tensor_invalidates_profile(factor):
    model = make_model()
    profile = create_profile(model)
    for name, weight in model.named_parameters():
        original = weight.clone()
        weight.mul_(factor)
        assert not profile.is_valid_for(compute_weight_signature(model)), name
        weight.copy_(original)
    assert profile.is_valid_for(compute_weight_signature(model))


def test_small_low_rank_update_changes_fingerprint():
    edited_model = merge_low_rank_update(make_model(), scale=1e-3)
    assert compute_fingerprint(edited_model) != compute_fingerprint(make_model())


@torch.no_grad()
def test_every_stacked_expert_is_sampled():
    model = make_model("mixtral", num_local_experts=64, intermediate_size=1024)
    profile = create_profile(model)
    model.model.layers[0].mlp.experts.down_proj[37].neg_()
    assert not profile.is_valid_for(compute_weight_signature(model))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "int8"])
def test_profile_is_valid_for_checkpoint_in_every_dtype(tmp_path, dtype):
    make_model().save_pretrained(tmp_path)
    signature = create_llm(tmp_path, dtype=dtype).engine.loaded_model.weight_signature
    assert create_profile(make_model()).is_valid_for(signature)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_profile_is_valid_after_cast(dtype):
    model = make_model(initializer_range=1e-6)  # Subnormal in float16.
    assert create_profile(model).is_valid_for(compute_weight_signature(model.to(dtype)))


def test_offloaded_weights_have_same_signature(tmp_path):
    (model := make_model()).save_pretrained(tmp_path)
    device_map = {"model.layers.0": "cpu", "model.layers.1": "disk", "model.embed_tokens": "disk"}
    device_map |= dict.fromkeys(["model.norm", "model.rotary_emb", "lm_head"], "cpu")
    offloaded_model = AutoModelForCausalLM.from_pretrained(
        tmp_path, device_map=device_map, offload_folder=tmp_path / "offload"
    )
    assert compute_weight_signature(offloaded_model) == compute_weight_signature(model)


def test_quantized_weights_are_covered():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    models = [make_model(), make_model(), merge_low_rank_update(make_model())]
    for model in models:
        quantize_(model, Int8WeightOnlyConfig())
    first, second, edited = map(compute_weight_signature, models)
    assert first == second and first.fingerprint != edited.fingerprint


def test_only_enabled_adapters_change_fingerprint():
    base_fingerprint = compute_fingerprint(make_model())
    model = get_peft_model(make_model(), create_lora_config(modules_to_save=["lm_head"]))
    adapter_fingerprint = compute_fingerprint(model)
    model.add_adapter("other", create_lora_config())
    assert compute_fingerprint(model) == adapter_fingerprint != base_fingerprint
    with model.disable_adapter():
        assert compute_fingerprint(model) == base_fingerprint
    model.set_adapter("other")
    assert compute_fingerprint(model) not in (base_fingerprint, adapter_fingerprint)


def test_adapter_scaling_changes_fingerprint():
    first, second = (
        get_peft_model(make_model(), create_lora_config(lora_alpha=alpha)) for alpha in (8, 16)
    )
    assert compute_fingerprint(first) != compute_fingerprint(second)


def test_large_tensors_are_not_read_or_copied_whole():
    class RecordReadSizes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if not func.is_view:
                read_sizes.extend(arg.numel() for arg in args if isinstance(arg, torch.Tensor))
            return func(*args, **kwargs or {})

    model, read_sizes = make_model(vocab_size=50_000), []
    with RecordReadSizes():
        compute_weight_signature(model)
    assert 0 < max(read_sizes) < model.lm_head.weight.numel() / 50
