"""vLLM's hits, from whichever of its counters the release has."""

from ...reports.tiers import HitTier
from ..adapter import NEED_PREFIX_CACHE, Reading, hits_by_tier
from ..page import Page, whole
from ._vllm_config import caches_prefixes, settings_of
from ._vllm_tiers import HOST_PINNED, STORE_OPERATIONS, TIERING, has_own_tier

PROMPT_TOKENS = "vllm_prompt_tokens_total"
QUERIES, HITS = "vllm_prefix_cache_queries_total", "vllm_prefix_cache_hits_total"
OLD_QUERIES, OLD_HITS = "vllm_gpu_prefix_cache_queries_total", "vllm_gpu_prefix_cache_hits_total"
EXTERNAL_QUERIES, EXTERNAL_HITS = "vllm_external_prefix_cache_queries_total", "vllm_external_prefix_cache_hits_total"
HITS_BY_TIER, V0_HIT_RATE = "vllm_prompt_tokens_cached_by_source_total", "vllm_gpu_prefix_cache_hit_rate"
NIXL_TRANSFERS, TIER_LOOKUPS = "vllm_nixl_bytes_transferred_count", "vllm_kv_offload_tiering_chunk_queries_total"
NIXL = (NIXL_TRANSFERS, "vllm_nixl_num_failed_transfers_total")
FAMILIES = (
    *(PROMPT_TOKENS, QUERIES, HITS, OLD_QUERIES, OLD_HITS, EXTERNAL_QUERIES, EXTERNAL_HITS),
    *(HITS_BY_TIER, V0_HIT_RATE, *NIXL, TIER_LOOKUPS),
)
TIER_OF_SOURCE: dict[str, HitTier] = {"device": "device", "host": "host", "disk": "disk", "p2p": "remote"}
# A cache misses what it has never seen. A connector that has had this share of this many tokens is no cache.
_NEVER_MISSES, _ENOUGH_TO_TELL = 0.98, 10_000


def read(reading: Reading, page: Page, is_router: bool) -> None:
    # Any connector is asked for the tokens that the device missed, but only vLLM's own have gauges.
    reading.third_party_cache = bool(page.value(EXTERNAL_QUERIES)) and not has_own_tier(page)
    _hand_off(reading, page)
    if not caches_prefixes(page) or page.value(V0_HIT_RATE) == -1:
        reading.prefix_cache.backend = "none"
        off = "Start vLLM with --enable-prefix-caching."
        reading.absent |= dict.fromkeys(NEED_PREFIX_CACHE, ("disabled", off))
        # A connector, such as LMCache, is then asked for every token. Without one its counters stay at 0.
        if not reading.evidence.hand_off_tier:
            queries = page.count(EXTERNAL_QUERIES) or None
            reading.count_hits(EXTERNAL_HITS, queries, {"unknown": page.count(EXTERNAL_HITS)})
        return

    reading.evidence.prompt_tokens = page.count(PROMPT_TOKENS)
    reading.evidence.counts_lookups_once = page.has(HITS_BY_TIER)  # These releases count at admission.
    queries = page.count(QUERIES)
    # Every tier's series starts at 0, whether or not there is such a tier.
    known = ("device", "host") if page.has(HOST_PINNED) else ("device",)
    by_tier = hits_by_tier(page.totals(HITS_BY_TIER, "source"), TIER_OF_SOURCE)
    reading.count_hits(HITS_BY_TIER, queries, {tier: hits for tier, hits in by_tier.items() if hits or tier in known})
    if (local := page.count(HITS)) is not None:
        # External queries are only the tokens that missed locally, so they are in QUERIES already.
        reading.count_hits(HITS, queries, {"device": local, "unknown": page.count(EXTERNAL_HITS) or None})
    if page.has(OLD_QUERIES) and not page.has(QUERIES):
        _old_hits(reading, page, is_router)
    if page.has(QUERIES):
        reading.absent["prefix_hits"] = ("not_reported", "The page has a counter of lookups, and none of hits.")
    else:
        reading.absent["prefix_hits"] = (
            "unsupported",
            "This vLLM has no token counters for its prefix cache: upgrade it.",
        )


def _old_hits(reading: Reading, page: Page, is_router: bool) -> None:
    """Releases that have only the old names count blocks, unless their help text says tokens."""
    unit = 1 if is_router or "tokens" in page.help(OLD_QUERIES) else settings_of(page).block_size
    queries, hits = page.value(OLD_QUERIES), page.value(OLD_HITS)
    if unit and queries is not None and hits is not None and (queries or not is_router):
        reading.count_hits(OLD_HITS, whole(queries * unit), {"device": whole(hits * unit)})


def _hand_off(reading: Reading, page: Page) -> None:
    """Note whether this is a decode node. What its prefill node sends arrives through a connector, as hits."""
    external, by_source = page.value(EXTERNAL_HITS), page.totals(HITS_BY_TIER, "source")
    if by_source.get("p2p"):
        # Every connector for disaggregation names this source, and so does the offloading tier of that name.
        tier: HitTier = "remote"
        has_cache = any(name.endswith(":p2p") for name in page.label_values("tier", TIER_LOOKUPS, *TIERING))
    elif by_source.get("external_unspecified") if by_source else external:
        tier = "unknown"
        has_lmcache = any(name.startswith("lmcache_") for name in page.names)
        has_cache = has_lmcache or has_own_tier(page) or page.has(STORE_OPERATIONS)
    else:
        return
    asked = page.value(EXTERNAL_QUERIES)
    never_misses = not has_cache and external and asked and external >= _NEVER_MISSES * asked
    # A prefill node has NIXL's series too, but it is the decode node that makes the transfers.
    if page.value(NIXL_TRANSFERS) or (tier == "remote" and not has_cache) or (never_misses and page.has(*NIXL)):
        reading.evidence.hand_off_tier, reading.evidence.hand_off_is_mixed = tier, has_cache
    elif never_misses and external and external >= _ENOUGH_TO_TELL:
        reading.evidence.hand_off_tier, reading.evidence.hand_off_is_mixed = tier, True
