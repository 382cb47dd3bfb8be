"""The event queue between the scheduler thread and a sync or async consumer."""

import asyncio
import queue
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from ata_integrations.errors import GenerationError
from ata_integrations.protocol.outputs import Answer, Event


class Channel:
    """The producer end of a stream. It never blocks, so a slow consumer cannot stall the engine."""

    def __init__(self) -> None:
        self.events: queue.SimpleQueue[Event | Exception | None] = queue.SimpleQueue()
        self.cancelled = False
        self.wake: Callable[[], object] | None = None

    def send(self, event: Event | Exception | None) -> None:
        """Enqueue an event, an exception to raise, or `None` to end the stream early."""
        self.events.put(event)
        if self.wake:
            with suppress(RuntimeError):  # The consumer's event loop has closed.
                self.wake()

    def cancel(self) -> None:
        """Stop generation at its next step, and unblock a waiting consumer."""
        self.cancelled = True
        self.send(None)


class Stream:
    """The events of a running request, for `for` or `async for`; the last is the `Answer`.

    Closing it, exiting its `with` block or dropping it stops generation within one step.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._has_ended = False
        self._answer: Answer | None = None
        weakref.finalize(self, channel.cancel)

    def close(self) -> None:
        """Stop generation."""
        self._has_ended = True
        self._channel.cancel()

    def cancel(self) -> None:
        """Stop generation, but keep the queued events readable."""
        self._channel.cancel()

    def result(self) -> Answer:
        """Wait for the complete answer. This may also be called after iterating."""
        with self:
            for _ in self:
                pass
        return self._get_answer()

    async def aresult(self) -> Answer:
        """Wait for the complete answer without blocking the event loop."""
        with self:
            async for _ in self:
                pass
        return self._get_answer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        if self._has_ended or (event := self._take_event()) is None:
            raise StopIteration
        return event

    async def __anext__(self) -> Event:
        loop, has_event = asyncio.get_running_loop(), asyncio.Event()
        self._channel.wake = lambda: loop.call_soon_threadsafe(has_event.set)
        while not self._has_ended and self._channel.events.empty():
            await has_event.wait()
            has_event.clear()
        if self._has_ended or (event := self._take_event()) is None:
            raise StopAsyncIteration
        return event

    def _take_event(self) -> Event | None:
        event = self._channel.events.get()
        if event is None or isinstance(event, Answer | Exception):
            self._has_ended = True
        if isinstance(event, Exception):
            raise event
        if isinstance(event, Answer):
            self._answer = event
        return event

    def _get_answer(self) -> Answer:
        if self._answer is None:
            raise GenerationError("The stream was closed before its answer was complete.")
        return self._answer
