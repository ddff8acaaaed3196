"""Showing how far a long job has come, on standard error."""

import time
from collections.abc import Callable
from typing import TextIO

from ..common.units import format_size

_QUIET_SECONDS = 2
_TERMINAL_SECONDS, _LOG_SECONDS = 0.2, 10


class ProgressLine:
    """Says nothing of a short job. Then it rewrites one line on a terminal, or adds a line to a log now and then."""

    def __init__(self, stream: TextIO, clock: Callable[[], float] = time.monotonic) -> None:
        self._stream, self._clock, self._terminal = stream, clock, stream.isatty()
        self._due = clock() + _QUIET_SECONDS
        self._width = 0

    def show(self, stage: str, done: int, whole: int | None) -> None:
        """``done`` is in bytes where the whole is not known."""
        if (now := self._clock()) < self._due:
            return
        self._due = now + (_TERMINAL_SECONDS if self._terminal else _LOG_SECONDS)
        line = f"{stage}: {f'{min(100 * done // whole, 100)}%' if whole else format_size(done)}"
        if self._terminal:
            self._width = max(self._width, len(line))
            print(f"\r{line:{self._width}}", end="", file=self._stream, flush=True)
        else:
            print(line, file=self._stream, flush=True)

    def close(self) -> None:
        """Wipe the line, so that the result or the error starts on a clean one."""
        if self._width:
            print(f"\r{'':{self._width}}\r", end="", file=self._stream, flush=True)
