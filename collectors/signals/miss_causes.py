"""The miss causes signal: why prompt tokens were computed instead of served from the cache."""

from collections import Counter
from collections.abc import Container, Iterable, Iterator

from ...reports.types import MissCause, MissReport, PositionBound, PositionHistogram, Report
from ..figures import buckets_of, value, values
from ..rows import histogram_row, row
from ..signal import Finding, Signal
from ..wording import percent

# fmt: off
_ROWS = (
    row("kvcache_miss_query_tokens_total", "Prompt tokens looked up while the causes of misses were tracked.",
        "misses.query_tokens"),
    row("kvcache_miss_tokens_total", "Prompt tokens that missed, by cause.", "misses.tokens.*", "cause"),
    histogram_row("kvcache_changed_prefix_position_tokens", "How far into the prompt a changed_prefix miss began.",
        "misses.changed_prefix_positions"),
    row("kvcache_duplicate_blocks", "Distinct blocks on this device that another replica's device holds too.",
        "misses.duplicate_blocks"),
)
# fmt: on

# What happened to the tokens of each cause, and the remedy.
_EXPLANATIONS: dict[MissCause, str] = {
    "bypassed": "were in calls that could not use the cache: the engine's log says why",
    "other_replica": "were cached on another replica: prefix-aware routing could win back up to that",
    "evicted": "had been evicted: more cache memory, or a host or shared tier, could win back up to that",
    "cleared": "were lost to a reset, a restart or a replica that left: slower rollouts or a shared tier would help",
    "changed_prefix": "followed a change earlier in the prompt{where}: move what changes to the prompt's end",
    "first_seen": "were new, as far as kvgauge can see: {but}",
}
_UNMEASURED: dict[MissCause, str] = {
    "other_replica": "were on a replica that is not compared",
    "changed_prefix": "followed a changed prefix, which --events.inspect-tokens finds in KV events",
}


def added_up(parts: Iterable[MissReport]) -> MissReport:
    """The counters of several replicas together."""
    queries, tokens, buckets, changes, positions = 0, Counter[MissCause](), Counter[PositionBound](), 0, 0
    for part in parts:
        queries += part.query_tokens or 0
        tokens.update(part.tokens or {})
        if (histogram := part.changed_prefix_positions) and buckets_of(histogram):
            buckets.update(histogram.buckets or {})
            changes, positions = changes + (histogram.count or 0), positions + (histogram.sum or 0)
    summed = PositionHistogram(buckets=dict(buckets), count=changes, sum=positions)
    return MissReport(query_tokens=queries, tokens=dict(tokens), changed_prefix_positions=summed)


def _describe(report: Report) -> Finding:
    queries, missed = value(report, "misses.query_tokens"), values(report, "misses.tokens.*")
    if not queries:
        return Finding(None, "no prompt has been looked up since tracking began")
    # The causes that have a remedy come first, the largest at the top.
    ranked = sorted(
        (cause for cause in _EXPLANATIONS if missed.get(cause)),
        key=lambda cause: (cause == "first_seen", -missed[cause]),
    )
    words = {"where": _usual_position(report), "but": _among_the_new(missed)}
    details = [
        f"{percent(missed[cause] / queries)} of prompt tokens {_EXPLANATIONS[cause].format_map(words)}."
        for cause in ranked
    ]
    share = sum(missed.values()) / queries
    return Finding(share, f"{percent(share)} of the {queries:,.0f} prompt tokens tracked missed.", details=details)


def _among_the_new(measured: Container[str]) -> str:
    """The tokens of a cause that is not measured look new."""
    hidden = [text for cause, text in _UNMEASURED.items() if cause not in measured]
    return f"they include any that {', and any that '.join(hidden)}" if hidden else "no cache can serve those"


def _usual_position(report: Report) -> str:
    """The bucket that holds the median position of a change, in words."""
    positions = report.misses.changed_prefix_positions if report.misses else None
    if positions is None or not positions.count or not (buckets := buckets_of(positions)):
        return ""
    median = next(place for place, (_, count) in enumerate(buckets) if 2 * count >= positions.count)
    if median == len(buckets) - 1:
        return f", typically after token {buckets[-2][0]:,.0f}" if median else ""
    if median == 0:
        return f", typically within its first {buckets[0][0]:,.0f} tokens"
    return f", typically between tokens {buckets[median - 1][0]:,.0f} and {buckets[median][0]:,.0f}"


def _contradictions(report: Report) -> Iterator[str]:
    queries = value(report, "misses.query_tokens")
    if queries is not None and sum(values(report, "misses.tokens.*").values()) > queries:
        yield "It counts more missed tokens than were looked up. Count each one once, under the first cause that fits."
    if report.misses and (positions := report.misses.changed_prefix_positions) and not buckets_of(positions):
        yield "The changed_prefix_positions are left out: they need count, sum and cumulative buckets."


SIGNAL = Signal(
    name="miss_causes",
    title="Miss causes",
    paths=[["misses.query_tokens"], ["misses.tokens.*"]],
    rows=_ROWS,
    describe=_describe,
    contradictions=_contradictions,
    position=5,
)
