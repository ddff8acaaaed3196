"""Joining one rank's KV events to what its metrics page says."""

from ...reports.tiers import Tier
from ...reports.types import Reason
from ..adapter import Reading
from .counts import UpstreamCounts
from .forecast.counters import ForecastCounters
from .misses.account import MissAccount
from .misses.comparison import Comparison
from .misses.member import Member
from .residency import add_residency, tier_counters
from .run import PublisherRun
from .tracking.medium import StatedSize
from .tracking.tier_counters import TierCounters
from .tracking.tracker import StatedTiers, StreamFaults

_Absence = tuple[Reason, str | None]

_CHECK_ENDPOINT = (
    "No KV events arrive. Check the endpoint in the upstream's --kv-events-config: "
    "one with * or ipc:// in it needs --events, and any other --events.bind."
)
_SILENT = (
    "The upstream has missed more than a cache-ful of tokens, but the connected publisher has announced no block. "
    "Check that the endpoint is this upstream's, and look for errors in its log."
)
_WAIT = "It returns once the cache has turned over or been cleared."
_PAUSED = "The forecast stands still until the evictions since the gap in KV events are enough for its largest scale."
_NO_BALANCE = (
    "The page does not count generated tokens and finished requests, so what preempted requests compute again is only "
    "roughly known. The forecast and the evicted misses are likely low."
)
_QUEUED = "Requests queued while the forecast was tracking, so it is likely low."


