"""`identify` selects a method, validates its arguments and loads the tagger."""

import os
import socket
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ata_integrations.errors import StructureError
from ata_integrations.structure import encoder, identifier, identify
from ata_integrations.structure.layout_tagger import has_combined_reply
from ata_integrations.structure.tags import TaggedSpan, Tags
from ata_integrations.utils import downloads
from tests.structure.helpers import FUZZED_PROMPTS, assert_valid_spans, format_tree, get_leaf_texts

PROSE_PROMPT = "Find a florist in Graz and get the forecast for Lyon."


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Answer:\n1. Name a river.\n2. Who wrote Emma?", ["Name a river.", "Who wrote Emma?"]),
        ("Hello. Who wrote Emma? When?", ["Who wrote Emma?", "When?"]),
        ("Sort these:\n- pear\n- fig", None),
        ("Who wrote Emma? When? Translate that.", None),
        ('Translate:\n"Who wrote Emma? When?"', None),
        ("Fix:\n```\n1. Sing.\n2. Hum.\n```", None),
        (PROSE_PROMPT, None),
    ],
)
def test_layout_mode_finds_lists_and_question_runs_but_no_independence(text, expected):
    structure = identify(text, method="rules")
    assert format_tree(structure.root) == ("p(.,.)" if expected else "-")
    assert get_leaf_texts(structure) == (expected or [text])


@settings(max_examples=300)
@given(FUZZED_PROMPTS | st.text())
def test_layout_spans_are_exact_ordered_and_disjoint(text):
    assert_valid_spans(identify(text, method="rules"), text)


def test_data_spans_hold_no_subtask():
    data = "1. Sing.\n2. Hum."
    assert identify(f"Rate this:\n{data}").kind == "parallel"
    assert identify(f"Rate this:\n{data}\n{data}", data_spans=[data]).kind == "none"
    assert identify("Why?", history=[("system", data)], data_spans=[data]).kind == "none"


@pytest.mark.parametrize(
    ("data_spans", "cause"), [("Why", "list of strings"), (["Who"], "no message")]
)
def test_invalid_data_spans_are_rejected(data_spans, cause):
    with pytest.raises(StructureError, match=cause):
        identify("Why?", data_spans=data_spans)


@pytest.mark.parametrize(
    ("second_pass", "is_constrained"),
    [
        (Tags(), False),
        (Tags(constraint_probability=1), True),
        (Tags(is_history_complete=False), True),
    ],
)
def test_long_history_is_read_again_for_constraints(monkeypatch, second_pass, is_constrained):
    results = iter(
        [Tags([TaggedSpan(0, 4), TaggedSpan(5, 9)], is_history_complete=False), second_pass]
    )
    tagger = SimpleNamespace(tag_conversation=lambda *_: next(results))
    monkeypatch.delenv("ATA_IDENTIFY")
    monkeypatch.setattr(identifier, "_load_tagger", lambda: tagger)
    assert identify("Why? Who?").is_constrained == is_constrained


@pytest.mark.parametrize(
    ("reply", "expected"), [("Lima | Goethe", True), ("1. Lima.\n2. Goethe.", False)]
)
def test_earlier_reply_that_combines_answers_is_a_format_example(reply, expected):
    history = [("user", "What is Peru's capital? Who wrote Faust?"), ("assistant", reply)]
    assert has_combined_reply(history) == expected


def test_unknown_method_is_rejected(monkeypatch):
    with pytest.raises(StructureError, match="method must be"):
        identify("Hello", method="fast")
    monkeypatch.setenv("ATA_IDENTIFY", "off")
    with pytest.raises(StructureError, match="ATA_IDENTIFY must be"):
        identify("Hello")


def test_unresponsive_hub_times_out_once_and_adds_note(monkeypatch, tmp_path):
    monkeypatch.delenv("ATA_IDENTIFY")
    monkeypatch.setattr(downloads, "TIMEOUT_SECONDS", 0.3)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_server:
        url_calls, url = [], f"http://127.0.0.1:{unresponsive_server.getsockname()[1]}/config.json"
        monkeypatch.setattr(
            "huggingface_hub.hf_hub_url", lambda *_, **__: url_calls.append(1) or url
        )
        identifier._load_tagger.cache_clear()
        start = time.monotonic()
        first, second = identify(PROSE_PROMPT), identify(PROSE_PROMPT)
        identifier._load_tagger.cache_clear()
    assert time.monotonic() - start < 4
    assert first == second
    assert (first.kind, len(url_calls)) == ("none", 1)
    assert encoder.NAME in first.notes[0]


def test_rules_method_does_not_import_torch():
    code = (
        "import sys; from ata_integrations.structure import identify;"
        f"identify({PROSE_PROMPT!r}, method='rules');"
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"ATA_IDENTIFY": ""}, check=True)
