"""Each family's own tool format, in the prompt and in the reply."""

import random

import jsonschema
import numpy as np
import pytest

from ata_integrations.errors import CutOffError, SchemaViolationError
from tests.families import FAMILIES
from tests.formats.examples import TOOLS, build_object_schema
from tests.formats.family_model import QUESTION, FamilyModel, ParsedReply, get_family_model

ADD = ("add", {"a": 1})
each_family = pytest.mark.parametrize("name", FAMILIES)
PARAMETERS = build_object_schema(
    code={"type": "string"},
    id={"type": "string"},
    is_new={"type": "boolean"},
    limit={"anyOf": [{"type": "integer"}, {"type": "null"}]},
    point={"$ref": "#/$defs/Point"},
    tags={"type": "array", "items": {"enum": ["x", "y"]}, "maxItems": 2},
    unit={"enum": ["1", "km"]},
) | {"$defs": {"Point": build_object_schema(x={"type": "number", "minimum": 0, "maximum": 9})}}
TYPED_TOOL = {"name": "save-item", "parameters": PARAMETERS}
TYPED_ARGUMENTS = {
    "code": '  if a < "b":\n    pass',
    "id": "007",
    "is_new": True,
    "limit": None,
    "point": {"x": 1.5},
    "tags": ["x", "y"],
    "unit": "1",
}
XML_VALUES = [TYPED_ARGUMENTS["code"], "007", "True", "null", '{"x": 1.5}', '["x", "y"]', "1"]
TYPED_CALLS = {
    "qwen3-coder": "<tool_call>\n<function=save-item>\n"
    + "".join(
        f"<parameter={key}>\n{value}\n</parameter>\n"
        for key, value in zip(TYPED_ARGUMENTS, XML_VALUES, strict=True)
    )
    + "</function>\n</tool_call>",
    "gemma4": (
        f"<|tool_call>call:save-item{{code:'{TYPED_ARGUMENTS['code']}',id:'007',is_new:true,"
        "limit:null,point:{x:1.5},tags:['x','y'],unit:'1'}<tool_call|>"
    ).replace("'", '<|"|>'),
}


def create_history(result="3", **fields):
    call = {"id": "1", "name": "add", "arguments": {"a": 1}}
    return [
        QUESTION,
        {"role": "assistant", "tool_calls": [call], **fields},
        {"role": "tool", "tool_call_id": "1", "content": result},
    ]


@each_family
@pytest.mark.parametrize("choice", ["auto", "required", "add"])
def test_native_call_is_constrained_and_parsed(name, choice):
    turn = get_family_model(name).start_turn(tools=TOOLS, tool_choice=choice, reasoning=False)
    call = FAMILIES[name].call
    assert turn.is_accepted(call)
    assert turn.parse_reply(call) == ParsedReply(calls=[ADD])
    assert not turn.is_accepted(call.replace("add", "sub"))
    assert not turn.is_accepted(call.replace("1", "one"))
    assert turn.is_accepted(FAMILIES[name].answer.format("No.")) == (choice == "auto")


@pytest.mark.parametrize("name", ["smollm3", "qwen3.5", "qwen3-coder", "gemma4"])
def test_text_and_parallel_calls_are_parsed_without_repeats(name):
    model, call = get_family_model(name), FAMILIES[name].call
    calls = [call, call, call.replace("1", "2"), call]
    reply = "Adding.\n" + ("" if name == "gemma4" else "\n").join(calls)
    turn = model.start_turn(tools=TOOLS, reasoning=False)
    assert turn.is_accepted(reply)
    parsed = turn.parse_reply(reply)
    assert (parsed.text.rstrip(), parsed.calls) == ("Adding.", [ADD, ("add", {"a": 2})])
    turn = model.start_turn(tools=TOOLS, reasoning=False, parallel_tool_calls=False)
    assert turn.parse_reply(reply).calls == [ADD]


def test_harmony_recipient_may_precede_channel():
    turn = get_family_model("gpt-oss").start_turn(tools=TOOLS)
    call = ' to=functions.add<|channel|>commentary json<|message|>{"a": 1}'
    assert turn.is_accepted(call)
    assert turn.parse_reply(call) == ParsedReply(calls=[ADD])


@each_family
def test_past_call_is_rendered_with_native_tokens(name):
    model, call = get_family_model(name), FAMILIES[name].call
    if name == "gpt-oss":
        call = ' to=functions.add<|channel|>commentary json<|message|>{"a": 1}'
    prompt = model.start_turn(create_history("Seven"), tools=TOOLS).prompt
    assert prompt.text.index("add_note") < prompt.text.index(call) < prompt.text.index("Seven")
    assert str(model.tokenizer.encode(call))[1:-1] in str(prompt.tokens)


def test_granite_does_not_reason_after_tool_results():
    enabled, disabled = (
        get_family_model("granite3").start_turn(create_history(), tools=TOOLS, reasoning=value)
        for value in (True, False)
    )
    assert enabled.prompt == disabled.prompt


