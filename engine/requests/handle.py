"""Following one request from outside: what it reused, and cancelling it while it runs or waits."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ..errors import RequestCancelledError


class RequestHandle:
    """A handle on one call of ``generate``. Any thread may use it.

    ``reused_tokens`` is how many prompt tokens came from the cache. It is ``None`` until the prompt has been looked up,
    and stays so on an engine that reuses no prefixes.
    """

    def __init__(self) -> None:
        self.reused_tokens: int | None = None
        self._cancelled = False
        self._queue: threading.Condition | None = None

    def cancel(self) -> None:
        """Make the call leave the queue, or stop before its next forward pass, with a ``RequestCancelledError``."""
        self._cancelled = True
        if queue := self._queue:
            with queue:
                queue.notify_all()


_current: ContextVar[RequestHandle | None] = ContextVar("kvgauge_handle", default=None)


@contextmanager
def followed_by(handle: RequestHandle | None) -> Iterator[None]:
    """Give the request that this thread runs inside the block to ``handle``."""
    token = _current.set(handle)
    try:
        yield
    finally:
        _current.reset(token)


def count_reused(tokens: int) -> None:
    if handle := _current.get():
        handle.reused_tokens = (handle.reused_tokens or 0) + tokens


def check_not_cancelled() -> None:
    if (handle := _current.get()) and handle._cancelled:
        raise RequestCancelledError("the request was cancelled")


def wake_when_cancelled(queue: threading.Condition) -> None:
    if handle := _current.get():
        handle._queue = queue
