"""Our engine gives the outputs of stock transformers."""

import pytest
import torch

from ata_integrations import LocalModel
from ata_integrations.errors import ModelError
from tests.prompts import PARALLEL, compute_logits, generate_answer, generate_reference
from tests.tiny import make_model, make_tokenizer

HELLO = [{"role": "user", "content": "Hello there, hello there, hello"}]
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 16}


def create_llm(model, **fields):
    return LocalModel(model=model, tokenizer=make_tokenizer(), **fields)


def test_overflow_error_names_dtype():
    model = make_model().half()
    model.model.norm.weight.data.fill_(60_000)
    with pytest.raises(ModelError, match=r"overflow in torch\.float16"):
        _ = create_llm(model).engine


def test_multimodal_gemma_matches_stock_logits_on_text():
    from transformers import AutoModelForCausalLM, Gemma3Config

    vision = {"hidden_size": 12, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 32}
    text = make_model("gemma3_text", **MIXED).config.to_dict()
    config = Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    model = AutoModelForCausalLM.from_config(config).eval()
    tokens = list(range(3, 60))
    with torch.no_grad():
        expected = model(torch.tensor([tokens])).logits[0, 39:]
    actual = compute_logits(create_llm(model).engine, tokens, 40)
    torch.testing.assert_close(actual, expected, atol=5e-5, rtol=1e-4)


@pytest.mark.parametrize("steering", ["off", "auto"])
def test_greedy_text_matches_generate_and_model_is_unchanged(steering):
    model = make_model()
    before = generate_reference(model, make_tokenizer(), HELLO, 60)
    answer = create_llm(model).submit(HELLO, steering=steering, max_tokens=60).result()
    assert (answer.text, answer.output_tokens) == before
    assert generate_reference(model, make_tokenizer(), HELLO, 60) == before


@pytest.mark.parametrize(
    "config",
    [
        {"repetition_penalty": 1.8},
        {"no_repeat_ngram_size": 1},
        {"suppress_tokens": [*range(100), 9999]},
        {"begin_suppress_tokens": [*range(250)]},
        {"bad_words_ids": [[token] for token in range(2, 100)]},
        {"sequence_bias": [[[70], 9.0]]},
    ],
)
def test_generation_config_penalties_match_generate(config):
    model = make_model()
    plain, _ = generate_reference(model, make_tokenizer(), HELLO, 40)
    model.generation_config.update(**config)
    expected, _ = generate_reference(model, make_tokenizer(), HELLO, 40)
    assert create_llm(model).submit(HELLO, max_tokens=40).result().text == expected != plain


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"temperature": 0.6, "top_p": 0.8},
        {"top_k": 0, "min_p": 0.2},
        {"typical_p": 0.5},
        {"top_h": 0.5},
        {"epsilon_cutoff": 0.03},
        {"eta_cutoff": 0.3},
    ],
)
def test_seeded_sampling_matches_generate(config):
    model = make_model()
    model.generation_config.update(do_sample=True, **config)
    torch.manual_seed(5)
    expected, _ = generate_reference(model, make_tokenizer(), HELLO, 20, do_sample=True)
    assert create_llm(model).submit(HELLO, max_tokens=20, seed=5).result().text == expected


def test_unsupported_setting_is_logged_at_load(caplog):
    model = make_model()
    model.generation_config.num_beams = 4
    _ = create_llm(model).engine
    assert "does not apply num_beams of" in caplog.text


def test_do_sample_applies_unless_temperature_is_zero():
    model = make_model()
    greedy, _ = generate_reference(model, make_tokenizer(), HELLO, 20)
    model.generation_config.update(do_sample=True, temperature=2.0)
    llm = create_llm(model, max_tokens=20)
    assert llm.submit(HELLO, seed=1).result().text != greedy
    assert llm.submit(HELLO, temperature=0).result().text == greedy


