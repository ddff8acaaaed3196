"""The forecast's counters: an upstream's own hits, plus those that a larger cache would have added."""

from typing import NamedTuple, cast

from ...forecast.evictions import SCALES
from ...reports import ForecastReport
from ...reports.types import Scale
from .tracker import Tracker


class UpstreamCounts(NamedTuple):
    """Counters from the upstream's page. ``reloaded`` is the hit tokens that did not come from the device."""

    queries: int = 0
    hits: int = 0
    reloaded: int = 0
    preemptions: int = 0


class ForecastCounters:
    """The tokens looked up, and the tokens that each larger cache would have hit.

    They advance from one page to the next, but only if the events covered all of the time between the two.
    """

    def __init__(self) -> None:
        self._queries = 0
        self._hits = dict.fromkeys(SCALES, 0.0)
        self._last: UpstreamCounts | None = None
        self._epoch: int | None = 0
        self._unresumed = 0  # Preempted requests whose recomputation has not shown in the events yet.
        self._queue_was_empty = False

    def in_step(self, tracker: Tracker) -> bool:
        """Whether there is a page to count from, with no events lost since."""
        return self._last is not None and self._epoch == tracker.run.epoch

    def upstream_restarted(self) -> None:
        self._last, self._unresumed = UpstreamCounts(), 0

    def advance(self, tracker: Tracker, now: UpstreamCounts, waiting: int | None, following: bool) -> None:
        """Count the time since the last page. ``following`` says that the device tier is fully known."""
        run, last, self._last = tracker.run, self._last, now
        # If the upstream had looked nothing up at the last page, a replay of its whole run also lies after that page.
        replayed_since = last is not None and not last.queries and run.followed_from_start
        covered = self._epoch == run.epoch or replayed_since
        since = UpstreamCounts(*(max(new - old, 0) for new, old in zip(now, last or UpstreamCounts(), strict=True)))
        self._epoch = run.epoch if following or run.next_sequence is None else None

        self._unresumed += since.preemptions
        missed, returned, resumed = tracker.evicted.settle(self._unresumed)
        # With nobody waiting at two pages in a row, every preempted request has been resumed and seen.
        all_resumed = not waiting and self._queue_was_empty and not since.preemptions
        self._unresumed = 0 if all_resumed else self._unresumed - resumed
        self._queue_was_empty = not waiting

        # A connector that publishes no events still reloads blocks, and in the events those look recomputed.
        unseen_reloads = max(since.reloaded - tracker.reloaded_tokens, 0)
        tracker.reloaded_tokens = 0
        if covered and following:
            recomputed_share = max(1 - unseen_reloads / returned, 0) if returned else 0
            self._queries += since.queries
            for scale, tokens in missed.items():
                self._hits[scale] += since.hits + tokens * recomputed_share

    def report(self, scales: list[int]) -> ForecastReport:
        # Events can be a moment ahead of the page, so the hits are capped at the lookups.
        hits = {cast(Scale, str(scale)): min(round(self._hits[scale]), self._queries) for scale in scales}
        return ForecastReport(query_tokens=self._queries, hit_tokens=hits)
