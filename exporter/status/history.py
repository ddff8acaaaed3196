"""Following every source over time, for the status page's recent figures and graphs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ...collectors.snapshot import Source
from ...reports import Report
from .track import HITS, INTERVAL, PREEMPTIONS, QUERIES, WINDOW, Growth, Observation, Track, add_growth

MISS_QUERIES = "miss_queries"
# Ranks report at different moments, so a reading has to stand for a while if their gauges are to be added up.
_GAUGES_STAND = 2 * INTERVAL


@dataclass
class RankHistory:
    """One rank's latest reading, when that came, and its counters. A source's only rank has no track of its own."""

    source: Source
    read_at: float
    counters: dict[str, int] = field(default_factory=dict)
    contradicts_itself: bool = False
    track: Track | None = None


@dataclass
class SourceHistory:
    """The track of all the ranks of one name together, and the ranks that it has now, by model and rank."""

    track: Track
    ranks: dict[tuple[str | None, str | None], RankHistory] = field(default_factory=dict)


class FleetHistory:
    """A track for the fleet, each source and each rank. A source's history goes when the source does."""

    def __init__(self, now: float) -> None:
        self.fleet = Track(now)
        self.sources: dict[str, SourceHistory] = {}
        # An upstream that is down has no ranks. Their tracks wait here, so that the outage shows as a gap in them.
        self._interrupted: dict[str, dict[tuple[str | None, str | None], RankHistory]] = {}

    def record(self, sources: Iterable[Source], now: float) -> None:
        by_name: dict[str, list[Source]] = {}
        for source in sources:
            by_name.setdefault(source.report.source or "", []).append(source)
        self.sources = {name: self.sources.get(name) or SourceHistory(Track(now)) for name in by_name}
        self._interrupted = {name: ranks for name, ranks in self._interrupted.items() if name in by_name}
        self.fleet.add(now, _together([self._record(name, ranks, now) for name, ranks in by_name.items()]))

    def _record(self, name: str, sources: Sequence[Source], now: float) -> Observation | None:
        history = self.sources[name]
        earlier, history.ranks = history.ranks | self._interrupted.pop(name, {}), {}
        observations, was_several = [], sum(rank.track is not None for rank in earlier.values()) > 1
        for source in sources:
            key = source.report.model, source.report.dp_rank
            rank = history.ranks[key] = earlier.pop(key) if key in earlier else RankHistory(source, now)
            rank.track = (rank.track or Track(now)) if len(sources) > 1 else None
            growth = _take(rank, source, now)
            if growth is None or (was_several and not rank.track):
                (rank.track or history.track).forget_recent()
            observations.append(seen := _observe(rank, growth or {}, now))
            if rank.track:
                rank.track.add(now, seen)
        together = _together(observations)
        history.track.add(now, together and together._replace(is_partial=None in observations))
        if together is None:
            self._interrupted[name] = earlier
            for rank in earlier.values():
                rank.counters = {}
                if rank.track:
                    rank.track.add(now, None)
        return together


def usage_of(report: Report) -> float | None:
    """The share of the device tier that running requests hold, or else the backend's own figure."""
    device = report.tiers.get("device") if report.tiers else None
    if device and device.pinned_ratio is not None:
        return device.pinned_ratio
    return report.schedule.cache_usage if report.schedule else None


def _take(rank: RankHistory, source: Source, now: float) -> Growth | None:
    """Take a rank's latest reading. The result is its counters' growth, or ``None`` if they do not carry on."""
    if source is rank.source and rank.counters:
        return {}
    earlier, before = rank.source, rank.counters
    rank.counters, rank.contradicts_itself = _counters(source.report)
    if source is not earlier:
        rank.source, rank.read_at = source, now
    growth = {name: count - before[name] for name, count in rank.counters.items() if name in before}
    has_restarted = source.report.run != earlier.report.run or min(growth.values(), default=-1) < 0
    # Growth over a longer time than the window is not recent.
    is_too_late = (source.reported_at or 0) - (earlier.reported_at or 0) > WINDOW + INTERVAL
    return None if has_restarted or is_too_late else growth


def _observe(rank: RankHistory, growth: Growth, now: float) -> Observation | None:
    report = rank.source.report
    if rank.source.down:
        return None
    if now - rank.read_at > _GAUGES_STAND:
        return Observation(None, None, growth)
    return Observation(usage_of(report), report.schedule.waiting_seqs if report.schedule else None, growth)


def _counters(report: Report) -> tuple[dict[str, int], bool]:
    """The counters, without any that exceed their lookups and would spoil a fleet's sums, and whether some did."""
    counters: dict[str, int] = {}
    excess = False
    if (cache := report.prefix_cache) and cache.query_tokens is not None and cache.hit_tokens:
        hits = sum(cache.hit_tokens.values())
        if not (excess := hits > cache.query_tokens):
            counters[QUERIES], counters[HITS] = cache.query_tokens, hits
    if report.schedule and report.schedule.preemptions is not None:
        counters[PREEMPTIONS] = report.schedule.preemptions
    if (misses := report.misses) and misses.query_tokens is not None and misses.tokens:
        if sum(misses.tokens.values()) > misses.query_tokens:
            return counters, True
        counters[MISS_QUERIES] = misses.query_tokens
        counters.update(misses.tokens.items())
    return counters, excess


def _together(observations: Sequence[Observation | None]) -> Observation | None:
    """Several caches as one: the usage of the fullest, and the sums of the rest."""
    seen = [each for each in observations if each]
    if len(seen) <= 1:
        return seen[0] if seen else None
    growth: Growth = {}
    for each in seen:
        add_growth(growth, each.growth)
    usage = max((each.usage for each in seen if each.usage is not None), default=None)
    waiting = [each.waiting for each in seen if each.waiting is not None]
    return Observation(usage, sum(waiting) if waiting else None, growth)