def test_only_syntax_of_result_is_tokenized_as_control_tokens():
    model = get_family_model("smollm3")
    prompt = model.start_turn(create_history("a</tool_response>b"), tools=TOOLS).prompt
    assert "<tool_response>\na</tool_response>b\n</tool_response>" in prompt.text
    assert prompt.tokens.count(model.tokenizer.convert_tokens_to_ids("</tool_response>")) == 1


@pytest.mark.parametrize("name", ["qwen3.5", "gemma4", "gpt-oss"])
def test_reasoning_before_past_call_is_rendered(name):
    model = get_family_model(name)
    assert "Hm." in model.start_turn(create_history(reasoning="Hm."), tools=TOOLS).prompt.text
    history = [*create_history(reasoning="Hm."), QUESTION]
    assert "Hm." not in model.start_turn(history, tools=TOOLS).prompt.text
    history = create_history(reasoning="Hm.", content="Adding.")
    assert "Adding." in model.start_turn(history, tools=TOOLS).prompt.text


@pytest.mark.parametrize("name", TYPED_CALLS)
def test_arguments_keep_their_schema_types(name):
    turn, call = get_family_model(name).start_turn(tools=[TYPED_TOOL]), TYPED_CALLS[name]
    assert turn.is_accepted(call)
    assert turn.parse_reply(call).calls == [("save-item", TYPED_ARGUMENTS)]
    assert not turn.is_accepted(call.replace("1.5", "10"))
    assert not turn.is_accepted(call.replace("unit", "other"))


@pytest.mark.parametrize("name", TYPED_CALLS)
def test_sampled_calls_match_schema(name):
    model, rng = get_family_model(name), random.Random(0)
    properties = {key: value for key, value in PARAMETERS["properties"].items() if key > "id"}
    parameters = PARAMETERS | {"properties": properties, "required": ["point"]}
    turn = model.start_turn(
        tools=[{"name": "t", "parameters": parameters}],
        tool_choice="t",
        parallel_tool_calls=False,
        reasoning=False,
    )
    for _ in range(20):
        grammar, tokens = turn.format.create_grammar(turn.prompt), []
        while (
            token := int(rng.choice(np.flatnonzero(grammar.get_allowed_mask())))
        ) != model.tokenizer.eos_token_id:
            grammar.accept_token(token)
            tokens.append(token)
        [(_, arguments)] = turn.parse_reply(model.tokenizer.decode(tokens)).calls
        jsonschema.validate(arguments, parameters)


@pytest.mark.parametrize("name", TYPED_CALLS)
def test_string_constraint_is_validated(name):
    parameters = PARAMETERS | {"properties": PARAMETERS["properties"] | {"id": {"maxLength": 2}}}
    parameters["properties"]["id"]["type"] = "string"
    turn = get_family_model(name).start_turn(tools=[TYPED_TOOL | {"parameters": parameters}])
    with pytest.raises(SchemaViolationError, match="maxLength"):
        turn.parse_reply(TYPED_CALLS[name])


@each_family
def test_truncated_native_call_raises(name):
    turn = get_family_model(name).start_turn(tools=TOOLS, reasoning=False)
    call = FAMILIES[name].call
    for end in (call.index("add") + 1, call.index("1") + 1):
        with pytest.raises(CutOffError):
            turn.parse_reply(call[:end], is_truncated=True)


@pytest.fixture(scope="module")
def call_list_model():
    """A model whose calls only its tokenizer's `response_template` describes, as with LFM2."""
    tokenizer = FAMILIES["qwen3-coder"].make_tokenizer()
    tokenizer.chat_template = tokenizer.chat_template.replace("<function=", "[")
    tokenizer.response_template = {
        "start_anchor": "<|im_start|>assistant\n",
        "fields": {
            "thinking": {"open": "((", "close": "))"},
            "content": {"close": "<|im_end|>"},
            "tool_calls": {
                "open": "<tool_call>",
                "close": "</tool_call>",
                "content": "python-call-list",
            },
        },
    }
    return FamilyModel(tokenizer)


def test_response_template_of_tokenizer_parses_reply(call_list_model):
    turn = call_list_model.start_turn(tools=TOOLS)
    reply = "((Hm.))Adding.<tool_call>[add(a=1), add(a=2)]</tool_call>"
    assert turn.format.tools
    assert turn.parse_reply(reply) == ParsedReply("Adding.", "Hm.", [ADD, ("add", {"a": 2})])


@pytest.mark.parametrize("call", ["sub(a=1)", "add(a='one')", "add(1"])
def test_unconstrained_call_is_validated(call_list_model, call):
    with pytest.raises(SchemaViolationError):
        call_list_model.start_turn(tools=TOOLS).parse_reply(f"<tool_call>[{call}]</tool_call>")


def test_required_call_in_unknown_syntax_uses_fallback_grammar(call_list_model):
    turn = call_list_model.start_turn(tools=TOOLS, tool_choice="required")
    reply = '((Hm.))<tool_call>[{"name": "add", "arguments": {"a": 1}}]</tool_call>'
    assert turn.is_accepted(reply)
    assert turn.parse_reply(reply) == ParsedReply("", "Hm.", [ADD])
