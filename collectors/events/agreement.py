"""Checking a run's events against the counters on the upstream's page."""

from .counts import UpstreamCounts
from .tracking.tracker import Tracker

# A page whose counters stand still while this share of the cache is stored is older than the events.
_SKEW = 0.1


class PageAgreement:
    """Whether the events keep up with the page. The subscriber updates ``busy`` and ``quiet``."""

    def __init__(self, tracker: Tracker) -> None:
        self.busy = False  # Batches are waiting to be applied.
        self.quiet = False  # No batch has come for some seconds.
        self.silent = False  # The upstream is serving requests, and the publisher says nothing of them.
        self.in_step = True  # The last page and the events described the same moment.
        self._tracker = tracker
        self._page: UpstreamCounts | None = None
        self._heard_since_page = False
        self._stored_at_page = 0  # The tokens stored when the page's counters last moved.
        self._stores_due = 0  # The tokens which that page showed as computed before their events had come.
        self._unexplained = 0  # The missed tokens that the stores do not account for.

    @property
    def events_lag(self) -> bool:
        """Whether the page shows over a cache-ful of misses that the events do not."""
        return self._unexplained > self._tracker.device.size_in_tokens > 0

    def heard(self) -> None:
        self._heard_since_page, self.silent, self.quiet, self._unexplained = True, False, False, 0

    def skip_stores(self) -> None:
        """The stores so far explain no miss on a later page."""
        self._stored_at_page = self._tracker.totals.stored_tokens

    def start_from_zero(self) -> None:
        self._page, self._stored_at_page = UpstreamCounts(), 0

    def compare(self, now: UpstreamCounts, connected: bool) -> UpstreamCounts:
        """Take the next page, and return how far its counters have moved."""
        device, since = self._tracker.device, now.since(self._page or now)
        stored = max(self._tracker.totals.stored_tokens - self._stored_at_page, 0)
        if since.queries:
            self._unexplained = max(self._unexplained + since.unexplained_misses(stored, device.entry_tokens), 0)
        served_unheard = since.queries > 0 and not self._heard_since_page
        self.silent |= (served_unheard and not connected) or (self.events_lag and (served_unheard or self.quiet))

        page_is_behind = False
        if since.queries or since.generated or self._page is None:
            still_due = self._stores_due * self.busy  # In a backlog, even those of earlier pages may be yet to come.
            self._stores_due = max(still_due + since.misses + since.reloaded + since.generated - stored, 0)
            self.skip_stores()
        else:
            page_is_behind = stored - self._stores_due > _SKEW * device.size_in_tokens
        self.in_step = self._page is None or not (self.busy or page_is_behind)
        self._page, self._heard_since_page = now, False
        return since
