import json
import shutil
import threading
from typing import Literal

import pytest
import torch
from langchain_core.caches import InMemoryCache
from peft import LoraConfig, get_peft_model
from pydantic import create_model
from transformers import AutoModelForCausalLM

from ata_integrations.engine import model_loader
from ata_integrations.langchain import ATALLM, ChatATA
from tests.annotated import annotate_list
from tests.tiny import make_model, make_profile, make_tokenizer

PROMPT = annotate_list("Name a fruit.", "Name a river.", "Name a metal.")
AUTO_PLACEMENT = {"dtype": "auto", "device": "auto"}  # A loaded model accepts no other values.


def test_cache_key_depends_on_fields_and_model(settings, tiny_model_directory, tmp_path):
    cache = InMemoryCache()
    chat = ChatATA(**settings, cache=cache)
    assert chat.invoke(PROMPT).response_metadata == chat.invoke(PROMPT).response_metadata
    assert len(cache._cache) == 1
    changes = [{"steering": "off"}, {"max_tokens": 3}, {"stop": ["x"]}]
    changes += [{"model": str(shutil.copytree(tiny_model_directory, tmp_path / "copy"))}]
    loaded_models = [AutoModelForCausalLM.from_pretrained(tiny_model_directory) for _ in range(2)]
    changes += [{"model": model} | AUTO_PLACEMENT for model in loaded_models]
    keys = {ChatATA(**settings | change)._get_llm_string() for change in [{}, *changes]}
    assert len(keys) == len(changes) + 1


async def test_llm_cache_key_depends_on_call_settings(settings):
    cache = InMemoryCache()
    llm = ATALLM(**settings, cache=cache)
    short = llm.invoke("Hello", max_tokens=2)
    assert short != llm.invoke("Hello", max_tokens=30)
    assert short == await llm.ainvoke("Hello", max_tokens=2)
    assert len(cache._cache) == 2
    assert short == llm.invoke("Hello", pipeline_kwargs={"max_new_tokens": 2})
    assert len(cache._cache) == 2


def generate_text(model, **kwargs):
    reply = model.invoke("Hello", **kwargs)
    return reply if isinstance(reply, str) else reply.text


def assert_cache_is_bypassed(model, old_text):
    uncached_text = generate_text(model.model_copy(update={"cache": False}))
    assert generate_text(model) == uncached_text != old_text


@pytest.fixture(params=[ChatATA, ATALLM])
def create_cached_model(request, settings):
    cache = InMemoryCache()
    return lambda **fields: request.param(**settings | AUTO_PLACEMENT | fields, cache=cache)


def test_cache_key_depends_on_stop_sequences(create_cached_model):
    model = create_cached_model()
    text = generate_text(model)
    stop = next(character for character in text[1:] if character not in (text[0], "\ufffd"))
    assert generate_text(model, stop_sequences=[stop]) == text[: text.index(stop)]


def test_cache_key_depends_on_weights_in_memory(create_cached_model):
    weights = make_model()
    model = create_cached_model(model=weights, tokenizer=make_tokenizer())
    text = generate_text(model)
    with torch.no_grad():
        weights.model.layers[0].self_attn.v_proj.weight.neg_()
    assert_cache_is_bypassed(model, text)


def test_cache_key_depends_on_checkpoint_contents(create_cached_model, tmp_path):
    weights = make_model()
    weights.save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    text = generate_text(create_cached_model(model=str(tmp_path)))
    with torch.no_grad():
        weights.model.layers[0].self_attn.v_proj.weight.neg_()
    weights.save_pretrained(tmp_path)
    assert_cache_is_bypassed(create_cached_model(model=str(tmp_path)), text)


def test_cache_key_depends_on_enabled_adapter(create_cached_model):
    config = LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    peft_model = get_peft_model(make_model(), config).eval()
    model = create_cached_model(model=peft_model, tokenizer=make_tokenizer())
    text = generate_text(model)
    with peft_model.disable_adapter():
        assert_cache_is_bypassed(model, text)


def test_cache_key_depends_on_stored_head_profile(create_cached_model):
    model = create_cached_model(model=make_model(), tokenizer=make_tokenizer())
    model.invoke(PROMPT)
    model.engine.profile = make_profile(model.engine)
    model.invoke(PROMPT)
    model.invoke(PROMPT)
    assert len(model.cache._cache) == 2


def test_cache_key_depends_on_response_format_schema(settings):
    chat = ChatATA(**settings | {"max_tokens": 40}, cache=InMemoryCache())
    for value in ("a", "b"):
        response_format = create_model("Reply", value=(Literal[value], ...))
        assert json.loads(generate_text(chat, response_format=response_format)) == {"value": value}


async def test_async_cache_lookup_loads_weights_off_event_loop(create_cached_model, monkeypatch):
    threads, load_model = [], model_loader.load_model
    monkeypatch.setattr(
        model_loader,
        "load_model",
        lambda *args: threads.append(threading.current_thread()) or load_model(*args),
    )
    await create_cached_model(model=make_model(), tokenizer=make_tokenizer()).ainvoke("Hello")
    assert len(threads) == 1 and threads[0] is not threading.current_thread()
