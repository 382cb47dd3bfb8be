import asyncio
import json
import threading

import pytest

from ata_integrations.errors import GenerationError, PromptTooLongError, RequestError
from ata_integrations.execution.search import DECLINE_INSTRUCTION
from ata_integrations.protocol.outputs import TextDelta
from ata_integrations.protocol.request import Message
from ata_integrations.retrieval import Retrieval, Retrieved, SourcedAnswer, default_prompt
from ata_integrations.structure import Structure
from tests.annotated import annotate, annotate_constraint, annotate_list
from tests.scripted_engine import wait_until_idle
from tests.scripted_model import ENDLESS_REPLY, SUPPORT_PROBE, assert_generation_stops, get_statuses

THREE_QUESTIONS = annotate_list(
    "Who wrote Emma?", "What is the capital of Peru?", "How tall is Everest?"
)
FACTS = {
    "Emma": "Emma is by Austen.",
    "Peru": "Lima is the capital.",
    "Everest": "It is 8849 m high.",
    "Austen": "She came from Steventon.",
}
REPLIES = {"Emma?": "Jane Austen", "Peru?": "Lima", "Everest?": "8849 metres", "born?": "Steventon"}
CHAIN = Structure.from_steps(["Who wrote Emma?", "Where was she born?"])
BRANCH = annotate(
    "If <c1>Emma is a novel</c>, <t arm=1>name the capital of Peru</t>. "
    "<e2 alt=1>Otherwise</e>, <t arm=2>give Everest's height</t>."
)


def search_facts(text):
    return [fact for key, fact in FACTS.items() if key in text]


@pytest.fixture
def scripted(scripted):
    scripted.replies = dict(REPLIES)
    scripted.probabilities = {SUPPORT_PROBE: 1}
    return scripted


@pytest.fixture(params=["sync", "async"])
def answer_query(request, tiny):
    def answer_query(query, retrieve=search_facts, prompt=default_prompt, **settings):
        retrieval = Retrieval(tiny, retrieve, prompt=prompt)
        if request.param == "sync":
            return retrieval.answer(query, **settings)
        return asyncio.run(retrieval.aanswer(query, **settings))

    return answer_query


def test_subquestion_receives_only_its_passages_and_reply_keeps_labels(answer_query, scripted):
    result = answer_query(THREE_QUESTIONS)
    assert result.text == "1. Jane Austen\n\n2. Lima\n\n3. 8849 metres"
    assert result.sources == ((FACTS["Emma"],), (FACTS["Peru"],), (FACTS["Everest"],))
    facts_by_prompt = [
        [fact for fact in FACTS.values() if fact in prompt] for prompt in scripted.prompts
    ]
    assert facts_by_prompt == [list(passages) for passages in result.sources]
    assert [subtask["answer"] for subtask in result.report["subtasks"]] == [*REPLIES.values()][:3]
    assert (result.finish_reason, result.report["mode"]) == ("stop", "concurrent")
    assert result.input_tokens == sum(
        map(scripted.model.engine.count_prompt_tokens, scripted.requests)
    )
    json.dumps(result.report)


def test_stream_has_sources_then_deltas_then_answer(tiny, scripted):
    first, *deltas, last = Retrieval(tiny, search_facts).stream(THREE_QUESTIONS)
    assert (type(first), type(last)) == (Retrieved, SourcedAnswer)
    assert first.sources == last.sources
    assert "".join(delta.text for delta in deltas) == last.text


def test_hits_for_the_whole_query_reach_every_subquestion(answer_query, scripted):
    result = answer_query(
        THREE_QUESTIONS,
        retrieve=lambda text: search_facts(text) + ["Overview."] * (text == THREE_QUESTIONS),
    )
    assert [passages[1:] for passages in result.sources] == [("Overview.",)] * 3
    assert ["Overview." in prompt for prompt in scripted.prompts] == [True] * 3


def test_slow_retriever_runs_in_calling_thread_and_does_not_block_the_engine(tiny):
    threads, answers = [], []

    def retrieve(text):
        threads.append(threading.current_thread())
        answers.append(tiny.submit("Hello", max_tokens=2).result())
        return search_facts(text)

    Retrieval(tiny, retrieve).answer(THREE_QUESTIONS, max_tokens=4)
    assert threads == [threading.current_thread()] * 4
    assert len(answers) == 4


def test_dependent_subquestion_searches_with_previous_answer(answer_query, scripted):
    result = answer_query(CHAIN)
    assert result.text == "1. Jane Austen\n\n2. Steventon"
    assert result.sources[1] == (FACTS["Austen"],)
    assert scripted.requests[1].messages[1] == Message(role="assistant", content="Jane Austen")


def test_chain_with_stop_string_drafts_dependencies_and_replies_once(answer_query, scripted):
    result = answer_query(CHAIN, stop="END")
    assert result.sources == ((FACTS["Emma"],), (FACTS["Austen"],))
    [request] = scripted.requests
    assert CHAIN.text in request.user_text
    assert result.input_tokens > scripted.model.engine.count_prompt_tokens(request)


@pytest.mark.parametrize(
    ("query", "settings"),
    [
        ("Are Emma and Peru older than Everest?", {}),
        (annotate("<t>Is Emma old?</t> <t>Is Peru near Everest?</t> <g>Use JSON.</g>"), {}),
        (BRANCH, {}),
        (THREE_QUESTIONS, {"steering": "off"}),
        (THREE_QUESTIONS, {"response_schema": {"type": "object"}}),
    ],
)
def test_indivisible_query_is_submitted_once_with_all_passages(
    answer_query, scripted, query, settings
):
    scripted.replies = {"": "{}"}
    answer_query(query, **settings)
    [prompt] = scripted.prompts
    assert query in prompt
    assert [prompt.count(FACTS[key]) for key in ("Emma", "Peru", "Everest")] == [1, 1, 1]


