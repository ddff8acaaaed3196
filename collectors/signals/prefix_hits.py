"""The prefix hits signal: how many prompt tokens the cache served, and from which tier."""

from collections.abc import Iterator

from ...reports.types import Report
from ..figures import hit_ratios, value, values
from ..rows import row
from ..signal import Finding, Signal
from ..wording import percent

# fmt: off
_ROWS = (
    row("kvcache_prefix_query_tokens_total", "Prompt tokens looked up in the prefix cache.",
        "prefix_cache.query_tokens"),
    row("kvcache_prefix_hit_tokens_total", "Prompt tokens served from the cache, by the tier that held them.",
        "prefix_cache.hit_tokens.*", "tier"),
    row("kvcache_evicted_tokens_total", "Cached tokens dropped to make room.", "prefix_cache.evicted_tokens"),
)
# fmt: on


def _describe(report: Report) -> Finding:
    if not (ratios := hit_ratios(report)):
        return Finding(None, "no prompt has been looked up yet")
    total = sum(ratios.values())
    tiers = ", ".join(f"{tier} {percent(ratio)}" for tier, ratio in ratios.items())
    return Finding(total, f"{percent(total)} of {value(report, 'prefix_cache.query_tokens'):,.0f} tokens ({tiers})")


def _contradictions(report: Report) -> Iterator[str]:
    queries = value(report, "prefix_cache.query_tokens")
    if queries is not None and sum(values(report, "prefix_cache.hit_tokens.*").values()) > queries:
        yield "It counts more hits than tokens looked up. Count each hit once, in the tier that it came from."


SIGNAL = Signal(
    name="prefix_hits",
    title="Prefix hits",
    paths=[["prefix_cache.query_tokens"], ["prefix_cache.hit_tokens.*"]],
    rows=_ROWS,
    describe=_describe,
    fixes={"not_reported": "Send both query_tokens and hit_tokens under prefix_cache."},
    contradictions=_contradictions,
    position=4,
)
