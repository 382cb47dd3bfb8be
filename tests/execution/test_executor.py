"""Independent sub-tasks are generated in isolated sequences, and their outputs are joined."""

import pytest

from ata_integrations import LocalModel
from ata_integrations.errors import CutOffError, ModelError
from ata_integrations.protocol.outputs import TextDelta
from tests.prompts import CHAIN, PARALLEL, generate_answer, parse_structure
from tests.scripted_model import get_statuses
from tests.tiny import make_model, make_tokenizer

PERU, FAUST = "What is the capital of Peru?", "Who wrote Faust?"
FIRST, SECOND = f"<t>{PERU}</t>", f"<t>{FAUST}</t>"
NUMBERED = f"1. {FIRST}\n2. {SECOND}"
STEPS = "1. <t1>Pick a number.</t>\n2. <t needs=1>Double it.</t>"
PROSE = "<t1>Who wrote Faust?</t> <t refers=1>When was he born?</t>"
TOOL = {"name": "look", "parameters": {"type": "object", "properties": {"q": {"type": "string"}}}}


def collect_texts(stream):
    """Return the streamed text by sub-task index."""
    texts = {}
    for event in stream:
        if isinstance(event, TextDelta):
            texts[event.subtask_index] = texts.get(event.subtask_index, "") + event.text
    return texts


@pytest.mark.parametrize(
    ("markup", "expected"),
    [
        (NUMBERED, "1. Lima.\n\n2. Goethe."),
        (f"(a) {FIRST}\r\n(b) {SECOND}", "(a) Lima.\n\n(b) Goethe."),
        (f"a) {FIRST} b) {SECOND}", "a) Lima.\n\nb) Goethe."),
        (f"Q1: {FIRST}\n\nQ2: {SECOND}", "Q1: Lima.\n\nQ2: Goethe."),
        (f"**Aufgabe 1:**\n{FIRST}\n\n**Aufgabe 2:**\n{SECOND}", None),
        (f"- {FIRST}\n- {SECOND}", "- Lima.\n\n- Goethe."),
        (f"{FIRST}\n\n---\n\n{SECOND}", "Lima.\n\nGoethe."),
        (f"{FIRST} {SECOND}", "Lima.\n\nGoethe."),
    ],
)
def test_subtask_is_prompted_without_label_and_output_with_label(scripted, markup, expected):
    scripted.replies = {"Peru": " Lima.", "Faust": "Goethe."}
    answer = scripted.answer_markup(markup)
    assert scripted.prompts == [PERU, FAUST]
    assert answer.text == (expected or "**Aufgabe 1:** Lima.\n\n**Aufgabe 2:** Goethe.")
    assert answer.report["mode"] == "concurrent"
    assert [subtask["answer"] for subtask in answer.report["subtasks"]] == ["Lima.", "Goethe."]
    assert {subtask["treatment"] for subtask in answer.report["subtasks"]} == {"isolated"}


@pytest.mark.parametrize(
    ("label", "reply", "expected"),
    [
        ("Q{}:", "Q1: Goethe.", "Q2: Goethe."),
        ("{}.", "1. Look.\n2. Say.", "2.\n1. Look.\n2. Say."),
        ("{}.", "```\nGoethe\n```", "2.\n```\nGoethe\n```"),
        ("{}.", "Goethe", "2. Goethe"),
    ],
)
def test_label_is_written_once_and_does_not_break_a_block(scripted, label, reply, expected):
    scripted.replies = {"Faust": reply}
    answer = scripted.answer_markup(f"{label.format(1)} {FIRST}\n{label.format(2)} {SECOND}")
    assert answer.text == f"{label.format(1)} Fine.\n\n{expected}"


@pytest.mark.parametrize(
    ("markup", "replies", "expected"),
    [
        (NUMBERED, {"Peru": "Lima.", "Faust": "Goethe."}, {0: "1. Lima.", 1: "\n\n2. Goethe."}),
        (STEPS, {"": "Sure:\n1. 7\n2. 14"}, {None: "Sure:\n", 0: "1. 7\n", 1: "2. 14"}),
        (PROSE, {"": "Goethe, in 1749."}, {None: "Goethe, in 1749."}),
    ],
)
def test_delta_has_the_index_of_its_subtask(scripted, markup, replies, expected):
    scripted.replies = replies
    scripted.model.engine.profile, profile = None, scripted.model.engine.profile
    try:
        assert collect_texts(scripted.submit_markup(markup)) == expected
    finally:
        scripted.model.engine.profile = profile


def test_long_output_does_not_displace_finished_output(scripted):
    scripted.replies = {"Peru": "la" * 200, "Faust": "Goethe."}
    answer = scripted.answer_markup(NUMBERED, max_tokens=60)
    assert answer.text.endswith("\n\n2. Goethe.")
    assert (answer.finish_reason, get_statuses(answer)) == ("length", ["cut", "answered"])
    assert answer.output_tokens <= 60


def test_more_subtasks_than_one_batch_are_all_answered(scripted):
    answer = scripted.answer_markup("\n".join(f"{n}. <t>Count to {n}.</t>" for n in range(1, 21)))
    assert answer.text == "\n\n".join(f"{n}. Fine." for n in range(1, 21))


