"""Input that users really send: the right result, or a clear error before any generation."""

import tracemalloc
from time import process_time

import pytest

from ata_integrations import LocalModel, Steering
from ata_integrations.errors import (
    ProfileError,
    PromptTooLongError,
    RequestError,
    StructureError,
)
from ata_integrations.protocol.outputs import TextDelta
from tests.prompts import PARALLEL, build_list_structure, generate_answer
from tests.tiny import make_model, make_profile, make_tokenizer

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}


def user(content):
    return {"role": "user", "content": content}


@pytest.fixture(scope="module")
def endless():
    model = make_model(max_position_embeddings=8192)
    model.generation_config.suppress_tokens = [0, 1, 2]
    llm = LocalModel(model=model, tokenizer=make_tokenizer())
    llm.engine.profile = make_profile(llm.engine)
    return llm


@pytest.fixture
def rows(endless):
    """The number of tokens in each forward pass."""
    counts = []
    embeddings = endless.engine.loaded_model.runner.model.get_input_embeddings()
    with embeddings.register_forward_pre_hook(lambda _, ids: counts.append(ids[0].shape[1])):
        yield counts


@pytest.mark.parametrize(
    ("messages", "settings", "error", "cause"),
    [
        ("", {}, RequestError, "empty"),
        (" \n", {}, RequestError, "empty"),
        ([], {}, RequestError, "empty"),
        (None, {}, RequestError, "messages"),
        ("x" * 8192, {}, PromptTooLongError, "context window of 8192"),
        ("x" * 10**7, {}, PromptTooLongError, "context window of 8192"),
        ("Something else", {"structure": PARALLEL}, StructureError, "does not match"),
        ([user([IMAGE])], {}, RequestError, "Only text.*image_url"),
        ([{"role": "robot", "content": "Hi"}], {}, RequestError, "role"),
        ("half \ud83d", {}, RequestError, "surrogate"),
        ("Hi", {"max_new_tokens": 5}, RequestError, "max_new_tokens"),
        ("Hi", {"max_tokens": 0}, RequestError, "max_tokens"),
        ("Hi", {"temperature": -1}, RequestError, "temperature"),
        ("Hi", {"temperature": float("nan")}, RequestError, "temperature"),
        ("Hi", {"top_p": 1.5}, RequestError, "top_p"),
        ("Hi", {"seed": 2**64}, RequestError, "seed"),
        ("Hi", {"steering": "on"}, RequestError, "steering"),
        ("Hi", {"stop": ["x"] * 257}, RequestError, "stop"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_bad_input_is_named_before_any_generation(endless, rows, messages, settings, error, cause):
    with pytest.raises(error, match=cause):
        endless.submit(messages, **settings)
    assert not rows and not endless.engine.pending


def test_a_profile_made_for_another_model_is_refused_before_any_generation(endless, rows):
    other = LocalModel(model=make_model(hidden_size=32), tokenizer=make_tokenizer())
    with pytest.raises(ProfileError, match="other weights"):
        generate_answer(endless, PARALLEL, steering=Steering(profile=make_profile(other.engine)))
    assert not rows


@pytest.mark.parametrize("settings", [{"max_new_tokens": 5}, {"dtype": "int4"}, {"top_k": -1}])
def test_a_model_class_refuses_unknown_and_out_of_range_settings(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        LocalModel(**settings)


def test_content_blocks_are_joined(endless):
    blocks = [{"type": "text", "text": "One"}, "two"]
    answers = [endless.submit([user(c)], max_tokens=6).result() for c in (blocks, "One\ntwo")]
    assert answers[0] == answers[1]


def test_a_system_message_alone_is_answered(endless):
    answer = endless.submit([{"role": "system", "content": "Greet me."}], max_tokens=6).result()
    assert (answer.output_tokens, answer.report["kind"]) == (6, "none")


def test_a_trailing_assistant_turn_is_continued_in_one_pass(endless):
    messages = [user(PARALLEL.text), {"role": "assistant", "content": "1. A"}]
    answer = endless.submit(messages, structure=PARALLEL, max_tokens=6).result()
    assert answer.input_tokens == generate_answer(endless, PARALLEL).input_tokens + len("1. A")
    assert answer.report["mode"] == "sequential"


def test_sub_tasks_with_the_same_wording_keep_their_own_spans(endless):
    twice = build_list_structure(["Name a fruit.", "Name a fruit."])
    parts = generate_answer(endless, twice, steering="sequential").report["subtasks"]
    assert [part["start"] for part in parts] == [leaf.start for leaf in twice.leaves()]


@pytest.mark.parametrize("stop", [None, "歌德写"])
def test_wide_characters_stream_whole_and_a_split_stop_string_never_shows(endless, stop):
    text = "👩‍👩‍👧 e\u0301 歌德。歌德写的"
    *deltas, answer = endless.engine.submit(endless.build_request("Hi", stop=stop), forced=text)
    assert all(isinstance(delta, TextDelta) and "\ufffd" not in delta.text for delta in deltas)
    assert "".join(delta.text for delta in deltas) == answer.text
    assert answer.text == (text.partition(stop)[0] if stop else text)


def test_the_token_limit_shows_with_the_sub_tasks_left_unanswered(endless):
    answer = generate_answer(endless, PARALLEL, max_tokens=10)
    assert (answer.finish_reason, answer.output_tokens) == ("length", 10)
    assert [part["status"] for part in answer.report["subtasks"]] == ["cut", *["unanswered"] * 2]


def test_the_end_of_the_context_window_shows_as_a_limit():
    model = make_model(max_position_embeddings=128)
    model.generation_config.suppress_tokens = [2]
    answer = LocalModel(model=model, tokenizer=make_tokenizer()).submit("x" * 80).result()
    assert (answer.finish_reason, answer.input_tokens + answer.output_tokens) == ("length", 128)


@pytest.mark.slow
@pytest.mark.parametrize("steering", ["auto", "sequential", "paper"])
@pytest.mark.parametrize(("sentences", "count"), [(400, 6), (40, 60)])
def test_ten_times_the_job_costs_about_ten_times_as_much(endless, rows, steering, sentences, count):
    """The bound on time leaves room for attention, which is quadratic in any decoder."""

    def cost(sentences, count):
        tasks = [f"What is {n} times 7?" for n in range(count)]
        structure = build_list_structure(
            tasks, prefix="Some text. " * sentences + "\nAnswer these:\n"
        )
        endless.engine.scheduler.clear_prefix_cache()
        rows.clear()
        tracemalloc.start()
        started = process_time()
        generate_answer(endless, structure, steering=steering, max_tokens=4 * count)
        seconds, (_, peak) = process_time() - started, tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return sum(rows), peak, seconds

    usual, large = cost(40, 6), cost(sentences, count)
    tokens, memory, time = (more / less for more, less in zip(large, usual, strict=True))
    assert tokens < 11 and memory < 11 and time < 25
