"""Running a `Program` from a thread or an event loop.

The program and its jobs' callbacks run in the caller's thread, so they need no lock. Workers only
read streams, and post what they read to one queue.
"""

import asyncio
import queue
import threading
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    Awaitable,
    Callable,
    Generator,
    Iterable,
)
from concurrent.futures import Future
from contextlib import aclosing, closing, suppress
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from typing import Any

from ata_integrations.execution.backend import Program
from ata_integrations.protocol.stream import Stream

type Send = Callable[[Any], None]
type CreateProgram = Callable[[Send], Program[Any]]


class Job:
    """A stream of items that a worker reads. Setting `is_cancelled` stops the worker."""

    max_concurrency: int | None = None
    """It waits while this many jobs that also have a limit are running."""
    is_queued = is_finished = is_cancelled = False

    @property
    def is_blocking(self) -> bool:
        """Whether a program that yielded it must wait."""
        return not self.is_finished

    def iter_items(self) -> Iterable[Any]:
        """Open the stream, in a worker thread."""
        raise NotImplementedError

    def aiter_items(self) -> AsyncIterable[Any]:
        """Open the stream, in a task."""
        raise NotImplementedError

    def add_item(self, item: Any) -> None:
        """Process one item."""

    def finish(self, error: BaseException | None) -> None:
        """Process the end of the stream. Raising stops the program and its other jobs."""
        if error:
            raise error


@dataclass(eq=False)
class _Call(Job):
    function: Callable[[], Any]
    afunction: Callable[[], Awaitable[Any]]
    result: Any = None
    error: BaseException | None = None

    def iter_items(self) -> Iterable[Any]:
        return [self.function()]

    async def aiter_items(self) -> AsyncGenerator[Any]:
        yield await self.afunction()

    def add_item(self, item: Any) -> None:
        self.result = item

    def finish(self, error: BaseException | None) -> None:
        self.error = error


@dataclass(eq=False)
class _StreamJob(Job):
    stream: Stream
    on_event: Send

    def iter_items(self) -> Stream:
        return self.stream

    def aiter_items(self) -> Stream:
        return self.stream

    def add_item(self, item: Any) -> None:
        self.on_event(item)


def call_function[T](
    function: Callable[[], T], afunction: Callable[[], Awaitable[T]] | None = None
) -> Program[T]:
    """Return ``function()``, called in the sync caller's thread, as it may not be thread-safe.

    For an async caller, await ``afunction()``, which defaults to ``function`` in a thread.
    """
    call = _Call(function, afunction or partial(asyncio.to_thread, function))
    yield [call]
    if call.error:
        raise call.error
    return call.result


def read_stream(open_stream: Callable[[], Stream], on_event: Send) -> Program[Stream]:
    """Pass each event of one of the engine's streams to ``on_event``, and return the stream."""
    opened: Future[Stream] = Future()
    try:
        yield from call_function(lambda: opened.set_result(open_stream()))
        yield [_StreamJob(opened.result(), on_event)]
    finally:  # After a cancellation, `open_stream` may still be running in its thread.
        opened.add_done_callback(lambda _: opened.result().close())
    return opened.result()


def await_function[T](afunction: Callable[[], Awaitable[T]]) -> Program[T]:
    """Return ``await afunction()``. Only for an async caller."""
    return call_function(afunction, afunction)  # type: ignore[arg-type]


def run_program[T](program: Program[T]) -> T:
    """Return the result of ``program``."""
    with closing(stream_program(lambda _: program)) as results:
        result: Any = next(results, None)
        return result


async def arun_program[T](program: Program[T]) -> T:
    """Run `run_program` without blocking the event loop."""
    async with aclosing(astream_program(lambda _: program)) as results:
        result: Any = await anext(results, None)
        return result


