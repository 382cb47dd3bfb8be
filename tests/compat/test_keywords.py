import pytest
import torch
from pydantic import ValidationError

from ata_integrations.errors import RequestError
from tests.compat.utils import generate_text


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({"model_id": "a/b", "max_new_tokens": 3}, {"model": "a/b", "max_tokens": 3}),
        ({"model_name": "a/b", "tokenizer_name": "c"}, {"model": "a/b", "tokenizer": "c"}),
        ({"max_new_tokens": 3, "max_tokens": None}, {"max_tokens": 3}),
        ({"generate_kwargs": {"do_sample": False, "temperature": 0.7}}, {"temperature": 0}),
        ({"pipeline_kwargs": {"do_sample": True, "temperature": 0.7}}, {"temperature": 0.7}),
        ({"device": 0, "dtype": torch.float32}, {"device": "cuda:0", "dtype": "float32"}),
        ({"device": -1, "task": "text-generation"}, {"device": "cpu"}),
        ({"device_map": torch.device("cpu")}, {"device": "cpu"}),
        ({"model_kwargs": {"torch_dtype": torch.bfloat16}}, {"dtype": "bfloat16"}),
        ({"model": "a/b", "model_kwargs": {"gguf_file": "c.gguf"}}, {"model": "a/b/c.gguf"}),
        ({"num_predict": 3, "num_ctx": 99}, {"max_tokens": 3, "context_window": 99}),
        ({"num_predict": -1, "keep_alive": "5m", "base_url": "x"}, {"max_tokens": None}),
        ({"repeat_penalty": 2}, {"repetition_penalty": 2, "repetition_window": 64}),
        ({"repeat_penalty": 2, "repeat_last_n": -1}, {"repetition_window": None}),
        ({"format": "json"}, {"response_schema": {"type": "object"}}),
        ({"extra_body": {"min_p": 0.1}}, {"min_p": 0.1}),
    ],
)
def test_constructor_keywords_are_translated(model_class, keywords, expected):
    llm = model_class(**keywords)
    assert {name: getattr(llm, name) for name in expected} == expected


@pytest.mark.parametrize(
    "keywords",
    [
        {"options": {"num_predict": 3, "temperature": 0}, "format": ""},
        {"max_new_tokens": 3, "do_sample": False, "skip_prompt": True, "stream_usage": True},
        {"pipeline_kwargs": {"max_new_tokens": 3, "do_sample": False}, "strict": True},
        {"max_tokens": 3, "temperature": 0, "steering": None, "parallel_tool_calls": None},
    ],
)
def test_call_keywords_are_translated(llm, keywords):
    expected = {"max_tokens": 3, "temperature": 0}
    assert llm.build_request("Hello", **keywords) == llm.build_request("Hello", **expected)
    assert generate_text(llm, **keywords) == generate_text(llm, **expected)


@pytest.mark.parametrize(
    ("keywords", "expected_name"),
    [
        ({"skip_prompt": False}, "skip_prompt"),
        ({"generate_kwargs": {"num_beams": 4}}, "num_beams"),
        ({"pipeline_kwargs": {"penalty_alpha": 0.1}}, "penalty_alpha"),
        ({"mirostat": 2}, "mirostat"),
        ({"do_sample": True, "temperature": 0}, "do_sample"),
        ({"max_tokens": 3, "max_new_tokens": 4}, "max_new_tokens"),
    ],
)
def test_unsupported_keyword_is_named_in_error(model_class, llm, keywords, expected_name):
    with pytest.raises(ValidationError, match=f"Value error, [^[]*{expected_name}"):
        model_class(**keywords)
    with pytest.raises(RequestError, match=expected_name):
        generate_text(llm, **keywords)


def test_format_field_is_enforced_unless_call_overrides_it(model_class, tiny):
    llm = model_class(model=tiny.model, format={"const": 7}, num_predict=6, temperature=0)
    assert generate_text(llm) == "7"
    assert generate_text(llm, format={"const": 8}) == "8"
    assert generate_text(llm, format="") not in ("7", "8")
