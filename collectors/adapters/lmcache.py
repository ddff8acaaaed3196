"""The adapter for LMCache, inside vLLM or SGLang (``lmcache:``) or as a server of its own (``lmcache_mp_``)."""

from ..adapter import Adapter, Reading
from ..page import Page, whole

LOOKUPS, HITS = "lmcache_num_lookup_tokens_total", "lmcache_num_lookup_hits_total"
HOST_BYTES, DISK_BYTES = "lmcache_local_cache_usage", "lmcache_local_storage_usage"
RATES = {
    "lmcache_lookup_hit_rate": "It covers the last 10 s only, and reads 0 when idle.",
    "lmcache_retrieve_hit_rate": "Only what a lookup found is retrieved, so it sits near 1; it reads 1 when idle.",
}
MP_LOOKUPS, MP_HITS = "lmcache_mp_lookup_requested_tokens_total", "lmcache_mp_lookup_hit_tokens_total"
MP_HOST_HITS, MP_STORAGE_HITS = "lmcache_mp_lookup_hit_l1_tokens_total", "lmcache_mp_lookup_hit_l2_tokens_total"
MP_HOST_BYTES, MP_HOST_FILL = "lmcache_mp_l1_memory_usage_bytes", "lmcache_mp_l1_usage_ratio"
FAMILIES = (
    *(LOOKUPS, HITS, HOST_BYTES, DISK_BYTES, *RATES),
    *(MP_LOOKUPS, MP_HITS, MP_HOST_HITS, MP_STORAGE_HITS, MP_HOST_BYTES, MP_HOST_FILL),
)


def read(page: Page) -> list[Reading]:
    labels = page.labels(LOOKUPS)
    reading = Reading(labels.get("served_model_name") or labels.get("model_name"))
    reading.absent["residency"] = (
        "no_traffic",
        "LMCache reports 0 bytes for a tier that is empty, missing or not measured.",
    )
    reading.absent["prefix_hits"] = ("no_traffic", None)

    # Workers repeat one cache's tokens, while each holds bytes of its own.
    reading.count_hits(HITS, _most(page, LOOKUPS), {"unknown": _most(page, HITS)})
    reading.residency.current_host_bytes = _bytes(page, HOST_BYTES)
    reading.residency.current_disk_bytes = _bytes(page, DISK_BYTES)
    for name, why in RATES.items():
        reading.mislead_on_hits(name.replace("_", ":", 1), page.value(name), why)

    # The server's counters appear with their first count. Its second level may be a disk or a remote store.
    host, storage = page.total(MP_HOST_HITS), page.total(MP_STORAGE_HITS)
    if host is None and storage is None:
        storage = page.total(MP_HITS) if page.samples(MP_HITS) else 0
    reading.count_hits(MP_HITS, page.total(MP_LOOKUPS), {"host": host, "unknown": storage})
    if page.samples(MP_HOST_BYTES):
        reading.residency.current_host_bytes = page.total(MP_HOST_BYTES)
    reading.tier("host").resident_ratio = page.value(MP_HOST_FILL)
    return [reading]


def _most(page: Page, name: str) -> int | None:
    return whole(max((sample.value for sample in page.samples(name)), default=None))


def _bytes(page: Page, name: str) -> int | None:
    """These gauges read 0 without such a tier, and in releases that never set them."""
    by_worker = {sample.labels.get("worker_id"): sample.value for sample in page.samples(name) if sample.value}
    return whole(sum(by_worker.values())) or None


ADAPTER = Adapter("lmcache", "lmcache_", FAMILIES, read, companion=True)
