"""The forecast signal: what a cache of another size would have hit."""

from ...reports.types import Report
from ..figures import hit_ratios, value, values
from ..rows import row
from ..signal import Finding, Signal
from ..wording import percent

# fmt: off
_ROWS = (
    row("kvcache_forecast_query_tokens_total", "Prompt tokens looked up while the forecast was tracking.",
        "forecast.query_tokens"),
    row("kvcache_forecast_hit_tokens_total", "Prompt tokens that would have hit in a cache this many times as large.",
        "forecast.hit_tokens.*", "scale"),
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
    # The real hit ratio is comparable only if it covers the same tokens.
    if queries == value(report, "prefix_cache.query_tokens") and (real := hit_ratios(report)):
        text += f", against {percent(sum(real.values()))} now"
    if others:
        text += f" ({', '.join(f'{scale:g} times: {percent(ratios[scale])}' for scale in others)})"
    return Finding(ratios.get(2), text + ".")


SIGNAL = Signal(
    name="forecast",
    title="Forecast",
    paths=[["forecast.query_tokens"], ["forecast.hit_tokens.*"]],
    rows=_ROWS,
    describe=_describe,
    position=5,
)
