"""The Misses dashboard: what became of the prompt tokens, and why those that missed were not in the cache."""

from dataclasses import replace

from ..reports.types import MissCause
from .panels import COUNT, HIT, IDLE, RATIO, TOKEN_RATE, TOKENS, Column, Panel, build, graph, listing, number
from .promql import CACHE, Scope, ratio, total
from .scopes import EACH_SOURCE, GRAPH, NOW, SOURCE_LEGEND, SOURCES, located, without_repeated_source

_TRACKED, _MISSED = "kvcache_miss_query_tokens_total", "kvcache_miss_tokens_total"
_RANGE = replace(NOW, window="$__range")
_MODEL, _POD = "cluster, namespace, model", "cluster, namespace, pod"
# The chart's monitor puts this label on a collector's series, and gives them the namespace and pod of their engine.
_COLLECTOR = 'via="collector"'

# Each outcome's title and meaning. A token that has no cause is a hit.
_OUTCOMES: dict[MissCause | None, tuple[str, str]] = {
    None: ("Hit", "that were served from the cache. On a busy engine the causes can trail by a few requests."),
    "other_replica": (
        "On another replica",
        "that another replica or rank held. Prefix-aware routing could win back up to that. It needs one kvgauge "
        "that follows two or more replicas.",
    ),
    "evicted": (
        "Evicted",
        "that had been cached, and were dropped for room. More cache memory, or a host or shared tier, could win "
        "back up to that.",
    ),
    "changed_prefix": (
        "Changed prefix",
        "that were computed lately behind a different beginning. Move what changes to the prompt's end. It needs "
        "--events.inspect-tokens.",
    ),
    "cleared": ("Cleared", "that were lost to a reset, a restart or a replica that left. It rises in a rollout."),
    "bypassed": (
        "Bypassed",
        "in calls that could not use the cache. Only kvgauge's engine reports it, and its log says why.",
    ),
    "first_seen": (
        "First seen",
        "that were new, which no cache can help. The tokens of a cause that a replica does not measure count here.",
    ),
}


def _once(scope: Scope, name: str, *matchers: str) -> str:
    """Where a pod's sidecar and a collector both have a series, only the collector's, which sees the other replicas."""
    return f"({scope.series(name, *matchers, _COLLECTOR)} or on ({_POD}) {scope.series(name, *matchers)})"


def _counted(scope: Scope, expression: str) -> str:
    """Keep the caches that are tracked now, so that a share's two parts always cover the same ones."""
    return f"({expression} and on ({CACHE}) {_once(scope, _TRACKED)})"


def _tracked(scope: Scope, by: str = "") -> str:
    return total(_counted(scope, scope.rate(_TRACKED)), by)


def _missed(scope: Scope, by: str, *matchers: str) -> str:
    return total(_counted(scope, scope.rate(_MISSED, *matchers)), by)


def _hit(scope: Scope, by: str = "") -> str:
    """The tracked tokens that did not miss. The engine's own count of hits would cover untracked time too."""
    # A cause that has just ended still explains its part of the window, so this rate does not end with its counter.
    missed = f"sum without (cause) (rate({scope.series(_MISSED)}[{scope.window}]))"
    return total(_counted(scope, f"clamp_min({scope.rate(_TRACKED)} - {missed}, 0)"), by)


def _share(scope: Scope, cause: MissCause | None, by: str = "") -> str:
    """The share of tracked tokens that missed for a cause, or for ``None`` that hit."""
    return ratio(_missed(scope, by, f'cause="{cause}"') if cause else _hit(scope, by), _tracked(scope, by))


def _prefill_seconds() -> str:
    """Each model's missed tokens at its own cost. With sidecars, the cost and the causes come from different pages."""
    seconds, tokens = GRAPH.rate("kvcache_prefill_seconds_total"), GRAPH.rate("kvcache_prefill_tokens_total")
    cost = ratio(total(f"{seconds} and {tokens}", _MODEL), total(f"{tokens} and {seconds}", _MODEL))
    return total(f"{_missed(GRAPH, f'{_MODEL}, cause')} * on ({_MODEL}) group_left () ({cost})", "cause")


def _position(quantile: float) -> str:
    buckets = total(_counted(GRAPH, GRAPH.rate("kvcache_changed_prefix_position_tokens_bucket")), "le")
    return f"histogram_quantile({quantile}, {buckets}) >= 0"  # >= 0 drops the NaN of an empty histogram.


def _summary() -> list[Panel]:
    return [
        number(
            title,
            f"The share of prompt tokens {meaning} It covers the time shown, on the replicas that are tracked now.",
            RATIO,
            _share(_RANGE, cause),
            empty=IDLE,
        )
        for cause, (title, meaning) in _OUTCOMES.items()
    ]