def test_global_constraint_in_system_message_prevents_splitting(answer_query, scripted):
    system = Message(role="system", content=annotate_constraint("Always reply in JSON."))
    answer_query(THREE_QUESTIONS, prompt=lambda *arguments: [system, *default_prompt(*arguments)])
    assert len(scripted.prompts) == 1


def test_subquestion_that_needs_a_later_one_is_searched_with_its_answer(answer_query, scripted):
    result = answer_query(annotate("<t needs=2>Where was she born?</t> <t2>Who wrote Emma?</t>"))
    assert result.sources == ((FACTS["Austen"],), (FACTS["Emma"],))


def test_max_tokens_applies_to_entire_reply(answer_query, scripted):
    result = answer_query(THREE_QUESTIONS, max_tokens=18)
    assert (result.text, result.output_tokens) == ("1. Jane Austen\n\n2. Li", 18)
    assert result.finish_reason == "length"
    assert get_statuses(result) == ["answered", "cut", "unanswered"]


def test_exact_max_tokens_truncates_nothing(answer_query, scripted):
    unlimited_result = answer_query(THREE_QUESTIONS)
    assert (
        answer_query(THREE_QUESTIONS, max_tokens=unlimited_result.output_tokens) == unlimited_result
    )


def test_max_tokens_below_first_label_finishes_with_length(answer_query, scripted):
    result = answer_query(THREE_QUESTIONS, max_tokens=1)
    assert (result.text, result.finish_reason) == ("", "length")


def test_empty_search_result_adds_note(answer_query, scripted):
    result = answer_query(
        THREE_QUESTIONS, retrieve=lambda text: [] if "Peru" in text else search_facts(text)
    )
    assert result.report["notes"] == [
        "No passage was retrieved for 'What is the capital of Peru?'."
    ]


def test_failed_subquestion_raises_and_cancels_others(answer_query, scripted, monkeypatch):
    def fail_on_peru(token_ids):
        if "Peru?" in scripted.model.engine.tokenizer.decode(token_ids):
            raise GenerationError("out of memory")
        return token_ids[10]

    monkeypatch.setattr(scripted, "predict_token", fail_on_peru)
    with pytest.raises(GenerationError, match="out of memory"):
        answer_query(THREE_QUESTIONS)
    wait_until_idle(scripted.model.engine)


def test_search_error_propagates(answer_query):
    with pytest.raises(KeyError):
        answer_query(THREE_QUESTIONS, retrieve=FACTS.__getitem__)


@pytest.mark.parametrize(("query", "settings"), [(" \n", {}), (THREE_QUESTIONS, {"max_token": 5})])
def test_invalid_input_is_rejected_before_search(answer_query, query, settings):
    with pytest.raises(RequestError):
        answer_query(query, retrieve=pytest.fail, **settings)


def test_passages_over_context_window_raise(answer_query, tiny):
    long_passage = "x " * tiny.engine.context_window
    with pytest.raises(PromptTooLongError):
        answer_query(
            THREE_QUESTIONS, retrieve=lambda text: [long_passage] if "Everest" in text else []
        )
    wait_until_idle(tiny.engine)


def test_subquestion_output_matches_standalone_request(answer_query, tiny):
    result = answer_query(THREE_QUESTIONS, max_tokens=40, temperature=0)
    standalone_answer = tiny.submit(
        default_prompt("Who wrote Emma?", [FACTS["Emma"]]), max_tokens=40, temperature=0
    ).result()
    first = result.report["subtasks"][0]["answer"]
    assert first
    assert standalone_answer.text.strip().startswith(first)
    assert result.output_tokens <= 40


def test_closing_stream_cancels_all_subquestions(tiny, scripted):
    scripted.replies = {"": ENDLESS_REPLY}
    events = Retrieval(tiny, search_facts).stream(THREE_QUESTIONS)
    next(event for event in events if isinstance(event, TextDelta))
    assert tiny.engine.pending
    events.close()
    assert_generation_stops(scripted)


async def test_cancelling_task_cancels_all_subquestions(tiny, scripted):
    scripted.replies = {"": ENDLESS_REPLY}
    task = asyncio.create_task(Retrieval(tiny, search_facts).aanswer(THREE_QUESTIONS))
    async with asyncio.timeout(20):
        while not any(generation.text for generation in scripted.generations):
            await asyncio.sleep(0.01)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert_generation_stops(scripted)


async def test_async_searches_run_concurrently(tiny, scripted):
    barrier = asyncio.Barrier(4)  # The sub-questions, and the whole query.

    async def asearch_facts(text):
        await asyncio.wait_for(barrier.wait(), 20)
        return search_facts(text)

    result = await Retrieval(tiny, pytest.fail, asearch_facts).aanswer(THREE_QUESTIONS)
    assert all(result.sources)


@pytest.mark.parametrize(("support", "is_added"), [(0.5, False), (0.1, True)])
def test_decline_instruction_requires_low_support(answer_query, scripted, support, is_added):
    scripted.probabilities = {SUPPORT_PROBE: support}
    answer_query("Who wrote Emma?")
    assert (DECLINE_INSTRUCTION in scripted.prompts[0]) == is_added


def test_truncated_query_of_the_model_does_not_fail_the_request(tiny):
    history = [Message(role="user", content="Peru"), Message(role="assistant", content="Lima")]
    retrieval = Retrieval(tiny, search_facts, prompt=lambda *a: [*history, *default_prompt(*a)])
    assert FACTS["Emma"] in retrieval.answer("Emma?", max_tokens=2).sources[0]
