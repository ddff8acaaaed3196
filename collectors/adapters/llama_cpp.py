"""The adapter for llama.cpp's server, alone or behind a program such as llama-swap, which names each model."""

from ..adapter import Adapter, Reading
from ..page import LabelRoles, Page

USAGE = "llamacpp_kv_cache_usage_ratio"  # Only in builds from before May 2025.
RUNNING, WAITING = "llamacpp_requests_processing", "llamacpp_requests_deferred"
COMPUTED, CACHED = "llamacpp_prompt_tokens_total", "llamacpp_prompt_tokens_cached_total"
PREFILL_SECONDS = "llamacpp_prompt_seconds_total"
FAMILIES = (USAGE, RUNNING, WAITING, COMPUTED, CACHED, PREFILL_SECONDS)
LABELS = LabelRoles(tie_breakers=("upstream",), models=("model", "model_name"), parts=())


def read(page: Page) -> list[Reading]:
    reading = Reading()
    with reading.reading_of("usage", page):
        reading.schedule.cache_usage = page.value(USAGE)
    reading.schedule.active_seqs, reading.schedule.waiting_seqs = page.count(RUNNING), page.count(WAITING)
    reading.timing.prefill_seconds, reading.timing.prefill_tokens = page.value(PREFILL_SECONDS), page.count(COMPUTED)
    reading.absent["prefix_hits"] = ("unsupported", "llama.cpp counts cached tokens in builds from late 2026.")
    with reading.reading_of("prefix_hits", page):
        if (cached := page.count(CACHED)) is not None and (computed := page.count(COMPUTED)) is not None:
            # Its prompt tokens leave the cached ones out. A hit may come from a slot or from the cache in host memory.
            reading.count_hits(CACHED, computed + cached, {"unknown": cached})
    return [reading]


ADAPTER = Adapter("llama.cpp", "llamacpp_", FAMILIES, read, labels=LABELS)
