"""The adapter for SGLang, read directly or through its router."""

from msgspec import Struct

from ...reports.tiers import HitTier
from ..adapter import EVENTS_FIX, Adapter, Extra, Reading, replicas
from ..page import Page, share
from ..signals import SIGNALS
from ._sglang_info import ServerInfo, prefix_cache_backend

CAPACITY, PAGE_SIZE = "sglang_max_total_num_tokens", "sglang_page_size"
RUNNING, WAITING = "sglang_num_running_reqs", "sglang_num_queue_reqs"
ROUNDED_USAGE, FULL_USAGE, OLD_USED = "sglang_token_usage", "sglang_full_token_usage", "sglang_num_used_tokens"
OTHER_USAGES = ("sglang_swa_token_usage", "sglang_mamba_usage", "sglang_window_token_usage")
POOLS = {
    pool: [f"sglang_{pool}_{part}_tokens" for part in ("used", "evictable", "available")]
    for pool in ("kv", "swa", "mamba")
}
WINDOW_CAPACITIES = ("sglang_max_total_num_tokens_swa", "sglang_max_total_num_tokens_window")
HOST_USED, HOST_CAPACITY = "sglang_hicache_host_used_tokens", "sglang_hicache_host_total_tokens"
PREFILLED, HIT_RATE = "sglang_prefill_effective_tokens_total", "sglang_cache_hit_rate"
PROMPT_TOKENS, CACHED = "sglang_prompt_tokens_total", "sglang_cached_tokens_total"
EVICTED, RETRACTED = "sglang_evicted_tokens_total", "sglang_num_retracted_requests_total"
REALTIME, ADMITTED = "sglang_realtime_tokens_total", "sglang_queue_time_seconds_count"
STORAGE = ("sglang_backuped_tokens_total", "sglang_prefetched_tokens_total")
MOVED = ("sglang_load_back_bytes_total", "sglang_hicache_backup_bytes_total")

# The replicas are found from these families, which only schedulers report. Other families are no guide, because they
# have a dp_rank label even without data parallelism.
SCHEDULER = (CAPACITY, RUNNING, ROUNDED_USAGE, FULL_USAGE, OLD_USED, POOLS["kv"][0], PREFILLED)
FAMILIES = (
    *(*SCHEDULER, PAGE_SIZE, WAITING, *OTHER_USAGES, *(name for pool in POOLS.values() for name in pool)),
    *(
        *WINDOW_CAPACITIES,
        HOST_USED,
        HOST_CAPACITY,
        HIT_RATE,
        PROMPT_TOKENS,
        CACHED,
        EVICTED,
        RETRACTED,
        REALTIME,
        ADMITTED,
        *STORAGE,
        *MOVED,
    ),
)
RANK_LABELS = ("pp_rank", "tp_rank", "moe_ep_rank", "attn_cp_rank")
STORAGE_TIERS: dict[str, HitTier] = {
    "file": "disk",
    "mooncake": "remote",
    "hf3fs": "remote",
    "aibrix": "remote",
    "eic": "remote",
}


class Load(Struct):
    """One rank's entry in ``/v1/loads``."""

    dp_rank: int | None = None
    num_used_tokens: int | None = None


class Loads(Struct):
    """The answer of ``/v1/loads``, which is more current than the gauges of an idle server."""

    loads: list[Load]


def read(page: Page, info: ServerInfo | None = None, loads: Loads | None = None) -> list[Reading]:
    readings, shared = [], {}
    for reading, replica in replicas(page, "dp_rank", *SCHEDULER):
        reading.absent["forecast"] = ("disabled", EVENTS_FIX)
        leader = _leader(replica)
        _pools(reading, leader, loads)
        _traffic(reading, replica, leader)
        _prefill_hits(reading, leader)
        # Requests are counted without a rank, so with several replicas their hits belong to no one of them.
        worker = (reading.dp_rank or "").rpartition("/")[0]
        if len(page.narrow(worker_addr=worker).label_values("dp_rank", *SCHEDULER)) <= 1:
            _request_hits(reading, replica)
        elif not reading.hit_counts:
            reading.elsewhere = ("prefix_hits",)
            shared[reading.model, worker] = replica
        reading.mislead_on_hits(
            "sglang:cache_hit_rate", leader.value(HIT_RATE), "It covers the last prefill batch only."
        )
        if info:
            _flags(reading, leader, info)
        else:
            reading.forecast_caveat = "SGLang's /server_info has not answered, so the forecast assumes LRU eviction."
        readings.append(reading)
    for (model, worker), replica in shared.items():
        whole_worker = Reading(model, worker, elsewhere=tuple(signal for signal in SIGNALS if signal != "prefix_hits"))
        _request_hits(whole_worker, replica)
        if info:
            _flags(whole_worker, replica, info)
        readings.append(whole_worker)
    return readings


