"""The adapter for LMCache as a server of its own. It has two levels, and labels say which medium each one is on."""

from collections.abc import Iterable

from ...reports.tiers import HitTier, Tier
from ..adapter import Adapter, Reading
from ..page import LabelRoles, Page, share, whole

LOOKUPS, HITS = "lmcache_mp_lookup_requested_tokens_total", "lmcache_mp_lookup_hit_tokens_total"
L1_HITS, L2_HITS = "lmcache_mp_lookup_hit_l1_tokens_total", "lmcache_mp_lookup_hit_l2_tokens_total"
L1_BYTES, L1_FILL = "lmcache_mp_l1_memory_usage_bytes", "lmcache_mp_l1_usage_ratio"
L2_BYTES = "lmcache_mp_l2_usage_bytes"
FAILURES = ("lmcache_mp_l1_read_failure_chunks_total", "lmcache_mp_l2_prefetch_failure_chunks_total")
FAMILIES = (LOOKUPS, HITS, L1_HITS, L2_HITS, L1_BYTES, L1_FILL, L2_BYTES, *FAILURES)
# All models and tenants share one cache.
LABELS = LabelRoles(parts=("model_name", "cache_salt", "reason", "during"))

# Releases that have no backend label have only host memory. NIXL's stores and plugins can be on any medium.
L1_TIERS: dict[str, Tier] = {"": "host", "dram": "host", "devdax": "host", "gds": "disk"}
_REMOTE = "aerospike bigtable hf3fs hfbucket mooncake_store p2p resp s3 sagemaker-hyperpod valkey"
L2_TIERS: dict[str, Tier] = {
    "dax": "host",
    **dict.fromkeys(("fs", "fs_native", "raw_block"), "disk"),
    **dict.fromkeys(_REMOTE.split(), "remote"),
}


def read(page: Page) -> list[Reading]:
    reading = Reading(third_party_cache=True, absent=dict.fromkeys(("residency", "prefix_hits"), ("no_traffic", None)))
    reading.residency.failures = page.total(*FAILURES)
    with reading.reading_of("residency", page):
        _residency(reading, page)
    with reading.reading_of("prefix_hits", page):
        first = _tier_of(page.label_values("backend", L1_BYTES, L1_FILL) or [""], L1_TIERS)
        second = _tier_of(page.label_values("l2_name", L2_BYTES), L2_TIERS)
        names: dict[HitTier, list[str]] = {"unknown": [] if page.has(L1_HITS, L2_HITS) else [HITS]}
        names.setdefault(first, []).append(L1_HITS)
        names.setdefault(second, []).append(L2_HITS)
        reading.count_hits(HITS, page.total(LOOKUPS), {tier: page.total(*each) for tier, each in names.items()})
    return [reading]


def _tier_of(media: Iterable[str], tiers: dict[str, Tier]) -> HitTier:
    """The tier of a level's hits, which is known only if all of its media are in one."""
    found: set[HitTier] = {tiers.get(medium, "unknown") for medium in media}
    return found.pop() if len(found) == 1 else "unknown"


def _residency(reading: Reading, page: Page) -> None:
    used, fills = (page.by(name, "backend", "l1_tag") or {} for name in (L1_BYTES, L1_FILL))
    stores = [(L1_TIERS.get(medium), medium, size) for (medium, _), size in used.items()]
    stores += [(L2_TIERS.get(medium), medium, size) for (medium,), size in (page.by(L2_BYTES, "l2_name") or {}).items()]
    for tier in {tier for tier, _, _ in stores if tier}:
        held = whole(sum(size for its_tier, _, size in stores if its_tier == tier))
        if tier == "remote":
            reading.remote.current_bytes = held
        else:
            setattr(reading.residency, f"current_{tier}_bytes", held)
    if unplaced := [medium[:64] for tier, medium, _ in stores if not tier]:
        reading.warnings.append(f"The bytes in {', '.join(unplaced[:8])} are left out: the page does not say its tier.")

    for tier in set(L1_TIERS.values()):
        pools = [(fill, used.get(pool)) for pool, fill in fills.items() if L1_TIERS.get(pool[0]) == tier]
        if pools:
            reading.tier(tier).resident_ratio = _fill_of(pools)


def _fill_of(pools: list[tuple[float, float | None]]) -> float | None:
    """The fill of several pools together, from each one's fill and bytes. The size of an empty pool cannot be told."""
    if len({fill for fill, _ in pools}) == 1:
        return pools[0][0]
    sized = [(held, held / fill) for fill, held in pools if fill and held]
    return share(sum(held for held, _ in sized), sum(size for _, size in sized)) if len(sized) == len(pools) else None


ADAPTER = Adapter("lmcache", "lmcache_mp_", FAMILIES, read, companion=True, labels=LABELS)
