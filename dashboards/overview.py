"""The Overview dashboard: how full a fleet's caches are, their hit ratio, and which sources are not reporting."""

from .panels import (
    BYTE_RATE,
    COUNT,
    IDLE,
    RATE,
    RATIO,
    SECONDS,
    SOURCES_HEIGHT,
    TOKEN_RATE,
    YES_OR_NO,
    Column,
    Panel,
    build,
    graph,
    listing,
    number,
)
from .promql import CACHE, PINNED, RESIDENT, SOURCE, TARGET, ratio, total
from .scopes import EACH_SOURCE, GRAPH, NOW, SOURCE_LEGEND, SOURCES, TARGETS, located, without_repeated_source

_DEVICE = 'tier="device"'
_USAGE = GRAPH.series("kvcache_usage_ratio")
_FIRST_TOKEN, _QUEUE = "kvcache_first_token_seconds", "kvcache_queue_seconds"
_SIDECARS = TARGETS.sidecars()


def _of_chosen_models(name: str) -> str:
    """Apply the model filter to a series that has no model label. A source that never named its model is kept."""
    others = [SOURCES.series(each, 'model!~"$model|"') for each in ("kvcache_source_info", "kvcache_signal_absent")]
    return f"({SOURCES.series(name)} unless on ({SOURCE}) ({' or '.join(others)}))"


def _labelled(expression: str, state: str) -> str:
    return f'label_replace({expression}, "state", "{state}", "reason", "(.*)")'


_UP = _of_chosen_models("kvcache_source_up")
_UNCOUNTED = f"{_UP} unless on ({SOURCE}) {GRAPH.series(PINNED, _DEVICE)} or {_UP} == 0"
_PODS_LEFT_OUT = total(total(f"{total(_UNCOUNTED, SOURCE, 'group')} or 1 - {_SIDECARS}", TARGET, "max"))

_INFO = GRAPH.series("kvcache_source_info")
# A rank that is down has no info series, and gives the same reason for every signal.
_DOWN = SOURCES.series("kvcache_signal_absent", 'signal="usage"', 'model=~"$model|"')
_STATE_LABELS = ("namespace", "pod", "instance", "source", "dp_rank", "model", "backend", "state")
_STATES = "\nor ".join(
    (
        _labelled(_INFO, "reporting"),
        _labelled(f"(1 - {_DOWN}) unless on ({CACHE}) {SOURCES.series('kvcache_source_info')}", "$1"),
        _labelled(f"{_SIDECARS} == 0", "sidecar not scraped"),
    )
)
_ABSENT = f"{GRAPH.series('kvcache_signal_absent')} and on ({CACHE}) {_INFO}"


