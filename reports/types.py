"""The report: what one cache says about itself at one moment.

Every value is optional. ``None`` means "not reported", and never becomes a sample.
"""

import sys
from typing import Annotated, Generic, Literal, TypeVar

from msgspec import Meta, Struct

from .tiers import HitTier, Tier

MAX_COUNT = 2**64 - 1
MAX_NAME_LENGTH = 256
MAX_LAYER_ROWS = 128

# msgspec's own bounds stop at 2^63 - 1; the lenient decoder accepts the rest of the range, up to MAX_COUNT.
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Ratio = Annotated[float, Meta(ge=0, le=1)]
Seconds = Annotated[float, Meta(ge=0, le=sys.float_info.max)]
Name = Annotated[str, Meta(max_length=MAX_NAME_LENGTH)]

Scale = Literal["0.25", "0.5", "1", "2", "4", "8"]
# The upper bounds, in seconds, of the buckets of block lifetimes.
LifetimeBound = Literal["1", "5", "15", "60", "300", "900", "3600", "14400", "86400"]
# The upper bounds, in tokens, of the buckets of positions in a prompt.
PositionBound = Literal["16", "32", "64", "128", "256", "512", "1024", "2048", "4096", "8192", "16384", "65536"]
# A missed token takes the first of these that fits.
MissCause = Literal["bypassed", "other_replica", "evicted", "cleared", "changed_prefix", "first_seen"]
SignalName = Literal["usage", "capacity", "residency", "prefix_hits", "forecast", "miss_causes", "gpu"]
Reason = Literal[
    "not_reported",
    "unsupported",
    "disabled",
    "no_traffic",
    "stale",
    "unreachable",
    "invalid",
    "unreliable",
    "incomplete",
]


class _Part(Struct, omit_defaults=True, forbid_unknown_fields=True, repr_omit_defaults=True):
    """The base of every part of a report."""


class ScheduleMetrics(_Part, kw_only=True):
    """The scheduler's view. ``cache_usage`` is the backend's own fraction, and is never derived."""

    cache_usage: Ratio | None = None
    active_seqs: Count | None = None
    waiting_seqs: Count | None = None
    preemptions: Count | None = None
    # These are accepted and ignored, because an allocator that always sends free_blocks=0 would always read as full.
    total_blocks: Count | None = None
    free_blocks: Count | None = None


class CacheLayerResidencyStats(_Part, kw_only=True):
    """The residency figures that exist for a single layer."""

    logical_cached_tokens: Count | None = None
    key_value_blocks: Count | None = None
    compressed_latent_blocks: Count | None = None
    device_blocks: Count | None = None
    host_blocks: Count | None = None
    disk_blocks: Count | None = None
    current_device_bytes: Count | None = None
    current_host_bytes: Count | None = None
    current_disk_bytes: Count | None = None
    in_flight_write_blocks: Count | None = None
    in_flight_write_bytes: Count | None = None
    in_flight_host_demotion_blocks: Count | None = None
    in_flight_host_demotion_bytes: Count | None = None
    mutable_tail_bytes: Count | None = None
    protected_recent_blocks: Count | None = None
    protected_prefix_blocks: Count | None = None
    host_promotions: Count | None = None
    disk_promotions: Count | None = None
    host_demotions: Count | None = None
    disk_demotions: Count | None = None
    transfer_bytes: Count | None = None
    transfer_wait: Seconds | None = None
    demand_hits: Count | None = None
    demand_misses: Count | None = None
    in_flight_waits: Count | None = None
    failures: Count | None = None
    prefill_full_attention_blocks: Count | None = None
    prefill_full_attention_bytes: Count | None = None
    decode_full_attention_blocks: Count | None = None
    decode_full_attention_bytes: Count | None = None
    attention_scratch_peak_bytes: Count | None = None


class CacheLayerResidencyReport(_Part):
    """One layer's row."""

    global_layer: Count
    stats: CacheLayerResidencyStats | None = None


class CacheResidencyReport(CacheLayerResidencyStats, kw_only=True):
    """Where the cache's blocks are and how they move: the layer figures summed, and figures that no layer has."""

    peak_device_bytes: Count | None = None
    peak_host_bytes: Count | None = None
    peak_disk_bytes: Count | None = None
    peak_in_flight_write_bytes: Count | None = None
    peak_in_flight_host_demotion_bytes: Count | None = None
    per_layer: list[CacheLayerResidencyReport] | None = None
    per_layer_overflow_layers: Count | None = None
    per_layer_overflow: CacheLayerResidencyStats | None = None
    evictions: Count | None = None
    discarded_sliding_blocks: Count | None = None
    block_seals: Count | None = None
    tail_allocations: Count | None = None
    queue_capacity: Count | None = None
    queue_peak_occupancy: Count | None = None
    queue_backpressure: Count | None = None
    cancellations: Count | None = None
    prompt_cache_saves: Count | None = None
    prompt_cache_loads: Count | None = None
    prompt_cache_bytes: Count | None = None
    imported_buffered_shards: Count | None = None
    process_rss_bytes: Count | None = None
    process_minor_page_faults: Count | None = None
    process_major_page_faults: Count | None = None


