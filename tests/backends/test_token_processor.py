"""Log-probabilities and the request's context window."""

import pytest

from ata_integrations import LocalModel
from ata_integrations.engine.sampler import sample_tokens
from ata_integrations.errors import PromptTooLongError, RequestError
from tests.families import FAMILIES
from tests.prompts import PARALLEL, generate_answer
from tests.tiny import make_model


@pytest.fixture(scope="module")
def letter_bias(tiny):
    """Restricts the output to letters, each of which is one token."""
    return dict.fromkeys(tiny.engine.tokenizer.encode("abcdefgh"), 100)


def test_logprobs_match_those_of_text_completion(tiny):
    request = tiny.build_request("Hello", max_tokens=9, top_logprobs=3)
    answer = tiny.engine.submit(request).result()
    prompt = tiny.engine.loaded_model.chat_template.render([{"role": "user", "content": "Hello"}])
    expected = tiny.engine.submit_text(prompt.tokens, request).result().logprobs
    assert [entry.logprob for entry in answer.logprobs] == pytest.approx(
        [entry.top_logprobs[0].logprob for entry in expected], abs=1e-4
    )
    assert [len(entry.top_logprobs) for entry in answer.logprobs] == [3] * 9
    assert tiny.submit("Hello", max_tokens=1).result().logprobs is None


def test_logprobs_cover_only_sampled_tokens_in_reply(tiny, letter_bias):
    answer = generate_answer(tiny, PARALLEL, logprobs=True, logit_bias=letter_bias)
    assert answer.report["mode"] == "concurrent"
    assert "1. " + "".join(entry.token for entry in answer.logprobs) == answer.text


def test_logprobs_cover_tokens_that_grammar_forces(tiny):
    answer = tiny.submit("Hi", response_schema={"const": "abc"}, logprobs=True).result()
    assert "".join(entry.token for entry in answer.logprobs) == answer.text == '"abc"'


def test_context_window_limits_prompt_and_reply(tiny):
    answer = tiny.submit("Hello", context_window=30).result()
    assert (answer.input_tokens + answer.output_tokens, answer.finish_reason) == (30, "length")
    with pytest.raises(PromptTooLongError, match="window of 10 tokens"):
        tiny.submit("Hello", context_window=10)


def test_logit_bias_outside_vocabulary_is_rejected(tiny):
    with pytest.raises(RequestError, match="logit_bias has the token id 259"):
        tiny.submit("Hello", logit_bias={259: 1})


def test_logprobs_omit_reasoning(monkeypatch):
    tokenizer = FAMILIES["qwen3.5"].make_tokenizer()
    llm = LocalModel(model=make_model(vocab_size=len(tokenizer)), tokenizer=tokenizer)
    token_ids = iter([*tokenizer.encode("Hm.\n</think>\n\nYes"), tokenizer.eos_token_id])
    monkeypatch.setattr(
        "ata_integrations.engine.decoding.sample_tokens",
        lambda logits, requests: sample_tokens(logits, requests) and [next(token_ids)],
    )
    answer = llm.submit("Hi", reasoning=True, logprobs=True).result()
    assert (answer.reasoning, answer.text) == ("Hm.", "Yes")
    assert "".join(entry.token for entry in answer.logprobs) == "Yes"
