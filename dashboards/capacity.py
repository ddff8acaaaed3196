"""The Capacity dashboard: what a larger or smaller cache would hit."""

from dataclasses import replace

from .panels import BLOCK_RATE, COUNT, IDLE, RATIO, SECONDS, Panel, build, graph, number
from .promql import PINNED, RESIDENT, Scope, ratio, total
from .scopes import GRAPH, NOW

_HITS, _QUERIES = "kvcache_forecast_hit_tokens_total", "kvcache_forecast_query_tokens_total"
_TIER_HITS, _ACTUAL = "kvcache_forecast_tier_hit_tokens_total", "kvcache_forecast_actual_hit_tokens_total"
_RANGE = replace(NOW, window="$__range")
_ASSUMES = (
    " It assumes LRU eviction, and the same traffic and routing."
    " A size shows only if every chosen source that has a forecast has had it all the time."
)


def _throughout(scope: Scope, name: str, *matchers: str) -> str:
    """The series that are as old as their lookups. A size that joined later would read low."""
    hits, lookups = (
        f"count_over_time({series}[{scope.window}])"
        for series in (scope.series(name, *matchers), scope.series(_QUERIES))
    )
    return f"({scope.series(name, *matchers)} and ({hits} >= ignoring (tier, scale) group_left () 0.98 * {lookups}))"


def _forecast(scope: Scope, *matchers: str) -> str:
    """Sources forecast different scales, so each scale is divided by the lookups of just those that have it."""
    scales = f"group without () ({scope.series(_HITS, *matchers)})"
    lookups = f"{scope.rate(_QUERIES)} * ignoring (scale) group_right () {scales}"
    hits = f"{scope.rate(_HITS, *matchers)} and ignoring (scale) {scope.series(_QUERIES)}"
    return ratio(total(hits, "scale"), total(lookups, "scale"))


def _comparable(scope: Scope, *matchers: str) -> str:
    """Keep only the scales that every forecasting source has, or a smaller cache could seem to beat a larger one."""
    having, forecasting = total(_throughout(scope, _HITS, *matchers), "scale", "count"), scope.series(_QUERIES)
    return f"{_forecast(scope, *matchers)}\nand ({having} == scalar(count({forecasting})))"


def _measured(scope: Scope) -> str:
    """The real hit ratio of the sources that have a forecast, or of all sources if none has one."""
    forecasting = scope.series(_QUERIES)
    return f"{scope.hit_ratio(among=forecasting)}\nor ({scope.hit_ratio()} unless on () {forecasting})"


def _at(scale: str, title: str) -> Panel:
    smaller = " KV events cannot show this for a smaller cache." if float(scale) < 1 else ""
    description = f"The hit ratio that a cache {scale} times as large would have had over the time shown."
    query = _comparable(_RANGE, f'scale="{scale}"')
    return number(title, description + _ASSUMES + smaller, RATIO, query, empty="not reported by all, or idle")


def _one_tier_alone() -> list[Panel]:
    """The hit ratio now and with either tier doubled, all over the sources that have a forecast for their host."""
    device, host, twice = 'tier="device"', 'tier="host"', 'scale="2"'
    among = f"and ignoring (tier, scale) {_throughout(_RANGE, _TIER_HITS, host, twice)}"
    # A forecast from KV events enlarges only the device, and so has no separate series for it.
    twice_the_device = f"({_RANGE.rate(_TIER_HITS, device, twice)} or ignoring (tier) {_RANGE.rate(_HITS, twice)})"
    panels = {
        "With a host tier, now": ("The real hit ratio over the time shown", _RANGE.rate(_ACTUAL)),
        "Twice the device": ("The hit ratio if the device tier alone were twice as large", twice_the_device),
        "Twice the host": (
            "The hit ratio if the host tier alone were twice as large",
            _RANGE.rate(_TIER_HITS, host, twice),
        ),
    }
    lookups = total(f"{_RANGE.rate(_QUERIES)} {among}")
    return [
        number(
            title,
            f"{meaning}. Only the sources that have a forecast for a host tier count.",
            RATIO,
            ratio(total(f"{hits} {among}"), lookups),
            empty="no host tier, idle or not reported",
        )
        for title, (meaning, hits) in panels.items()
    ]


