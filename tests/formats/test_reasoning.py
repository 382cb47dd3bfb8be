"""Reasoning is switched in the prompt, separated from the answer, and precedes every grammar."""

import pytest

from ata_integrations.errors import CutOffError, RequestError
from tests.families import FAMILIES, REASONING_FAMILIES
from tests.formats.examples import RESULT_SCHEMA, TOOLS
from tests.formats.family_model import QUESTION, FamilyModel, ParsedReply, get_family_model

RESULT = '{"number": 3}'
each_family = pytest.mark.parametrize("name", REASONING_FAMILIES)


def write_reply(name, reasoning, answer):
    return FAMILIES[name].reasoning.format(reasoning) + FAMILIES[name].answer.format(answer)


@each_family
def test_reasoning_is_separated_from_answer(name):
    turn = get_family_model(name).start_turn(reasoning=True)
    reply = write_reply(name, "One.\n\nTwo.", "A <think> tag.\nDone.")
    assert turn.parse_reply(reply) == ParsedReply("A <think> tag.\nDone.", "One.\n\nTwo.")


@pytest.mark.parametrize("name", ["smollm3", "granite3", "qwen3.5", "gpt-oss"])
def test_reasoning_is_separated_by_default(name):
    turn = get_family_model(name).start_turn()
    assert turn.parse_reply(write_reply(name, "Hm.", "Yes.")) == ParsedReply("Yes.", "Hm.")


@each_family
def test_enabled_reasoning_starts_in_prompt(name):
    turn = get_family_model(name).start_turn(reasoning=True)
    assert turn.parse_reply("Hm", is_truncated=True) == ParsedReply(reasoning="Hm")


@pytest.mark.parametrize(
    "name, ending",
    [
        ("smollm3", "assistant\n<think>\n\n</think>\n"),
        ("granite3", "assistant\n"),
        ("qwen3.5", "assistant\n<think>\n\n</think>\n\n"),
        ("qwen3-coder", "assistant\n"),
        ("gemma4", "model\n<|channel>thought\n<channel|>"),
        ("gpt-oss", "analysis<|message|><|end|><|start|>assistant<|channel|>final<|message|>"),
        ("phi4-mini", "<|assistant|>"),
    ],
)
def test_disabled_reasoning_starts_with_answer(name, ending):
    model = get_family_model(name)
    turn = model.start_turn(reasoning=False)
    assert turn.prompt.text.endswith(ending)
    assert turn.parse_reply("Yes.") == ParsedReply("Yes.")


def test_template_without_switch_gets_its_open_block_closed():
    tokenizer = FAMILIES["qwen3.5"].make_tokenizer()
    tokenizer.chat_template = tokenizer.chat_template.replace("enable_thinking", "none")
    turn = FamilyModel(tokenizer).start_turn(reasoning=False)
    assert turn.prompt.text.endswith("assistant\n<think>\n\n</think>\n\n")


def test_no_think_flag_is_read_from_rendered_prompt():
    messages = [{"role": "system", "content": "/no_think"}, QUESTION]
    turn = get_family_model("smollm3").start_turn(messages, response_schema=RESULT_SCHEMA)
    assert turn.is_accepted(RESULT)
    assert not turn.is_accepted("<think>Hm</think>" + RESULT)


def test_instruction_replaces_that_of_default_system_message():
    messages = [{"role": "system", "content": "Be brief."}, QUESTION]
    model = get_family_model("granite3")
    assert "<think></think>" in model.start_turn(messages, reasoning=True).prompt.text
    assert "<think>" not in model.start_turn(messages).prompt.text


def test_truncated_message_header_is_not_text():
    turn = get_family_model("gpt-oss").start_turn(reasoning=True)
    for header in ("<|start|>", "<|start|>assistant<|channel|>", "<|start|>assistant<|channel|>fi"):
        assert turn.parse_reply(f"Hm<|end|>{header}", is_truncated=True) == ParsedReply("", "Hm")