def overview() -> str:
    now = [
        number(
            "Pinned",
            "The share of the device tier that running requests hold. Near 100%, new requests wait. "
            "It is weighted by capacity if every source gives one.",
            RATIO,
            NOW.fill(PINNED, "", _DEVICE),
            warn_from=0.9,
        ),
        number(
            "Resident",
            "The share of the device tier that holds data, reusable prefixes included. "
            "A warm cache is near 100%, and that is healthy.",
            RATIO,
            NOW.fill(RESIDENT, "", _DEVICE),
        ),
        number(
            "Hit ratio",
            "The share of prompt tokens served from any tier, over 5 minutes. An idle cache has none.",
            RATIO,
            NOW.hit_ratio(),
            empty=IDLE,
        ),
        number(
            "First token",
            "The mean time from a request's arrival to its first token, over 5 minutes.",
            SECONDS,
            NOW.mean(_FIRST_TOKEN),
            empty=IDLE,
        ),
        number(
            "Queue",
            "The part of that time which a request spent waiting to be run.",
            SECONDS,
            NOW.mean(_QUEUE),
            empty=IDLE,
        ),
        number(
            "Waiting",
            "Sequences that wait to run. With pinned space near 100%, the cache is what they wait for.",
            COUNT,
            total(NOW.series("kvcache_sequences", 'state="waiting"')),
        ),
    ]
    health = [
        number("Sources up", "Sources that are reporting.", COUNT, total(_UP)),
        number(
            "Sources down",
            "Sources that have gone silent, cannot be read, or are expected and have not reported. "
            "The table Sources, under Reporting, says which.",
            COUNT,
            total(f"1 - {_UP}"),
            warn_from=1,
        ),
        number(
            "Sidecars down",
            "Sidecars that Prometheus cannot scrape, whatever model or source is chosen. "
            "Their sources count as neither up nor down.",
            COUNT,
            total(f"1 - {_SIDECARS}"),
            warn_from=1,
        ),
        number(
            "Pods left out",
            "Pods that Pinned does not cover, or covers in part: the sidecar or a source is down, "
            "or the source has no such figure.",
            COUNT,
            _PODS_LEFT_OUT,
            warn_from=1,
        ),
    ]
    space = [
        graph(
            "Pinned beside resident",
            "Is the device tier full of work, or only of reusable prefixes? Each line is the mean of the sources "
            "that report it; where those are the same, the space between the lines can be freed.",
            RATIO,
            {"pinned": GRAPH.fill(PINNED, "", _DEVICE), "resident": GRAPH.fill(RESIDENT, "", _DEVICE)},
        ),
        graph(
            "Fill of each tier",
            "Which tiers hold data? A lower tier that stays empty is larger than the traffic needs.",
            RATIO,
            {"{{tier}}": GRAPH.fill(RESIDENT, "tier")},
        ),
        graph(
            "Sequences",
            "How many sequences run, and how many wait?",
            COUNT,
            {"{{state}}": GRAPH.sum("kvcache_sequences", "state")},
        ),
        graph(
            "Preemptions",
            "Are running sequences being stopped to free space? Each has to be computed or loaded again.",
            RATE,
            {"sequences": GRAPH.sum("kvcache_preemptions_total")},
        ),
    ]
    space_by_source = [
        graph(
            "Pinned by source",
            "Is the load even? One source far above the rest points at routing, and not at cache size.",
            RATIO,
            {SOURCE_LEGEND: located(total(GRAPH.series(PINNED, _DEVICE), EACH_SOURCE, "max"))},
        ),
        graph(
            "Usage by source",
            "What does each source itself call usage? Some mean pinned space and some resident, so it is not averaged.",
            RATIO,
            {SOURCE_LEGEND: located(total(_USAGE, EACH_SOURCE, "max"))},
        ),
    ]
    reuse = [
        graph(
            "Hit ratio by tier",
            "What share of prompt tokens does each tier serve? The tiers add up to the hit ratio; "
            "'unknown' is from sources that do not name the tier.",
            RATIO,
            {
                "{{tier}}": f"{GRAPH.hits('tier')} / on () group_left () ({GRAPH.queries()} > 0)",
                "all tiers": GRAPH.hit_ratio(),
            },
            empty=IDLE,
            reference="all tiers",
        ),
        graph(
            "Prompt tokens",
            "How much traffic is behind the hit ratio, and how fast are cached tokens dropped to make room? "
            "Not every source reports the tokens that it drops.",
            TOKEN_RATE,
            {
                "looked up": GRAPH.queries(),
                "hit": GRAPH.hits(),
                "evicted, where reported": GRAPH.sum("kvcache_evicted_tokens_total"),
            },
        ),
    ]
    reuse_by_source = [
        graph(
            "Hit ratio by source",
            "Does every source get reusable traffic? A new pod starts low, and should catch up.",
            RATIO,
            {SOURCE_LEGEND: located(GRAPH.hit_ratio(EACH_SOURCE))},
            empty=IDLE,
        ),
        graph(
            "First token by source",
            "Which source is slow? Compare it with the hit ratio by source.",
            SECONDS,
            {SOURCE_LEGEND: located(GRAPH.mean(_FIRST_TOKEN, EACH_SOURCE))},
            empty=IDLE,
        ),
    ]
    sources = listing(
        "Sources",
        "Who is not reporting, and why? Those that are down come first.",
        _STATE_LABELS,
        Column("up", YES_OR_NO, total(without_repeated_source(_STATES), ", ".join(_STATE_LABELS), "min")),
        sort="up",
    )
    gaps = [
        listing(
            "Signals that are absent",
            "Why is a panel empty, though its source is up? `kvgauge doctor` names the flag that would fill it.",
            ("signal", "reason", "source", "model"),
            Column("sources", COUNT, total(without_repeated_source(_ABSENT), "signal, reason, source, model", "count")),
            sort="signal",
            empty="none, or not reported",
        ).height(SOURCES_HEIGHT),
        graph(
            "Age of the last report",
            "How fresh are these figures? A pushed report stops being served at the TTL.",
            SECONDS,
            {"{{where}} {{source}}": located(total(_report_age(), EACH_SOURCE, "max"))},
        ),
    ]
    return build(
        "overview",
        "How full the KV caches of a fleet are, whether they pay, and who is not reporting.",
        {
            "Now": [now, health],
            "Space": [space, space_by_source],
            "Reuse and time": [reuse + _times(), reuse_by_source],
            "Reporting": [[sources], gaps],
            "GPUs": [_gpus()],
        },
    )


