"""The table of all metrics. Each is declared once: in its signal's file, or here if it belongs to no signal.

The metrics page, the metrics reference, and the check that dashboards name only real metrics all read this table.
"""

from collections.abc import Iterator
from fnmatch import fnmatchcase

from ...reports.layers import LAYER_FIELDS, RESIDENCY_TIERS
from ..rows import Metric, Row, labelled_rows, metric, residency_rows, row, summary_row
from ..signals import SIGNALS

_PHASES = ("prefill", "decode")

# fmt: off
_OTHER_ROWS = (
    row("kvcache_prefill_seconds_total", "Time that requests spent in prefill.", "timing.prefill_seconds"),
    row("kvcache_prefill_tokens_total", "Prompt tokens that were computed in prefill.", "timing.prefill_tokens"),
    summary_row("kvcache_first_token_seconds", "Time from a request's arrival to its first token.",
        "timing.first_token"),
    summary_row("kvcache_queue_seconds", "The part of the time to the first token that a request spent waiting.",
        "timing.queue"),
    *residency_rows("kvcache_promotions_total", "Blocks brought to the device, by the tier they came from.", "tier",
        "{}_promotions", *RESIDENCY_TIERS[1:]),
    *residency_rows("kvcache_demotions_total", "Blocks moved down, by the tier they went to.", "tier", "{}_demotions",
        *RESIDENCY_TIERS[1:]),
    row("kvcache_transfer_bytes_total", "Bytes copied between tiers, up or down.", "residency.transfer_bytes"),
    row("kvcache_transfer_wait_seconds_total", "Time that inference spent waiting for blocks in transfer.",
        "residency.transfer_wait"),
    row("kvcache_evicted_blocks_total", "Blocks dropped because no tier had room.", "residency.evictions"),
    row("kvcache_discarded_sliding_blocks_total", "Blocks dropped once the attention window had passed them.",
        "residency.discarded_sliding_blocks"),
    row("kvcache_block_seals_total", "Blocks that became full, and so immutable.", "residency.block_seals"),
    row("kvcache_tail_allocations_total", "New, empty blocks begun.", "residency.tail_allocations"),
    row("kvcache_demand_hits_total", "Times that a block was needed and was on the device.", "residency.demand_hits"),
    row("kvcache_demand_misses_total", "Times that a block was needed and had to be promoted.",
        "residency.demand_misses"),
    row("kvcache_in_flight_waits_total", "Times that a needed block was still in transfer.",
        "residency.in_flight_waits"),
    row("kvcache_disk_queue_capacity_requests", "Requests that the disk queue can hold.", "residency.queue_capacity"),
    row("kvcache_disk_queue_peak_requests", "Most requests that the disk queue has held.",
        "residency.queue_peak_occupancy"),
    row("kvcache_disk_queue_backpressure_total", "Disk requests that found the queue full, and waited.",
        "residency.queue_backpressure"),
    row("kvcache_cancellations_total", "Transfers cancelled because their sequence was reset or cropped.",
        "residency.cancellations"),
    row("kvcache_failures_total", "Failed transfers, saves and loads.", "residency.failures"),
    *labelled_rows("kvcache_remote_bytes_total", "Bytes read from the remote tier, and written to it.", "operation",
        read="remote.read_bytes", write="remote.written_bytes"),
    *labelled_rows("kvcache_remote_failures_total", "Calls of the remote tier that failed, were late or gave damage.",
        "operation", read="remote.failed_reads", write="remote.failed_writes"),
    *labelled_rows("kvcache_remote_skipped_total", "Lookups and block writes that went without the remote tier.",
        "operation", read="remote.skipped_reads", write="remote.skipped_writes"),
    *residency_rows("kvcache_full_attention_blocks_total", "Blocks and tails read by full attention.", "phase",
        "{}_full_attention_blocks", *_PHASES),
    *residency_rows("kvcache_full_attention_bytes_total", "Bytes read by full attention.", "phase",
        "{}_full_attention_bytes", *_PHASES),
    row("kvcache_attention_scratch_peak_bytes", "Most working memory that attention has used at once.",
        "residency.attention_scratch_peak_bytes"),
    row("kvcache_prompt_cache_saves_total", "Prompt caches written.", "residency.prompt_cache_saves"),
    row("kvcache_prompt_cache_loads_total", "Prompt caches read.", "residency.prompt_cache_loads"),
    row("kvcache_prompt_cache_bytes_total", "Bytes of KV in the prompt caches written and read.",
        "residency.prompt_cache_bytes"),
    row("kvcache_prompt_cache_imported_shards_total", "Shard files in the prompt caches read.",
        "residency.imported_buffered_shards"),
    row("kvcache_process_peak_rss_bytes", "Largest resident set that the sender's process has had.",
        "residency.process_rss_bytes"),
    *residency_rows("kvcache_process_page_faults_total", "Page faults in the sender's process.", "kind",
        "process_{}_page_faults", "minor", "major"),
)
# fmt: on