def stream_program(create_program: CreateProgram) -> Generator[Any]:
    """Yield what the program sends, and then its result unless that is ``None``.

    Closing the generator cancels every job. A worker thread stops at its next item.
    """
    messages: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def read_job(job: Job) -> None:
        error = None
        try:
            for item in job.iter_items():
                if job.is_cancelled:
                    break
                driver.post_item(job, item)
        except BaseException as exception:
            if isinstance(exception, KeyboardInterrupt):
                raise
            error = exception
        driver.post_end(job, error)

    def start_job(job: Job) -> None:
        if isinstance(job, _Call):
            driver.post_action(partial(read_job, job))
        else:
            threading.Thread(target=copy_context().run, args=(read_job, job), daemon=True).start()

    with closing(driver := _Driver(create_program, messages.put, start_job)):
        while not driver.has_ended:
            yield from driver.process_message(messages.get())


async def astream_program(create_program: CreateProgram) -> AsyncGenerator[Any]:
    """Run `stream_program` without blocking the event loop. Its workers are tasks."""
    loop, messages, tasks = asyncio.get_running_loop(), asyncio.Queue[Any](), []

    def post_message(message: Any) -> None:
        with suppress(RuntimeError):  # The engine's thread may outlive the event loop.
            loop.call_soon_threadsafe(messages.put_nowait, message)

    async def read_job(job: Job) -> None:
        error = None
        try:
            async for item in job.aiter_items():
                if job.is_cancelled:
                    break
                driver.post_item(job, item)
        except (Exception, asyncio.CancelledError) as exception:
            error = exception
        driver.post_end(job, error)

    def start_job(job: Job) -> None:
        tasks.append(loop.create_task(read_job(job)))

    try:
        with closing(driver := _Driver(create_program, post_message, start_job)):
            while not driver.has_ended:
                for event in driver.process_message(await messages.get()):
                    yield event
    finally:
        for task in tasks:
            task.cancel()


@dataclass(frozen=True)
class _Action:
    run: Callable[[], object]


@dataclass(frozen=True)
class _Outcome:
    """The last message, so that the events before an error are still delivered."""

    result: Any = None
    error: Exception | None = None


class _Driver:
    """The state that the sync and the async loop share."""

    def __init__(
        self, create_program: CreateProgram, post: Send, start_job: Callable[[Job], None]
    ) -> None:
        self.has_ended = False
        self._program, self._post, self._start_job = create_program(post), post, start_job
        self._awaited: list[Job] = []
        self._queued: list[Job] = []
        self._running: list[Job] = []
        self._outcome: _Outcome | None = None
        self.post_action(lambda: None)

    def post_action(self, action: Callable[[], object]) -> None:
        self._post(_Action(action))

    def post_item(self, job: Job, item: Any) -> None:
        self.post_action(lambda: None if job.is_cancelled else job.add_item(item))

    def post_end(self, job: Job, error: BaseException | None) -> None:
        self.post_action(partial(self._finish_job, job, error))

    def process_message(self, message: Any) -> list[Any]:
        """Return the events of ``message`` for the consumer."""
        if isinstance(message, _Outcome):
            self.has_ended = True
            if message.error:
                raise message.error
            return [] if message.result is None else [message.result]
        if not isinstance(message, _Action):
            return [message]
        if not (self._outcome and self._outcome.error):
            try:
                message.run()
                self._advance_program()
            except Exception as error:
                self.close()
                self._outcome = _Outcome(error=error)
                self._post(self._outcome)
        return []

    def close(self) -> None:
        for job in self._running:
            job.is_cancelled = True
        self._queued.clear()
        self._program.close()

    def _finish_job(self, job: Job, error: BaseException | None) -> None:
        self._running.remove(job)
        job.is_finished = True
        job.finish(None if job.is_cancelled else error)

    def _advance_program(self) -> None:
        while not (self._outcome or any(job.is_blocking for job in self._awaited)):
            try:
                self._awaited = next(self._program)
            except StopIteration as stop:
                self._outcome = _Outcome(stop.value)
                self.close()
                break
            for job in self._awaited:
                self._queued += [] if job.is_queued else [job]
                job.is_queued = True
        for job in list(self._queued):
            limited_count = sum(other.max_concurrency is not None for other in self._running)
            if job.max_concurrency is None or limited_count < job.max_concurrency:
                self._queued.remove(job)
                self._running.append(job)
                self._start_job(job)
        # Wait for cancelled workers: a model that is not thread-safe may be called again at once.
        if self._outcome and not self._running:
            self._post(self._outcome)
