"""What an open row of the status page shows, worked out for its template."""

from typing import NamedTuple

from ...collectors.diagnosis import Diagnosis
from ...collectors.figures import hit_ratios, value, values
from ...collectors.wording import percent, tier_capacity, tier_contents
from ...reports import CacheLayerResidencyStats, Report
from ...reports.layers import NO_STATS, RESIDENCY_TIERS
from ...reports.tiers import TIERS
from .rows import RowSubject, cells
from .track import Graph


class Trend(NamedTuple):
    """One figure as it is now, a remark that sets it against the source's lifetime, and its graph."""

    title: str
    now: str
    remark: str
    graph: Graph
    is_ratio: bool = False

    @property
    def scale(self) -> str:
        return percent(self.graph.top) if self.is_ratio else f"{self.graph.top:,.0f}"


class TierFill(NamedTuple):
    """One tier's bar. ``shares`` are its resident and pinned shares, as far as they are known."""

    tier: str
    shares: list[tuple[str, float]]
    text: str


class LayerChart(NamedTuple):
    """How much of each layer each tier holds, in ``unit``: bytes where the source gives them, and otherwise blocks."""

    unit: str
    amounts: dict[int, dict[str, int]]
    fullest: int
    not_drawn: int | None


class Card(NamedTuple):
    """All of one rank's detail that comes from its latest report."""

    diagnosis: Diagnosis
    facts: list[str]
    fills: list[TierFill]
    hit_ratios: dict[str, float]
    no_lookups_yet: bool
    layers: LayerChart | None


def trends_of(entry: RowSubject) -> list[Trend]:
    usage, waiting, preempted, recent, lifetime = cells(entry.figures, entry.sources) or ["no reading"] * 5
    figures, track, schedule = entry.figures, entry.track, entry.sources[0].report.schedule
    running = schedule.active_seqs if schedule else None
    return [
        Trend("Usage", usage, "", track.graph("usage"), is_ratio=True),
        Trend("Waiting", waiting, "" if running is None else f"{running:,} running", track.graph("waiting")),
        Trend(
            "Preempted, last minute",
            preempted,
            "" if figures.preemptions is None else f"{figures.preemptions:,} since start",
            track.graph("preemptions"),
        ),
        Trend(
            "Hits, last minute",
            recent,
            f"{lifetime} since start" if figures.queries else "",
            track.graph("hit_ratio"),
            is_ratio=True,
        ),
    ]


def make_card(found: Diagnosis, report: Report) -> Card:
    facts = [
        found.model,
        found.dp_rank and f"rank {found.dp_rank}",
        " ".join(filter(None, (found.backend, found.version))),
        found.prefix_cache_backend and f"{found.prefix_cache_backend} prefix cache",
    ]
    return Card(
        diagnosis=found,
        facts=[fact for fact in facts if fact],
        fills=_tier_fills(report),
        hit_ratios=hit_ratios(report),
        no_lookups_yet=value(report, "prefix_cache.query_tokens") == 0,
        layers=_layer_chart(report),
    )


def _tier_fills(report: Report) -> list[TierFill]:
    ratios = {name: values(report, f"tiers.*.{name}_ratio") for name in ("resident", "pinned")}
    fills = []
    for tier in TIERS:
        contents, capacity = tier_contents(report, tier), tier_capacity(report, tier)
        shares = [(name, by_tier[tier]) for name, by_tier in ratios.items() if tier in by_tier]
        words = [f"{percent(share)} {name}" for name, share in shares] or ["fill not reported"]
        if contents and capacity and not contents.endswith("blocks"):
            words.append(f"{contents} of {capacity}")
        else:
            words += filter(None, (contents, capacity and f"size {capacity}"))
        if shares or contents or capacity:
            fills.append(TierFill(tier, shares, " · ".join(words)))
    return fills


def _layer_chart(report: Report) -> LayerChart | None:
    if report.residency is None:
        return None
    stats = {row.global_layer: row.stats or NO_STATS for row in report.residency.per_layer or ()}
    for unit, field in (("bytes", "current_{}_bytes"), ("blocks", "{}_blocks")):
        amounts = {layer: _by_tier(each, field) for layer, each in stats.items()}
        if any(amounts.values()):
            fullest = max(sum(tiers.values()) for tiers in amounts.values())
            return LayerChart(unit, amounts, fullest, report.residency.per_layer_overflow_layers)
    return None


def _by_tier(stats: CacheLayerResidencyStats, field: str) -> dict[str, int]:
    amounts = {tier: getattr(stats, field.format(tier)) for tier in RESIDENCY_TIERS}
    return {tier: amount for tier, amount in amounts.items() if amount is not None}
