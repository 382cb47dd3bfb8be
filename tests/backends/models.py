"""Helpers that load tiny models and edit their weights."""

import torch
from peft import LoraConfig

from ata_integrations import LocalModel
from tests.prompts import generate_reference
from tests.tiny import make_tokenizer

MESSAGES = [{"role": "user", "content": "Hello there, hello there, hello"}]
MAX_TOKENS = 12


def create_llm(model, **fields):
    return LocalModel(model=model, **{"tokenizer": make_tokenizer()} | fields)


def create_lora_config(**fields):
    return LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False, **fields)


def generate_text(llm):
    return llm.submit(MESSAGES, max_tokens=MAX_TOKENS).result().text


def generate_reference_text(model):
    return generate_reference(model, make_tokenizer(), MESSAGES, MAX_TOKENS)[0]


@torch.no_grad()
def merge_low_rank_update(model, scale=0.1):
    """Edit the q and v projections in place, as merging a LoRA adapter does."""
    generator = torch.Generator().manual_seed(1)
    for name, weight in model.named_parameters():
        if "q_proj" in name or "v_proj" in name:
            left, right = (torch.randn(size, 2, generator=generator) for size in weight.shape)
            weight += scale * left @ right.T
    return model
