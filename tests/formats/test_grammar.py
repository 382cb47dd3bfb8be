import json
import random

import jsonschema
import numpy as np
import pytest

from ata_integrations.formats.grammar import MAX_FORCED_TOKEN_COUNT
from ata_integrations.formats.reply_spec import MAX_REPEAT_COUNT
from ata_integrations.formats.schema.large_integers import MAX_DIGIT_COUNT
from tests.formats.examples import (
    ADD_CALL,
    CALLS,
    FALLBACK_REPLY,
    NOTE_CALL,
    REPLIES,
    RESULT_SCHEMA,
    TOOLS,
)


@pytest.mark.parametrize("family", ["plain", "tagged", "listed"])
def test_free_text_may_precede_calls(get_model, family):
    model, text = get_model(family), "1 < 2. " + REPLIES[family]
    reply_format = model.build_format(tools=TOOLS)
    assert model.is_accepted(reply_format, text)
    assert not model.is_accepted(reply_format, text.replace("add", "sub"))
    assert model.parse_reply(reply_format, text) == ("1 < 2. ", CALLS)


def test_whitespace_does_not_bypass_untagged_grammar(get_model):
    model = get_model("bare")
    assert not model.is_accepted(
        model.build_format(tools=TOOLS), ' {"name":"add", "parameters": {"x": 1}}'
    )


def test_empty_call_list_requires_text_answer(model):
    empty = "<tool_call>[]</tool_call>"
    reply_format = model.build_format(tools=TOOLS)
    assert not model.is_accepted(reply_format, empty)
    assert not model.is_accepted(reply_format, f"{empty}Hm {FALLBACK_REPLY}")
    assert model.is_accepted(reply_format, empty + "1 < 2")
    assert model.parse_reply(reply_format, empty + "1 < 2") == ("1 < 2", [])


@pytest.mark.parametrize("family", REPLIES)
def test_grammar_accepts_calls_or_json_result(get_model, family):
    model, result = get_model(family), '{"number": 3}'
    reply_format = model.build_format(tools=TOOLS, response_schema=RESULT_SCHEMA)
    assert model.is_accepted(reply_format, result) and model.is_accepted(
        reply_format, REPLIES[family]
    )
    assert not model.is_accepted(reply_format, "Three")
    assert model.parse_reply(reply_format, result) == (result, [])
    assert model.parse_reply(reply_format, REPLIES[family])[1][0] == CALLS[0]


def test_calls_end_at_max_count_or_after_repeats(model):
    assert (
        model.parse_reply(
            model.build_format(tools=TOOLS, parallel_tool_calls=False), FALLBACK_REPLY
        )[1]
        == CALLS[:1]
    )
    grammar = model.build_format(tools=TOOLS).create_grammar()
    repeats = f", {ADD_CALL}" * MAX_REPEAT_COUNT
    for token in model.tokenizer.encode(f"<tool_call>[{ADD_CALL}, {NOTE_CALL}{repeats}"):
        grammar.accept_token(token)
    assert np.flatnonzero(grammar.get_allowed_mask()).tolist() == [model.end_token]


def test_digit_limit_applies_only_outside_strings(model):
    number = model.build_format(response_schema=RESULT_SCHEMA)
    assert model.is_accepted(number, f'{{"number": {"7" * MAX_DIGIT_COUNT}}}')
    assert not model.is_accepted(number, f'{{"number": {"7" * (MAX_DIGIT_COUNT + 1)}}}')
    assert model.is_accepted(
        model.build_format(response_schema={"type": "string"}), f'"{"7" * 99}"'
    )


@pytest.mark.parametrize("family", [*REPLIES, "thinking"])
def test_sampled_replies_parse_and_match_schemas(get_model, family):
    model, rng = get_model(family), random.Random(0)
    reply_format = model.build_format(tools=TOOLS, response_schema=RESULT_SCHEMA)
    schemas = {tool["name"]: tool.get("parameters", {"maxProperties": 0}) for tool in TOOLS}
    has_calls_values = set()
    for _ in range(25):
        grammar, tokens = reply_format.create_grammar(), []
        while (
            token := int(rng.choice(np.flatnonzero(grammar.get_allowed_mask())))
        ) != model.end_token:
            grammar.accept_token(token)
            tokens.append(token)
        text, calls = model.parse_reply(reply_format, model.tokenizer.decode(tokens))
        assert bool(text) != bool(calls)
        has_calls_values.add(bool(calls))
        for schema, value in [(schemas[n], a) for n, a in calls] or [
            (RESULT_SCHEMA, json.loads(text))
        ]:
            jsonschema.validate(value, schema)
    assert has_calls_values == {True, False}


def test_long_constant_is_forced_over_several_steps(model):
    reply_format = model.build_format(response_schema={"const": "a" * 1000})
    assert len(reply_format.create_grammar().take_forced_tokens()) == MAX_FORCED_TOKEN_COUNT
    assert model.sample_reply(reply_format, 1, max_tokens=2000) == (f'"{"a" * 1000}"', False)


def test_tools_with_equal_schemas_share_rules(model):
    tools = [TOOLS[0], TOOLS[0] | {"name": "sub"}]
    text = f"<tool_call>[{ADD_CALL}, {ADD_CALL.replace('add', 'sub')}]</tool_call>"
    assert model.is_accepted(model.build_format(tools=tools), text)
