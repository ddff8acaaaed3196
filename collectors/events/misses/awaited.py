"""Telling how many of the misses on a page are still waiting for their stores."""

import math
import time

from ..counts import UpstreamCounts
from ..run import PublisherRun

# A page's stores have all come once a batch from this many seconds after it has, which allows for two clocks.
_CLOCK_MARGIN = 10.0
# If neither the page nor the events move, misses of up to this share of a cache-ful need no stores to explain them.
_MOST_UNEXPLAINED = 0.25


class AwaitedStores:
    """The stores that a page shows as computed, and that its events do not show yet.

    In a backlog they are on their way. Others never come, as when a request is aborted, and are written off in time.
    """

    def __init__(self) -> None:
        self._written_off = 0.0
        self._last: tuple[int, int] | None = None  # The lookups and the stores at the last page.
        # An earlier page's expected stores, and the time of a batch that would show that no more of them will come.
        self._expected, self._due = 0.0, -math.inf

    def at_page(self, page: UpstreamCounts, more_unfinished: int, stored: int, run: PublisherRun) -> int:
        """The awaited tokens, given how far the ``page`` and the ``stored`` tokens have moved in this window."""
        device, agreement = run.tracker.device, run.agreement
        expected = page.expected_stores(more_unfinished, device.entry_tokens)
        if run.last_batch_time > self._due:
            self._written_off = max(self._written_off, self._expected - stored)
            self._expected, self._due = expected, max(time.time(), run.last_batch_time) + _CLOCK_MARGIN
        self._written_off = min(self._written_off, max(expected - stored, 0))
        awaited = expected - stored - self._written_off

        last, self._last = self._last, (page.queries, stored)
        if agreement.busy:
            return round(max(awaited, 0))
        is_little = not page.unfinished and awaited <= _MOST_UNEXPLAINED * device.size_in_tokens
        if last == self._last and (is_little or agreement.quiet):
            self._written_off += max(awaited, 0)
            return 0
        # The estimate of each request's unstored end is off by chance, and by a token or two.
        if not page.unfinished and awaited <= device.entry_tokens * math.sqrt(page.finished) + 2 * page.finished:
            return 0
        return round(max(awaited + page.unfinished * device.entry_tokens, 0))
