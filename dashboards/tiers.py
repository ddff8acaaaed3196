"""The Tiers dashboard: what each tier holds, what moves, and what that costs."""

from .panels import BLOCK_RATE, BYTE_RATE, BYTES, COUNT, IDLE, RATE, RATIO, Panel, build, graph
from .promql import ratio, total
from .scopes import EACH_SOURCE, GRAPH, SOURCE_LEGEND, located


def _highest(name: str, by: str = "") -> str:
    """The largest of the sources' peaks. They came at different times, so their sum would mean nothing."""
    return total(GRAPH.series(name), by, "max")


def _contents() -> list[list[Panel]]:
    held, room = GRAPH.series("kvcache_tier_bytes"), GRAPH.series("kvcache_tier_capacity_bytes")
    return [
        [
            graph(
                "Bytes in each tier",
                "Where does the cache live, and how much room is left?",
                BYTES,
                {"{{tier}}": total(held, "tier"), "{{tier}} capacity": total(f"{room} and {held}", "tier")},
            ),
            graph(
                "Blocks in each tier",
                "How are blocks spread over the tiers? One on its way down counts in both. "
                "Sources may differ in the size of a block.",
                COUNT,
                {"{{tier}}": GRAPH.sum("kvcache_tier_blocks", "tier")},
            ),
            graph(
                "Peak bytes",
                "How much of each tier has any one source ever needed? A budget far above this is unused.",
                BYTES,
                {"{{tier}}": _highest("kvcache_tier_peak_bytes", "tier")},
            ),
        ],
        [
            graph(
                "Cached tokens",
                "How much context does the cache stand for, with the tokens past a sliding window?",
                COUNT,
                {"tokens": GRAPH.sum("kvcache_logical_tokens")},
            ),
            graph(
                "Sealed and protected blocks",
                "How many blocks are full and can be shared, and how many may not be moved or dropped?",
                COUNT,
                {
                    "sealed {{kind}}": GRAPH.sum("kvcache_sealed_blocks", "kind"),
                    "protected {{reason}}": GRAPH.sum("kvcache_protected_blocks", "reason"),
                },
            ),
            graph(
                "Unfinished blocks",
                "How much device memory is in blocks that are still being filled, and so cannot be offloaded?",
                BYTES,
                {"tails": GRAPH.sum("kvcache_mutable_tail_bytes")},
            ),
        ],
    ]


def _transfers() -> list[list[Panel]]:
    hits, misses = (GRAPH.rate(f"kvcache_demand_{outcome}_total") for outcome in ("hits", "misses"))
    return [
        [
            graph(
                "Time spent waiting",
                "What does offloading cost? The share of each source's time in which inference waited for blocks.",
                RATIO,
                {SOURCE_LEGEND: located(total(GRAPH.rate("kvcache_transfer_wait_seconds_total"), EACH_SOURCE))},
                top=0.2,
            ),
            graph(
                "Disk queue peak",
                "Has a source's disk queue ever filled? Its highest occupancy, as a share of its capacity.",
                RATIO,
                {SOURCE_LEGEND: located(total(_queue_peak(), EACH_SOURCE, "max"))},
            ),
        ],
        [
            graph(
                "Blocks moved",
                "Which tiers trade blocks with the device? Heavy traffic with long waits is thrashing.",
                BLOCK_RATE,
                {
                    "up from {{tier}}": GRAPH.sum("kvcache_promotions_total", "tier"),
                    "down to {{tier}}": GRAPH.sum("kvcache_demotions_total", "tier"),
                },
            ),
            graph(
                "Bytes moved",
                "How near are transfers, up and down together, to what the link or the disk can carry?",
                BYTE_RATE,
                {"all tiers": GRAPH.sum("kvcache_transfer_bytes_total")},
            ),
            graph(
                "Needed blocks found on the device",
                "Does the working set fit? Each of the rest had to be promoted first.",
                RATIO,
                {"found": ratio(total(f"{hits} and {misses}"), total(f"{hits} + {misses}"))},
                empty=IDLE,
            ),
            graph(
                "Needed blocks that were late",
                "How often was a block not on the device, and how often was it still on its way?",
                BLOCK_RATE,
                {"promoted": total(misses), "still in transfer": GRAPH.sum("kvcache_in_flight_waits_total")},
            ),
        ],
        [
            graph(
                "Blocks in transfer",
                "Are writes keeping up? A line that does not come back down is a backlog.",
                COUNT,
                {"{{operation}}": GRAPH.sum("kvcache_in_flight_blocks", "operation")},
            ),
            graph(
                "Host memory held by transfers",
                "How much host memory do unfinished transfers tie up, and what is the most for any one source?",
                BYTES,
                {
                    "{{operation}}": GRAPH.sum("kvcache_in_flight_bytes", "operation"),
                    "{{operation}} peak": _highest("kvcache_in_flight_peak_bytes", "operation"),
                },
            ),
            graph(
                "Disk queue backpressure",
                "Is the disk too slow now? Requests that found the queue full, and waited.",
                RATE,
                {"requests": GRAPH.sum("kvcache_disk_queue_backpressure_total")},
            ),
        ],
    ]


