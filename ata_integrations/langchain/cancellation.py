"""Cancellation of a batch's requests when its caller is interrupted.

On Ctrl-C, LangChain's `batch` joins its worker threads, which wait for their replies. The batch
therefore runs in another thread, so that the caller can cancel the requests first.
"""

import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from threading import Lock

from ata_integrations.errors import GenerationError
from ata_integrations.protocol.stream import Stream

_current_scope: ContextVar[CancelScope | None] = ContextVar("ata_cancel_scope", default=None)


class CancelScope:
    """The streams of one batch. LangChain's worker threads inherit it as a context variable."""

    def __init__(self) -> None:
        self._streams: weakref.WeakSet[Stream] = weakref.WeakSet()
        self._is_cancelled = False
        self._lock = Lock()
        self._context = copy_context()
        self._context.run(_current_scope.set, self)

    def run_function[Result](self, function: Callable[[], Result]) -> Result:
        """Call `function` in this scope. If the wait for it is interrupted, cancel the streams."""
        with ThreadPoolExecutor(1) as executor:
            try:
                return executor.submit(self._context.run, function).result()
            except BaseException:
                self._cancel_streams()
                raise

    def iter_items[Item](self, items: Iterator[Item]) -> Iterator[Item]:
        """Advance `items`, which never yields `None`, in this scope. Cancel the streams on exit."""
        try:
            while (item := self.run_function(lambda: next(items, None))) is not None:
                yield item
        finally:
            self._cancel_streams()

    def open_stream(self, submit: Callable[[], Stream]) -> Stream:
        """Return `submit()` as a member of this scope, or raise if the scope is cancelled."""
        if self._is_cancelled:
            raise GenerationError("The batch was cancelled before this request started.")
        stream = submit()
        with self._lock:
            self._streams.add(stream)
            if self._is_cancelled:
                stream.cancel()
        return stream

    def _cancel_streams(self) -> None:
        with self._lock:
            self._is_cancelled = True
            for stream in self._streams:
                stream.cancel()


def open_scoped_stream(submit: Callable[[], Stream]) -> Stream:
    """Return `submit()`, as a member of the current `CancelScope` if there is one."""
    scope = _current_scope.get()
    return scope.open_stream(submit) if scope else submit()
