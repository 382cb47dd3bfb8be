"""Identification reads the whole conversation, and skips what is marked as data."""

import pytest
from langchain_core.messages import HumanMessage
from llama_index.core.base.llms.types import ChatMessage, DocumentBlock, TextBlock

from ata_integrations.errors import RequestError
from ata_integrations.execution.identification import get_history, identify_request
from ata_integrations.langchain import ChatATA
from ata_integrations.llama_index import ATA
from ata_integrations.protocol.request import Request
from tests.annotated import annotate_constraint, annotate_list
from tests.prompts import parse_structure

QUESTIONS = annotate_list("Where is Oslo?", "What is tin?")
RULE = annotate_constraint("Reply with one line.")
SETTINGS = {"dtype": "float32", "device": "cpu", "max_tokens": 40, "temperature": 0}


def build_request(*turns, **fields):
    return Request(messages=[{"role": role, "content": text} for role, text in turns], **fields)


def test_history_has_earlier_turns_and_template_text_but_no_data():
    turns = ("system", "Be kind."), ("user", "Say: Hi. Memo."), ("assistant", "Prefill")
    request = build_request(*turns, data_spans=["Memo."])
    assert get_history(request, "Hi.") == [("system", "Be kind."), ("system", "Say: \n ")]


@pytest.mark.parametrize("structure", [None, QUESTIONS])
def test_rule_in_another_turn_constrains_unless_it_is_data(structure):
    markup = "1. <t>Where is Oslo?</t>\n2. <t>What is tin?</t>"
    fields = {"structure": structure and parse_structure(markup)}
    turns = ("system", RULE), ("user", QUESTIONS)
    assert identify_request(build_request(*turns, **fields)).is_constrained
    assert not identify_request(build_request(*turns, data_spans=[RULE], **fields)).is_constrained


def test_data_span_that_is_in_no_message_is_rejected():
    with pytest.raises(RequestError, match="data_spans"):
        identify_request(build_request(("user", "Hi"), data_spans=["Bye"]))


def test_data_spans_and_documents_hold_no_subtask_in_both_frameworks(tiny_model_directory):
    chat, llm = (cls(model=tiny_model_directory, **SETTINGS) for cls in (ChatATA, ATA))
    text = f"Translate:\n{QUESTIONS}"
    document = {"type": "text-plain", "text": QUESTIONS, "mime_type": "text/plain"}
    blocks = [TextBlock(text="Translate:"), DocumentBlock(data=QUESTIONS.encode())]
    reports = [
        chat.invoke(text).response_metadata["ata"],
        chat.invoke(text, data_spans=[QUESTIONS]).response_metadata["ata"],
        chat.invoke([HumanMessage(["Translate:", document])]).response_metadata["ata"],
        llm.complete(text, data_spans=[QUESTIONS]).raw["ata"],
        llm.chat([ChatMessage(blocks=blocks)]).raw["ata"],
    ]
    assert [report["kind"] for report in reports] == ["parallel", *["none"] * 4]


def test_chunks_carry_the_subtask_index_in_both_frameworks(scripted, tiny_model_directory):
    chat, llm = (cls(model=tiny_model_directory, **SETTINGS) for cls in (ChatATA, ATA))
    chunks = [chunk for chunk in chat.stream(QUESTIONS) if chunk.text]
    assert "".join(c.text for c in chunks if c.subtask_index == 1) == "\n\n2. Fine."
    responses = [r for r in llm.stream_complete(QUESTIONS) if r.delta]
    indices = [response.additional_kwargs["subtask_index"] for response in responses]
    assert indices == [chunk.subtask_index for chunk in chunks]
