"""`/v1/completions`, through the `openai` client."""

import openai
import pytest
import torch

from tests.tiny import make_model, make_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client deprecates this route.

BODY = {"model": "", "prompt": "Once upon a time", "temperature": 0}


def test_text_and_logprobs_match_generate(client):
    tokenizer = make_tokenizer()
    inputs = tokenizer(BODY["prompt"], return_tensors="pt")
    options = {"max_new_tokens": 16, "output_logits": True, "return_dict_in_generate": True}
    output = make_model().generate(**inputs, **options)
    expected = torch.cat(output.logits).log_softmax(-1).max(-1).values.tolist()

    completion = client.completions.create(**BODY, logprobs=2)
    [choice] = completion.choices
    assert BODY["prompt"] + choice.text == tokenizer.decode(output.sequences[0])
    assert (choice.finish_reason, completion.usage.total_tokens) == ("length", 16 + 16)
    assert choice.logprobs.token_logprobs == pytest.approx(expected, abs=1e-4)
    assert choice.logprobs.text_offset[0] == len(BODY["prompt"])


def test_templated_prompt_and_its_token_ids_match_chat_route(client):
    messages = [{"role": "user", "content": "Hello"}]
    chat = client.chat.completions.create(model="", messages=messages, temperature=0, max_tokens=16)
    tokenizer = make_tokenizer()
    prompt = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    for value in (prompt, tokenizer.encode(prompt)):
        completion = client.completions.create(**BODY | {"prompt": value})
        assert completion.choices[0].text == chat.choices[0].message.content


def test_stream_matches_completion_with_several_prompts_and_echo(client):
    body = BODY | {"prompt": ["One", "Two"], "n": 2, "echo": True, "temperature": 1, "seed": 3}
    completion = client.completions.create(**body)
    texts = [choice.text for choice in completion.choices]
    assert [text[:3] for text in texts] == ["One", "One", "Two", "Two"]
    assert len(set(texts)) == 4 and completion.usage.prompt_tokens == 6
    streamed = [""] * 4
    for chunk in client.completions.create(**body, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == texts


def test_stop_string_ends_text(client):
    text = client.completions.create(**BODY).choices[0].text
    stop = next(char for char in text[1:] if char not in (text[0], "\ufffd"))
    [choice] = client.completions.create(**BODY, stop=stop).choices
    assert (choice.text, choice.finish_reason) == (text[: text.index(stop)], "stop")


@pytest.mark.parametrize(
    ("fields", "expected_text"),
    [
        ({"suffix": "The end."}, "suffix"),
        ({"best_of": 3}, "best_of"),
        ({"echo": True, "logprobs": 1}, "echo with logprobs"),
        ({"prompt": ""}, "empty"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [5, 259]}, "token id 259"),
        ({"logit_bias": {"259": 1}}, "logit_bias"),
        ({"prompt": "a" * 4096}, "context window"),
    ],
)
def test_invalid_field_is_named_in_error(client, fields, expected_text):
    with pytest.raises(openai.BadRequestError, match=expected_text):
        client.completions.create(**BODY | fields)
