"""The forecast signal: what a cache of another size would have hit."""

from ...reports.tiers import TIERS
from ...reports.types import Report
from ..figures import hit_ratios, value, values
from ..rows import labelled_rows, row
from ..signal import Finding, Signal
from ..wording import percent

# fmt: off
_ROWS = (
    row("kvcache_forecast_query_tokens_total", "Prompt tokens looked up while the forecast was tracking.",
        "forecast.query_tokens"),
    row("kvcache_forecast_hit_tokens_total", "Prompt tokens that would have hit in a cache this many times as large.",
        "forecast.hit_tokens.*", "scale"),
    *labelled_rows("kvcache_forecast_tier_hit_tokens_total",
        "Prompt tokens that would have hit if this tier alone were this many times as large.", "tier", "scale",
        **{tier: f"forecast.tier_hit_tokens.{tier}.*" for tier in TIERS}),
    row("kvcache_forecast_actual_hit_tokens_total", "Prompt tokens that really hit while the forecast was tracking.",
        "forecast.actual_hit_tokens"),
)
# fmt: on


def _describe(report: Report) -> Finding:
    queries = value(report, "forecast.query_tokens")
    if not queries:
        return Finding(None, "no prompt has been looked up since tracking began")
    ratios = {float(scale): hits / queries for scale, hits in values(report, "forecast.hit_tokens.*").items()}
    larger = sorted(scale for scale in ratios if scale > 1) or sorted(ratios)
    first, *others = larger
    text = f"Of the {queries:,.0f} prompt tokens tracked, a cache {first:g} times as large would have served "
    text += percent(ratios[first])
    if (real := _real_hit_ratio(report, queries)) is not None:
        text += f", against {percent(real)} now"
        if report.remote and report.remote.read_bytes:  # kvgauge's engine forecasts its own tiers.
            text += ", both without the remote tier"
    if others:
        text += f" ({', '.join(f'{scale:g} times: {percent(ratios[scale])}' for scale in others)})"
    text += "."

    # A forecast from KV events enlarges only the device, and so has no separate figure for it.
    doubled = values(report, "forecast.tier_hit_tokens.*.2")
    device = doubled["device"] / queries if "device" in doubled else ratios.get(2)
    lower = [f"twice the {tier} {percent(doubled[tier] / queries)}" for tier in TIERS[1:] if tier in doubled]
    if lower and device is not None:
        text += f" One tier alone: twice the device {percent(device)}, {', '.join(lower)}."
    if value(report, "schedule.waiting_seqs") or value(report, "schedule.preemptions"):
        text += " Requests queue or have been preempted, so the forecast is likely low."
    return Finding(ratios.get(2), text)


def _real_hit_ratio(report: Report, queries: float) -> float | None:
    """The hit ratio of the very tokens that the forecast covers."""
    if (hits := value(report, "forecast.actual_hit_tokens")) is not None:
        return hits / queries
    by_tier = hit_ratios(report)
    return sum(by_tier.values()) if by_tier and queries == value(report, "prefix_cache.query_tokens") else None


SIGNAL = Signal(
    name="forecast",
    title="Forecast",
    paths=[["forecast.query_tokens"], ["forecast.hit_tokens.*"]],
    rows=_ROWS,
    describe=_describe,
    position=5,
)