@pytest.mark.parametrize("min_new_tokens", [None, 12])
def test_any_eos_token_finishes_sequence(min_new_tokens):
    model = make_model()
    model.generation_config.min_new_tokens = min_new_tokens
    model.generation_config.eos_token_id = [2, *range(100, 259)]
    answer = create_llm(model).submit(HELLO, max_tokens=50).result()
    assert answer.finish_reason == "stop"
    assert (
        (min_new_tokens or 0)
        < answer.output_tokens
        == generate_reference(model, make_tokenizer(), HELLO, 50)[1]
    )


def test_base_model_continues_text():
    model, tokenizer = make_model(), make_tokenizer(template=None)
    inputs = tokenizer("Once upon a time", return_tensors="pt")
    expected = tokenizer.decode(model.generate(**inputs, max_new_tokens=20)[0])
    answer = LocalModel(model=model, tokenizer=tokenizer).submit("Once upon a time", max_tokens=20)
    assert "Once upon a time" + answer.result().text == expected


def test_device_map_with_offloaded_layers_matches_generate(tiny_model_directory, tmp_path):
    from transformers import AutoModelForCausalLM

    device_map = dict.fromkeys(
        ["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu"
    )
    device_map |= {"model.layers.0": "cpu", "model.layers.1": "disk"}
    model = AutoModelForCausalLM.from_pretrained(
        tiny_model_directory, device_map=device_map, offload_folder=tmp_path
    )
    expected, _ = generate_reference(model, make_tokenizer(), HELLO, 8)
    llm, indices = LocalModel(model=model), []
    llm.engine.loaded_model.runner.model.register_forward_pre_hook(
        lambda _, __, options: indices.append(options["logits_to_keep"]), with_kwargs=True
    )
    assert llm.submit(HELLO, max_tokens=8).result().text == expected
    assert {type(rows) for rows in indices} == {list}  # A tensor would lie on the first device.


def test_int8_output_matches_generate(tiny_model_directory):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model = make_model()
    quantize_(model, Int8WeightOnlyConfig())
    expected, _ = generate_reference(model, make_tokenizer(), HELLO, 12)
    assert create_llm(model).submit(HELLO, max_tokens=12).result().text == expected
    llm = LocalModel(model=tiny_model_directory, dtype="int8")
    assert (
        llm.engine.loaded_model.runner.model.model.layers[0].mlp.up_proj.levels.dtype == torch.int8
    )
    assert generate_answer(llm, PARALLEL).report["mode"] == "concurrent"


def test_bfloat16_logits_are_close_to_float32(tmp_path):
    model = make_model(num_attention_heads=16, num_key_value_heads=16, initializer_range=0.05)
    model.save_pretrained(tmp_path)
    tokens = list(range(3, 60))
    actual = compute_logits(create_llm(tmp_path, dtype="bfloat16", device="cpu").engine, tokens, 40)
    torch.testing.assert_close(
        actual, model(torch.tensor([tokens])).logits[0, 39:], atol=0.05, rtol=0
    )


@pytest.mark.slow
def test_pretrained_model_matches_generate():
    from transformers import AutoModelForCausalLM

    from tests.conftest import SMALL_MODEL_ID

    llm = LocalModel(model=SMALL_MODEL_ID, dtype="float32", device="cpu", max_tokens=40)
    stock = AutoModelForCausalLM.from_pretrained(SMALL_MODEL_ID, dtype=torch.float32)
    copying = "Repeat this: the quick brown fox jumps over the lazy dog near the quiet river."
    for prompt, steering in [
        (copying, "auto"),
        ("Why is the sky blue?", "auto"),
        (PARALLEL.text, "off"),
    ]:
        messages = [{"role": "user", "content": prompt}]
        answer = llm.submit(messages, steering=steering).result()
        expected = generate_reference(stock, llm.engine.tokenizer, messages, 40)
        assert (answer.text, answer.output_tokens) == expected
