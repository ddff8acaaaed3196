"""The adapter for vLLM, V0 and V1, under its old metric names and its new ones."""

from ...reports.tiers import HitTier
from ..adapter import EVENTS_FIX, Adapter, Reading, replicas
from ..page import Page, share, whole

USAGE = ("vllm_kv_cache_usage_perc", "vllm_gpu_cache_usage_perc")
RUNNING, WAITING = "vllm_num_requests_running", "vllm_num_requests_waiting"
PREEMPTIONS = "vllm_num_preemptions_total"
CONFIG = "vllm_cache_config_info"
PROMPT_TOKENS = "vllm_prompt_tokens_total"
GENERATED, FINISHED = "vllm_generation_tokens_total", "vllm_request_success_total"
QUERIES, HITS = "vllm_prefix_cache_queries_total", "vllm_prefix_cache_hits_total"
OLD_QUERIES, OLD_HITS = "vllm_gpu_prefix_cache_queries_total", "vllm_gpu_prefix_cache_hits_total"
EXTERNAL_QUERIES, EXTERNAL_HITS = "vllm_external_prefix_cache_queries_total", "vllm_external_prefix_cache_hits_total"
HITS_BY_TIER = "vllm_prompt_tokens_cached_by_source_total"
V0_HIT_RATE, V0_SWAP = "vllm_gpu_prefix_cache_hit_rate", "vllm_cpu_cache_usage_perc"
HOST_PINNED, HOST_CONFIG = "vllm_kv_offload_cpu_cache_usage_perc", "vllm_kv_offload_config_info"
SIMPLE_USED, SIMPLE_CONFIG = "vllm_simple_kv_offload_used_blocks", "vllm_simple_kv_offload_info"
MOVED = ("vllm_kv_offload_load_bytes_total", "vllm_kv_offload_store_bytes_total")
OLD_MOVED = "vllm_kv_offload_total_bytes_total"

FAMILIES = (
    *(*USAGE, RUNNING, WAITING, PREEMPTIONS, CONFIG, PROMPT_TOKENS, GENERATED, FINISHED, V0_HIT_RATE, V0_SWAP),
    *(QUERIES, HITS, OLD_QUERIES, OLD_HITS, EXTERNAL_QUERIES, EXTERNAL_HITS, HITS_BY_TIER),
    *(HOST_PINNED, HOST_CONFIG, SIMPLE_USED, SIMPLE_CONFIG, *MOVED, OLD_MOVED),
)
TIER_OF_SOURCE: dict[str, HitTier] = {"device": "device", "host": "host", "disk": "disk", "p2p": "remote"}
STATS_FIX = "Start vLLM without --disable-log-stats."


def read(page: Page) -> list[Reading]:
    ranks = list(replicas(page, "engine", *FAMILIES))
    for reading, part in ranks:
        schedule = reading.schedule
        schedule.cache_usage = reading.tier("device").pinned_ratio = part.value(*USAGE)
        schedule.active_seqs, schedule.waiting_seqs = part.count(RUNNING), part.count(WAITING)
        schedule.preemptions = part.count(PREEMPTIONS)
        reading.generated_tokens, reading.finished_requests = part.count(GENERATED), part.total(FINISHED)
        reading.sliding_window = bool(_number(part.labels(CONFIG), "sliding_window"))
        reading.absent = {
            "usage": ("not_reported", STATS_FIX),
            "capacity": ("not_reported", None),
            "residency": ("disabled", EVENTS_FIX),
            "forecast": ("disabled", EVENTS_FIX),
        }
        _capacity(reading, part.labels(CONFIG), len(ranks))
        _offload(reading, part)
        _hits(reading, part)
    return [reading for reading, _ in ranks]


def _number(labels: dict[str, str], name: str) -> int | None:
    """The size in a label, or ``None`` if the label is missing, 0 or not a number."""
    text = labels.get(name, "")
    is_size = text.isdecimal() and len(text) < 20
    return (int(text) or None) if is_size else None


def _capacity(reading: Reading, config: dict[str, str], ranks: int) -> None:
    size, blocks, stated = (_number(config, name) for name in ("block_size", "num_gpu_blocks", "kv_cache_size_tokens"))
    if blocks and size:
        # Under data parallelism num_gpu_blocks is the sum over all ranks, unless the page shows it to be one rank's.
        counts_one_rank = "kv_cache_size_tokens" in config and stated in (None, blocks * size)
        if not counts_one_rank:
            blocks //= ranks
    if not blocks or not size:
        reading.tier("device").capacity_tokens = stated
        return
    # V1, which has the engine label, keeps one block back and leaves it out of usage.
    usable = reading.capacity_blocks["device"] = blocks - 1 if "engine" in config else blocks
    reading.tier("device").capacity_tokens = usable * size if stated in (None, blocks * size) else stated


