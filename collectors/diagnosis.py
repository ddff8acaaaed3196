"""A source in plain words: each signal's value, or why it is absent and what to do."""

from collections.abc import Callable, Iterator

from msgspec import Struct

from ..common.units import format_size
from ..reports import Report
from ..reports.paths import find, split
from ..reports.types import Reason, Signal
from .metrics.samples import buckets_of
from .snapshot import MisleadingFigure, Snapshot, Source

TIERS = ("device", "host", "disk", "remote")

REASONS: dict[Reason, str] = {
    "not_reported": "The source did not send it.",
    "unsupported": "This engine has no such figure.",
    "disabled": "A flag turns it on.",
    "no_traffic": "The engine reports it only once it has served a request.",
    "stale": "The source's last report is older than the TTL.",
    "unreachable": "It could not be read.",
    "invalid": "What arrived was out of range or malformed.",
    "unreliable": "The engine's own figure is known to be wrong.",
    "incomplete": "Some KV events were missed.",
}

_FIXES: dict[tuple[Signal, Reason], str] = {
    ("usage", "not_reported"): "Send schedule.cache_usage; it is never derived from block counts.",
    ("capacity", "not_reported"): "Send capacity_bytes or capacity_tokens under tiers.",
    ("residency", "not_reported"): "Send resident_ratio under tiers, or the tiers' bytes under residency.",
    ("prefix_hits", "not_reported"): "Send both query_tokens and hit_tokens under prefix_cache.",
    ("gpu", "not_reported"): "kvgauge serve reads it from NVML, where it can see the GPU.",
    ("gpu", "disabled"): "Start kvgauge without --no-collector.nvml.",
    ("gpu", "unreachable"): "NVML finds no GPU here. Let kvgauge see the driver, or have the engine send its readings.",
}


class Finding(Struct):
    """``value`` is the signal's one headline number, where it has one; ``text`` says all of it, or why it is absent."""

    value: float | None
    text: str
    reason: Reason | None = None
    fix: str | None = None


class Diagnosis(Struct):
    source: str | None
    model: str | None
    dp_rank: str | None
    backend: str | None
    version: str | None
    prefix_cache_backend: str | None
    up: bool
    signals: dict[Signal, Finding]
    misleading: tuple[MisleadingFigure, ...]
    warnings: tuple[str, ...]


def diagnose(snapshot: Snapshot, source: Source) -> Diagnosis:
    report, advice, absent = source.report, source.advice, snapshot.absent(source)
    readings = report if isinstance(snapshot.own_gpus, str) else Report(gpus=dict(snapshot.own_gpus))
    signals = {}
    for signal in source.signals:
        if reason := absent.get(signal):
            fix = advice.fixes.get(signal) or (None if source.down else _FIXES.get((signal, reason)))
            signals[signal] = Finding(None, REASONS[reason], reason, fix)
        else:
            signals[signal] = _DESCRIBE[signal](readings if signal == "gpu" else report)
    return Diagnosis(
        source=report.source,
        model=report.model,
        dp_rank=report.dp_rank,
        backend=report.backend,
        version=report.version,
        prefix_cache_backend=report.prefix_cache.backend if report.prefix_cache else None,
        up=not source.down,
        signals=signals,
        misleading=advice.misleading,
        warnings=(*advice.warnings, *_contradictions(report)),
    )


def _contradictions(report: Report) -> Iterator[str]:
    """Values that are each in range, and cannot all be true."""
    queries = value(report, "prefix_cache.query_tokens")
    if queries is not None and sum(values(report, "prefix_cache.hit_tokens.*").values()) > queries:
        yield "It counts more hits than tokens looked up. Count each hit once, in the tier that it came from."
    for tier, histogram in find(report, split("tiers.*.block_lifetimes")):
        if not buckets_of(histogram):
            yield f"The {tier} tier's block_lifetimes are left out: they need count, sum and cumulative buckets."


def value(report: Report, path: str) -> float | None:
    return next((number for _, number in find(report, split(path))), None)


def values(report: Report, path: str) -> dict[str, float]:
    return dict(find(report, split(path)))


def percent(ratio: float) -> str:
    """Never ``0%`` for a share that is only small."""
    return "<0.1%" if 0 < ratio < 0.001 else f"{ratio * 100:.1f}".removesuffix(".0") + "%"


