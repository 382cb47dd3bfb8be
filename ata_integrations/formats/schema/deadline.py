"""A cooperative CPU-time limit for work whose cost a user's schema controls."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_deadline: ContextVar[float] = ContextVar("deadline", default=math.inf)


@contextmanager
def limit_cpu_time(seconds: float) -> Iterator[None]:
    """Make `check_deadline` raise once this thread has used `seconds` of CPU time.

    Thread time does not depend on how busy the machine or the other threads are.
    """
    token = _deadline.set(time.thread_time() + seconds)
    try:
        yield
    finally:
        _deadline.reset(token)


def check_deadline() -> None:
    """Raise `TimeoutError` if the enclosing `limit_cpu_time` has expired."""
    if time.thread_time() > _deadline.get():
        raise TimeoutError("the CPU time limit was exceeded")


def get_remaining_seconds() -> float | None:
    """Return the positive time left in the enclosing `limit_cpu_time`, or `None` outside one."""
    remaining = _deadline.get() - time.thread_time()
    return None if math.isinf(remaining) else max(remaining, 1e-6)