def _times() -> list[Panel]:
    seconds, tokens = GRAPH.rate("kvcache_prefill_seconds_total"), GRAPH.rate("kvcache_prefill_tokens_total")
    # An engine counts a request's prefill along with its wait, but its first token perhaps for all ranks together.
    requests = GRAPH.rate(f"{_QUEUE}_count")

    def seconds_per(rate: str) -> str:
        """Over the caches that report both."""
        return ratio(total(f"{seconds} and {rate}"), total(f"{rate} and {seconds}"))

    return [
        graph(
            "Time to first token",
            "Is a slow first token due to misses, or to the queue? Prefill grows as the hit ratio falls or prompts "
            "lengthen, and the queue grows with load. Each line is the mean of the sources that report it.",
            SECONDS,
            {"first token": GRAPH.mean(_FIRST_TOKEN), "queue": GRAPH.mean(_QUEUE), "prefill": seconds_per(requests)},
            empty=IDLE,
        ),
        graph(
            "Cost of a miss",
            "How long does a request spend in prefill for every 1,000 tokens that missed? If this holds still while "
            "prefill grows, more tokens are missing. If it grows too, the engine itself has slowed.",
            SECONDS,
            {"prefill of 1,000 tokens": f"1000 * {seconds_per(tokens)}"},
            empty=IDLE,
        ),
    ]


def _report_age() -> str:
    """The age of the last report at the time of the scrape. With ``time()`` it would grow between scrapes."""
    name = "kvcache_source_last_report_timestamp_seconds"
    return f"clamp_min(timestamp({SOURCES.series(name)}) - {_of_chosen_models(name)}, 0)"


def _gpus() -> list[Panel]:
    # Two sidecars may see one card, so it is their maximum and never their sum.
    def card(expression: str) -> str:
        return total(expression, "uuid", "max")

    used, installed = (card(TARGETS.series(f"kvcache_gpu_memory_{which}_bytes")) for which in ("used", "total"))
    shared = " Cards follow the pod and instance variables, and not the model or source."
    return [
        graph(
            "GPU memory",
            "Is there room on the card for a larger cache? This counts all processes." + shared,
            RATIO,
            {"{{uuid}}": ratio(used, installed)},
        ),
        graph(
            "GPU utilization",
            "Is the card working? Low while sequences wait means that something else holds them up." + shared,
            RATIO,
            {"{{uuid}}": card(TARGETS.series("kvcache_gpu_utilization_ratio"))},
        ),
        graph(
            "PCIe traffic",
            "How busy is the link that offloaded blocks cross? It is empty where the driver's counters wrap." + shared,
            BYTE_RATE,
            {
                f"{way} {{{{uuid}}}}": card(TARGETS.rate(f"kvcache_gpu_pcie_{way}_bytes_total"))
                for way in ("received", "sent")
            },
        ),
    ]