def test_dependent_group_is_one_sequence_beside_an_isolated_subtask(scripted):
    scripted.answer_markup(f"{STEPS}\n3. {SECOND}")
    assert scripted.prompts == ["1. Pick a number.\n2. Double it.", FAUST]


@pytest.mark.parametrize(
    ("structure", "settings"),
    [
        (CHAIN, {}),
        (parse_structure(PROSE), {}),
        (parse_structure(f"joint\n{NUMBERED}"), {}),
        (PARALLEL, {"stop": ["\n\n"]}),
        (CHAIN, {"temperature": 1, "seed": 3}),
    ],
)
def test_unchanged_prompt_gives_the_tokens_of_off(tiny, structure, settings):
    profile = tiny.engine.profile.model_copy(update={"check": None})
    auto = generate_answer(tiny, structure, steering={"profile": profile}, **settings)
    off = tiny.submit(
        structure.text, **{"max_tokens": 24, "temperature": 0} | settings, steering="off"
    )
    expected = off.result()
    assert auto.text
    assert (auto.text, auto.output_tokens) == (expected.text, expected.output_tokens)


def test_early_eos_is_replaced_by_next_label(scripted):
    scripted.replies = {"Pick": "1. Seven."}
    answer = scripted.answer_markup(STEPS)
    assert (answer.text, get_statuses(answer)) == ("1. Seven.\n2.", ["answered", "unanswered"])


def test_skipped_subtask_is_asked_as_the_next_turn(scripted):
    scripted.replies = {"Faust": "Goethe wrote it.", "born": "In 1749."}
    scripted.probabilities = {"Faust": 0.99, "born": 0.01}
    answer = scripted.answer_markup(PROSE)
    assert answer.text == "Goethe wrote it.\n\nIn 1749."
    assert get_statuses(answer) == ["answered", "answered"]
    turns = [message.content for message in scripted.requests[-1].messages]
    assert turns[1:] == ["Goethe wrote it.", "When was he born?"]


def test_redirected_answer_ends_before_its_first_repeated_sentence(scripted):
    scripted.replies = {
        "Faust": "Goethe wrote the play Faust.",
        "born": "In 1749. Goethe wrote the play Faust. It is long.",
    }
    scripted.probabilities = {"Faust": 0.99, "born": 0.01}
    answer = scripted.answer_markup(PROSE)
    assert answer.text.rstrip() == "Goethe wrote the play Faust.\n\nIn 1749."
    assert answer.finish_reason == "stop"


def test_redirected_answer_that_repeats_the_reply_is_discarded(scripted):
    scripted.replies = {
        "Faust": "Goethe. He was born in 1749.",
        "": "He was born in 1749.",
    }
    scripted.probabilities = {"born": 0.01}
    assert scripted.answer_markup(PROSE).text == "Goethe. He was born in 1749."


@pytest.mark.parametrize(
    ("markup", "settings"),
    [
        (f"{PROSE} <g>Reply in one word.</g>", {}),
        (PROSE, {"stop": ["END"]}),
        (PROSE, {"max_tokens": 3}),
        (PROSE, {"steering": "off"}),
    ],
)
def test_constrained_or_truncated_reply_is_not_extended(scripted, markup, settings):
    scripted.probabilities = {"": 0.01}
    answer = scripted.answer_markup(markup, **settings)
    assert "Fine.".startswith(answer.text) and not scripted.probes


def test_unverified_subtask_is_reported_as_unknown(scripted):
    assert get_statuses(scripted.answer_markup(PROSE)) == ["unknown", "unknown"]


def test_tool_request_uses_single_sequence_and_attributes_no_call_by_words(scripted):
    call = '<tool_call>[{"name": "look", "arguments": {"q": "Faust"}}]</tool_call>'
    scripted.replies = {"": call}
    answer = scripted.answer_markup(NUMBERED, tools=[TOOL])
    assert (answer.report["mode"], get_statuses(answer)) == ("sequential", ["unknown", "unknown"])


def test_isolated_tool_calls_are_numbered_across_sequences(scripted):
    call = '<tool_call>[{"name": "look", "arguments": {"q": "%s"}}]</tool_call>'
    scripted.replies = {key: call % key for key in ("Peru", "Faust")}
    *deltas, answer = scripted.submit_markup(NUMBERED, tools=[TOOL], steering="concurrent")
    assert [call.arguments["q"] for call in answer.tool_calls] == ["Peru", "Faust"]
    assert [delta.index for delta in deltas if delta.name] == [0, 1]
    assert get_statuses(answer) == ["called", "called"]


def test_stop_string_inside_json_result_raises(scripted):
    scripted.replies = {"": '{"a": 1, "b": 2}'}
    numbers = {"a": {"type": "integer"}, "b": {"type": "integer"}}
    schema = {"type": "object", "properties": numbers, "required": ["a", "b"]}
    answer = scripted.answer_markup("Count.", response_schema=schema, stop=["!"])
    assert answer.text == '{"a": 1, "b": 2}'
    with pytest.raises(CutOffError, match="stop string") as raised:
        scripted.answer_markup("Count.", response_schema=schema, stop=[","])
    assert raised.value.partial_text == '{"a": 1'


def test_out_of_vocabulary_token_is_rejected_before_generation():
    llm = LocalModel(model=make_model(vocab_size=230), tokenizer=make_tokenizer())
    with pytest.raises(ModelError, match="tokenizer does not match"):
        llm.submit("歌德 🙂")
