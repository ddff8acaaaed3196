"""The adapter for SGLang, read directly or through its router."""

from msgspec import Struct

from ..adapter import (
    EVENTS_FIX,
    NEED_PREFIX_CACHE,
    Adapter,
    Extra,
    PublisherQuery,
    Reading,
    replicas,
    with_whole_engine,
    without_rank,
)
from ..page import LabelRoles, Page, share, whole
from . import _sglang_requests
from ._sglang_info import ServerInfo, chosen_cache
from ._sglang_publishers import TOO_OLD, read_publishers
from ._sglang_requests import FRONT_END, HOST_CAPACITY, PREFILLED, QUEUE, REALTIME, read_front_end, read_scheduler

CAPACITY, PAGE_SIZE = "sglang_max_total_num_tokens", "sglang_page_size"
POOL_GIB = "sglang_kv_cache_memory_usage_gb"  # The size of one rank's pool, despite its name.
RUNNING, WAITING = "sglang_num_running_reqs", "sglang_num_queue_reqs"
ROUNDED_USAGE, FULL_USAGE, OLD_USED = "sglang_token_usage", "sglang_full_token_usage", "sglang_num_used_tokens"
OTHER_USAGES = ("sglang_swa_token_usage", "sglang_mamba_usage", "sglang_window_token_usage")
POOLS = {
    pool: [f"sglang_{pool}_{part}_tokens" for part in ("used", "evictable", "available")]
    for pool in ("kv", "swa", "mamba")
}
USAGES = (ROUNDED_USAGE, FULL_USAGE, OLD_USED, POOLS["kv"][0])
WINDOW_CAPACITIES = ("sglang_max_total_num_tokens_swa", "sglang_max_total_num_tokens_window")
HOST_USED = "sglang_hicache_host_used_tokens"
EVICTED, RETRACTED = "sglang_evicted_tokens_total", "sglang_num_retracted_requests_total"
MOVED = ("sglang_load_back_bytes_total", "sglang_hicache_backup_bytes_total")
FAILURES = (
    "sglang_num_bootstrap_failed_reqs_total",
    "sglang_num_transfer_failed_reqs_total",
    "sglang_linker_failures_total",
)

# The replicas are found from these families, which only schedulers report. Other families are no guide, because they
# have a dp_rank label even without data parallelism.
SCHEDULER = (CAPACITY, RUNNING, *USAGES, PREFILLED)
FAMILIES = (
    *(*SCHEDULER, PAGE_SIZE, POOL_GIB, WAITING, *OTHER_USAGES, *(name for pool in POOLS.values() for name in pool)),
    *(*WINDOW_CAPACITIES, HOST_USED, EVICTED, RETRACTED, *MOVED, *FAILURES, *_sglang_requests.FAMILIES),
)
# The ranks of one replica repeat its tokens, but each has bytes of its own.
RANKS = ("pp_rank", "tp_rank", "moe_ep_rank", "attn_cp_rank")
LABELS = LabelRoles(
    engines=("source",),
    tie_breakers=("worker_id",),
    models=("model_name",),
    rank="dp_rank",
    copies=RANKS,
    parts=("cache_type", "pool", "stage"),
)


class Load(Struct):
    """One rank's entry in ``/v1/loads``."""

    dp_rank: int | None = None
    num_used_tokens: int | None = None


class Loads(Struct):
    """The answer of ``/v1/loads``, which is more current than the gauges of an idle server."""

    loads: list[Load]


def read(page: Page, info: ServerInfo | None = None, loads: Loads | None = None) -> list[Reading]:
    ranks = replicas(page, *SCHEDULER)
    for reading, replica in ranks:
        # A scheduler's series without a priority is the sum of all priorities.
        scheduler = replica.only(replica.series.keys() - FRONT_END).narrow(priority="")
        _pools(reading, scheduler, loads)
        _traffic(reading, scheduler)
        read_scheduler(reading, scheduler)
        if len(ranks) == 1:
            read_front_end(reading, replica, is_recent=page.has(CAPACITY))
        _flags(reading, scheduler, info)
    readings = [reading for reading, _ in ranks]
    if len(ranks) == 1:
        return readings
    whole_engine = Reading()
    read_front_end(whole_engine, page, is_recent=page.has(CAPACITY))
    whole_engine.residency.transfer_bytes = without_rank(page).total(*MOVED, over=RANKS)
    _flags(whole_engine, page, info)
    return with_whole_engine(readings, whole_engine)