# The page lists families in this order of their paths, and then as they are declared.
_PAGE_ORDER = ("schedule.*", "tiers.*_ratio", "tiers.*", "prefix_cache.*", "forecast.*", "misses.*", "*")


def _place_on_page(declared: Row) -> int:
    return next(place for place, pattern in enumerate(_PAGE_ORDER) if fnmatchcase(".".join(declared.path), pattern))


_SIGNAL_ROWS = [each for signal in SIGNALS.values() if signal.per_source for each in signal.rows]
SOURCE_ROWS = tuple(sorted([*_SIGNAL_ROWS, *_OTHER_ROWS], key=_place_on_page))
GPU_ROWS = tuple(each for signal in SIGNALS.values() if not signal.per_source for each in signal.rows)


def _layer_rows() -> Iterator[Row]:
    """A second row for each field that layers have too. Its path starts at a layer's stats."""
    metrics: dict[Metric, Metric] = {}
    for total in SOURCE_ROWS:
        if total.path[0] == "residency" and (field := total.path[1]) in LAYER_FIELDS:
            name = total.metric.name.replace("kvcache_", "kvcache_layer_", 1)
            family = metrics.setdefault(total.metric, metric(name, f"By layer. {total.metric.help}"))
            yield Row((field,), family, total.labels, "layer")


LAYER_ROWS = tuple(_layer_rows())

SOURCE_UP = metric("kvcache_source_up", "1 while every rank of the source is reporting, else 0.")
LAST_REPORT = metric("kvcache_source_last_report_timestamp_seconds", "When the source's last report arrived.")
SOURCE_INFO = metric("kvcache_source_info", "1, with the source's engine, its version and its kind of prefix cache.")
SIGNAL_ABSENT = metric("kvcache_signal_absent", "1 while a headline signal has no sample, with the reason.")

BUILD_INFO = metric("kvgauge_build_info", "1, with the exporter's version.")
REPORTS_ACCEPTED = metric("kvgauge_reports_accepted_total", "Pushed reports that were taken, whole or in part.")
REPORTS_PARTIAL = metric("kvgauge_reports_partial_total", "Accepted reports of which some value was left out.")
REPORTS_REFUSED = metric("kvgauge_reports_refused_total", "Pushed reports that were not taken.")
EVENT_BATCHES = metric("kvgauge_event_batches_total", "Batches of KV events taken, live or replayed.")
EVENTS_MALFORMED = metric("kvgauge_events_malformed_total", "KV event messages and events skipped as unreadable.")
EVENT_GAPS = metric("kvgauge_event_gaps_total", "Times that KV events were lost, and the tracked blocks dropped.")
EVENT_BLOCKS = metric("kvgauge_event_tracked_blocks", "Cached and evicted blocks held, against --events.max-blocks.")
EVENT_SAMPLE = metric("kvgauge_event_sample_ratio", "The share of blocks that is tracked; of several ranks, the least.")
EVENT_RANKS = metric(
    "kvgauge_event_ranks", "Ranks whose KV events are in this state. In known, every device scale counts."
)
DISCOVERY_SUCCESS = metric("kvgauge_discovery_success", "1 while discovery works, and 0 while it keeps old targets.")
DISCOVERY_TARGETS = metric("kvgauge_discovery_targets", "Discovered engines that are followed.")
DISCOVERY_SKIPPED = metric("kvgauge_discovery_skipped_targets", "Discovered engines that are not. The log says why.")
COLLECTOR_SUCCESS = metric("kvgauge_scrape_collector_success", "1 if the collector worked in this scrape, else 0.")
COLLECTOR_DURATION = metric("kvgauge_scrape_collector_duration_seconds", "Time that the collector took in this scrape.")

# The metrics that do not come from a single report field, each with the labels that it has besides the source's.
STATE_METRICS = {
    SOURCE_UP: (),
    LAST_REPORT: (),
    SOURCE_INFO: ("backend", "version", "prefix_cache_backend"),
    SIGNAL_ABSENT: ("signal", "reason"),
}
EXPORTER_METRICS = {
    BUILD_INFO: ("version",),
    REPORTS_ACCEPTED: (),
    REPORTS_PARTIAL: (),
    REPORTS_REFUSED: ("reason",),
    **dict.fromkeys((EVENT_BATCHES, EVENTS_MALFORMED, EVENT_GAPS, EVENT_BLOCKS, EVENT_SAMPLE), ("source",)),
    EVENT_RANKS: ("source", "state"),
    **dict.fromkeys((DISCOVERY_SUCCESS, DISCOVERY_TARGETS, DISCOVERY_SKIPPED), ("mechanism",)),
    COLLECTOR_SUCCESS: ("collector",),
    COLLECTOR_DURATION: ("collector",),
}

REPORT_METRICS = (*STATE_METRICS, *dict.fromkeys(each.metric for each in (*SOURCE_ROWS, *LAYER_ROWS, *GPU_ROWS)))
METRICS = (*REPORT_METRICS, *EXPORTER_METRICS)
