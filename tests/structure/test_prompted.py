import json

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ata_integrations.structure import (
    build_identification_schema,
    identify_by_prompt,
    parse_identification,
)
from tests.structure.helpers import FUZZED_PROMPTS, assert_valid_spans, format_tree, get_leaf_texts

TEXT = "Name the longest river of Peru. Tell me who painted the Night Watch."
TASKS = ["Name the longest river of Peru.", "Tell me who painted the Night Watch."]


def make_reply(kind, *subtasks, **fields):
    return json.dumps({"kind": kind, "subtasks": subtasks, **fields})


def test_model_receives_prompt_and_fenced_reply_is_parsed():
    model_prompts = []
    wrapped = f"Sure!\n```json\n{make_reply('parallel', *TASKS)}\n```"
    structure = identify_by_prompt(TEXT, lambda prompt: model_prompts.append(prompt) or wrapped)
    assert TEXT in model_prompts[0]
    assert (format_tree(structure.root), get_leaf_texts(structure)) == ("p(.,.)", TASKS)


def test_inexact_quote_is_fuzzy_matched():
    inexact_reply = make_reply(
        "parallel", "name the longest river in Peru.", "Tell me who painted Night Watch."
    )
    first, second = get_leaf_texts(parse_identification(TEXT, inexact_reply))
    assert "longest river of Peru" in first
    assert "who painted the Night Watch" in second


def test_subtask_missing_from_prompt_is_omitted_with_note():
    structure = parse_identification(
        TEXT, make_reply("chain", *TASKS, "Bake a cake with nine eggs.")
    )
    assert get_leaf_texts(structure) == TASKS
    assert "Bake a cake" in structure.notes[0]


@pytest.mark.parametrize(
    "invalid_reply", ["", "parallel", '{"kind": "loop"}', '{"kind": "chain", "sub']
)
def test_invalid_reply_yields_no_structure_and_note(invalid_reply):
    structure = parse_identification(TEXT, invalid_reply)
    assert structure.kind == "none"
    assert "does not match the identification JSON schema" in structure.notes[0]


def test_model_cannot_declare_dependent_subtasks_independent():
    questions = ["Who wrote Emma?", "When was she born?"]
    assert not parse_identification(
        " ".join(questions), make_reply("parallel", *questions)
    ).root.independent


def test_branch_conditions_are_matched_to_prompt():
    text = "If it rains, name a film. Otherwise, name a park."
    structure = parse_identification(
        text, make_reply("branch", "name a film.", "name a park.", conditions=["it rains"])
    )
    assert [condition and condition.text for condition in structure.root.conditions] == [
        "it rains",
        None,
    ]


def test_schema_accepts_only_prompt_clauses():
    validator = jsonschema.Draft202012Validator(build_identification_schema(TEXT))
    assert validator.is_valid({"kind": "parallel", "subtasks": TASKS})
    assert not validator.is_valid({"kind": "parallel", "subtasks": ["Bake a cake."]})


@given(FUZZED_PROMPTS, st.sampled_from(["chain", "branch", "parallel"]), st.data())
def test_spans_are_valid_for_any_model_quotes(text, kind, data):
    quote = st.slices(len(text)).map(lambda text_slice: text[text_slice]) | st.text(max_size=8)
    assert_valid_spans(
        parse_identification(text, make_reply(kind, *data.draw(st.lists(quote, max_size=4)))), text
    )
