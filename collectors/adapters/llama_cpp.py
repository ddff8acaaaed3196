"""The adapter for llama.cpp's server."""

from ..adapter import Adapter, Reading
from ..page import Page

USAGE = "llamacpp_kv_cache_usage_ratio"  # Only in builds from before May 2025.
RUNNING, WAITING = "llamacpp_requests_processing", "llamacpp_requests_deferred"
COMPUTED, CACHED = "llamacpp_prompt_tokens_total", "llamacpp_prompt_tokens_cached_total"
FAMILIES = (USAGE, RUNNING, WAITING, COMPUTED, CACHED)


def read(page: Page) -> list[Reading]:
    reading = Reading()
    reading.schedule.cache_usage = page.value(USAGE)
    reading.schedule.active_seqs, reading.schedule.waiting_seqs = page.count(RUNNING), page.count(WAITING)
    reading.absent["prefix_hits"] = ("unsupported", "llama.cpp counts cached tokens in builds from late 2026.")
    computed, cached = page.count(COMPUTED), page.count(CACHED)
    if computed is not None and cached is not None:
        # Its prompt tokens leave the cached ones out. A hit may come from a slot or from the cache in host memory.
        reading.count_hits(CACHED, computed + cached, {"unknown": cached})
    return [reading]


ADAPTER = Adapter("llama.cpp", "llamacpp_", FAMILIES, read)