def _queue_peak() -> str:
    return ratio(*(GRAPH.series(f"kvcache_disk_queue_{which}_requests") for which in ("peak", "capacity")))


def _turnover() -> list[Panel]:
    return [
        graph(
            "Blocks made",
            "How fast does new KV arrive?",
            BLOCK_RATE,
            {"begun": GRAPH.sum("kvcache_tail_allocations_total"), "sealed": GRAPH.sum("kvcache_block_seals_total")},
        ),
        graph(
            "Blocks dropped",
            "Is reusable data being lost? Evicted blocks found no room; those past the window are no loss.",
            BLOCK_RATE,
            {
                "evicted": GRAPH.sum("kvcache_evicted_blocks_total"),
                "past the window": GRAPH.sum("kvcache_discarded_sliding_blocks_total"),
            },
        ),
        graph(
            "Failures and cancellations",
            "Do transfers, saves or loads fail? A cancellation is no fault: its sequence was reset or cropped.",
            RATE,
            {"failed": GRAPH.sum("kvcache_failures_total"), "cancelled": GRAPH.sum("kvcache_cancellations_total")},
            reference="cancelled",
        ),
    ]


def _remote() -> list[Panel]:
    def by_operation(name: str) -> dict[str, str]:
        return {"{{operation}}": GRAPH.sum(f"kvcache_remote_{name}_total", "operation")}

    return [
        graph(
            "Remote traffic",
            "Do replicas share prefixes? Writes without reads mean that no replica wants what another computed.",
            BYTE_RATE,
            by_operation("bytes"),
        ),
        graph(
            "Remote failures",
            "Is the store down, slow, full or damaged? The engine's log says which.",
            RATE,
            by_operation("failures"),
        ),
        graph(
            "Remote calls skipped",
            "How many lookups and writes go without the store, because it is failing or too slow?",
            RATE,
            by_operation("skipped"),
        ),
    ]


def _attention() -> list[Panel]:
    return [
        graph(
            "Bytes read by attention",
            "How much KV does full attention read? Decoding reads the whole context at every step.",
            BYTE_RATE,
            {"{{phase}}": GRAPH.sum("kvcache_full_attention_bytes_total", "phase")},
        ),
        graph(
            "Blocks read by attention",
            "In how many pieces is it read? Many blocks for few bytes argue for larger blocks.",
            BLOCK_RATE,
            {"{{phase}}": GRAPH.sum("kvcache_full_attention_blocks_total", "phase")},
        ),
        graph(
            "Attention's working memory",
            "How much device memory must stay free beside the budget? The most that any one source has used.",
            BYTES,
            {"peak": _highest("kvcache_attention_scratch_peak_bytes")},
        ),
    ]


def _prompt_caches() -> list[Panel]:
    counters = {"saved": "saves", "loaded": "loads", "shards read": "imported_shards"}
    return [
        graph(
            "Prompt caches",
            "Are saved prompt caches ever loaded?",
            RATE,
            {legend: GRAPH.sum(f"kvcache_prompt_cache_{name}_total") for legend, name in counters.items()},
        ),
        graph(
            "Prompt cache traffic",
            "How much disk traffic do prompt caches cause?",
            BYTE_RATE,
            {"written and read": GRAPH.sum("kvcache_prompt_cache_bytes_total")},
        ),
    ]


def _process() -> list[Panel]:
    # Sources in one process report the same figures, so these are never summed.
    faults = total(GRAPH.rate("kvcache_process_page_faults_total"), f"{EACH_SOURCE}, kind", "max")
    return [
        graph(
            "Peak resident memory",
            "How near has the engine's process come to its memory limit? The host tier is part of this.",
            BYTES,
            {SOURCE_LEGEND: located(_highest("kvcache_process_peak_rss_bytes", EACH_SOURCE))},
        ),
        graph(
            "Page faults",
            "Is the host short of memory? Major faults go to the disk.",
            RATE,
            {SOURCE_LEGEND + " {{kind}}": located(faults)},
        ),
    ]


def tiers() -> str:
    return build(
        "tiers",
        "What each tier of a KV cache holds, what moves between them, and what that costs.",
        {
            "Contents": _contents(),
            "Transfers": _transfers(),
            "Turnover": [_turnover()],
            "Remote tier": [_remote()],
            "Attention": [_attention()],
            "Prompt caches": [_prompt_caches()],
            "Process": [_process()],
        },
    )