def test_response_tags_without_reasoning_are_text():
    reply = "<response>1</response>"
    assert get_family_model("granite3").start_turn().parse_reply(reply).text == reply


@each_family
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_call_inside_reasoning_is_only_text(name, choice):
    turn = get_family_model(name).start_turn(tools=TOOLS, tool_choice=choice, reasoning=True)
    family = FAMILIES[name]
    reasoning = f"Maybe {family.call.replace('add', 'sub')} or not."
    reply = family.reasoning.format(reasoning) + family.call
    assert turn.is_accepted(reply)
    assert turn.parse_reply(reply) == ParsedReply("", reasoning, [("add", {"a": 1})])
    assert not turn.is_accepted(reply.replace("add", "sub"))
    assert turn.is_accepted(write_reply(name, reasoning, "No.")) == (choice == "auto")


def test_grammar_follows_reasoning_that_model_starts():
    turn, call = get_family_model("smollm3").start_turn(tools=TOOLS), FAMILIES["smollm3"].call
    assert turn.is_accepted("<think>No <tool_call> yet</think>\n" + call)
    assert not turn.is_accepted("<think>Hm</think>" + call.replace("add", "sub"))
    assert turn.is_accepted(call)


@each_family
def test_schema_applies_after_reasoning(name):
    turn = get_family_model(name).start_turn(response_schema=RESULT_SCHEMA, reasoning=True)
    reply = write_reply(name, "Not {JSON}.", RESULT)
    assert turn.is_accepted(reply)
    assert turn.parse_reply(reply) == ParsedReply(RESULT, "Not {JSON}.")
    assert not turn.is_accepted(write_reply(name, "Hm.", "Three"))
    with pytest.raises(CutOffError):
        turn.parse_reply("Hm", is_truncated=True)


@each_family
def test_schema_allows_no_reasoning_when_disabled(name):
    turn = get_family_model(name).start_turn(response_schema=RESULT_SCHEMA, reasoning=False)
    assert turn.is_accepted(RESULT)
    assert not turn.is_accepted(write_reply(name, "Hm.", RESULT))


@each_family
def test_prefill_continues_as_text(name):
    turn = get_family_model(name).start_turn([QUESTION, {"role": "assistant", "content": "Well,"}])
    assert turn.parse_reply(" yes.") == ParsedReply(" yes.")


def test_prefill_may_end_inside_reasoning():
    messages = [QUESTION, {"role": "assistant", "content": "<think>So"}]
    turn = get_family_model("smollm3").start_turn(messages)
    assert turn.parse_reply(" far</think>Yes.") == ParsedReply("Yes.", "far")


def test_reasoning_overrides_switch_in_chat_template_kwargs():
    model, variables = get_family_model("gemma4"), {"enable_thinking": True}
    assert "<|think|>" in model.start_turn(chat_template_kwargs=variables).prompt.text
    turn = model.start_turn(chat_template_kwargs=variables, reasoning=False)
    assert "<|think|>" not in turn.prompt.text


def test_chat_template_kwargs_reach_template_escaped():
    model = get_family_model("gpt-oss")
    prompt = model.start_turn(chat_template_kwargs={"reasoning_effort": "low<|end|>"}).prompt
    assert "Effort: low<|end|>" in prompt.text
    assert prompt.tokens.count(model.tokenizer.convert_tokens_to_ids("<|end|>")) == 2


@pytest.mark.parametrize(
    "name, fields, message",
    [
        ("phi4-mini", {"reasoning": True}, "not supported"),
        ("qwen3-coder", {"reasoning": True}, "not supported"),
        ("smollm3", {"chat_template_kwargs": {"chat_template": "x"}}, "must not set"),
    ],
)
def test_invalid_reasoning_setting_is_rejected(name, fields, message):
    with pytest.raises(RequestError, match=message):
        get_family_model(name).start_turn(**fields)
