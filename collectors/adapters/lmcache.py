"""The adapter for LMCache inside vLLM or SGLang."""

from ..adapter import Adapter, Reading
from ..page import LabelRoles, Page, whole

LOOKUPS, HITS = "lmcache_num_lookup_tokens_total", "lmcache_num_lookup_hits_total"
HOST_BYTES, DISK_BYTES = "lmcache_local_cache_usage", "lmcache_local_storage_usage"
MOVED = ("lmcache_num_remote_read_bytes_total", "lmcache_num_remote_write_bytes_total")
FAILURES = ("lmcache_get_blocking_failed_count", "lmcache_put_failed_count")  # Running totals, typed as gauges.
LOOKUP_RATE, RETRIEVE_RATE = "lmcache_lookup_hit_rate", "lmcache_retrieve_hit_rate"
FAMILIES = (LOOKUPS, HITS, HOST_BYTES, DISK_BYTES, *MOVED, *FAILURES, LOOKUP_RATE, RETRIEVE_RATE)
# Workers repeat one cache's tokens, while each has bytes and failures of its own. So each figure is read by worker.
WORKERS = ("worker_id", "role")
LABELS = LabelRoles(models=("served_model_name", "model_name"), parts=())


def read(page: Page) -> list[Reading]:
    reading = Reading(third_party_cache=True)
    reading.absent["residency"] = (
        "no_traffic",
        "LMCache reports 0 bytes for a tier that is empty, missing or not measured.",
    )
    reading.absent["prefix_hits"] = ("no_traffic", None)
    with reading.reading_of("prefix_hits", page):
        reading.count_hits(HITS, whole(_most(page, LOOKUPS)), {"unknown": whole(_most(page, HITS))})
    why = "It covers the last 10 s only, and reads 0 when idle."
    reading.mislead_on_hits("lmcache:lookup_hit_rate", _most(page, LOOKUP_RATE), why, is_recent=True)
    why = "It is no hit ratio: only what a lookup found is retrieved, so it sits near 1, and reads 1 when idle."
    reading.mislead("lmcache:retrieve_hit_rate", _most(page, RETRIEVE_RATE), None, why)

    residency = reading.residency
    residency.current_host_bytes, residency.current_disk_bytes = _bytes(page, HOST_BYTES), _bytes(page, DISK_BYTES)
    residency.transfer_bytes = page.total(*MOVED, over=WORKERS) or None  # It reads 0 without a remote store.
    residency.failures = page.total(*FAILURES, over=WORKERS)
    return [reading]


def _most(page: Page, name: str) -> float | None:
    """The figure of the worker that is furthest on. Each refreshes its own every 10 s, and a scheduler's stays at 0."""
    return max((page.by(name, *WORKERS) or {}).values(), default=None)


def _bytes(page: Page, name: str) -> int | None:
    """These gauges read 0 without such a tier, and in releases that never set them."""
    by_worker: dict[str, float] = {}
    for (worker, _), size in (page.by(name, *WORKERS) or {}).items():
        by_worker[worker] = max(size, by_worker.get(worker, size))
    return whole(sum(by_worker.values())) or None


ADAPTER = Adapter("lmcache", "lmcache_", FAMILIES, read, companion=True, labels=LABELS)
