from datetime import date
from typing import Literal

import pytest
from langchain_core.exceptions import OutputParserException
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.tools import tool
from pydantic import BaseModel, field_validator
from typing_extensions import TypedDict

from ata_integrations.errors import GenerationError, RequestError
from ata_integrations.langchain import ChatATA
from tests.annotated import annotate_list
from tests.langchain.utils import get_subtask_texts, sum_chunks

QUESTIONS = ["Where is Oslo?", "What is tin?"]
PROMPT = annotate_list("Name a fruit.", "Name a river.", "Name a metal.")
Colour = Literal["red", "blue"]


@tool
def paint(colour: Colour) -> str:
    """Paint."""
    return colour


@tool
def rest() -> str:
    """Rest."""
    return "Done"


class ColourChoice(BaseModel):
    colour: Colour


class ColourChoiceDict(TypedDict):
    colour: Colour


@pytest.mark.slow
def test_rag_prompt_identifies_question_and_ignores_passages(chat):
    prompt = ChatPromptTemplate.from_template(
        "Answer from the context.\n\nContext:\n{context}\n\nQuestion: {question}"
    )
    context = "Who can say? Why ask? The guide has two rules:\n1. Wear boots.\n2. Bring water."
    chain = prompt | chat
    assert (
        get_subtask_texts(chain.invoke({"context": context, "question": " ".join(QUESTIONS)}))
        == QUESTIONS
    )
    assert get_subtask_texts(chain.invoke({"context": context, "question": QUESTIONS[0]})) == []


def test_v3_stream_events_include_report_and_usage(chat):
    message, expected = chat.stream_events(PROMPT, version="v3").output, chat.invoke(PROMPT)
    assert (message.text, message.usage_metadata) == (expected.text, expected.usage_metadata)
    assert message.response_metadata["ata"] == expected.response_metadata["ata"]


def test_streaming_sends_each_token_to_callbacks_once(settings, recorder):
    message = ChatATA(**settings, streaming=True).invoke("Hello", {"callbacks": [recorder]})
    assert len(recorder.tokens) > 2
    assert "".join(recorder.tokens) == message.text


@pytest.mark.parametrize(
    "choice, names",
    [
        ("any", {"paint", "rest"}),
        ("required", {"paint", "rest"}),
        (True, {"paint", "rest"}),
        ({"type": "any"}, {"paint", "rest"}),
        ("paint", {"paint"}),
        ({"type": "function", "function": {"name": "rest"}}, {"rest"}),
        ({"type": "tool", "name": "paint"}, {"paint"}),
    ],
)
def test_forced_tool_call_matches_tool_schema(tool_chat, choice, names):
    model = tool_chat.bind_tools([paint, rest], tool_choice=choice, parallel_tool_calls=False)
    message = model.invoke("Go")
    [call] = message.tool_calls
    assert call["name"] in names
    assert {"paint": paint, "rest": rest}[call["name"]].invoke(call).status == "success"
    assert (message.text, message.response_metadata["finish_reason"]) == ("", "tool_calls")


@pytest.mark.parametrize("choice", ["auto", "none", None, False])
def test_optional_tool_choice_does_not_force_call(tool_chat, choice):
    message = tool_chat.bind_tools([paint], tool_choice=choice).invoke("Go", max_tokens=5)
    assert message.text and not message.tool_calls


def test_streamed_tool_call_chunks_sum_to_invoke_result(tool_chat):
    model = tool_chat.bind_tools([paint], tool_choice="any")
    chunks = list(model.stream("Go"))
    streamed = sum_chunks(chunks).tool_calls
    assert sum(bool(chunk.tool_call_chunks) for chunk in chunks) > 2
    assert [c["args"] for c in streamed] == [c["args"] for c in model.invoke("Go").tool_calls]
    assert len({call["id"] for call in streamed}) == len(streamed)


def test_tools_and_tool_results_are_included_in_prompt(tool_chat):
    def count_input_tokens(model, result):
        call = AIMessage("", tool_calls=[{"name": "rest", "args": {}, "id": "1"}])
        messages = [HumanMessage("Go"), call, ToolMessage(result, tool_call_id="1")]
        return model.invoke(messages, max_tokens=1).usage_metadata["input_tokens"]

    assert (
        count_input_tokens(tool_chat, "Done")
        < count_input_tokens(tool_chat, "Done at last")
        < count_input_tokens(tool_chat.bind_tools([rest]), "Done")
    )


@pytest.mark.parametrize("method", ["json_schema", "function_calling", "json_mode"])
def test_structured_output_supports_each_schema_type(tool_chat, method):
    assert isinstance(
        tool_chat.with_structured_output(ColourChoice, method=method).invoke("Go"), ColourChoice
    )
    untitled = {
        "type": "object",
        "properties": {"colour": {"enum": ["red"]}},
        "required": ["colour"],
    }
    for schema in (ColourChoiceDict, untitled, {"name": "pick", "parameters": untitled}):
        result = tool_chat.with_structured_output(schema, method=method).invoke("Go")
        assert result in ({"colour": "red"}, {"colour": "blue"})


@pytest.mark.parametrize("include_raw", [False, True])
def test_truncated_structured_output_raises(tool_chat, include_raw):
    model = tool_chat.with_structured_output(ColourChoice, include_raw=include_raw, max_tokens=3)
    with pytest.raises(GenerationError, match="cut off"):
        model.invoke("Go")
    with pytest.raises(GenerationError, match="cut off"):
        list(model.stream("Go"))
    with pytest.raises(GenerationError, match="cut off"):
        tool_chat.bind_tools([paint], tool_choice="any").invoke("Go", max_tokens=3)


def test_validator_failure_is_raised_or_returned(tool_chat):
    class AlwaysInvalid(ColourChoice):
        @field_validator("colour")
        @classmethod
        def reject_colour(cls, colour):
            raise ValueError("No colour will do")

    with pytest.raises(OutputParserException, match="No colour will do"):
        list(tool_chat.with_structured_output(AlwaysInvalid).stream("Go"))
    result = tool_chat.with_structured_output(AlwaysInvalid, include_raw=True).invoke("Go")
    assert result["parsed"] is None and "No colour will do" in str(result["parsing_error"])
    assert ColourChoice.model_validate_json(result["raw"].text)


def test_strict_model_with_date_field_is_parsed(tool_chat):
    class Booking(BaseModel, strict=True):
        day: date

    assert isinstance(tool_chat.with_structured_output(Booking).invoke("Go").day, date)


def test_invalid_tool_or_schema_is_named_in_error(tool_chat):
    with pytest.raises(RequestError, match='"text" is not valid'):
        tool_chat.with_structured_output({"properties": {"a": {"type": "text"}}}).invoke("Go")
    with pytest.raises(RequestError, match="sing"):
        tool_chat.bind_tools([paint], tool_choice="sing").invoke("Go")
    with pytest.raises(RequestError, match="web_search"):
        tool_chat.bind_tools([{"type": "web_search"}]).invoke("Go")
