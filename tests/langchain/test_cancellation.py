import signal
import threading

import pytest
from langchain_core.prompts import PromptTemplate

from ata_integrations.langchain import ATALLM, ChatATA
from ata_integrations.protocol.stream import Channel, Stream

CONCURRENCY = 3
CONFIG = {"max_concurrency": CONCURRENCY}
PROMPTS = ["Hello"] * 10
BATCH_CALLS = {
    "batch": lambda llm: llm.batch(PROMPTS, CONFIG),
    "return_exceptions": lambda llm: llm.batch(PROMPTS, CONFIG, return_exceptions=True),
    "as_completed": lambda llm: list(llm.batch_as_completed(PROMPTS, CONFIG)),
    "sequence": lambda llm: (PromptTemplate.from_template("{text}") | llm).batch(PROMPTS, CONFIG),
}


@pytest.mark.parametrize("model_class", [ChatATA, ATALLM])
@pytest.mark.parametrize("call_name", BATCH_CALLS)
def test_keyboard_interrupt_cancels_batch(tiny, settings, monkeypatch, model_class, call_name):
    channels = []
    barrier = threading.Barrier(CONCURRENCY + 1, timeout=10)
    has_returned = threading.Event()

    def submit_unanswered_request(*_, **__):
        channels.append(channel := Channel())
        barrier.wait()
        return Stream(channel)

    def interrupt_main_thread():
        barrier.wait()
        has_returned.wait(0.1)  # Let the batch finish queueing its inputs.
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        if not has_returned.wait(
            5
        ):  # Unblock the batch, so that the test fails instead of hanging.
            barrier.abort()
            for channel in channels:
                channel.cancel()

    monkeypatch.setattr(tiny.engine, "submit", submit_unanswered_request)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt_main_thread).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            BATCH_CALLS[call_name](model_class(**settings))
    finally:
        has_returned.set()
        signal.signal(signal.SIGINT, previous_handler)
    assert not barrier.broken
    assert [channel.cancelled for channel in channels] == [True] * CONCURRENCY
