"""Every metric, declared once, with the report field behind it.

Exposition, the metrics reference, and the check that dashboards and rules name only real metrics all read this table.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from ...reports.layers import LAYER_FIELDS
from ...reports.paths import Path, split
from ..snapshot import Labels, Metric


@dataclass(frozen=True)
class Row:
    """A report field and its series. Where the path has a ``*``, the key found there becomes the label ``key``."""

    path: Path
    metric: Metric
    labels: Labels
    key: str | None


def _metric(name: str, help: str) -> Metric:
    return Metric(name, "counter" if name.endswith("_total") else "gauge", help)


def _one(name: str, help: str, path: str, key: str | None = None) -> list[Row]:
    return [Row(split(path), _metric(name, help), Labels(), key)]


def _by(name: str, help: str, label: str, **paths: str) -> list[Row]:
    metric = _metric(name, help)
    return [Row(split(path), metric, Labels(**{label: value}), None) for value, path in paths.items()]


def _residency(name: str, help: str, label: str, template: str, *values: str) -> list[Row]:
    return _by(name, help, label, **{value: f"residency.{template.format(value)}" for value in values})


_TIERS = ("device", "host", "disk")
_PHASES = ("prefill", "decode")

# fmt: off
SOURCE_ROWS = (
    *_one("kvcache_usage_ratio", "Usage as the backend defines it: pinned space in some, resident space in others.",
          "schedule.cache_usage"),
    *_by("kvcache_sequences", "Sequences that are running, or waiting to run.",
         "state", active="schedule.active_seqs", waiting="schedule.waiting_seqs"),
    *_one("kvcache_preemptions_total", "Running sequences that were stopped to free cache space.",
          "schedule.preemptions"),

    *_one("kvcache_tier_pinned_ratio", "Share of the tier that running requests and transfers hold.",
          "tiers.*.pinned_ratio", "tier"),
    *_one("kvcache_tier_resident_ratio", "Share of the tier that holds data, reusable prefixes included.",
          "tiers.*.resident_ratio", "tier"),
    *_one("kvcache_tier_capacity_bytes", "Size of the tier in bytes.", "tiers.*.capacity_bytes", "tier"),
    *_one("kvcache_tier_capacity_tokens", "Size of the tier in tokens.", "tiers.*.capacity_tokens", "tier"),
    *_one("kvcache_tier_stored_blocks_total", "Blocks that entered the tier's prefix cache.",
          "tiers.*.stored_blocks", "tier"),
    *_one("kvcache_tier_removed_blocks_total", "Blocks removed from the tier's prefix cache, other than by a clear.",
          "tiers.*.removed_blocks", "tier"),
    Row(split("tiers.*.block_lifetimes"),
        Metric("kvcache_tier_block_lifetime_seconds", "histogram",
               "Time from a block's store to its removal. Blocks that are still cached are not in it."),
        Labels(), "tier"),

    *_one("kvcache_prefix_query_tokens_total", "Prompt tokens looked up in the prefix cache.",
          "prefix_cache.query_tokens"),
    *_one("kvcache_prefix_hit_tokens_total", "Prompt tokens served from the cache, by the tier that held them.",
          "prefix_cache.hit_tokens.*", "tier"),
    *_one("kvcache_evicted_tokens_total", "Cached tokens dropped to make room.", "prefix_cache.evicted_tokens"),
    *_one("kvcache_forecast_query_tokens_total", "Prompt tokens looked up while the forecast was tracking.",
          "forecast.query_tokens"),
    *_one("kvcache_forecast_hit_tokens_total", "Prompt tokens that would have hit in a cache this many times as large.",
          "forecast.hit_tokens.*", "scale"),

    *_one("kvcache_logical_tokens", "Tokens that the longest layer stands for, even those past a window.",
          "residency.logical_cached_tokens"),
    *_residency("kvcache_sealed_blocks", "Full, immutable blocks, by what they hold.",
                "kind", "{}_blocks", "key_value", "compressed_latent"),
    *_residency("kvcache_tier_blocks", "Blocks in the tier. One on its way down counts in both tiers.",
                "tier", "{}_blocks", *_TIERS),
    *_residency("kvcache_tier_bytes", "Bytes in the tier: tails count on the device, and padding on the host.",
                "tier", "current_{}_bytes", *_TIERS),
    *_residency("kvcache_tier_peak_bytes", "Most bytes that the tier has admitted at once.",
                "tier", "peak_{}_bytes", *_TIERS),
    *_by("kvcache_in_flight_blocks", "Blocks in a transfer that has not finished.", "operation",
         disk_write="residency.in_flight_write_blocks", host_demotion="residency.in_flight_host_demotion_blocks"),
    *_by("kvcache_in_flight_bytes", "Host bytes that unfinished transfers hold.", "operation",
         disk_write="residency.in_flight_write_bytes", host_demotion="residency.in_flight_host_demotion_bytes"),
    *_by("kvcache_in_flight_peak_bytes", "Most host bytes that unfinished transfers have held at once.", "operation",
         disk_write="residency.peak_in_flight_write_bytes",
         host_demotion="residency.peak_in_flight_host_demotion_bytes"),
    *_one("kvcache_mutable_tail_bytes", "Bytes of blocks that are not yet full.", "residency.mutable_tail_bytes"),
    *_residency("kvcache_protected_blocks", "Recent blocks held on the device, and leading ones never dropped.",
                "reason", "protected_{}_blocks", "recent", "prefix"),
    *_one("kvcache_overflow_layers", "Layers that share the overflow row, for want of a row each.",
          "residency.per_layer_overflow_layers"),

    *_residency("kvcache_promotions_total", "Blocks brought to the device, by the tier they came from.",
                "tier", "{}_promotions", "host", "disk"),
    *_residency("kvcache_demotions_total", "Blocks moved down, by the tier they went to.",
                "tier", "{}_demotions", "host", "disk"),
    *_one("kvcache_transfer_bytes_total", "Bytes copied between tiers, up or down.", "residency.transfer_bytes"),
    *_one("kvcache_transfer_wait_seconds_total", "Time that inference spent waiting for blocks in transfer.",
          "residency.transfer_wait"),
    *_one("kvcache_evicted_blocks_total", "Blocks dropped because no tier had room.", "residency.evictions"),
    *_one("kvcache_discarded_sliding_blocks_total", "Blocks dropped once the attention window had passed them.",
          "residency.discarded_sliding_blocks"),
    *_one("kvcache_block_seals_total", "Blocks that became full, and so immutable.", "residency.block_seals"),
    *_one("kvcache_tail_allocations_total", "New, empty blocks begun.", "residency.tail_allocations"),
    *_one("kvcache_demand_hits_total", "Times that a block was needed and was on the device.", "residency.demand_hits"),
    *_one("kvcache_demand_misses_total", "Times that a block was needed and had to be promoted.",
          "residency.demand_misses"),
    *_one("kvcache_in_flight_waits_total", "Times that a needed block was still in transfer.",
          "residency.in_flight_waits"),
    *_one("kvcache_disk_queue_capacity_requests", "Requests that the disk queue can hold.", "residency.queue_capacity"),
    *_one("kvcache_disk_queue_peak_requests", "Most requests that the disk queue has held.",
          "residency.queue_peak_occupancy"),
    *_one("kvcache_disk_queue_backpressure_total", "Disk requests that found the queue full, and waited.",
          "residency.queue_backpressure"),
    *_one("kvcache_cancellations_total", "Transfers cancelled because their sequence was reset or cropped.",
          "residency.cancellations"),
    *_one("kvcache_failures_total", "Failed transfers, saves and loads.", "residency.failures"),

    *_residency("kvcache_full_attention_blocks_total", "Blocks and tails read by full attention.",
                "phase", "{}_full_attention_blocks", *_PHASES),
    *_residency("kvcache_full_attention_bytes_total", "Bytes read by full attention.",
                "phase", "{}_full_attention_bytes", *_PHASES),
    *_one("kvcache_attention_scratch_peak_bytes", "Most working memory that attention has used at once.",
          "residency.attention_scratch_peak_bytes"),
    *_one("kvcache_prompt_cache_saves_total", "Prompt caches written.", "residency.prompt_cache_saves"),
    *_one("kvcache_prompt_cache_loads_total", "Prompt caches read.", "residency.prompt_cache_loads"),
    *_one("kvcache_prompt_cache_bytes_total", "Bytes of KV in the prompt caches written and read.",
          "residency.prompt_cache_bytes"),
    *_one("kvcache_prompt_cache_imported_shards_total", "Shard files in the prompt caches read.",
          "residency.imported_buffered_shards"),
    *_one("kvcache_process_peak_rss_bytes", "Largest resident set that the sender's process has had.",
          "residency.process_rss_bytes"),
    *_residency("kvcache_process_page_faults_total", "Page faults in the sender's process.",
                "kind", "process_{}_page_faults", "minor", "major"),
)

# These carry no source: several sources may share one card.
GPU_ROWS = (
    *_one("kvcache_gpu_memory_used_bytes", "GPU memory in use by all processes, from NVML.",
          "gpus.*.memory_used_bytes", "uuid"),
    *_one("kvcache_gpu_memory_total_bytes", "GPU memory installed, from NVML.", "gpus.*.memory_total_bytes", "uuid"),
    *_one("kvcache_gpu_utilization_ratio", "Share of NVML's last sample period in which a kernel ran.",
          "gpus.*.utilization_ratio", "uuid"),
    *_one("kvcache_gpu_pcie_received_bytes_total", "Bytes that the GPU received over PCIe, from NVML.",
          "gpus.*.pcie_received_bytes", "uuid"),
    *_one("kvcache_gpu_pcie_sent_bytes_total", "Bytes that the GPU sent over PCIe, from NVML.",
          "gpus.*.pcie_sent_bytes", "uuid"),
)
# fmt: on


def _layer_rows() -> Iterator[Row]:
    metrics: dict[Metric, Metric] = {}
    for row in SOURCE_ROWS:
        if row.path[0] == "residency" and row.path[1] in LAYER_FIELDS:
            name = row.metric.name.replace("kvcache_", "kvcache_layer_", 1)
            metric = metrics.setdefault(row.metric, _metric(name, f"By layer. {row.metric.help}"))
            yield Row(row.path[1:], metric, row.labels, "layer")


# Their paths start at a layer's stats.
LAYER_ROWS = tuple(_layer_rows())

SOURCE_UP = _metric("kvcache_source_up", "1 while every rank of the source is reporting, else 0.")
LAST_REPORT = _metric("kvcache_source_last_report_timestamp_seconds", "When the source's last report arrived.")
SOURCE_INFO = _metric("kvcache_source_info", "1, with the source's engine, its version and its kind of prefix cache.")
SIGNAL_ABSENT = _metric("kvcache_signal_absent", "1 while a headline signal has no sample, with the reason.")

BUILD_INFO = _metric("kvgauge_build_info", "1, with the exporter's version.")
REPORTS_ACCEPTED = _metric("kvgauge_reports_accepted_total", "Pushed reports that were taken, whole or in part.")
REPORTS_PARTIAL = _metric("kvgauge_reports_partial_total", "Accepted reports of which some value was left out.")
REPORTS_REFUSED = _metric("kvgauge_reports_refused_total", "Pushed reports that were not taken.")
EVENT_BATCHES = _metric("kvgauge_event_batches_total", "Batches of KV events taken, live or replayed.")
EVENTS_MALFORMED = _metric("kvgauge_events_malformed_total", "KV event messages and events skipped as unreadable.")
EVENT_GAPS = _metric("kvgauge_event_gaps_total", "Times that KV events were lost, and the tracked blocks dropped.")
EVENT_BLOCKS = _metric("kvgauge_event_tracked_blocks", "Cached and evicted blocks held, against --events.max-blocks.")
COLLECTOR_SUCCESS = _metric("kvgauge_scrape_collector_success", "1 if the collector worked in this scrape, else 0.")
COLLECTOR_DURATION = _metric(
    "kvgauge_scrape_collector_duration_seconds", "Time that the collector took in this scrape."
)

# The metrics that no one field fills, with their labels beyond the source's own.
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
    **dict.fromkeys((EVENT_BATCHES, EVENTS_MALFORMED, EVENT_GAPS, EVENT_BLOCKS), ("source",)),
    COLLECTOR_SUCCESS: ("collector",),
    COLLECTOR_DURATION: ("collector",),
}

REPORT_METRICS = (*STATE_METRICS, *dict.fromkeys(row.metric for row in (*SOURCE_ROWS, *LAYER_ROWS, *GPU_ROWS)))
METRICS = (*REPORT_METRICS, *EXPORTER_METRICS)
