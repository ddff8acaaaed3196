"""The forecast's counters: the engine's own hits, plus those that its events show a larger cache would have added."""

from typing import NamedTuple, cast

from ...forecast.evictions import SCALES
from ...reports import ForecastReport
from ...reports.types import Scale
from .tracker import Tracker


class UpstreamCounts(NamedTuple):
    """From the engine's page. ``reloaded`` is the hits that did not come from the device."""

    queries: int = 0
    hits: int = 0
    reloaded: int = 0
    preemptions: int = 0


class ForecastCounters:
    """The time between two pages counts only if the events covered all of it; else both counters stand still."""

    def __init__(self) -> None:
        self._queries = 0
        self._hits = dict.fromkeys(SCALES, 0.0)
        self._last: UpstreamCounts | None = None
        self._epoch: int | None = 0
        self._preempted = 0
        self._none_waited = False

    def in_step(self, tracker: Tracker) -> bool:
        return self._last is not None and self._epoch == tracker.epoch

    def engine_restarted(self) -> None:
        self._last, self._preempted = UpstreamCounts(), 0

    def advance(self, tracker: Tracker, now: UpstreamCounts, waiting: int | None, following: bool) -> None:
        last, self._last = self._last, now
        # If the engine had looked nothing up at the last page, even a replay of its whole life lies since then.
        covered = self._epoch == tracker.epoch or (last is not None and not last.queries and tracker.from_origin)
        since = UpstreamCounts(*(max(new - old, 0) for new, old in zip(now, last or UpstreamCounts(), strict=True)))
        self._epoch = tracker.epoch if following or tracker.next is None else None

        self._preempted += since.preemptions
        missed, returned, resumed = tracker.evicted.settle(self._preempted)
        # With nobody waiting at two pages in a row, every preempted request has been resumed and seen.
        self._preempted = (
            0 if not waiting and self._none_waited and not since.preemptions else self._preempted - resumed
        )
        self._none_waited = not waiting
        # A connector that publishes no events still reloads blocks, and those look recomputed.
        unseen_reloads, tracker.reloaded_tokens = max(since.reloaded - tracker.reloaded_tokens, 0), 0
        if covered and following:
            truly_missed = max(1 - unseen_reloads / returned, 0) if returned else 0
            self._queries += since.queries
            for scale, tokens in missed.items():
                self._hits[scale] += since.hits + tokens * truly_missed

    def report(self, scales: list[int]) -> ForecastReport:
        # Events can be a moment ahead of the page.
        hits = {cast(Scale, str(scale)): min(round(self._hits[scale]), self._queries) for scale in scales}
        return ForecastReport(query_tokens=self._queries, hit_tokens=hits)