def _likely_low() -> Panel:
    waiting = _RANGE.series("kvcache_sequences", 'state="waiting"')
    waited = f"max_over_time({waiting}[{_RANGE.window}])"
    congested = f"({_RANGE.rate('kvcache_preemptions_total')} > 0 or ignoring (state) {waited}) > bool 0"
    return number(
        "Forecasts likely low",
        "How many sources had requests queue or be preempted in the time shown. A larger cache would also shorten "
        "their queue, which the forecast leaves out, so it is likely low for them, most of all at twice the size.",
        COUNT,
        total(f"({congested}) and ignoring (state) {_RANGE.series(_QUERIES)}"),
        warn_from=1,
    )


def _lifetime(quantile: float) -> str:
    buckets = total(GRAPH.rate("kvcache_tier_block_lifetime_seconds_bucket"), "tier, le")
    return f"histogram_quantile({quantile}, {buckets}) >= 0"  # >= 0 drops the NaN of an empty histogram.


def capacity() -> str:
    sizes = [
        _at("0.25", "At a quarter"),
        _at("0.5", "At half"),
        number(
            "At the present size",
            "The share of prompt tokens served from the cache over the time shown. "
            "If any source has a forecast, only those that have one count.",
            RATIO,
            _measured(_RANGE),
            empty=IDLE,
        ),
        _at("2", "At twice"),
        _at("4", "At 4 times"),
        _at("8", "At 8 times"),
    ]
    own_size = 'scale="1"'
    history = [
        graph(
            "Hit ratio at each size",
            "When would more memory have paid? Where the lines meet, it buys nothing." + _ASSUMES,
            RATIO,
            {"{{scale}}x": _comparable(GRAPH), "measured": _measured(GRAPH)},
            reference="measured",
            empty=IDLE,
        ),
        graph(
            "The forecast beside the truth",
            "How far can the forecast be trusted? Its figure for the present size, beside what those sources measured.",
            RATIO,
            {"forecast": _forecast(GRAPH, own_size), "measured": GRAPH.hit_ratio(among=GRAPH.series(_HITS, own_size))},
            reference="measured",
            empty=IDLE,
        ),
    ]
    space = [
        graph(
            "Resident beside pinned",
            "How much of each tier is left for reuse? Running requests take the pinned share; prefixes get the rest.",
            RATIO,
            {"{{tier}} resident": GRAPH.fill(RESIDENT, "tier"), "{{tier}} pinned": GRAPH.fill(PINNED, "tier")},
        ),
        graph(
            "Capacity in tokens",
            "How large is the cache that the sizes above multiply?",
            COUNT,
            {"{{tier}}": GRAPH.sum("kvcache_tier_capacity_tokens", "tier")},
        ),
    ]
    turnover = [
        graph(
            "Block lifetime",
            "How long does a prefix stay cached? One that comes back later than this misses. Only removed blocks "
            "count, and a lifetime of over a day reads as a day. It needs KV events.",
            SECONDS,
            {"{{tier}} median": _lifetime(0.5), "{{tier}} shortest tenth": _lifetime(0.1)},
            empty="none removed, or not reported",
        ),
        graph(
            "Blocks stored and removed",
            "Is the cache still filling, or turning over? Once it is full the lines meet. It needs KV events.",
            BLOCK_RATE,
            {
                f"{{{{tier}}}} {what}": GRAPH.sum(f"kvcache_tier_{what}_blocks_total", "tier")
                for what in ("stored", "removed")
            },
        ),
    ]
    return build(
        "capacity",
        "What hit ratio a larger or smaller KV cache would have, and how long blocks live in this one.",
        {
            "Hit ratio against size": [sizes[:3], [*sizes[3:], _likely_low()], history],
            "Only the sources with a host tier": [_one_tier_alone()],
            "Space and turnover": [space, turnover],
        },
    )