def hit_ratios(report: Report) -> dict[str, float]:
    """Each tier's share of the tokens looked up since the source started. Empty before the first lookup."""
    queries = value(report, "prefix_cache.query_tokens")
    hits = values(report, "prefix_cache.hit_tokens.*")
    return {tier: hits[tier] / queries for tier in (*TIERS, "unknown") if tier in hits} if queries else {}


def tier_contents(report: Report, tier: str) -> str | None:
    """What a tier holds, in the best unit that the source gave."""
    if tier == "remote":
        return None
    size, blocks = value(report, f"residency.current_{tier}_bytes"), value(report, f"residency.{tier}_blocks")
    if not (size or blocks) and report.tiers and tier not in report.tiers:  # It has no such tier.
        return None
    if size is not None:
        return format_size(size)
    return None if blocks is None else f"{blocks:,.0f} blocks"


def tier_capacity(report: Report, tier: str) -> str | None:
    size, tokens = (values(report, f"tiers.*.capacity_{unit}").get(tier) for unit in ("bytes", "tokens"))
    if size is None:
        return None if tokens is None else f"{tokens:,.0f} tokens"
    return format_size(size)


def _usage(report: Report) -> Finding:
    [(_, usage)] = find(report, split("schedule.cache_usage"))
    pinned = values(report, "tiers.*.pinned_ratio").get("device")
    if pinned is None:
        unused = "With no pinned_ratio for the device tier, the saturation alert and autoscaling leave it out."
        return Finding(usage, f"{percent(usage)}, as the backend defines it. {unused}")
    return Finding(usage, f"{percent(usage)}; running requests hold {percent(pinned)} of the device tier")


def _capacity(report: Report) -> Finding:
    sizes = [f"{tier} {size}" for tier in TIERS if (size := tier_capacity(report, tier))]
    return Finding(values(report, "tiers.*.capacity_tokens").get("device"), ", ".join(sizes))


def _residency(report: Report) -> Finding:
    shares = values(report, "tiers.*.resident_ratio")
    fills = {tier: percent(shares[tier]) if tier in shares else tier_contents(report, tier) for tier in TIERS}
    return Finding(shares.get("device"), ", ".join(f"{tier} {fill}" for tier, fill in fills.items() if fill))


def _prefix_hits(report: Report) -> Finding:
    if not (ratios := hit_ratios(report)):
        return Finding(None, "no prompt has been looked up yet")
    total = sum(ratios.values())
    tiers = ", ".join(f"{tier} {percent(ratio)}" for tier, ratio in ratios.items())
    return Finding(total, f"{percent(total)} of {value(report, 'prefix_cache.query_tokens'):,.0f} tokens ({tiers})")


def _forecast(report: Report) -> Finding:
    queries = value(report, "forecast.query_tokens")
    if not queries:
        return Finding(None, "no prompt has been looked up since tracking began")
    ratios = {float(scale): hits / queries for scale, hits in values(report, "forecast.hit_tokens.*").items()}
    larger = sorted(scale for scale in ratios if scale > 1) or sorted(ratios)
    first, *others = larger
    text = f"Of the {queries:,.0f} prompt tokens tracked, a cache {first:g} times as large would have served "
    text += percent(ratios[first])
    # The real hits compare only if they are of the same tokens.
    if queries == value(report, "prefix_cache.query_tokens") and (real := hit_ratios(report)):
        text += f", against {percent(sum(real.values()))} now"
    if others:
        text += f" ({', '.join(f'{scale:g} times: {percent(ratios[scale])}' for scale in others)})"
    return Finding(ratios.get(2), text + ".")


def _gpu(report: Report) -> Finding:
    cards = []
    for uuid, gpu in (report.gpus or {}).items():
        parts = [
            f"{format_size(size)} {word}"
            for word, size in (("used", gpu.memory_used_bytes), ("in all", gpu.memory_total_bytes))
            if size is not None
        ]
        if gpu.utilization_ratio is not None:
            parts.append(f"{percent(gpu.utilization_ratio)} busy")
        cards.append(f"{uuid}: {', '.join(parts)}")
    return Finding(None, "; ".join(cards))


_DESCRIBE: dict[Signal, Callable[[Report], Finding]] = {
    "usage": _usage,
    "capacity": _capacity,
    "residency": _residency,
    "prefix_hits": _prefix_hits,
    "forecast": _forecast,
    "gpu": _gpu,
}
