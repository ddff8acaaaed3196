"""The hits that larger caches would have added over a stretch of time, from the events and the pages of that time."""

import copy
from itertools import accumulate
from typing import NamedTuple

from ....forecast.evictions import SCALES
from ....reports.tiers import Tier
from ..counts import UpstreamCounts
from ..tracking.totals import EventTotals
from ..tracking.tracker import Tracker

# One series of the forecast: the tier that is made larger, and by how many times.
Series = tuple[Tier, int]


class Measured(NamedTuple):
    """A window's lookups and real hits, and the hits that each series would have added to them."""

    queries: int
    hits: int
    gains: dict[Series, float]

    @property
    def misses(self) -> int:
        return max(self.queries - self.hits, 0)


class ForecastWindow:
    """A stretch of time that began at a page, and in which no event was lost.

    It is always measured as a whole, from its start, so the pages that are read on the way make no difference.
    """

    def __init__(self, page: UpstreamCounts | None, totals: EventTotals, series: frozenset[Series]) -> None:
        """Without a ``page``, the window begins where the run did."""
        self.start = page or UpstreamCounts()
        self.series = series
        self._totals_at_start = copy.deepcopy(totals) if page else EventTotals()
        self._totals = totals

    def is_intact(self, tracker: Tracker) -> bool:
        return tracker.totals is self._totals

    def is_long(self, tracker: Tracker) -> bool:
        return tracker.is_long_stretch(self._stored_tokens)

    @property
    def _stored_tokens(self) -> int:
        return self._totals.stored_tokens - self._totals_at_start.stored_tokens

    def measure(self, now: UpstreamCounts, tracker: Tracker, series: frozenset[Series]) -> Measured | None:
        """The window up to the page ``now``. Returns ``None`` if the events lag that page by more than a cache-ful."""
        page, new, old = now.since(self.start), self._totals, self._totals_at_start
        block_tokens = tracker.device.entry_tokens
        if page.unexplained_misses(self._stored_tokens, block_tokens) > tracker.device.size_in_tokens:
            return None

        # A block that was reloaded is among the upstream's hits already. The page says how many there were, and the
        # events at which depths. Any that the events cannot place are taken to be the shallowest, as in an LRU tier.
        below = new.below_tokens - old.below_tokens
        # A tier that has yet to announce a removal may be dropping blocks silently, so it places none.
        placed = min(page.reloaded, below) if all(medium.has_removed for medium in tracker.lower.values()) else 0
        more_unfinished = now.unfinished - self.start.unfinished
        preempted = page.recomputed_after_preemption(self._stored_tokens, more_unfinished, block_tokens)
        # After a gap, the host has blocks that were never seen. Their reloads say nothing about those that it evicted.
        host = tracker.host
        reloaded_past_host = max(page.reloaded - below, 0) if host and host.contents.from_empty else 0

        gains: dict[Series, float] = {}
        for scale, returned, returned_below, returned_past_host, host_returns in zip(
            SCALES,
            _by_scale(new.returned_tokens, old.returned_tokens),
            _by_scale(new.returned_below_tokens, old.returned_below_tokens),
            _by_scale(new.returned_past_host_tokens, old.returned_past_host_tokens),
            _by_scale(new.host_returns, old.host_returns),
            strict=True,
        ):
            reloaded = (placed and placed * returned_below / below) + page.reloaded - placed
            gains["device", scale] = max(max(returned - reloaded, returned_past_host) - preempted, 0)
            gains["host", scale] = max(host_returns * host.entry_tokens - reloaded_past_host, 0) if host else 0
        # Events can be a moment ahead of the page, so a gain is capped at the misses.
        misses = max(page.misses, 0)
        return Measured(page.queries, page.hits, {each: min(gains[each], misses) for each in self.series & series})


def _by_scale(new: list[int], old: list[int]) -> list[int]:
    """From two readings of a figure by band, its increase at each scale, which includes the bands of smaller scales."""
    return list(accumulate(after - before for after, before in zip(new, old, strict=True)))
