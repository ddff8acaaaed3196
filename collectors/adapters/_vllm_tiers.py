"""vLLM's lower tiers and KV connectors: their sizes, their traffic and their failures."""

from contextlib import suppress

from ..adapter import Reading
from ..page import DisputeError, Page, product, share
from ._vllm_config import settings_of, size_in

HOST_PINNED, HOST_CONFIG = "vllm_kv_offload_cpu_cache_usage_perc", "vllm_kv_offload_config_info"
SIMPLE_USED, SIMPLE_CONFIG = "vllm_simple_kv_offload_used_blocks", "vllm_simple_kv_offload_info"
V0_SWAP = "vllm_cpu_cache_usage_perc"
# Between the device and the host, under the new names and the old one, which counts the same bytes.
MOVED = ("vllm_kv_offload_load_bytes_total", "vllm_kv_offload_store_bytes_total")
OLD_MOVED = "vllm_kv_offload_total_bytes_total"
# Between the host and the tiers below it.
TIERING = ("vllm_kv_offload_tiering_read_bytes_total", "vllm_kv_offload_tiering_write_bytes_total")
STORE_BYTES, STORE_OPERATIONS = "vllm_mooncake_store_operation_bytes_total", "vllm_mooncake_store_operation_total"
# NIXL's failed notifications are among its failed transfers.
FAILURES = (
    *("vllm_kv_offload_tiering_promotion_job_failures_total", "vllm_kv_offload_tiering_cascade_job_failures_total"),
    *("vllm_nixl_num_failed_transfers_total", "vllm_hf3fs_num_failed_load_total", "vllm_hf3fs_num_failed_save_total"),
)
FAMILIES = (
    *(HOST_PINNED, HOST_CONFIG, SIMPLE_USED, SIMPLE_CONFIG, V0_SWAP),
    *(*MOVED, OLD_MOVED, *TIERING, STORE_BYTES, STORE_OPERATIONS, *FAILURES),
)


def read(reading: Reading, page: Page) -> None:
    _offload(reading, page)
    device_and_host = MOVED if page.has(*MOVED) else (OLD_MOVED,)
    reading.residency.transfer_bytes = page.total(*device_and_host, *TIERING, STORE_BYTES)
    with suppress(DisputeError), page.strict():
        by_status = page.totals(STORE_OPERATIONS, "status")
        counts = [page.total(*FAILURES)] if page.has(*FAILURES) else []
        counts += [0 if status == "ok" else count for status, count in by_status.items()]
        reading.residency.failures = sum(filter(None, counts)) if counts and None not in counts else None


def has_own_tier(page: Page) -> bool:
    return page.has(HOST_PINNED, SIMPLE_CONFIG)


def _offload(reading: Reading, page: Page) -> None:
    host = reading.tier("host")
    host.pinned_ratio = page.value(HOST_PINNED)
    reading.mislead(
        "vllm:kv_offload_cpu_cache_usage_perc",
        host.pinned_ratio,
        None,
        "It is the share that transfers in flight hold, not the fill: a full, idle host cache reads 0.",
    )
    sizes = ("cpu_kv_cache_size_tokens", "cpu_kv_cache_size_bytes", "cpu_num_chunks")
    config = page.info(HOST_CONFIG, *sizes)
    host.capacity_tokens, host.capacity_bytes, chunks = (size_in(config, name) for name in sizes)
    if chunks:
        reading.capacity_blocks["host"] = chunks

    settings, simple = settings_of(page), page.info(SIMPLE_CONFIG, "capacity_blocks", "backend")
    size = None if settings.is_hybrid else settings.block_size
    # V0's swap space reads 0 when there is none.
    if settings.swap_blocks and page.has(V0_SWAP):
        host.pinned_ratio, host.capacity_tokens = page.value(V0_SWAP), product(settings.swap_blocks, size)
    if blocks := size_in(simple, "capacity_blocks"):
        lower = reading.tier("disk" if simple.get("backend") == "disk" else "host")
        lower.pinned_ratio, lower.capacity_tokens = share(page.value(SIMPLE_USED), blocks), product(blocks, size)
