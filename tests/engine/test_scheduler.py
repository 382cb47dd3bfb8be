"""Concurrent requests, a full KV cache, failure isolation and process exit."""

import asyncio
import gc
import random
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ata_integrations import LocalModel, Structure
from ata_integrations.engine.kv_tensors import locate_slots
from ata_integrations.engine.scheduler import SchedulerConfig
from ata_integrations.errors import BusyError, GenerationError, PromptTooLongError
from ata_integrations.protocol.outputs import TextDelta
from ata_integrations.steering.sequential import SequentialSteerer
from ata_integrations.steering.steerer import Steerer
from tests.prompts import BRANCH, CHAIN, PARALLEL, generate_answer
from tests.tiny import make_model, make_profile, make_tokenizer

PLAIN = Structure(text="la la la, la la la, la la")
CASES = [
    (structure, {"steering": mode, "max_tokens": 8} | sampling)
    for structure in (PARALLEL, CHAIN, BRANCH, PLAIN)
    for mode in ("auto", "sequential", "paper", "off")
    for sampling in ({}, {"temperature": 0.8, "seed": 3})
]


def create_model(slots=None):
    model = make_model()
    model.generation_config.suppress_tokens = [2]  # It never ends by itself.
    llm = LocalModel(model=model, tokenizer=make_tokenizer())
    llm.engine.profile = make_profile(llm.engine)
    llm.engine.scheduler.config = SchedulerConfig(
        512, 128, 16
    )  # Plain float32 weights would draft nothing.
    if slots:
        llm.engine.loaded_model.runner.kv_cache.max_bytes = slots * 512
    return llm


def submit_case(llm, case):
    structure, options = CASES[case]
    return llm.submit(structure.text, structure=structure, **options)


def wait_until_idle(llm):
    deadline = time.monotonic() + 30
    while llm.engine.pending:
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.fixture(scope="module")
def expected_answers():
    """Each case alone, with no cache and no drafts."""
    llm = create_model()
    llm.engine.scheduler.config = SchedulerConfig(512, 512, 1)
    answers = []
    for case in range(len(CASES)):
        answers.append(submit_case(llm, case).result())
        wait_until_idle(llm)
        llm.engine.loaded_model.runner.kv_cache.clear_prefixes()
    return answers


def run_concurrent_load(llm, expected_answers, rng):
    requests = [(rng.randrange(len(CASES)), rng.random() < 1 / 3) for _ in range(200)]

    def run_in_thread(case, cancel):
        with submit_case(llm, case) as stream:
            if cancel:
                time.sleep(case / 2000)
            else:
                assert stream.result() == expected_answers[case]

    async def run_in_task(case, cancel):
        task = asyncio.create_task(submit_case(llm, case).aresult())
        await asyncio.sleep(case / 2000)
        if cancel:
            task.cancel()
        else:
            assert await task == expected_answers[case]

    async def run_all_tasks():
        await asyncio.gather(*(run_in_task(*request) for request in requests[100:]))

    with ThreadPoolExecutor(32) as pool:
        futures = [pool.submit(lambda: asyncio.run(run_all_tasks()))]
        for future in futures + [
            pool.submit(run_in_thread, *request) for request in requests[:100]
        ]:
            future.result(timeout=120)
    wait_until_idle(llm)
    assert not llm.engine.loaded_model.runner.kv_cache.used_slot_count


def test_concurrent_requests_with_cancellations_match_unbatched_answers(expected_answers):
    run_concurrent_load(create_model(), expected_answers, random.Random(0))


@pytest.mark.slow
def test_memory_is_constant_over_ten_rounds(expected_answers):
    llm, rng, sizes = create_model(), random.Random(1), []
    for _ in range(10):
        run_concurrent_load(llm, expected_answers, rng)
        gc.collect()
        sizes.append(psutil.Process().memory_info().rss)
    assert sizes[-1] - sizes[2] < 20 * 2**20


@settings(max_examples=6)
@given(
    st.lists(st.integers(0, len(CASES) - 1), min_size=2, max_size=12),
    st.integers(20, 200),
    st.integers(1, 32),
)
def test_scheduler_config_does_not_change_answers(
    expected_answers, cases, chunk, memory_bound_token_count
):
    llm = create_model(slots=1100)
    llm.engine.scheduler.config = SchedulerConfig(chunk, chunk // 2, memory_bound_token_count)
    streams = [submit_case(llm, case) for case in cases]
    assert [stream.result() for stream in streams] == [expected_answers[case] for case in cases]


def test_interleaved_streams_concatenate_to_their_answers(tiny):
    modes = ["sequential", "concurrent"]
    streams = [
        tiny.submit(PARALLEL.text, structure=PARALLEL, steering=m, max_tokens=24) for m in modes
    ]
    texts = ["", ""]
    while any(events := [next(stream, None) for stream in streams]):
        texts = [
            t + (e.text if isinstance(e, TextDelta) else "")
            for t, e in zip(texts, events, strict=True)
        ]
    assert texts == [generate_answer(tiny, PARALLEL, steering=mode).text for mode in modes]


def record_token_counts(llm):
    token_counts = []
    embeddings = llm.engine.loaded_model.runner.model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, inputs: token_counts.append(inputs[0].shape[1]))
    return token_counts


