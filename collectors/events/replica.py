"""Joining one replica's events to the reading of its page."""

from ...forecast.evictions import SCALES
from ...reports.tiers import Tier
from ...reports.types import Reason
from ..adapter import Reading
from .forecast_counters import ForecastCounters, UpstreamCounts
from .tracker import Tracker

# After a gap, a tier counts as known again once the blocks stored since fill all but this share of it.
UNKNOWN_SHARE = 0.02

_CHECK_ENDPOINT = (
    "No KV events arrive. Check the endpoint in the engine's --kv-events-config: "
    "one with * or ipc:// in it needs --events, and any other --events.bind."
)
_WAIT = "It returns once the cache has turned over or been cleared."
_PAUSED = "The forecast stands still until KV events describe the whole device tier."


class Replica:
    """``connected``, ``can_replay`` and ``catching_up`` are kept true by whoever holds the socket."""

    def __init__(self, max_blocks: int) -> None:
        self.tracker = Tracker(max_blocks)
        self.connected = False
        self.can_replay = False
        self.catching_up = False
        self._forecast = ForecastCounters()
        self._restarts: int | None = None
        # The tracker's run and place, and the engine's lookups, at the last page.
        self._seen: tuple[int, int | None, int | None] = (0, None, None)
        self._silent = False
        self._heard = False

    @property
    def joined(self) -> bool:
        return self._restarts is not None

    @property
    def needs_page(self) -> bool:
        """The forecast starts from a page, and should not have to wait for a scrape to get one."""
        could_forecast = self._seen[2] is not None and self.tracker.knows("device") and not self._silent
        return could_forecast and not self._forecast.in_step(self.tracker)

    def join(self, backend: str, reading: Reading, restarts: int) -> None:
        tracker, queries = self.tracker, reading.prefix_cache.query_tokens
        runs, position, queries_before = self._seen
        if self.joined and restarts != self._restarts:
            self._forecast.engine_restarted()
            if tracker.runs == runs:  # An engine that comes back idle sends nothing to say so.
                tracker.rewind()
        if self.connected or (tracker.runs, tracker.next) != (runs, position):
            self._silent = False
        elif queries != queries_before:
            self._silent = True
        self._restarts, self._seen = restarts, (tracker.runs, tracker.next, queries)
        self._heard |= tracker.next is not None

        tracker.first_may_be_one = backend == "sglang"
        tracker.capacity = self._capacity(reading, "device", tracker.device.block_tokens)
        if tracker.next is None or self._silent or self.catching_up:
            reading.absent["residency"] = self._why_nothing(queries)
            following = False
        else:
            reading.absent["residency"] = ("incomplete", self._raise_cap() if tracker.overflowed else self._catch_up())
            for tier in filter(None, tracker.traffic):
                self._add_tier(reading, tier)
            following = tracker.knows("device")
        self._add_forecast(reading, following)

    def _why_nothing(self, queries: int | None) -> tuple[Reason, str | None]:
        if self.catching_up:
            return "incomplete", "kvgauge is catching up through the replay socket."
        if queries == 0:
            return "no_traffic", None
        return ("incomplete", self._catch_up()) if self.connected else ("unreachable", _CHECK_ENDPOINT)

    def _catch_up(self) -> str:
        if self.can_replay:
            return f"The replay socket did not have the missed batches. {_WAIT}"
        return f"{_WAIT} With --events.replay, kvgauge catches up at once."

    def _raise_cap(self) -> str:
        if not (capacity := self.tracker.capacity):
            return "Raise --events.max-blocks."
        return f"Raise --events.max-blocks: each rank needs {SCALES[-1] * capacity:,}, and its lower tiers' blocks."

    def _capacity(self, reading: Reading, tier: Tier, block_tokens: int) -> int | None:
        """In blocks as the events count them. vLLM's offload events may count chunks, and then give no size."""
        tokens = reading.tier(tier).capacity_tokens
        by_tokens = tokens // block_tokens if tokens and block_tokens else None
        stated = reading.capacity_blocks.get(tier)
        return (stated or by_tokens) if tier == "device" else (by_tokens or stated)

    def _add_tier(self, reading: Reading, tier: Tier) -> None:
        tracker, report = self.tracker, reading.tier(tier)
        traffic = tracker.traffic[tier]
        report.stored_blocks, report.removed_blocks = traffic.stored, traffic.removed
        report.block_lifetimes = traffic.lifetimes()
        if tier == "remote":  # Other engines write there too, so one engine's events cannot tell what it holds.
            return

        pools = [pool for pool in (tracker.device, *tracker.pools.values()) if pool.tier == tier]
        capacity = self._capacity(reading, tier, max(pool.block_tokens for pool in pools))
        if tier == "device" and capacity and len(tracker.device) > capacity:
            # More copies than fit: this engine announces its hits as stores too.
            tracker.device.counts_copies = False
            tracker.device.forget_copies()
        blocks = sum(map(len, pools))
        if capacity and not tracker.knows(tier):
            # Only distinct blocks are sure to be there. An idle SGLang also says how many there should be.
            sure = sum(len(pool.blocks) for pool in pools)
            counted = (
                report.pinned_ratio == 0 and report.resident_ratio and sure == round(report.resident_ratio * capacity)
            )
            if counted or sure >= (1 - UNKNOWN_SHARE) * capacity:
                tracker.recover(tier)
        if not tracker.knows(tier):
            return
        setattr(reading.residency, f"{tier}_blocks", blocks)
        if report.resident_ratio is None and capacity and blocks <= capacity:
            # A running request's last block has no hash yet, and so no event.
            report.resident_ratio = max(blocks / capacity, report.pinned_ratio or 0)

    def _add_forecast(self, reading: Reading, following: bool) -> None:
        tracker, cache = self.tracker, reading.prefix_cache
        if cache.backend == "none":  # Its hits, if any, are a connector's. The adapter has said why there is none.
            return
        if cache.query_tokens is None or cache.hit_tokens is None:
            reading.absent["forecast"] = reading.absent.get("prefix_hits", ("unsupported", None))
            return
        hits = sum(cache.hit_tokens.values())
        reloaded = sum(
            tokens for tier, tokens in cache.hit_tokens.items() if tier != "device" and "device" in cache.hit_tokens
        )
        now = UpstreamCounts(cache.query_tokens, hits, reloaded, reading.schedule.preemptions or 0)
        self._forecast.advance(tracker, now, reading.schedule.waiting_seqs, following)

        room = tracker.max_blocks - sum(len(pool.blocks) for pool in tracker.pools.values())
        if tracker.grouped or reading.hybrid:
            reading.absent["forecast"] = ("unsupported", "A hybrid model's cache groups do not evict as one LRU list.")
        elif not tracker.capacity:
            reading.absent["forecast"] = ("unsupported", "The engine does not state its capacity.")
        elif cache.query_tokens and not (self._heard or self.connected):
            reading.absent["forecast"] = self._why_nothing(cache.query_tokens)
        elif scales := [scale for scale in SCALES if scale * tracker.capacity <= room]:
            reading.forecast = self._forecast.report(scales)
            if cache.query_tokens and not following:
                reading.warnings.append(_PAUSED)
        else:
            reading.absent["forecast"] = ("disabled", self._raise_cap())
