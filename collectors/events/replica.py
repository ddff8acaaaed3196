"""Joining one rank's KV events to what its metrics page says."""

from typing import NamedTuple

from ...forecast.evictions import SCALES
from ...reports.tiers import Tier
from ...reports.types import Reason
from ..adapter import Reading
from .forecast_counters import ForecastCounters, UpstreamCounts
from .tracker import Tracker

# After a gap, a tier counts as known again once the blocks stored since fill all but this share of it.
UNKNOWN_SHARE = 0.02

_CHECK_ENDPOINT = (
    "No KV events arrive. Check the endpoint in the upstream's --kv-events-config: "
    "one with * or ipc:// in it needs --events, and any other --events.bind."
)
_WAIT = "It returns once the cache has turned over or been cleared."
_PAUSED = "The forecast stands still until KV events describe the whole device tier."


class _AtLastPage(NamedTuple):
    """Where the events and the upstream's lookups stood when the previous page was read."""

    restarts: int = 0
    next_sequence: int | None = None
    query_tokens: int | None = None


class Replica:
    """Combines one rank's KV events with its metrics page. The subscriber updates the three connection flags."""

    def __init__(self, max_blocks: int) -> None:
        self.tracker = Tracker(max_blocks)
        self.connected = False
        self.can_replay = False
        self.catching_up = False
        self._forecast = ForecastCounters()
        self._page_restarts: int | None = None
        self._last = _AtLastPage()
        self._silent = False  # The upstream has served requests while no publisher was connected.
        self._heard = False  # At least one batch has ever arrived.

    @property
    def joined(self) -> bool:
        """Whether a page has been read for this rank."""
        return self._page_restarts is not None

    @property
    def needs_page(self) -> bool:
        """Whether the forecast is waiting for a page to start from. It should not have to wait for a scrape."""
        could_forecast = self._last.query_tokens is not None and self.tracker.run.knows("device") and not self._silent
        return could_forecast and not self._forecast.in_step(self.tracker)

    def join(self, backend: str, reading: Reading, restarts: int) -> None:
        """Add residency and the forecast to ``reading``. ``restarts`` is how many restarts the pages have shown."""
        tracker, queries, last = self.tracker, reading.prefix_cache.query_tokens, self._last
        if self.joined and restarts != self._page_restarts:
            self._forecast.upstream_restarted()
            # An upstream that comes back idle sends no batch, so only its page shows the restart.
            if tracker.run.restarts == last.restarts:
                tracker.rewind()
        now = _AtLastPage(tracker.run.restarts, tracker.run.next_sequence, queries)
        events_moved = (now.restarts, now.next_sequence) != (last.restarts, last.next_sequence)
        if self.connected or events_moved:
            self._silent = False
        elif queries != last.query_tokens:
            self._silent = True
        self._page_restarts, self._last = restarts, now
        self._heard |= now.next_sequence is not None

        tracker.run.first_batch_is_empty = backend == "sglang"
        tracker.capacity = self._capacity(reading, "device", tracker.device.block_tokens)
        if tracker.run.next_sequence is None or self._silent or self.catching_up:
            reading.absent["residency"] = self._why_no_events(queries)
            following = False
        else:
            reading.absent["residency"] = (
                "incomplete",
                self._max_blocks_fix() if tracker.overflowed else self._gap_fix(),
            )
            for tier in filter(None, tracker.tier_counters):
                self._add_tier(reading, tier)
            following = tracker.run.knows("device")
        self._add_forecast(reading, following)

    def _why_no_events(self, queries: int | None) -> tuple[Reason, str | None]:
        if self.catching_up:
            return "incomplete", "kvgauge is catching up through the replay socket."
        if queries == 0:
            return "no_traffic", None
        return ("incomplete", self._gap_fix()) if self.connected else ("unreachable", _CHECK_ENDPOINT)

    def _gap_fix(self) -> str:
        if self.can_replay:
            return f"The replay socket did not have the missed batches. {_WAIT}"
        return f"{_WAIT} With --events.replay, kvgauge catches up at once."

    def _max_blocks_fix(self) -> str:
        if not (capacity := self.tracker.capacity):
            return "Raise --events.max-blocks."
        return f"Raise --events.max-blocks: each rank needs {SCALES[-1] * capacity:,}, and its lower tiers' blocks."

    def _capacity(self, reading: Reading, tier: Tier, block_tokens: int) -> int | None:
        """A tier's size in the blocks that its events count. vLLM's offload events may count chunks of unknown size."""
        tokens = reading.tier(tier).capacity_tokens
        by_tokens = tokens // block_tokens if tokens and block_tokens else None
        stated = reading.capacity_blocks.get(tier)
        return (stated or by_tokens) if tier == "device" else (by_tokens or stated)

    def _add_tier(self, reading: Reading, tier: Tier) -> None:
        tracker, report = self.tracker, reading.tier(tier)
        counters = tracker.tier_counters[tier]
        report.stored_blocks, report.removed_blocks = counters.stored, counters.removed
        report.block_lifetimes = counters.lifetimes()
        if tier == "remote":  # Others write there too, so one upstream's events cannot tell what it holds.
            return

        block_sets = [
            block_set for block_set in (tracker.device, *tracker.other_media.values()) if block_set.tier == tier
        ]
        capacity = self._capacity(reading, tier, max(block_set.block_tokens for block_set in block_sets))
        if tier == "device" and capacity and len(tracker.device) > capacity:
            # More copies than fit: this upstream announces its hits as stores too.
            tracker.device.counts_copies = False
            tracker.device.forget_copies()
        blocks = sum(map(len, block_sets))
        if capacity and not tracker.run.knows(tier):
            # Only distinct blocks are sure to be there. An idle SGLang also says how many there should be.
            sure = sum(len(block_set.blocks) for block_set in block_sets)
            idle_fill = report.resident_ratio if report.pinned_ratio == 0 else None
            matches_page = idle_fill and sure == round(idle_fill * capacity)
            if matches_page or sure >= (1 - UNKNOWN_SHARE) * capacity:
                tracker.recover(tier)
        if not tracker.run.knows(tier):
            return
        setattr(reading.residency, f"{tier}_blocks", blocks)
        if report.resident_ratio is None and capacity and blocks <= capacity:
            # A running request's last block has no hash yet, and so no event.
            report.resident_ratio = max(blocks / capacity, report.pinned_ratio or 0)

    def _add_forecast(self, reading: Reading, following: bool) -> None:
        tracker, cache = self.tracker, reading.prefix_cache
        if cache.backend == "none":  # Prefix caching is off, and the adapter has given that as the reason.
            return
        if cache.query_tokens is None or cache.hit_tokens is None:
            reading.absent["forecast"] = reading.absent.get("prefix_hits", ("unsupported", None))
            return
        hits = sum(cache.hit_tokens.values())
        reloaded = hits - cache.hit_tokens["device"] if "device" in cache.hit_tokens else 0
        now = UpstreamCounts(cache.query_tokens, hits, reloaded, reading.schedule.preemptions or 0)
        self._forecast.advance(tracker, now, reading.schedule.waiting_seqs, following)

        room = tracker.max_blocks - sum(len(block_set.blocks) for block_set in tracker.other_media.values())
        if tracker.grouped or reading.hybrid:
            reading.absent["forecast"] = ("unsupported", "A hybrid model's cache groups do not evict as one LRU list.")
        elif not tracker.capacity:
            reading.absent["forecast"] = ("unsupported", "The upstream does not state its capacity.")
        elif cache.query_tokens and not (self._heard or self.connected):
            reading.absent["forecast"] = self._why_no_events(cache.query_tokens)
        elif scales := [scale for scale in SCALES if scale * tracker.capacity <= room]:
            reading.forecast = self._forecast.report(scales)
            if cache.query_tokens and not following:
                reading.warnings.append(_PAUSED)
        else:
            reading.absent["forecast"] = ("disabled", self._max_blocks_fix())
