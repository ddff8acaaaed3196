"""The adapter for TensorRT-LLM's ``/prometheus/metrics``. Its ``/metrics`` is JSON, and is emptied by being read."""

from ..adapter import Adapter, Reading, replicas
from ..page import Page

USAGE, HOST_USAGE = "trtllm_kv_cache_utilization", "trtllm_kv_cache_host_utilization"
BLOCKS, BLOCK_SIZE = "trtllm_kv_cache_max_blocks", "trtllm_kv_cache_tokens_per_block"
RUNNING, WAITING = "trtllm_num_requests_running", "trtllm_num_requests_waiting"
PROMPT_TOKENS, CACHED = "trtllm_prompt_tokens_total", "trtllm_prompt_cached_tokens_total"
REUSED, MISSED = "trtllm_kv_cache_reused_blocks_total", "trtllm_kv_cache_missed_blocks_total"
MOVED = ("trtllm_kv_cache_onboard_bytes_total", "trtllm_kv_cache_offload_bytes_total")
FAMILIES = (USAGE, HOST_USAGE, BLOCKS, BLOCK_SIZE, RUNNING, WAITING, PROMPT_TOKENS, CACHED, REUSED, MISSED, *MOVED)
FIX = "Set return_perf_metrics and enable_iter_perf_stats in TensorRT-LLM's configuration, and send it a request."


def read(page: Page) -> list[Reading]:
    readings = []
    parts = list(replicas(page, "dp_rank", *FAMILIES))
    for reading, part in parts:
        device, size = reading.tier("device"), part.count(BLOCK_SIZE)
        reading.schedule.cache_usage = device.pinned_ratio = part.value(USAGE)
        reading.schedule.active_seqs, reading.schedule.waiting_seqs = part.count(RUNNING), part.count(WAITING)
        reading.absent = dict.fromkeys(("usage", "capacity", "prefix_hits"), ("disabled", FIX))
        # With a second pool, the count of blocks may include the host's.
        if part.samples(HOST_USAGE):
            reading.absent["capacity"] = ("unsupported", None)
        elif size and (blocks := part.count(BLOCKS)):
            device.capacity_tokens = blocks * size

        # A counter without a rank covers every replica, and must not be repeated on each.
        own = {name for name in FAMILIES if len(parts) == 1 or "dp_rank" in part.labels(name)}
        if CACHED in own:
            reading.count_hits(CACHED, part.total(PROMPT_TOKENS), {"unknown": part.total(CACHED)})
        reused, missed = part.total(REUSED), part.total(MISSED)
        if size and missed is not None and MISSED in own:
            hits = size * reused if reused else 0  # Its series appears with the first hit.
            reading.count_hits(REUSED, hits + size * missed, {"unknown": hits})
        moved = [total for name in MOVED if name in own and (total := part.total(name)) is not None]
        reading.residency.transfer_bytes = sum(moved) if moved else None
        readings.append(reading)
    return readings


ADAPTER = Adapter("tensorrt-llm", "trtllm_", FAMILIES, read)