def _by_replica() -> list[Panel]:
    return [
        graph(
            f"{title}, for each replica",
            f"Each replica's share of prompt tokens {meaning}",
            RATIO,
            {SOURCE_LEGEND: located(_share(GRAPH, cause, EACH_SOURCE))},
            empty=IDLE,
            top=0.25,
        )
        for cause, (title, meaning) in _OUTCOMES.items()
    ]


def _coverage() -> list[list[Panel]]:
    # A source that is down may never have named its model.
    absent = _once(SOURCES, "kvcache_signal_absent", 'signal="miss_causes"', 'model=~"$model|"')
    absent += f" unless on ({_POD}) {SOURCES.series(_TRACKED, _COLLECTOR)}"
    labels = ("reason", "model", "namespace", "pod", "source")
    measured = [
        graph(
            "Tokens tracked",
            "How much of the traffic do the shares above speak for? Tokens are not tracked while kvgauge warms up, "
            "after it lost KV events, or on a replica without them.",
            TOKEN_RATE,
            {"tracked": _tracked(GRAPH), "looked up": GRAPH.queries()},
            reference="looked up",
        ),
        listing(
            "Replicas that measure each cause",
            "Where a cause has fewer replicas than first_seen, its share of all tokens is a lower bound: "
            "the other replicas count those tokens under another cause.",
            ("cause",),
            Column("replicas", COUNT, total(_counted(NOW, NOW.series(_MISSED)), "cause", "count")),
            sort="cause",
        ),
    ]
    why_absent = [
        listing(
            "Why causes are absent",
            "Which sources give no causes, and why? The status page and `kvgauge doctor` name the fix.",
            labels,
            Column("ranks", COUNT, total(without_repeated_source(absent), ", ".join(labels), "count")),
            sort="reason",
            empty="none, or not reported",
        ).height(6),
    ]
    return [measured, why_absent]


def misses() -> str:
    outcomes = [
        graph(
            "Share of prompt tokens by outcome",
            "When the hit ratio fell, which cause rose? The lines add up to 100% of the tracked tokens of the chosen "
            "models. A cause that nobody measures has no line.",
            RATIO,
            {
                HIT: _share(GRAPH, None),
                "{{cause}}": f"{_missed(GRAPH, 'cause')} / on () group_left () ({_tracked(GRAPH)} > 0)",
            },
            empty=IDLE,
        ),
        graph(
            "Prompt tokens by outcome",
            "How much traffic is behind each share?",
            TOKEN_RATE,
            {HIT: _hit(GRAPH), "{{cause}}": _missed(GRAPH, "cause")},
        ),
    ]
    models = listing(
        "Outcomes by model",
        "Which model misses, and why? The shares cover the time shown, on the replicas that are tracked now.",
        ("namespace", "model"),
        *(Column(title, RATIO, _share(_RANGE, cause, "namespace, model")) for cause, (title, _) in _OUTCOMES.items()),
        sort="Hit",
    ).height(6)
    details = [
        graph(
            "Estimated prefill seconds by cause",
            "What does each cause cost, in seconds of prefill a second? This is an estimate: its tokens, times the "
            "model's mean prefill time for a token. That is the wall time of requests, which overlap, so it is not "
            "GPU time. A model that reports no prefill time is left out.",
            "count:s/s",
            {"{{cause}}": _prefill_seconds()},
            empty=IDLE,
        ),
        graph(
            "Where prompts change",
            "How many tokens into a prompt does a changed_prefix miss begin? Look there for a timestamp, a name or "
            "an id. The figure is only as fine as its bucket, and each bucket is twice the last. "
            "It needs --events.inspect-tokens.",
            TOKENS,
            {"earliest tenth": _position(0.1), "median": _position(0.5), "latest tenth": _position(0.9)},
            empty="no change, or not reported",
        ),
    ]
    duplicates = graph(
        "Duplicate blocks",
        "How many blocks on each device does another replica's device hold too? Shared system prompts belong "
        "everywhere. Beyond those, copies take memory that prefix-aware routing would free.",
        COUNT,
        {SOURCE_LEGEND: located(total(_once(GRAPH, "kvcache_duplicate_blocks"), EACH_SOURCE, "max"))},
        empty="one replica, or not reported",
    )
    summary, replicas = _summary(), [*_by_replica(), duplicates]
    return build(
        "misses",
        "Why prompt tokens miss the KV cache: routing, too little memory, restarts, or prompts that change early.",
        {
            "Outcomes": [summary[:4], summary[4:], outcomes, [models]],
            "Cost and clues": [details],
            "Each replica": [replicas[first : first + 2] for first in range(0, len(replicas), 2)],
            "What is measured": _coverage(),
        },
    )