_Bound = TypeVar("_Bound", bound=str)
_Sum = TypeVar("_Sum", bound=float)


class HistogramOf(_Part, Generic[_Bound, _Sum], kw_only=True):
    """The base of a report's histograms. Each subclass names its own bucket bounds, and the type of its sum."""

    buckets: dict[_Bound, Count] | None = None
    count: Count | None = None
    sum: _Sum | None = None


class Histogram(HistogramOf[LifetimeBound, Seconds], kw_only=True):
    """How many of ``count`` durations were at most each bound, and their sum."""


class TierReport(_Part, kw_only=True):
    """One tier's size and fill. Pinned space is held by running requests; resident space holds any data."""

    capacity_bytes: Count | None = None
    capacity_tokens: Count | None = None
    pinned_ratio: Ratio | None = None
    resident_ratio: Ratio | None = None
    stored_blocks: Count | None = None
    removed_blocks: Count | None = None
    block_lifetimes: Histogram | None = None


class RemoteReport(_Part, kw_only=True):
    """The remote tier's size, and the sender's traffic with it. A skipped read or write was not tried."""

    current_bytes: Count | None = None
    read_bytes: Count | None = None
    written_bytes: Count | None = None
    failed_reads: Count | None = None
    failed_writes: Count | None = None
    skipped_reads: Count | None = None
    skipped_writes: Count | None = None


class PrefixCacheReport(_Part, kw_only=True):
    """Prompt tokens looked up, and those served from each tier, since the sender started."""

    backend: Name | None = None
    query_tokens: Count | None = None
    hit_tokens: dict[HitTier, Count] | None = None
    evicted_tokens: Count | None = None


class Summary(_Part, kw_only=True):
    """How many durations there were, and their sum."""

    count: Count | None = None
    sum: Seconds | None = None


class TimingReport(_Part, kw_only=True):
    """Where requests spent the time to their first token, since the sender started.

    ``queue`` is the part of ``first_token`` that was spent waiting. ``prefill_tokens`` leaves out those that hit.
    """

    prefill_seconds: Seconds | None = None
    prefill_tokens: Count | None = None
    first_token: Summary | None = None
    queue: Summary | None = None


class ForecastReport(_Part, kw_only=True):
    """Tokens that would have hit in a cache some multiple of today's size, and the tokens looked up meanwhile.

    ``tier_hit_tokens`` is for one tier alone at that size. ``actual_hit_tokens`` really hit, of the same lookups.
    """

    query_tokens: Count | None = None
    hit_tokens: dict[Scale, Count] | None = None
    tier_hit_tokens: dict[Tier, dict[Scale, Count]] | None = None
    actual_hit_tokens: Count | None = None


class PositionHistogram(HistogramOf[PositionBound, Count], kw_only=True):
    """How many of ``count`` positions in a prompt were at most each bound, and their sum."""


class MissReport(_Part, kw_only=True):
    """The prompt tokens that missed, by cause, and the tokens looked up meanwhile.

    A cause that the sender cannot measure is left out. ``duplicate_blocks`` are on another replica's device too.
    """

    query_tokens: Count | None = None
    tokens: dict[MissCause, Count] | None = None
    changed_prefix_positions: PositionHistogram | None = None
    duplicate_blocks: Count | None = None


class GpuReport(_Part, kw_only=True):
    """NVML's readings of one card or MIG device."""

    memory_used_bytes: Count | None = None
    memory_total_bytes: Count | None = None
    utilization_ratio: Ratio | None = None
    pcie_received_bytes: Count | None = None
    pcie_sent_bytes: Count | None = None


class Report(_Part, kw_only=True):
    """Everything one source knows. It replaces the previous report of the same source and dp_rank, whole."""

    source: Name | None = None
    model: Name | None = None
    dp_rank: Name | None = None
    backend: Name | None = None
    version: Name | None = None
    run: Name | None = None
    sequence: Count | None = None
    final: bool = False
    schedule: ScheduleMetrics | None = None
    residency: CacheResidencyReport | None = None
    tiers: dict[Tier, TierReport] | None = None
    prefix_cache: PrefixCacheReport | None = None
    forecast: ForecastReport | None = None
    gpus: dict[Name, GpuReport] | None = None
    timing: TimingReport | None = None
    remote: RemoteReport | None = None
    misses: MissReport | None = None
    absent: dict[SignalName, Reason] | None = None