def _offload(reading: Reading, page: Page) -> None:
    host, config = reading.tier("host"), page.labels(HOST_CONFIG)
    host.pinned_ratio = page.value(HOST_PINNED)
    reading.mislead(
        "vllm:kv_offload_cpu_cache_usage_perc",
        host.pinned_ratio,
        None,
        "It is the share that transfers in flight hold, not the fill: a full, idle host cache reads 0.",
    )
    host.capacity_tokens = _number(config, "cpu_kv_cache_size_tokens")
    host.capacity_bytes = _number(config, "cpu_kv_cache_size_bytes")
    if chunks := _number(config, "cpu_num_chunks"):
        reading.capacity_blocks["host"] = chunks

    size, simple = _number(page.labels(CONFIG), "block_size"), page.labels(SIMPLE_CONFIG)
    # V0's swap space reads 0 when there is none.
    if (blocks := _number(page.labels(CONFIG), "num_cpu_blocks")) and page.samples(V0_SWAP):
        host.pinned_ratio, host.capacity_tokens = page.value(V0_SWAP), size and blocks * size
    if blocks := _number(simple, "capacity_blocks"):
        lower = reading.tier("disk" if simple.get("backend") == "disk" else "host")
        lower.pinned_ratio, lower.capacity_tokens = share(page.value(SIMPLE_USED), blocks), size and blocks * size

    # Any connector is asked for the tokens that the device missed, but only vLLM's own have these gauges.
    reading.third_party_cache = bool(page.value(EXTERNAL_QUERIES)) and not (page.samples(HOST_PINNED) or simple)

    moved = [total for name in MOVED if (total := page.total(name)) is not None]
    reading.residency.transfer_bytes = sum(moved) if moved else page.total(OLD_MOVED)


def _hits(reading: Reading, page: Page) -> None:
    rate = page.value(V0_HIT_RATE)
    if page.labels(CONFIG).get("enable_prefix_caching") == "False" or rate == -1:
        reading.prefix_cache.backend = "none"
        off = "Start vLLM with --enable-prefix-caching."
        reading.absent["prefix_hits"] = reading.absent["forecast"] = ("disabled", off)
        # A connector, such as LMCache, is then asked for every token. Without one its counters stay at 0.
        reading.count_hits(EXTERNAL_HITS, page.count(EXTERNAL_QUERIES) or None, {"unknown": page.count(EXTERNAL_HITS)})
        return

    queries = page.count(QUERIES)
    by_tier: dict[HitTier, int] = {}
    for name, tokens in page.totals(HITS_BY_TIER, "source").items():
        tier = TIER_OF_SOURCE.get(name, "unknown")
        # Every tier's series starts at 0, whether or not there is such a tier.
        if tokens or tier == "device" or (tier == "host" and page.samples(HOST_PINNED)):
            by_tier[tier] = by_tier.get(tier, 0) + tokens
    reading.count_hits(HITS_BY_TIER, queries, by_tier)
    if (local := page.count(HITS)) is not None:
        # External queries are only the tokens that missed locally, so they are in QUERIES already.
        reading.count_hits(HITS, queries, {"device": local, "unknown": page.count(EXTERNAL_HITS) or None})
    # In releases that have only the old names, those count blocks, unless their help text says tokens.
    unit = 1 if "tokens" in page.help(OLD_QUERIES) else _number(page.labels(CONFIG), "block_size")
    old_queries, old_hits = page.value(OLD_QUERIES), page.value(OLD_HITS)
    if unit and queries is None and old_queries is not None and old_hits is not None:
        reading.count_hits(OLD_HITS, whole(old_queries * unit), {"device": whole(old_hits * unit)})

    if _recounts_waiting_requests(reading, page):
        reading.absent["prefix_hits"] = ("unreliable", "This vLLM counts a waiting request at every step: upgrade it.")
    elif not reading.hit_counts:
        reading.absent["prefix_hits"] = (
            "unsupported",
            "This vLLM has no token counters for its prefix cache: upgrade it.",
        )


def _recounts_waiting_requests(reading: Reading, page: Page) -> bool:
    """Whether this release counts a waiting request at every step, which shows as far more lookups than prompts."""
    prompt = page.count(PROMPT_TOKENS)
    if prompt is None or not reading.hit_counts or reading.schedule.waiting_seqs:
        return False
    if reading.schedule.active_seqs and (capacity := reading.tier("device").capacity_tokens):
        # A prompt is looked up when its prefill begins, and counted when that ends. Those under way fit in the cache.
        prompt += capacity
    return reading.hit_counts[0].queries > max(2 * prompt, prompt + 10_000)


ADAPTER = Adapter("vllm", "vllm_", FAMILIES, read)
