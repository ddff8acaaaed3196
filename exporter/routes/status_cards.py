"""What the status page shows for one source, worked out for its template."""

import time
from typing import NamedTuple

from ...collectors.diagnosis import Diagnosis, diagnose
from ...collectors.figures import hit_ratios, value, values
from ...collectors.snapshot import Snapshot, Source
from ...collectors.wording import percent, tier_capacity, tier_contents
from ...reports import CacheLayerResidencyStats, Report
from ...reports.layers import NO_STATS, RESIDENCY_TIERS
from ...reports.tiers import TIERS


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
    """One source's section of the page."""

    diagnosis: Diagnosis
    state: str
    facts: list[str]
    fills: list[TierFill]
    hit_ratios: dict[str, float]
    no_lookups_yet: bool
    layers: LayerChart | None


def make_card(snapshot: Snapshot, source: Source) -> Card:
    found, report = diagnose(snapshot, source), source.report
    facts = [
        found.model,
        found.dp_rank and f"rank {found.dp_rank}",
        " ".join(filter(None, (found.backend, found.version))),
        found.prefix_cache_backend and f"{found.prefix_cache_backend} prefix cache",
        "never reported" if source.reported_at is None else f"reported {_age(source.reported_at)} ago",
    ]
    return Card(
        diagnosis=found,
        state="unread" if source.unread else "down" if source.down else "finished" if report.final else "up",
        facts=[fact for fact in facts if fact],
        fills=_tier_fills(report),
        hit_ratios=hit_ratios(report),
        no_lookups_yet=value(report, "prefix_cache.query_tokens") == 0,
        layers=_layer_chart(report),
    )


def _age(moment: float) -> str:
    seconds = max(time.time() - moment, 0)
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"


def _tier_fills(report: Report) -> list[TierFill]:
    ratios = {name: values(report, f"tiers.*.{name}_ratio") for name in ("resident", "pinned")}
    fills = []
    for tier in TIERS:
        contents, capacity = tier_contents(report, tier), tier_capacity(report, tier)
        shares = [(name, by_tier[tier]) for name, by_tier in ratios.items() if tier in by_tier]
        words = [f"{percent(share)} {name}" for name, share in shares] or ["fill not reported"]
        if contents:
            words.append(f"{contents} of {capacity}" if capacity else contents)
        elif capacity:
            words.append(f"size {capacity}")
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