def _pools(reading: Reading, page: Page, loads: Loads | None) -> None:
    device = reading.tier("device")
    reading.absent = {
        "usage": ("no_traffic", None),
        "capacity": ("unsupported", "SGLang exports it from 0.5.9."),
        "residency": ("disabled", EVENTS_FIX) if page.has(*USAGES) else ("no_traffic", None),
        "forecast": ("disabled", EVENTS_FIX),
        "miss_causes": ("disabled", EVENTS_FIX),
    }
    reading.schedule.active_seqs, reading.schedule.waiting_seqs = page.count(RUNNING), page.count(WAITING)
    with reading.reading_of("capacity", page):
        device.capacity_tokens = capacity = page.count(CAPACITY)
        if capacity and (page_size := page.count(PAGE_SIZE)):
            reading.capacity_blocks["device"], reading.block_tokens = capacity // page_size, page_size
        if gib := page.sum(POOL_GIB, over=RANKS):  # A kind of pool that does not measure itself reads 0.
            device.capacity_bytes = whole(gib * 2**30)
    with reading.reading_of("usage", page):
        _usage(reading, page, loads)
    with reading.reading_of("residency", page):
        device.resident_ratio = _resident_share(page, page.count(CAPACITY))
    if page.shows_any(*POOLS["swa"], *POOLS["mamba"], *WINDOW_CAPACITIES, *OTHER_USAGES):
        reading.several_pools = True
    if host_capacity := page.count(HOST_CAPACITY):
        host = reading.tier("host")
        host.capacity_tokens, host.resident_ratio = host_capacity, share(page.value(HOST_USED), host_capacity)


def _usage(reading: Reading, page: Page, loads: Loads | None) -> None:
    rounded = page.value(ROUNDED_USAGE)
    pinned = _pinned_share(page, page.count(CAPACITY), rounded)
    true, why = pinned, "It is rounded to two decimals."
    if _may_be_stale(page):
        now = {str(load.dp_rank or 0): load.num_used_tokens for load in (loads.loads if loads else ())}
        if not (held_now := now.get(reading.dp_rank or "0")):
            true = None if held_now is None else 0.0
            why = "It can be 30 s old on an idle server; /v1/loads has the present figure."
    reading.schedule.cache_usage = reading.tier("device").pinned_ratio = pinned if true is None else true
    reading.mislead("sglang:token_usage", rounded, true, why)


def _pinned_share(page: Page, capacity: int | None, rounded: float | None) -> float | None:
    """The usage, with more precision than SGLang's rounded gauge where the page allows it."""
    from_tokens = share(page.value(POOLS["kv"][0], OLD_USED), capacity)
    exact = from_tokens if page.has(POOLS["kv"][0]) else page.value(FULL_USAGE)
    if exact is None and from_tokens is not None:
        # An old release's count of used tokens is trusted only if it agrees with the rounded gauge.
        agrees = rounded is None or abs(from_tokens - rounded) < 0.006
        exact = from_tokens if agrees else None
    if exact is None:
        return rounded
    # As in SGLang's own figure, the fullest pool counts. A pool that the model lacks reads 0, so it never does.
    return max([exact, *(usage for name in OTHER_USAGES for usage in (page.by(name, "window") or {}).values())])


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
    return page.shows_any(POOLS["kv"][0]) and any(sample.value == 0 for sample in page.samples(RUNNING))


def _traffic(reading: Reading, page: Page) -> None:
    reading.schedule.preemptions = page.total(RETRACTED)
    # SGLang's own counts of these two have no rank. The decoded tokens leave out each request's first.
    decoded, requests = page.totals(REALTIME, "mode").get("decode"), page.total(QUEUE[0])
    if decoded is not None and requests is not None:
        reading.generated_tokens, reading.finished_requests = decoded + requests, requests
    evicted = page.total(EVICTED)
    if evicted is not None and not page.label_values("tp_rank", EVICTED):
        # Up to 0.5.20 every rank adds to one series. Each also sets the capacity, which tells how many there are.
        ranks = len(page.only([CAPACITY]).split(*RANKS))
        evicted = evicted // ranks if ranks else None
    reading.prefix_cache.evicted_tokens = evicted
    reading.residency.transfer_bytes = page.total(*MOVED, over=RANKS)
    reading.residency.failures = page.total(*FAILURES)


def _flags(reading: Reading, page: Page, info: ServerInfo | None) -> None:
    if info is None:
        reading.forecast_caveat = "SGLang's /server_info has not answered, so the forecast assumes LRU eviction."
        return
    cache_class = " ".join(page.label_values("cache_type", EVICTED))
    sliding = "SWA" in cache_class or page.shows_any(*POOLS["swa"], *WINDOW_CAPACITIES, OTHER_USAGES[0])
    reading.version = info.version
    reading.prefix_cache.backend, is_off, reading.warnings = chosen_cache(info, cache_class, sliding)
    if is_off:
        reading.hit_counts = []
        off = "Start SGLang without --disable-radix-cache."
        reading.absent |= dict.fromkeys(NEED_PREFIX_CACHE, ("disabled", off))
    if (policy := info.radix_eviction_policy or "lru").lower() != "lru":
        reading.not_lru = f"SGLang's --radix-eviction-policy is {policy[:64]}, and the forecast holds only for lru."
    if info.hicache_host_memory_mode == "buffer_only":  # The host pool is then staging space, and caches nothing.
        reading.tiers.pop("host", None)


EXTRAS = {
    # SGLang asks its scheduler to answer this, which takes time from inference, so it is fetched rarely.
    "info": Extra(("server_info", "get_server_info"), ServerInfo, max_age=600),
    "loads": Extra(("v1/loads",), Loads, max_age=0, when=_may_be_stale),
}
PUBLISHERS = PublisherQuery(EXTRAS["info"], read_publishers, TOO_OLD)
ADAPTER = Adapter("sglang", "sglang_", FAMILIES, read, EXTRAS, labels=LABELS, publishers=PUBLISHERS)
