import asyncio
import threading

import pytest

from ata_integrations.execution.backend import gather_programs
from ata_integrations.execution.driver import (
    arun_program,
    call_function,
    read_stream,
    run_program,
    stream_program,
)
from ata_integrations.protocol.stream import Channel, Stream


def test_sync_calls_run_in_the_calling_thread():
    calls = [call_function(threading.get_ident) for _ in range(2)]
    assert run_program(gather_programs(calls)) == [threading.get_ident()] * 2


async def test_async_calls_run_concurrently():
    barrier = asyncio.Barrier(2)
    calls = [call_function(pytest.fail, barrier.wait) for _ in range(2)]
    assert sorted(await asyncio.wait_for(arun_program(gather_programs(calls)), 5)) == [0, 1]


async def test_error_of_a_call_is_raised_in_the_program():
    def catch_error():
        try:
            yield from call_function(lambda: 1 / 0)
        except ZeroDivisionError:
            return "caught"

    assert run_program(catch_error()) == await arun_program(catch_error()) == "caught"


def test_events_are_delivered_before_an_error():
    def fail_after_event(send):
        send("first")
        yield from call_function(lambda: {}["key"])

    events = stream_program(fail_after_event)
    assert next(events) == "first"
    with pytest.raises(KeyError):
        next(events)


async def test_stream_that_opens_after_cancellation_is_closed():
    stream, barrier = Stream(channel := Channel()), threading.Barrier(2)

    def open_stream():
        barrier.wait(5)
        barrier.wait(5)
        return stream

    task = asyncio.create_task(arun_program(read_stream(open_stream, print)))
    await asyncio.to_thread(barrier.wait, 5)
    task.cancel()
    await asyncio.wait([task])
    barrier.wait(5)
    await asyncio.to_thread(channel.events.get, timeout=5)
    assert channel.cancelled
