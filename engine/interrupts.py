"""Keeping Ctrl-C out of the bookkeeping, where it would leave a page half moved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@dataclass
class _Gate:
    """A signal handler that holds one interrupt back. A second one goes through, so the user can always stop."""

    open: bool = False
    pending: bool = False

    def __call__(self, *_: object) -> None:
        if self.open or self.pending:
            self.open = self.pending = False
            raise KeyboardInterrupt
        self.pending = True


_gate = _Gate()


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Raise a ``KeyboardInterrupt`` only when the block has ended. A handler of the user's own is left alone."""
    held = [each for each in _SIGNALS if _in_main_thread() and signal.getsignal(each) is signal.default_int_handler]
    try:
        for number in held:
            signal.signal(number, _gate)
        yield
    finally:
        for number in held:
            if signal.getsignal(number) is _gate:
                signal.signal(number, signal.default_int_handler)
        if held and _gate.pending:
            _gate()


@contextmanager
def interruptible() -> Iterator[None]:
    """Inside ``uninterrupted``, allow interrupts during a long computation or wait that is safe to abandon."""
    if not _in_main_thread():
        yield
        return
    try:
        _gate.open = True
        if _gate.pending:
            _gate()
        yield
    finally:
        _gate.open = False
