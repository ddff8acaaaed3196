"""The adapter for TensorRT-LLM's ``/prometheus/metrics``. Its ``/metrics`` is JSON, and is emptied by being read."""

from ...reports.tiers import HitTier
from ..adapter import (
    Adapter,
    Reading,
    difference,
    histogram,
    hits_by_tier,
    replicas,
    summary,
    with_whole_engine,
    without_rank,
)
from ..page import LabelRoles, Page, product, whole

USAGE, HOST_USAGE = "trtllm_kv_cache_utilization", "trtllm_kv_cache_host_utilization"
BLOCKS, BLOCK_SIZE = "trtllm_kv_cache_max_blocks", "trtllm_kv_cache_tokens_per_block"
RUNNING, WAITING = "trtllm_num_requests_running", "trtllm_num_requests_waiting"
PROMPT_TOKENS, BY_TIER = "trtllm_prompt_tokens_total", "trtllm_prompt_cache_hit_tokens_total"
# The counter appears with the first hit. The histogram has the same tokens, from the first request.
CACHED = ("trtllm_prompt_cached_tokens_total", "trtllm_prompt_cached_tokens_per_request_sum")
REUSED, MISSED = "trtllm_kv_cache_reused_blocks_total", "trtllm_kv_cache_missed_blocks_total"
HIT_RATE = "trtllm_kv_cache_hit_rate"
MOVED = ("trtllm_kv_cache_onboard_bytes_total", "trtllm_kv_cache_offload_bytes_total")
FIRST_TOKEN, QUEUE = histogram("trtllm_time_to_first_token_seconds"), histogram("trtllm_request_queue_time_seconds")
PREFILL_SECONDS = "trtllm_request_prefill_time_seconds_sum"
FAMILIES = (
    *(USAGE, HOST_USAGE, BLOCKS, BLOCK_SIZE, RUNNING, WAITING, PROMPT_TOKENS, BY_TIER, *CACHED, REUSED, MISSED),
    *(HIT_RATE, *MOVED, *FIRST_TOKEN, *QUEUE, PREFILL_SECONDS),
)
LABELS = LabelRoles(tie_breakers=("worker_id",), models=("model_name",), rank="dp_rank", parts=("cache_level",))
TIER_OF_LEVEL: dict[str, HitTier] = {"gpu": "device", "host": "host", "disk": "disk"}
FIX = "Set return_perf_metrics and enable_iter_perf_stats in TensorRT-LLM's configuration, and send it a request."


def read(page: Page) -> list[Reading]:
    ranks = replicas(page)
    for reading, part in ranks:
        reading.absent = dict.fromkeys(("usage", "capacity", "prefix_hits"), ("disabled", FIX))
        _pools(reading, part)
        # The numbers of requests have no rank, and are those of rank 0.
        requests = page.narrow(dp_rank="0") if reading.dp_rank == "0" else part
        reading.schedule.active_seqs, reading.schedule.waiting_seqs = requests.count(RUNNING), requests.count(WAITING)
        reading.residency.transfer_bytes = part.total(*MOVED)
        _requests(reading, part)
    readings = [reading for reading, _ in ranks]
    if len(ranks) == 1:
        return readings
    whole_engine = Reading(absent={"prefix_hits": ("disabled", FIX)})
    _requests(whole_engine, without_rank(page))
    return with_whole_engine(readings, whole_engine)


def _pools(reading: Reading, page: Page) -> None:
    device, evidence = reading.tier("device"), reading.evidence
    with reading.reading_of("usage", page):
        reading.schedule.cache_usage = device.pinned_ratio = page.value(USAGE)
    with reading.reading_of("capacity", page):
        device.capacity_tokens = product(page.count(BLOCKS), page.count(BLOCK_SIZE))
    evidence.may_count_host_blocks = True
    # The builds that give their gauges a rank are newer than the correction.
    evidence.likely_counts_host_blocks = page.has(HOST_USAGE) and not page.label_values("dp_rank", HOST_USAGE)
    reading.tier("host").pinned_ratio = host_usage = page.value(HOST_USAGE)
    why = "It is the share that requests and transfers hold, not the fill: a full, idle host pool reads 0."
    reading.mislead(HOST_USAGE, host_usage, None, why)


def _requests(reading: Reading, page: Page) -> None:
    with reading.reading_of("prefix_hits", page):
        _hits(reading, page)
    timing = reading.timing
    timing.first_token, timing.queue = summary(page, FIRST_TOKEN), summary(page, QUEUE)
    timing.prefill_seconds = page.sum(PREFILL_SECONDS)
    timing.prefill_tokens = difference(page.count(PROMPT_TOKENS), page.count(*CACHED))


def _hits(reading: Reading, page: Page) -> None:
    prompts = page.count(PROMPT_TOKENS)
    reading.count_hits(BY_TIER, prompts, hits_by_tier(page.totals(BY_TIER, "cache_tier"), TIER_OF_LEVEL))
    reading.count_hits(CACHED[0], prompts, {"unknown": page.count(*CACHED)})
    size, missed, reused = page.count(BLOCK_SIZE), page.count(MISSED), page.count(REUSED)
    if size and missed is not None and reused is not None:
        reading.count_hits(REUSED, whole(size * (reused + missed)), {"unknown": whole(size * reused)})
    elif size and missed is not None and not page.has(REUSED):
        # One piece of code counts both kinds of block, and each series appears with its first count.
        reading.evidence.has_hit = bool(page.value(HIT_RATE))
        reading.presume_no_hits(REUSED, whole(size * missed), "unknown")


ADAPTER = Adapter("tensorrt-llm", "trtllm_", FAMILIES, read, labels=LABELS)