def _leader(replica: Page) -> Page:
    """The series of a replica's first rank, which the others repeat. An empty priority is the sum of all priorities."""
    return replica.narrow(priority="").lowest(*RANK_LABELS)


def _pools(reading: Reading, page: Page, loads: Loads | None) -> None:
    device = reading.tier("device")
    device.capacity_tokens = capacity = page.count(CAPACITY)
    if capacity and (page_size := page.count(PAGE_SIZE)):
        reading.capacity_blocks["device"] = capacity // page_size
    reading.schedule.active_seqs, reading.schedule.waiting_seqs = page.count(RUNNING), page.count(WAITING)

    rounded = page.value(ROUNDED_USAGE)
    pinned = _pinned_share(page, capacity, rounded)
    true, why = pinned, "It is rounded to two decimals."
    if _may_be_stale(page):
        now = {str(load.dp_rank or 0): load.num_used_tokens for load in (loads.loads if loads else ())}
        if not (held_now := now.get(reading.dp_rank or "0")):
            true = None if held_now is None else 0.0
            why = "It can be 30 s old on an idle server; /v1/loads has the present figure."
    reading.schedule.cache_usage = device.pinned_ratio = pinned if true is None else true
    reading.mislead("sglang:token_usage", rounded, true, why)

    device.resident_ratio = _resident_share(page, capacity)
    others = (*POOLS["swa"], *POOLS["mamba"], *WINDOW_CAPACITIES, *OTHER_USAGES)
    if any(sample.value for name in others for sample in page.samples(name)):
        reading.not_lru = "A hybrid model's pools do not evict as one LRU list."

    if host_capacity := page.count(HOST_CAPACITY):
        host = reading.tier("host")
        host.capacity_tokens, host.resident_ratio = host_capacity, share(page.value(HOST_USED), host_capacity)
    reading.absent["usage"] = reading.absent["prefix_hits"] = ("no_traffic", None)
    reading.absent["capacity"] = ("unsupported", "SGLang exports it from 0.5.9.")
    reading.absent["residency"] = ("no_traffic", None) if pinned is None else ("disabled", EVENTS_FIX)


def _pinned_share(page: Page, capacity: int | None, rounded: float | None) -> float | None:
    """The usage, with more precision than SGLang's rounded gauge where the page allows it."""
    from_tokens = share(page.value(POOLS["kv"][0], OLD_USED), capacity)
    exact = from_tokens if page.samples(POOLS["kv"][0]) else page.value(FULL_USAGE)
    if exact is None and from_tokens is not None:
        # An old release's count of used tokens is trusted only if it agrees with the rounded gauge.
        agrees = rounded is None or abs(from_tokens - rounded) < 0.006
        exact = from_tokens if agrees else None
    if exact is None:
        return rounded
    # As in SGLang's own figure, the fullest pool counts. A pool that the model lacks reads 0, so it never does.
    return max([exact, *(sample.value for name in OTHER_USAGES for sample in page.samples(name))])


def _resident_share(page: Page, capacity: int | None) -> float | None:
    """The share of the fullest pool that holds data."""
    shares = []
    for pool, names in POOLS.items():
        held, evictable, available = (page.value(name) for name in names)
        if held is None or evictable is None:
            continue
        size: float | None = capacity if pool == "kv" else None
        if not size and available is not None:
            size = held + evictable + available
        if size:
            shares.append((held + evictable) / size)
    return max(shares, default=None)


def _may_be_stale(page: Page) -> bool:
    """Whether tokens are held while no request is running. The gauges may then be left from the last prefill."""
    holds_tokens = any(sample.value for sample in page.samples(POOLS["kv"][0]))
    return holds_tokens and any(sample.value == 0 for sample in page.samples(RUNNING))


