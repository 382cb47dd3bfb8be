"""Finished assistant turns and duplicate tool calls are detected before generation."""

import pytest

from ata_integrations.backends import request_probes
from ata_integrations.engine.sequence import Sequence
from ata_integrations.errors import RequestError

QUESTION = {"role": "user", "content": "Name a river."}
REPLY = {"role": "assistant", "content": "The Nile"}
PREFILL_SUFFIX = "<|im_start|>assistant\nThe Nile"
NEW_TURN_SUFFIX = "The Nile<|im_end|>\n<|im_start|>assistant\n"
CALL_TEMPLATE = '<tool_call>[{"name": "mail", "arguments": {"to": "%s"}}]</tool_call>'
TOOL_HISTORY = [
    {"role": "user", "content": "Write to Ann."},
    {"role": "assistant", "tool_calls": [{"id": "1", "name": "mail", "arguments": {"to": "Ann"}}]},
    {"role": "tool", "content": "Sent."},
]
MAIL_PARAMETERS = {"type": "object", "properties": {"to": {"type": "string"}}}
MAIL, REPORT = {"name": "mail", "parameters": MAIL_PARAMETERS}, {"name": "report"}


@pytest.fixture
def set_greedy_reply(scripted, monkeypatch):
    """Return a function that sets the tokens, or the text, that a probe decodes greedily."""
    tokenizer = scripted.model.engine.tokenizer

    def set_reply(text):
        def create_sequence(token_ids, select_tokens, **fields):
            reply_ids = iter(tokenizer.encode(text))

            def select_scripted_tokens(prediction):
                return select_tokens(prediction._replace(token_id=next(reply_ids)))

            return Sequence(token_ids, select_scripted_tokens, **fields)

        monkeypatch.setattr(request_probes, "Sequence", create_sequence)

    return set_reply


@pytest.fixture
def get_prompt(scripted, set_greedy_reply, monkeypatch):
    """Return the prompt that generation starts from, given the model's prediction after REPLY."""
    tokenizer, prompts, predict_token = scripted.model.engine.tokenizer, [], scripted.predict_token

    def record_prompt(token_ids):
        prompts.append(tokenizer.decode(token_ids))
        return predict_token(token_ids)

    def generate_reply(next_token, reply=REPLY, **settings):
        set_greedy_reply(next_token)
        scripted.model.submit([QUESTION, reply], **settings).result()
        return prompts[0]

    monkeypatch.setattr(scripted, "predict_token", record_prompt)
    return generate_reply


@pytest.mark.parametrize(
    ("next_token", "continue_final_message", "expected_suffix"),
    [
        ("s", None, PREFILL_SUFFIX),
        ("<|im_end|>", None, NEW_TURN_SUFFIX),
        ("<|im_end|>", True, PREFILL_SUFFIX),
        ("s", False, NEW_TURN_SUFFIX),
    ],
)
def test_next_token_decides_unless_continue_final_message_is_set(
    get_prompt, next_token, continue_final_message, expected_suffix
):
    prompt = get_prompt(next_token, continue_final_message=continue_final_message)
    assert prompt.endswith(expected_suffix)


def test_named_assistant_message_starts_new_turn(get_prompt):
    assert get_prompt("s", REPLY | {"name": "researcher"}).endswith(NEW_TURN_SUFFIX)


def test_constrained_reply_starts_new_turn(tiny):
    schema = {"enum": ["FINISH"]}
    assert tiny.submit([QUESTION, REPLY], response_schema=schema).result().text == '"FINISH"'
    tools = {"tools": [{"name": "finish"}], "tool_choice": "finish", "parallel_tool_calls": False}
    [call] = tiny.submit([QUESTION, REPLY], **tools).result().tool_calls
    assert call.name == "finish"
    with pytest.raises(RequestError, match="continue_final_message"):
        tiny.submit([QUESTION, REPLY], response_schema=schema, continue_final_message=True)


def test_duplicate_call_is_replaced_by_text_answer(scripted, set_greedy_reply):
    set_greedy_reply(CALL_TEMPLATE % "Ann")
    scripted.replies = {"call another function": CALL_TEMPLATE % "Ann", "": "Done."}
    answer = scripted.model.submit(TOOL_HISTORY, tools=[MAIL]).result()
    assert (answer.text, answer.tool_calls) == ("Done.", ())
    assert "duplicate call" in answer.report["notes"][0]


@pytest.mark.parametrize(
    ("messages", "name"),
    [(TOOL_HISTORY, "Anna"), ([*TOOL_HISTORY, {"role": "user", "content": "Again."}], "Ann")],
)
def test_different_or_requested_call_is_allowed(scripted, set_greedy_reply, messages, name):
    set_greedy_reply(CALL_TEMPLATE % name)
    scripted.replies = {"": CALL_TEMPLATE % name}
    [call] = scripted.model.submit(messages, tools=[MAIL]).result().tool_calls
    assert call.arguments == {"to": name}


def test_required_tool_choice_selects_other_tool(scripted, set_greedy_reply):
    set_greedy_reply(CALL_TEMPLATE % "Ann")
    scripted.replies = {"": '<tool_call>[{"name": "report", "arguments": {}}]</tool_call>'}
    answer = scripted.model.submit(
        TOOL_HISTORY, tools=[MAIL, REPORT], tool_choice="required"
    ).result()
    assert [call.name for call in answer.tool_calls] == ["report"]
    assert "duplicate call" in answer.report["notes"][0]


@pytest.mark.parametrize(
    ("probability", "error_count", "call_count"),
    [(0.99, 0, 1), (0.8, 0, 0), (0.1, 1, 1), (0.99, 2, 0)],
)
def test_repeat_is_allowed_if_requested_or_as_one_retry(
    scripted, set_greedy_reply, probability, error_count, call_count
):
    set_greedy_reply(CALL_TEMPLATE % "Ann")
    scripted.replies = {"call another function": CALL_TEMPLATE % "Ann"}
    scripted.probabilities = {"returned": probability}
    request, call, result = TOOL_HISTORY
    turns = [call, result | {"is_error": True}] * error_count or [call, result]
    answer = scripted.model.submit([request, *turns], tools=[MAIL]).result()
    assert len(answer.tool_calls) == call_count
