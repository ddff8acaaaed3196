"""Calling a remote store without depending on it: deadlines, and leaving a store alone while it fails."""

import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from ....common.log_throttle import RecurringWarnings
from ...errors import StorageError

logger = logging.getLogger(__name__)

FIRST_PAUSE, LONGEST_PAUSE = 1.0, 30.0  # In seconds.
_Result = TypeVar("_Result")


class Store(Protocol):
    """Values by name. Any thread may call it, and a call may hang or raise anything."""

    name: str  # For the log, and so without credentials.

    def find(self, names: Sequence[str]) -> list[bool]: ...

    def get(self, sizes: Mapping[str, int]) -> Sequence[bytes | bytearray | None]:
        """The values of these names. Each should have the size beside it."""

    def put(self, name: str, value: bytes) -> None:
        """Store a value, in place of any other of that name."""

    def explain(self, error: Exception) -> str:
        """One of its errors, without credentials."""

    def close(self) -> None: ...


@dataclass
class Patience:
    """How many seconds a caller will still spend waiting for the store."""

    seconds: float


class Call(threading.Thread, Generic[_Result]):
    """One call of the store. A socket's timeout does not end a trickle of bytes, but a thread can be left behind."""

    result: _Result

    def __init__(self, function: Callable[..., _Result], *arguments: Any) -> None:
        super().__init__(name="kvgauge-remote", daemon=True)
        self._work: Callable[[], _Result] = lambda: function(*arguments)
        self.error: Exception | None = None

    def run(self) -> None:
        try:
            self.result = self._work()
        except Exception as error:
            self.error = error

    def wait(self, seconds: float) -> bool:
        """Returns whether it has ended. One that could not start has ended too."""
        if self.is_alive():
            self.join(max(0.0, seconds))
        return not self.is_alive()


class Link:
    """One direction of traffic. A store that is full takes no writes, but can still be read.

    After a failure it is not ``usable`` until the store has answered a probe, so that only one request pays for an
    outage. The pause before that probe doubles until a real call has succeeded.
    """

    def __init__(self, store: Store, action: str, consequence: str, closed: threading.Event) -> None:
        self._store, self._action, self._consequence, self._closed = store, action, consequence, closed
        self._warnings, self._pause = RecurringWarnings(logger), FIRST_PAUSE
        self._recovering = threading.Lock()

    @property
    def usable(self) -> bool:
        return not (self._recovering.locked() or self._closed.is_set())

    def start(self, function: Callable[..., _Result], *arguments: Any) -> Call[_Result]:
        call = Call(function, *arguments)
        try:
            call.start()
        except RuntimeError as error:  # The process can have no more threads, or is ending.
            call.error = error
        return call

    def wait(self, call: Call[_Result], patience: Patience) -> _Result:
        began = time.monotonic()
        ended = call.wait(patience.seconds)
        patience.seconds -= time.monotonic() - began
        if not ended:
            raise self._failed("it took longer than remote_timeout")
        if call.error:
            raise self._failed(self._store.explain(call.error))
        return call.result

    def succeeded(self) -> None:
        self._pause = FIRST_PAUSE
        if self._warnings.end():
            logger.warning("the engine can %s %s again", self._action, self._store.name)

    def _failed(self, cause: str) -> StorageError:
        error = StorageError(f"cannot {self._action} {self._store.name}: {cause}")
        self._warnings.warn(None, "%s. Until that works again, %s", error, self._consequence)
        if self._recovering.acquire(blocking=False) and self.start(self._recover).error:
            self._recovering.release()
        return error

    def _recover(self) -> None:
        while not self._closed.wait(self._pause):
            self._pause = min(2 * self._pause, LONGEST_PAUSE)
            probe = Call(self._store.find, ["probe"])
            probe.run()
            if not probe.error:
                break
        self._recovering.release()