def _traffic(reading: Reading, replica: Page, leader: Page) -> None:
    reading.schedule.preemptions = leader.total(RETRACTED)
    # SGLang's own counts of these two have no rank. The decoded tokens leave out each request's first.
    decoded, requests = leader.totals(REALTIME, "mode").get("decode"), leader.total(ADMITTED)
    if decoded is not None and requests is not None:
        reading.generated_tokens, reading.finished_requests = decoded + requests, requests
    evicted = leader.total(EVICTED)
    if evicted is not None and "tp_rank" not in leader.labels(EVICTED):
        # Up to 0.5.20 every rank adds to one series. Each also sets the capacity, which tells how many there are.
        ranks = len(replica.samples(CAPACITY))
        evicted = evicted // ranks if ranks and not replica.labels(CAPACITY).get("dp_rank") else None
    reading.prefix_cache.evicted_tokens = evicted
    # Each rank moves bytes of its own, so these are summed over the ranks. Token counts are repeated by each.
    moved = [total for name in MOVED if (total := replica.total(name)) is not None]
    bytes_have_a_rank = any("dp_rank" in replica.labels(name) for name in MOVED)
    is_only_replica = not replica.labels(CAPACITY).get("dp_rank")
    if moved and (bytes_have_a_rank or is_only_replica):
        reading.residency.transfer_bytes = sum(moved)


def _by_tier(page: Page, counts: dict[str, int]) -> dict[HitTier, int]:
    """Hits by our tiers, from hits by SGLang's names. Its ``total`` is not a sum, but the hits that have no tier."""
    storage = next(filter(None, page.label_values("storage_backend", *STORAGE)), "")
    hits: dict[HitTier, int] = {"device": 0}
    for name, tokens in counts.items():
        tier: HitTier = "device" if name == "device" else "host" if name == "host" else "unknown"
        if name.startswith("storage"):
            tier = STORAGE_TIERS.get(name.partition("_")[2] or storage, "unknown")
        if tokens or (tier == "host" and page.count(HOST_CAPACITY)):
            hits[tier] = hits.get(tier, 0) + tokens
    return hits


def _prefill_hits(reading: Reading, page: Page) -> None:
    if modes := page.totals(PREFILLED, "mode"):
        hits = {mode.removesuffix("_hit"): tokens for mode, tokens in modes.items() if mode.endswith("_hit")}
        reading.count_hits(PREFILLED, sum(modes.values()), _by_tier(page, hits))


def _request_hits(reading: Reading, page: Page) -> None:
    """The series of cached tokens appears only with the first hit, so until then hits are a true 0."""
    cached = page.totals(CACHED, "cache_source")
    hits = _by_tier(page, cached)
    reading.count_hits(CACHED, page.total(PROMPT_TOKENS), {"unknown": cached[""]} if list(cached) == [""] else hits)
    reading.absent["prefix_hits"] = ("no_traffic", None)


def _flags(reading: Reading, page: Page, info: ServerInfo) -> None:
    cache_class = page.labels(EVICTED).get("cache_type", "")
    windows = (*POOLS["swa"], *WINDOW_CAPACITIES, OTHER_USAGES[0])
    sliding = "SWA" in cache_class or any(sample.value for name in windows for sample in page.samples(name))
    reading.version = info.version
    reading.prefix_cache.backend, reading.warnings = prefix_cache_backend(info, cache_class, sliding)
    if reading.prefix_cache.backend in ("none", "chunk", "swa_chunk"):
        reading.hit_counts = []
        off = "Start SGLang without --disable-radix-cache."
        reading.absent["prefix_hits"] = reading.absent["forecast"] = ("disabled", off)
    if (policy := info.radix_eviction_policy or "lru").lower() != "lru":
        reading.not_lru = f"SGLang's --radix-eviction-policy is {policy[:64]}, and the forecast holds only for lru."
    if info.hicache_host_memory_mode == "buffer_only":  # The host pool is then staging space, and caches nothing.
        reading.tiers.pop("host", None)


EXTRAS = {
    # SGLang asks its scheduler to answer this, which takes time from inference, so it is fetched rarely.
    "info": Extra(("server_info", "get_server_info"), ServerInfo, max_age=600),
    "loads": Extra(("v1/loads",), Loads, max_age=0, when=_may_be_stale),
}
ADAPTER = Adapter("sglang", "sglang_", FAMILIES, read, EXTRAS)
