"""SGLang's hits and times. Its schedulers count some for each rank, and its front end the rest for all ranks."""

from dataclasses import replace

from ...reports.tiers import HitTier
from ..adapter import Reading, histogram, hits_by_tier, summary
from ..page import Page

PREFILLED, REALTIME = "sglang_prefill_effective_tokens_total", "sglang_realtime_tokens_total"
QUEUE, STAGE_SECONDS = histogram("sglang_queue_time_seconds"), "sglang_per_stage_req_latency_seconds_sum"
HIT_RATE, HOST_CAPACITY = "sglang_cache_hit_rate", "sglang_hicache_host_total_tokens"
STORAGE = ("sglang_backuped_tokens_total", "sglang_prefetched_tokens_total")
PROMPT_TOKENS, CACHED = "sglang_prompt_tokens_total", "sglang_cached_tokens_total"
FIRST_TOKEN = histogram("sglang_time_to_first_token_seconds")
FRONT_END = (PROMPT_TOKENS, CACHED, *FIRST_TOKEN)
FAMILIES = (PREFILLED, REALTIME, *QUEUE, STAGE_SECONDS, HIT_RATE, HOST_CAPACITY, *STORAGE, *FRONT_END)

# A storage backend is named by its flag's value or by its class, such as file or HiCacheFile, and both contain these.
_STORAGE_TIERS: dict[str, HitTier] = {
    "file": "disk",
    **dict.fromkeys(("mooncake", "hf3fs", "aibrix", "eic", "simm", "seaweedfs"), "remote"),
}
_LATE_COUNTER = "SGLang writes its counter of cached tokens with the first hit, and early releases have none."


def read_scheduler(reading: Reading, page: Page) -> None:
    """What one rank's scheduler counts."""
    reading.absent["prefix_hits"] = ("no_traffic", None)
    reading.evidence.hand_off_is_mixed = _is_decode_node(page)
    with reading.reading_of("prefix_hits", page):
        if modes := page.totals(PREFILLED, "mode"):
            hits = {mode.removesuffix("_hit"): tokens for mode, tokens in modes.items() if mode.endswith("_hit")}
            reading.count_hits(PREFILLED, sum(modes.values()), _by_tier(page, hits))
    why = "It covers the last prefill batch only, and up to 0.5.19 each decode step sets it to 0."
    reading.mislead_on_hits("sglang:cache_hit_rate", page.value(HIT_RATE), why, is_recent=True)

    timing = reading.timing
    timing.queue, timing.prefill_seconds = summary(page, QUEUE), page.narrow(stage="prefill_forward").sum(STAGE_SECONDS)
    # Like the time, the first of these leaves out what is computed again after a retraction.
    name, mode = (PREFILLED, "input") if page.has(PREFILLED) else (REALTIME, "prefill_compute")
    timing.prefill_tokens = page.totals(name, "mode").get(mode)


def read_front_end(reading: Reading, page: Page, is_recent: bool) -> None:
    """What is counted for a whole engine. ``is_recent`` says that its release is known to count cached tokens."""
    requests = _requests(page)
    reading.timing.first_token = summary(requests, FIRST_TOKEN)
    evidence = reading.evidence
    evidence.hand_off_is_mixed = _is_decode_node(page)
    evidence.has_hit = page.shows_any(HIT_RATE) or page.narrow(mode="prefill_cache").shows_any(REALTIME)
    if reading.withholds("prefix_hits"):
        return
    reading.absent["prefix_hits"] = ("no_traffic", None)
    with reading.reading_of("prefix_hits", page):
        prompts, cached = requests.total(PROMPT_TOKENS), requests.totals(CACHED, "cache_source")
        if cached:
            reading.count_hits(
                CACHED, prompts, {"unknown": cached[""]} if [*cached] == [""] else _by_tier(page, cached)
            )
        elif not page.has(CACHED) and (is_recent or CACHED in page.names or evidence.has_hit):
            reading.presume_no_hits(CACHED, prompts, "device")
        elif prompts is not None:
            reading.absent["prefix_hits"] = ("not_reported", _LATE_COUNTER)


def _requests(page: Page) -> Page:
    """The front end's series. Users may give requests labels of their own, whose series then add up.

    Such a label is on the counters of requests and on no scheduler's series. One that is on both may be an engine's.
    """
    requests = page.only(FRONT_END)
    schedulers = page.only(page.series.keys() - FRONT_END).labels()
    own = set.intersection(requests.labels(), *(requests.only([name]).labels() for name in requests.series))
    parts = {"is_streaming", "priority", *(own - schedulers - {"cache_source"})}
    return replace(requests, roles=replace(page.roles, parts=tuple(sorted(parts))))


def _by_tier(page: Page, counts: dict[str, int]) -> dict[HitTier, int]:
    """Hits by our tiers, from hits by SGLang's names. Its ``total`` is not a sum, but the hits that have no tier."""
    tiers: dict[str, HitTier] = {"device": "device", "host": "host"}
    tiers |= {name: _storage_tier(page, name) for name in counts if name.startswith("storage")}
    known = ("device", "host") if page.shows_any(HOST_CAPACITY) else ("device",)
    # The device's series appears only with its first hit.
    by_tier = hits_by_tier({"device": 0, **counts}, tiers)
    return {tier: hits for tier, hits in by_tier.items() if hits or tier in known}


def _storage_tier(page: Page, name: str) -> HitTier:
    backends = [name.partition("_")[2]] if "_" in name else page.label_values("storage_backend", *STORAGE)
    tiers = {tier for word, tier in _STORAGE_TIERS.items() for each in backends if word in each.lower()}
    return tiers.pop() if len(tiers) == len(backends) == 1 else "unknown"


def _is_decode_node(page: Page) -> bool:
    """Such a node repeats the cached tokens that its prefill node has counted."""
    return page.label_values("engine_type") == ["decode"]
