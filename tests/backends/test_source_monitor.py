"""A model class never serves a model that its source no longer matches."""

import shutil

import pytest
import torch
from peft import get_peft_model
from peft.helpers import rescale_adapter_scale
from transformers import AutoModelForCausalLM, GenerationConfig

from ata_integrations import LocalModel
from tests.backends.models import (
    create_llm,
    create_lora_config,
    generate_reference_text,
    generate_text,
    merge_low_rank_update,
)
from tests.tiny import make_model, make_tokenizer


def assign_state_dict(model):
    model.load_state_dict(merge_low_rank_update(make_model()).state_dict(), assign=True)


def replace_storage(model):
    weight = model.model.layers[0].self_attn.v_proj.weight
    weight.data = -weight.data


def add_forward_hook(model):
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: -output)


MODEL_EDITS = {
    "add_adapter": lambda model: model.add_adapter(create_lora_config()),
    "get_peft_model": lambda model: get_peft_model(model, create_lora_config()),
    "assign": assign_state_dict,
    "storage": replace_storage,
    "hook": add_forward_hook,
    "config_edit": lambda model: model.generation_config.update(suppress_tokens=[*range(200)]),
    "config_swap": lambda model: setattr(
        model, "generation_config", GenerationConfig(suppress_tokens=[*range(200)])
    ),
}


@pytest.mark.parametrize("edit_name", MODEL_EDITS)
def test_old_and_new_instances_serve_edited_model(edit_name):
    model, tokenizer = make_model(), make_tokenizer()
    old_llm = create_llm(model, tokenizer=tokenizer)
    original_text = generate_text(old_llm)
    MODEL_EDITS[edit_name](model)
    new_llm = create_llm(model, tokenizer=tokenizer)
    assert generate_text(new_llm) == generate_reference_text(model) != original_text
    assert old_llm.engine is new_llm.engine


def test_adapter_state_changes_are_applied():
    base_text = generate_reference_text(make_model())
    model = get_peft_model(make_model(), create_lora_config()).eval()
    llm = create_llm(model)
    adapter_text = generate_text(llm)
    with model.disable_adapter():
        assert generate_text(llm) == base_text != adapter_text
    assert generate_text(llm) == adapter_text
    with rescale_adapter_scale(model, 4):
        assert generate_text(llm) == generate_reference_text(model) != adapter_text
    model.merge_adapter()
    assert generate_text(llm) == adapter_text


def test_generation_config_of_peft_wrapper_is_applied():
    model = get_peft_model(make_model(), create_lora_config(task_type="CAUSAL_LM")).eval()
    llm = create_llm(model)
    original_text = generate_text(llm)
    model.generation_config = GenerationConfig(suppress_tokens=[*range(200)])
    assert generate_text(llm) == generate_reference_text(model) != original_text


@pytest.mark.parametrize("has_adapter", [False, True])
def test_overwritten_directory_is_reloaded(tmp_path, has_adapter):
    source = base_directory = tmp_path / "base"
    make_model().save_pretrained(base_directory)
    make_tokenizer().save_pretrained(base_directory)
    if has_adapter:
        base_model = AutoModelForCausalLM.from_pretrained(base_directory)
        get_peft_model(base_model, create_lora_config()).save_pretrained(
            source := tmp_path / "lora"
        )
    old_llm, new_llm = (LocalModel(model=source, dtype="float32") for _ in range(2))
    original_text = generate_text(old_llm)
    merge_low_rank_update(make_model()).save_pretrained(base_directory)
    expected = generate_reference_text(AutoModelForCausalLM.from_pretrained(source))
    assert generate_text(new_llm) == expected != original_text
    assert old_llm.engine is new_llm.engine


def test_unrelated_or_deleted_files_keep_engine(tmp_path):
    make_model().save_pretrained(directory := tmp_path / "model")
    llm = create_llm(directory)
    engine = llm.engine
    (directory / "results.json").write_text("{}")
    assert llm.engine is engine
    (directory / "model.safetensors").unlink()
    assert llm.engine is engine
    shutil.rmtree(directory)
    assert llm.engine is engine


def test_generating_and_training_keep_engine():
    model = get_peft_model(make_model(), create_lora_config())
    llm, token_ids = create_llm(model), torch.tensor([[5, 6, 7]])
    engine = llm.engine
    generate_reference_text(model)
    generate_text(llm)
    model(token_ids, labels=token_ids).loss.backward()
    torch.optim.AdamW(model.parameters()).step()
    assert llm.engine is engine