def test_prefix_cache_reuses_only_unsteered_kv():
    llm = create_model()
    llm.engine.scheduler.config = SchedulerConfig(
        512, 512, 1
    )  # Drafts would add rows of their own.
    token_counts = record_token_counts(llm)
    length = generate_answer(llm, PARALLEL, steering="sequential", max_tokens=1).input_tokens
    assert generate_answer(llm, PARALLEL, steering="off", max_tokens=1).input_tokens == length
    generate_answer(llm, PARALLEL, steering="off", max_tokens=1)
    assert token_counts == [length, length - len("<user\n") - PARALLEL.leaves()[0].start, 1]


def test_draft_tokens_reduce_steps_without_changing_output():
    llm = create_model()
    request = llm.build_request("one two three four five", steering="off")
    token_counts = record_token_counts(llm)
    answer = llm.engine.submit(request, forced="one two three for five").result()
    assert answer.text == "one two three for five"
    assert len(token_counts) < answer.output_tokens - 8


def test_long_prompt_is_prefilled_in_chunks_during_decoding():
    llm = create_model()
    with llm.submit("Hi", steering="off") as running:
        next(running)
        token_counts = record_token_counts(llm)
        llm.submit("x" * 2000, steering="off", max_tokens=1).result()
    assert max(token_counts) <= llm.engine.scheduler.config.max_mixed_prefill_tokens + 8


@pytest.mark.parametrize("exit_method", ["close", "drop"])
def test_abandoned_stream_stops_within_one_step(exit_method):
    llm = create_model()
    token_counts = record_token_counts(llm)
    stream = llm.submit("Hi", steering="off")
    next(stream)
    stream = stream.close() if exit_method == "close" else None
    steps = len(token_counts)
    wait_until_idle(llm)
    assert len(token_counts) <= steps + 1


def test_full_queue_rejects_or_blocks():
    llm = create_model()
    llm.engine.capacity = 1
    with ThreadPoolExecutor(1) as pool:
        with llm.submit("Hi", steering="off"):
            with pytest.raises(BusyError, match="queue is full"):
                llm.engine.submit(llm.build_request("Hi"), wait=False)
            waiting = pool.submit(lambda: llm.submit("Hi", max_tokens=2).result())
            time.sleep(0.05)
            assert not waiting.done()
        assert waiting.result(timeout=30).output_tokens == 2


def test_request_larger_than_kv_cache_is_rejected():
    llm = create_model(slots=1100)
    with pytest.raises(PromptTooLongError, match=r"needs 12.. KV cache slots.*holds 1099"):
        llm.submit("x" * 1200, steering="off")
    stream = llm.submit("x" * 1050, steering="off")
    with pytest.raises(PromptTooLongError, match="needs 1100 KV cache slots"):
        stream.result()
    assert llm.submit("Hi", max_tokens=2).result().output_tokens == 2


class Panic(BaseException):
    """How a error_class in a Rust library reaches Python."""


@pytest.mark.parametrize("error_class", [torch.OutOfMemoryError, Panic])
@pytest.mark.parametrize("method", ["observe_attention", "append_text", "get_span_biases"])
def test_steerer_error_fails_only_its_request(expected_answers, method, error_class):
    def raise_error(*_):
        raise error_class("out of memory")

    members = {
        "first_steered_position": 0,
        "get_observed_heads": lambda _: ((1, 0),),
        method: raise_error,
    }
    llm = create_model()
    others = [submit_case(llm, case) for case in range(8)]
    broken = llm.engine.submit(
        llm.build_request("Hi"), steerer=lambda _: type("Broken", (Steerer,), members)()
    )
    with pytest.raises(GenerationError, match="out of memory"):
        broken.result()
    assert [mate.result() for mate in others] == expected_answers[:8]


def test_grammar_error_fails_only_its_request(expected_answers, monkeypatch):
    def raise_error(*_):
        raise RuntimeError("broken grammar")

    monkeypatch.setattr("ata_integrations.formats.grammar.Grammar.get_allowed_mask", raise_error)
    llm = create_model()
    others = [submit_case(llm, case) for case in range(8)]
    with pytest.raises(GenerationError, match="broken grammar"):
        llm.submit("Hi", response_schema={"type": "integer"}).result()
    assert [mate.result() for mate in others] == expected_answers[:8]


def test_failed_cache_growth_fails_request_and_frees_slots(expected_answers, monkeypatch):
    def raise_error(*_):
        raise torch.OutOfMemoryError("out of memory")

    llm = create_model()
    kv_cache = llm.engine.loaded_model.runner.kv_cache
    monkeypatch.setattr(kv_cache.tensors, "_allocate_keys", raise_error)
    with pytest.raises(GenerationError, match="out of memory"):
        llm.submit("x" * 2000).result()
    assert not kv_cache.used_slot_count
    assert submit_case(llm, 0).result() == expected_answers[0]


