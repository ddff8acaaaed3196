"""Following every source over time, for the status page's recent figures and graphs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ...collectors.snapshot import Source
from ...reports import Report
from .track import HITS, INTERVAL, PREEMPTIONS, QUERIES, WINDOW, Growth, Observation, Track, add_growth

MISS_QUERIES = "miss_queries"


@dataclass
class RankHistory:
    """One rank as it was last seen, with its counters then. A source's only rank has no track of its own."""

    source: Source
    counters: dict[str, int]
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
        observations = []
        for source in sources:
            key = source.report.model, source.report.dp_rank
            rank = history.ranks[key] = earlier.pop(key) if key in earlier else RankHistory(source, {})
            observations.append(seen := _observe(rank, source))
            rank.track = (rank.track or Track(now)) if len(sources) > 1 else None
            if rank.track:
                rank.track.add(now, seen)
        if (together := _together(observations)) is None:
            self._interrupted[name] = earlier
            for rank in earlier.values():
                rank.counters = {}
                if rank.track:
                    rank.track.add(now, None)
        history.track.add(now, together)
        return together


def usage_of(report: Report) -> float | None:
    """The share of the device tier that running requests hold, or else the backend's own figure."""
    device = report.tiers.get("device") if report.tiers else None
    if device and device.pinned_ratio is not None:
        return device.pinned_ratio
    return report.schedule.cache_usage if report.schedule else None


def _observe(rank: RankHistory, source: Source) -> Observation | None:
    report, growth = source.report, {}
    if source is not rank.source or not rank.counters:
        counters = _counters(report)
        seconds = (source.reported_at or 0) - (rank.source.reported_at or 0)
        # Growth over a longer time than the window is not recent.
        if report.run == rank.source.report.run and seconds <= WINDOW + INTERVAL:
            growth = _growth(rank.counters, counters)
        rank.source, rank.counters = source, counters
    if source.down:
        return None
    return Observation(usage_of(report), report.schedule.waiting_seqs if report.schedule else None, growth)


def _counters(report: Report) -> dict[str, int]:
    counters: dict[str, int] = {}
    if (cache := report.prefix_cache) and cache.query_tokens is not None and cache.hit_tokens:
        counters[QUERIES], counters[HITS] = cache.query_tokens, sum(cache.hit_tokens.values())
    if report.schedule and report.schedule.preemptions is not None:
        counters[PREEMPTIONS] = report.schedule.preemptions
    if (misses := report.misses) and misses.query_tokens is not None and misses.tokens:
        counters[MISS_QUERIES] = misses.query_tokens
        counters.update(misses.tokens.items())
    return counters


def _growth(before: dict[str, int], after: dict[str, int]) -> Growth:
    """A counter that fell shows a restart. What was counted before it is then unknown, so nothing is taken."""
    growth = {name: count - before[name] for name, count in after.items() if name in before}
    return growth if min(growth.values(), default=0) >= 0 else {}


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
