"""One run of one publisher, from a start of the upstream to the next, and all that kvgauge knows about it."""

import math
from collections.abc import Iterator, Set
from typing import Literal

from ...forecast.evictions import SCALES
from .agreement import PageAgreement
from .counts import UpstreamCounts
from .forecast.window import ForecastWindow, Measured, Series
from .tracking.tracker import BlockWatcher, StreamFaults, Tracker
from .wire import Message

State = Literal["unknown", "catching_up", "warming", "known", "silent"]


class PublisherRun:
    """The position in a run's numbered batches, its tracker, and the forecast's open window. A restart replaces it.

    Replayed batches from before ``counted_until``, by the upstream's clock, move no counter: they have been counted
    already, if not by this sidecar then by the one before it.
    """

    def __init__(
        self,
        max_blocks: int,
        faults: StreamFaults,
        watcher: BlockWatcher,
        counted_until: float = math.inf,
        disk_starts_empty: bool = True,
    ) -> None:
        self.tracker = Tracker(max_blocks, faults, watcher, disk_starts_empty)
        self.counted_until = counted_until
        self.next_sequence: int | None = None  # None until a batch has been taken.
        self.last_batch_time = 0.0
        self.last_live = -1  # The number of the last batch that came live. The subscriber sets this.
        self.catching_up = False  # The subscriber sets this while it replays the time before the first live batch.
        # SGLang's batch 0 goes out before anyone can subscribe, and stores nothing, so missing it costs nothing.
        # Until a page shows which upstream this is, it may be SGLang.
        self.first_needed_batch = 1
        self.agreement = PageAgreement(self.tracker)
        self.window: ForecastWindow | None = None
        self._faults = faults
        self._first_sequence = 0
        self._uncounted_below = 0
        self._lagging_at: UpstreamCounts | None = None

    @property
    def state(self) -> State:
        if self.catching_up:
            return "catching_up"
        if self.agreement.silent:
            return "silent"
        if self.next_sequence is None:
            return "unknown"
        return "known" if self.tracker.device.has_evicted_enough_for(SCALES[-1]) else "warming"

    @property
    def warm_series(self) -> frozenset[Series]:
        """The series of the forecast that the evictions seen so far are enough for."""
        tracker, host = self.tracker, self.tracker.host
        warm: list[Series] = [("device", scale) for scale in SCALES if tracker.device.has_evicted_enough_for(scale)]
        if host is None:
            warm += [("host", scale) for scale in SCALES if tracker.unbroken]
        elif not host.store_only and (host.entry_tokens or not host.has_removed):
            warm += [("host", scale) for scale in SCALES if host.has_evicted_enough_for(scale)]
        return frozenset(warm)

    def has_taken(self, message: Message) -> bool:
        """Whether a batch with this number has been taken."""
        return self.next_sequence is not None and message.sequence < self.next_sequence

    def apply(self, message: Message) -> Iterator[None]:
        """Take the next batch, yielding between slices."""
        if self.next_sequence is None:
            self._first_sequence = message.sequence
            if message.sequence > self.first_needed_batch:
                self.tracker.lose_events()
        elif message.sequence != self.next_sequence:
            self._faults.gaps += 1
            self.tracker.lose_events()
            self.agreement.skip_stores()
        counted = not self.catching_up or message.time > self.counted_until
        if self.catching_up and self.window and (self.window.start.queries or not counted):
            self.window = None
        self.next_sequence, self.last_batch_time = message.sequence + 1, message.time
        if message.raw_events:
            self.agreement.heard()
        yield from self.tracker.apply(message, counted)
        if not counted:
            self._uncounted_below = message.sequence + 1
            self.agreement.skip_stores()

    def seen_live(self, message: Message) -> Iterator[None]:
        """A batch that the replay brought first has also come live. So it is new, and was not counted before."""
        if self.counted_until == math.inf and message.sequence < self._uncounted_below:
            yield from self.tracker.count(message)

    def needs_batch_zero(self) -> None:
        """The upstream is one whose first batch can hold events."""
        if self.first_needed_batch == self._first_sequence == 1:
            self.tracker.lose_events()
        self.first_needed_batch = 0

    def start_from_zero(self) -> None:
        """The page has shown this run's start, so its counters cover the same time as the run's events."""
        self.agreement.start_from_zero()
        if self.tracker.unbroken:
            self.window = ForecastWindow(None, self.tracker.totals, self.warm_series)

    def compare_with_page(self, now: UpstreamCounts, connected: bool) -> None:
        """Check the events against the upstream's counters."""
        tracker, device = self.tracker, self.tracker.device
        if not now.queries and self.next_sequence is None and self.counted_until == math.inf:
            self.counted_until = -math.inf  # Nothing has happened yet, so all of the run is new.
        since = self.agreement.compare(now, connected)

        # Both a hit and a second copy are announced as a store. Only a hit shows on the page.
        if device.contents.has_doubtful_copies or tracker.undecided_stores:
            more_stores_than_misses = device.contents.seen * device.entry_tokens > now.misses
            look_like_hits = since.hits > 0 or (now.hits > 0 and more_stores_than_misses)
            # Where one kind of layer misses, the others compute their cached blocks again, so copies are common.
            tracker.decide_repeated_stores(are_hits=look_like_hits and tracker.is_one_list)

    def wants_page(self, required: Set[Series]) -> bool:
        """Whether a window is due to begin or end. That should not have to wait for a scrape."""
        if self.state not in ("warming", "known"):
            return False
        window, warm = self.window, self.warm_series
        if window is None or not window.is_intact(self.tracker):
            return required <= warm
        return warm != window.series or window.is_long(self.tracker)

    def measure(self, now: UpstreamCounts, required: Set[Series]) -> Iterator[tuple[ForecastWindow, Measured]]:
        """The open window's figures up to the page ``now``, and those of the next if one begins there."""
        if self.state in ("catching_up", "silent"):
            return
        tracker, warm = self.tracker, self.warm_series
        window = self.window if self.window and self.window.is_intact(tracker) else None
        if window and self.next_sequence is None and now.queries > window.start.queries:
            return  # The first batch will show whether any came before it.
        if window and not self.agreement.events_lag and (measured := window.measure(now, tracker, warm)):
            self._lagging_at = None
            yield window, measured
            if not self.agreement.in_step or (warm == window.series and not window.is_long(tracker)):
                return
        elif window:
            # The events may be on their way. If the page has moved on and they are still short, they never came.
            self._lagging_at = self._lagging_at or now
            if now.queries == self._lagging_at.queries:
                return
        self.window, self._lagging_at = None, None
        if required <= warm and self.agreement.in_step:
            self.window = ForecastWindow(now, tracker.totals, warm)
            yield self.window, Measured(0, 0, dict.fromkeys(warm, 0))