def test_stale_slots_do_not_affect_answers(expected_answers):
    llm = create_model()
    kv_cache = llm.engine.loaded_model.runner.kv_cache
    llm.submit("Answer these:\nThe password is 4711.", max_tokens=8).result()
    wait_until_idle(llm)
    [cached_slots] = kv_cache._prefixes.values()
    shared_slots = cached_slots[: len("<user\nAnswer these:\n")].tolist()
    other_slots = sorted(set(range(kv_cache.tensors.capacity)) - set(shared_slots))
    poison = torch.full((2, len(other_slots), 16), torch.nan)
    indices = locate_slots(other_slots, poison.device)
    with torch.inference_mode():
        for layer_index in range(2):
            kv_cache.tensors.write_slots(layer_index, indices, poison, poison)
    streams = [submit_case(llm, case) for case in range(len(CASES))]
    assert [stream.result() for stream in streams] == expected_answers


def test_result_is_available_after_iteration_but_not_after_close(tiny):
    stream = tiny.submit("Hi", max_tokens=4)
    assert list(stream)[-1] == stream.result()
    with create_model().submit("Hi") as stream:
        next(stream)
    with pytest.raises(GenerationError, match="closed before"):
        stream.result()


def test_model_instances_share_weights_until_last_is_deleted(tiny_model_directory):
    first, second = (LocalModel(model=tiny_model_directory, dtype="float16") for _ in range(2))
    assert first.engine is second.engine
    first.submit("Hi", max_tokens=2).result()
    weights = weakref.ref(first.engine.loaded_model.runner.model)
    del first, second
    for thread in [thread for thread in threading.enumerate() if thread.name == "ata"]:
        thread.join(timeout=10)
        assert not thread.is_alive()
    gc.collect()
    assert weights() is None


@pytest.mark.slow
@pytest.mark.parametrize("interrupt", [False, True])
def test_exit_and_sigint_during_stream_terminate_cleanly(interrupt):
    script = (
        "from tests.engine.test_scheduler import create_model\n"
        "stream = create_model().submit('Hi', steering='off')\n"
        "next(stream); print('running', flush=True)\n"
    ) + "stream.result()" * interrupt
    child = subprocess.Popen(
        [sys.executable, "-c", script],
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert child.stdout.readline() == b"running\n"
    if interrupt:
        child.send_signal(signal.SIGINT)
    assert child.wait(timeout=30) == (-signal.SIGINT if interrupt else 0)


def test_draft_tokens_do_not_change_tracked_attention(monkeypatch):
    masses, switch_subtask = [], SequentialSteerer._switch_by_attention

    def record_mass(steerer):
        masses[-1].append(steerer._attention_mass.copy())
        switch_subtask(steerer)

    monkeypatch.setattr(SequentialSteerer, "_switch_by_attention", record_mass)
    steps = []
    for memory_bound_token_count in (1, 16):
        llm = create_model()
        llm.engine.scheduler.config = SchedulerConfig(512, 512, memory_bound_token_count)
        token_counts = record_token_counts(llm)
        masses.append([])
        request = llm.build_request(CHAIN.text, structure=CHAIN, steering="sequential")
        llm.engine.submit(request, forced="So it is. " * 2 + "So it was. So on.").result()
        steps.append(len(token_counts))
    assert steps[1] < steps[0] - 8
    assert masses[0][0].any()
    torch.testing.assert_close(masses[1], masses[0], atol=1e-5, rtol=0)


def test_nan_in_one_request_does_not_reach_others():
    model, tokenizer = make_model(), make_tokenizer()
    model.generation_config.suppress_tokens = [2, bad_token_id := tokenizer.encode("~")[0]]
    model.model.embed_tokens.weight.data[bad_token_id] = torch.inf
    llm = LocalModel(model=model, tokenizer=tokenizer, max_tokens=8)
    expected = llm.submit("Hi").result()
    with llm.engine.scheduler._condition:  # Both arrive before the first step.
        healthy, broken = llm.submit("Hi"), llm.submit("~")
    with pytest.raises(GenerationError, match="overflowed"):
        broken.result()
    assert healthy.result() == expected


def test_nan_in_failed_request_does_not_enter_prefix_cache():
    model, tokenizer = make_model(), make_tokenizer()
    model.generation_config.suppress_tokens = [2, bad_token_id := tokenizer.encode("~")[0]]
    model.model.embed_tokens.weight.data[bad_token_id] = torch.inf
    llm = LocalModel(model=model, tokenizer=tokenizer, max_tokens=8)
    with pytest.raises(GenerationError, match="overflowed"):
        llm.submit("A common prefix ~").result()
    assert llm.submit("A common prefix").result().output_tokens == 8


def test_simultaneous_requests_compute_long_common_prefix_once():
    llm = create_model()
    token_counts = record_token_counts(llm)
    with llm.engine.scheduler._condition:
        streams = [llm.submit("x" * 2000 + end, steering="off", max_tokens=1) for end in "abcd"]
    assert [stream.result().output_tokens for stream in streams] == [1] * 4
    assert 2000 < sum(token_counts) < 2700
