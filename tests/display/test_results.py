import pytest
from langchain_core.messages import AIMessage
from llama_index.core.base.response.schema import Response
from llama_index.core.llms import ChatMessage, ChatResponse, CompletionResponse

from ata_integrations import Structure
from ata_integrations.display import Result, compare, show
from ata_integrations.errors import RequestError
from ata_integrations.protocol.outputs import Answer
from tests.display.examples import (
    ParsedHtml,
    build_answered_report,
    build_nested_structure,
    build_parallel_structure,
    build_report,
    capture_structure_output,
)

MARKUP = '<img src=x onerror="a()"> &amp; [bold]b[/] \x1b]0;title\x07'


def render_views(view):
    return repr(view), ParsedHtml(view._repr_html_()).text


def test_result_shows_subtask_statuses_and_notes():
    outcomes = [("Up", "answered"), (None, "unanswered"), (None, "skipped")]
    report = build_report(build_nested_structure(), *outcomes, notes=["A note."])
    result = Result("Try Up.", report)
    for text in render_views(result):
        assert "review it (left unanswered)" in text
        assert "name a park (branch not taken)" in text
        assert "A note." in text
    assert repr(result).startswith("Try [1] Up.\n")


def test_markup_and_control_characters_in_user_text_are_escaped():
    structure = build_parallel_structure(MARKUP, "Fine?").model_copy(update={"notes": (MARKUP,)})
    report = build_report(structure, (MARKUP, "cut"), (None, "unknown"), notes=[MARKUP])
    result = Result(MARKUP, report)
    for view in (structure, result):
        html = ParsedHtml(view._repr_html_())
        assert html.tags <= {"div", "b", "br", "span"}
        assert html.text.count(MARKUP) == 3
    for text in (capture_structure_output(structure), repr(result)):
        assert text.count("[bold]b[/]") == 3
        assert "\x1b" not in text


def test_badge_is_omitted_after_matching_list_label():
    result = Result("1. Oslo\n7. Lima", build_answered_report("Oslo", "Lima"))
    terminal_text, html_text = render_views(result)
    assert terminal_text.startswith("1. Oslo\n7. [2] Lima\n")
    assert html_text.startswith("1. Oslo7. 2 Lima")


def test_out_of_order_answers_are_highlighted():
    result = Result("Lima, Oslo", build_answered_report("Oslo", "Lima"))
    assert repr(result).startswith("[2] Lima, [1] Oslo\n")


def test_show_accepts_result_types_of_both_frameworks():
    report = build_answered_report("a", "b")
    results = [
        Answer("a b", (), "stop", 1, 1, report),
        AIMessage("a b", response_metadata={"ata": report}),
        ChatResponse(message=ChatMessage("a b"), additional_kwargs={"ata": report}),
        CompletionResponse(text="a b", additional_kwargs={"ata": report}),
        Response("a b", metadata={"ata": report}),
    ]
    assert [show(result) for result in results] == [Result("a b", report)] * len(results)
    with pytest.raises(RequestError, match="no `ata` report"):
        show("a b")


@pytest.mark.parametrize("finish_reason", ["length", "stop"])
def test_show_marks_truncated_single_task(finish_reason):
    report = build_report(Structure(text="Hello"))
    metadata = {"ata": report, "finish_reason": finish_reason}
    results = [
        Answer("a", (), finish_reason, 1, 1, report),
        AIMessage("a", response_metadata=metadata),
        ChatResponse(message=ChatMessage("a"), additional_kwargs=metadata),
        Response("a", metadata={"ata": report | {"finish_reason": finish_reason}}),
    ]
    for result in results:
        for text in render_views(show(result)):
            assert ("truncated at the token limit" in text) == (finish_reason == "length")


def test_compare_varies_only_steering(tiny):
    structure = build_parallel_structure("Who?", "Where?")
    comparison = compare(tiny, structure.text, structure=structure, max_tokens=12)
    greedy = {"temperature": 0, "max_tokens": 12}
    assert comparison.plain == tiny.submit(structure.text, steering="off", **greedy).result()
    assert comparison.steered == tiny.submit(structure.text, structure=structure, **greedy).result()
    token_count = comparison.plain.output_tokens
    for text in render_views(comparison):
        assert f"Plain: {comparison.plain_seconds:.1f} s, {token_count} tokens" in text
        assert f"ATA: {comparison.steered_seconds:.1f} s" in text
    with pytest.raises(RequestError, match="nothing to compare"):
        compare(tiny, "Hello", steering="off")
