"""The digest that keys cached replies and evaluation results."""

import pytest
import torch
from peft import get_peft_model

from ata_integrations.errors import ModelError
from tests.backends.models import (
    create_llm,
    create_lora_config,
    generate_reference_text,
    merge_low_rank_update,
)
from tests.tiny import make_model


def get_digest(llm):
    return llm.engine.loaded_model.digest


def test_digest_is_reproducible(tmp_path):
    make_model().save_pretrained(tmp_path)
    assert get_digest(create_llm(tmp_path)) == get_digest(create_llm(tmp_path))
    assert get_digest(create_llm(make_model())) == get_digest(create_llm(make_model()))


@pytest.mark.parametrize(
    "edit",
    [
        lambda llm: merge_low_rank_update(llm.model),
        lambda llm: llm.model.model.norm.weight.mul_(1.001),
        lambda llm: llm.model.lm_head.weight[1].neg_(),
        lambda llm: llm.model.half(),
        lambda llm: llm.model.add_adapter(create_lora_config()),
        lambda llm: llm.model.generation_config.update(repetition_penalty=1.5),
        lambda llm: setattr(llm.tokenizer, "chat_template", "{{ messages[0].content }}"),
        lambda llm: llm.tokenizer.add_tokens(["<new>"]),
    ],
    ids=["merge", "norm", "unsampled-row", "dtype", "adapter", "config", "template", "token"],
)
def test_digest_changes_after_edit(edit):
    llm = create_llm(make_model(vocab_size=4000))
    original_digest = get_digest(llm)
    with torch.no_grad():
        edit(llm)
    assert get_digest(llm) != original_digest


def test_digest_changes_when_unsampled_row_is_overwritten_on_disk(tmp_path):
    (model := make_model(vocab_size=4000)).save_pretrained(tmp_path)
    original_digest = get_digest(create_llm(tmp_path))
    model.lm_head.weight.data[1].neg_()
    model.save_pretrained(tmp_path)
    assert get_digest(create_llm(tmp_path)) != original_digest


def test_merged_and_disabled_adapter_is_rejected_without_editing_weights():
    model = get_peft_model(make_model(), create_lora_config()).eval()
    model.merge_adapter()
    expected = generate_reference_text(model)
    with model.disable_adapter(), pytest.raises(ModelError, match="unmerge_adapter"):
        _ = create_llm(model).engine
    assert generate_reference_text(model) == expected