class Replica:
    """Combines one rank's KV events with its metrics page. The subscriber updates the two connection flags.

    Only exported counters outlive a run. Everything else belongs to ``run``, which a restart replaces.
    """

    def __init__(self, source: str, max_blocks: int, comparison: Comparison) -> None:
        self.faults = StreamFaults()
        self.member = Member(source, comparison, lambda: self.run)
        self.run: PublisherRun = PublisherRun(max_blocks, self.faults, self.member)
        self.connected = False
        self.can_replay = False
        self._earlier_counters: dict[Tier, TierCounters] = {}
        self._misses = MissAccount(self.member, comparison)
        self._forecast = ForecastCounters()
        self._forecast_sizes: dict[Tier, int] = {}
        self._can_forecast = False
        self._page_restarts: int | None = None
        self._page_queries: int | None = None
        self._restart_awaits_page = False  # The events have shown a restart that no page has shown yet.

    @property
    def joined(self) -> bool:
        """Whether a page has been read for this rank."""
        return self._page_restarts is not None

    @property
    def needs_page(self) -> bool:
        forecast_waits = self._can_forecast and self.run.wants_page(self._forecast.required)
        return forecast_waits or self._misses.wants_page(self.run)

    def restart(self) -> None:
        """The events show that the upstream has restarted."""
        self.start_over(restarted=True)
        self._restart_awaits_page = True

    def start_over(self, restarted: bool = False) -> None:
        """Replace the run by one that has taken no batch. It is the same run of the upstream, unless ``restarted``."""
        old = self.run
        self._earlier_counters = tier_counters(old.tracker, self._earlier_counters)
        # The files of a disk tier outlive a restart, and the new run does not announce them.
        had_disk = restarted and "disk" in self._earlier_counters
        counted_until = old.counted_until if old.next_sequence is None else old.last_batch_time
        disk_starts_empty = old.tracker.disk_starts_empty and not had_disk
        self.run = PublisherRun(old.tracker.max_blocks, self.faults, self.member, counted_until, disk_starts_empty)

    def join(self, reading: Reading, restarts: int) -> None:
        """Add what the events show to ``reading``. ``restarts`` is how many restarts the pages have shown."""
        counts = _counts(reading)
        self._notice_restart(restarts, reading.prefix_cache.query_tokens)
        run = self.run
        if reading.backend != "sglang":
            run.needs_batch_zero()
        run.tracker.set_stated_tiers(_stated_tiers(reading))
        if counts and reading.prefix_cache.backend != "none":
            run.compare_with_page(counts, self.connected)

        reading.absent["residency"] = self._why_absent(reading.prefix_cache.query_tokens)
        if run.state in ("warming", "known"):
            for tier, counters in tier_counters(run.tracker, self._earlier_counters).items():
                counters.write_to(reading.tier(tier))
            add_residency(reading, run.tracker)

        self._misses.join(reading, counts, run, reading.absent["residency"])
        if reading.schedule.preemptions and None in (reading.generated_tokens, reading.finished_requests):
            reading.warnings.append(_NO_BALANCE)

        self._can_forecast = False
        if reading.prefix_cache.backend == "none":  # Prefix caching is off, and the adapter has said so.
            return
        if counts is None:
            reading.absent["forecast"] = reading.absent.get("prefix_hits", ("unsupported", None))
        elif cause := self._why_not_lru(reading):
            reading.absent["forecast"] = ("unsupported", cause)
        elif not run.tracker.device.capacity:
            reading.absent["forecast"] = ("unsupported", "The upstream does not state its capacity.")
        else:
            self._can_forecast = True
            self._add_forecast(reading, counts)

    def _notice_restart(self, restarts: int, queries: int | None) -> None:
        if self.joined and restarts != self._page_restarts:
            if not self._restart_awaits_page:  # An upstream that comes back idle sends no batch.
                self.start_over(restarted=True)
            self.run.start_from_zero()
            self._misses.start_from_zero(self.run)
            self._restart_awaits_page = False
        elif queries != self._page_queries:  # It was back, and past its old counts, between two pages.
            self._restart_awaits_page = False
        self._page_restarts, self._page_queries = restarts, queries

    def _why_absent(self, queries: int | None) -> _Absence:
        """The reason for any figure that the run's state rules out."""
        state = self.run.state
        if state == "catching_up":
            return "incomplete", "kvgauge is catching up through the replay socket."
        if state == "unknown" and queries == 0:
            return "no_traffic", None
        if state in ("unknown", "silent") and not self.connected:
            return "unreachable", _CHECK_ENDPOINT
        if state == "silent":
            return "incomplete", _SILENT
        if self.can_replay:
            return "incomplete", f"The replay socket did not have the missed batches. {_WAIT}"
        return "incomplete", f"{_WAIT} With --events.replay, kvgauge catches up at once."

    def _why_not_lru(self, reading: Reading) -> str | None:
        tracker = self.run.tracker
        if tracker.grouped:
            return "A hybrid model's cache groups do not evict as one LRU list."
        if not tracker.keeps_whole_contexts:
            return f"The cache is of the kind {tracker.kind}, which does not evict as one LRU list."
        if reading.sliding_window and tracker.kind is None:
            return "The model has a sliding window, so its cache does not evict as one LRU list."
        if reading.several_pools:
            return "A hybrid model's pools do not evict as one LRU list."
        return reading.not_lru

    def _add_forecast(self, reading: Reading, counts: UpstreamCounts) -> None:
        run, tracker = self.run, self.run.tracker
        sizes = {tier: size.tokens for tier, size in tracker.stated_tiers.sizes.items() if size.tokens}
        if any(self._forecast_sizes.get(tier, tokens) != tokens for tier, tokens in sizes.items()):
            self._forecast, self._forecast_sizes = ForecastCounters(), {}  # Twice one size is not twice another.
            if run.window and run.window.start.queries:
                run.window = None
        self._forecast_sizes |= sizes

        forecast = self._forecast
        for window, measured in run.measure(counts, forecast.required):
            forecast.update(window, measured, fair_sample=max(tracker.device.size_in_tokens, 1))
            forecast.requests_queued |= bool(reading.schedule.waiting_seqs)
        counting = run.window is not None and run.state in ("warming", "known")
        fresh = run.state == "unknown" and not counts.queries
        if run.state == "silent" or not (counting or fresh or forecast.queries):
            reading.absent["forecast"] = self._why_absent(counts.queries)
            return
        host = tracker.host
        is_trusted = host and not host.hides_removals(reading.third_party_cache)
        has_host = host and is_trusted and host.entry_tokens and host.shares_hashes
        reading.forecast = forecast.report(with_host=bool(has_host))
        if host and host.has_removed and not host.shares_hashes:
            reading.warnings.append("The host tier has no forecast: its hashes are not those of the device.")
        elif has_host and not reading.forecast.tier_hit_tokens:
            reading.warnings.append("The host tier has no forecast until it has turned over: KV events were missed.")
        if reading.forecast_caveat:
            reading.warnings.append(reading.forecast_caveat)
        if not (counting or fresh):
            reading.warnings.append(_PAUSED)
        # The forecast's own sentence says so while the page shows a queue or a preemption.
        if forecast.requests_queued and not (reading.schedule.waiting_seqs or reading.schedule.preemptions):
            reading.warnings.append(_QUEUED)


def _counts(reading: Reading) -> UpstreamCounts | None:
    queries, by_tier = reading.prefix_cache.query_tokens, reading.prefix_cache.hit_tokens
    if queries is None or by_tier is None:
        return None
    hits = sum(by_tier.values())
    # These only correct for preemptions, and there is a warning if one that is needed for that is missing.
    schedule = reading.schedule
    unfinished = sum(filter(None, (schedule.active_seqs, schedule.waiting_seqs)))
    others = reading.generated_tokens, reading.finished_requests, schedule.preemptions, unfinished
    return UpstreamCounts(queries, hits, hits - by_tier.get("device", hits), *(count or 0 for count in others))


def _stated_tiers(reading: Reading) -> StatedTiers:
    sizes = {
        tier: StatedSize(report.capacity_tokens, reading.capacity_blocks.get(tier))
        for tier, report in reading.tiers.items()
    }
    host = reading.tiers.get("host")
    return StatedTiers(
        sizes, own_host_tier=host is not None and (host.pinned_ratio, host.capacity_tokens) != (None, None)
    )
