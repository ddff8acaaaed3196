"""Timing each request up to its first token. As in other engines, every sequence of a batch counts as a request."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from ...reports.types import Summary, TimingReport
from .counters import Counters


class PromptTimer:
    """Times one request. Only time inside the engine counts, so a caller's pause between two calls does not.

    Each forward pass ends by waiting for the device, so on a GPU these times include its kernels.
    """

    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self._rows = self._width = self._elapsed = 0
        self._in_prefill = False

    def begin(self, rows: int, width: int) -> None:
        self._rows, self._width, self._in_prefill = rows, width, True

    @contextmanager
    def waiting(self) -> Iterator[None]:
        start = time.perf_counter_ns()
        yield
        self._counters.count_total(queued=self._rows, queue_ns=self._spent_since(start))

    @contextmanager
    def prefilling(self) -> Iterator[None]:
        """Around looking a prompt up, and around computing it. After the first token, it counts nothing."""
        start = time.perf_counter_ns()
        yield
        if self._in_prefill:
            self._counters.count_total(prefill_ns=self._spent_since(start))

    def computed(self, tokens: int, columns: int) -> None:
        """The model has computed ``tokens`` tokens, and the request now has ``columns`` columns."""
        if not self._in_prefill:
            return
        self._counters.count_total(prefill_tokens=tokens)
        if columns >= self._width:
            self._counters.count_total(first_tokens=self._rows, first_token_ns=self._rows * self._elapsed)
            self._elapsed, self._in_prefill = 0, False

    def _spent_since(self, start: int) -> int:
        """The nanoseconds of all the request's sequences together."""
        spent = time.perf_counter_ns() - start
        self._elapsed += spent
        return self._rows * spent


def timing_report(counters: Counters) -> TimingReport:
    totals = counters.totals
    return TimingReport(
        prefill_seconds=totals["prefill_ns"] / 1e9,
        prefill_tokens=totals["prefill_tokens"],
        first_token=Summary(count=totals["first_tokens"], sum=totals["first_token_ns"] / 1e9),
        queue=Summary(count=totals["queued"], sum=totals["queue_ns"] / 1e9),
    )
