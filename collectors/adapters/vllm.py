"""The adapter for vLLM, V0 and V1, under its old metric names and its new ones, and for production-stack's router."""

from ..adapter import EVENTS_FIX, Adapter, Reading, histogram, replicas, summary
from ..page import LabelRoles, Page, product, share
from . import _vllm_hits, _vllm_tiers
from ._vllm_config import CONFIG, CacheSettings, caches_prefixes, settings_of
from ._vllm_publishers import PUBLISHERS

USAGE = ("vllm_kv_cache_usage_perc", "vllm_gpu_cache_usage_perc")
RUNNING, WAITING = "vllm_num_requests_running", "vllm_num_requests_waiting"
PREEMPTIONS = "vllm_num_preemptions_total"
GENERATED, FINISHED = "vllm_generation_tokens_total", "vllm_request_success_total"
FIRST_TOKEN, QUEUE = histogram("vllm_time_to_first_token_seconds"), histogram("vllm_request_queue_time_seconds")
# Both grow when a request ends.
PREFILL_SECONDS, PREFILL_TOKENS = "vllm_request_prefill_time_seconds_sum", "vllm_request_prefill_kv_computed_tokens_sum"
PROMPTS, PROMPT_BUCKETS = histogram("vllm_request_prompt_tokens"), "vllm_request_prompt_tokens_bucket"

FAMILIES = (
    *(*USAGE, RUNNING, WAITING, PREEMPTIONS, CONFIG, GENERATED, FINISHED),
    *(*FIRST_TOKEN, *QUEUE, PREFILL_SECONDS, PREFILL_TOKENS, *PROMPTS, PROMPT_BUCKETS),
    *_vllm_hits.FAMILIES,
    *_vllm_tiers.FAMILIES,
)
# Tensor-parallel ranks have no series of their own. Dynamo adds worker_id, and Triton model and version.
LABELS = LabelRoles(
    tie_breakers=("worker_id", "version"),
    models=("model_name", "model"),
    rank="engine",
    parts=("finished_reason", "tier", "transfer_type", "operation", "status"),
)
ROUTERS_OWN = "vllm_healthy_pods_total"
STATS_FIX = "Start vLLM without --disable-log-stats."
ROUTER_FIX = "The router has this only if it finds the old metric names on its engines: read the engines themselves."


def read(page: Page) -> list[Reading]:
    ranks = replicas(page)
    is_router = bool(page.label_values("server") or ROUTERS_OWN in page.names) and not page.has(CONFIG)
    for reading, part in ranks:
        reading.absent = {
            "usage": ("not_reported", STATS_FIX),
            "capacity": ("not_reported", "It comes from the labels of vllm:cache_config_info, which this page lacks."),
            "residency": ("disabled", EVENTS_FIX),
            "forecast": ("disabled", EVENTS_FIX),
            "miss_causes": ("disabled", EVENTS_FIX),
        }
        schedule = reading.schedule
        with reading.reading_of("usage", part):
            usage = part.value(*USAGE)
            if is_router and not usage:  # The router writes 0 for whatever it does not find.
                usage, reading.absent["usage"] = None, ("unsupported", ROUTER_FIX)
            schedule.cache_usage = reading.tier("device").pinned_ratio = usage
        schedule.active_seqs, schedule.waiting_seqs = part.count(RUNNING), part.count(WAITING)
        schedule.preemptions = part.count(PREEMPTIONS)
        reading.generated_tokens, reading.finished_requests = part.count(GENERATED), part.total(FINISHED)
        with reading.reading_of("capacity", part):
            _capacity(reading, settings_of(part), len(ranks))
        _vllm_tiers.read(reading, part)
        with reading.reading_of("prefix_hits", part):
            _vllm_hits.read(reading, part, is_router)
            if is_router and not reading.hit_counts:
                reading.absent["prefix_hits"] = ("unsupported", ROUTER_FIX)
        reading.evidence.mean_prompt_tokens = share(part.total(PROMPTS[1]), part.total(PROMPTS[0]))
        _warn_of_large_blocks(reading, part)

        timing = reading.timing
        timing.first_token, timing.queue = summary(part, FIRST_TOKEN), summary(part, QUEUE)
        timing.prefill_seconds, timing.prefill_tokens = part.sum(PREFILL_SECONDS), part.total(PREFILL_TOKENS)
    return [reading for reading, _ in ranks]


def _capacity(reading: Reading, settings: CacheSettings, ranks: int) -> None:
    size, blocks, stated = settings.block_size, settings.blocks, settings.stated_tokens
    reading.sliding_window, reading.block_tokens = settings.sliding_window, size
    reading.hash_algorithm = settings.hash_algorithm
    if blocks and size:
        # Under data parallelism num_gpu_blocks is the sum over all ranks, unless the page shows it to be one rank's.
        counts_one_rank = settings.can_state_tokens and stated in (None, blocks * size)
        if not counts_one_rank:
            blocks //= ranks
    if not blocks or not size:
        reading.tier("device").capacity_tokens = stated
        return
    # V1 keeps one block back and leaves it out of usage.
    usable = reading.capacity_blocks["device"] = blocks - 1 if settings.is_v1 else blocks
    reading.tier("device").capacity_tokens = product(usable, size) if stated in (None, blocks * size) else stated
    reading.evidence.capacity_is_from_blocks, reading.evidence.is_hybrid = not stated, settings.is_hybrid


def _warn_of_large_blocks(reading: Reading, page: Page) -> None:
    """A hit is a whole number of blocks, and a hybrid model's blocks are as large as its recurrent state."""
    settings = settings_of(page)
    unit, prompts = settings.hit_unit, page.total(PROMPTS[0])
    if not (settings.is_hybrid and caches_prefixes(page) and unit and prompts):
        return
    buckets = page.totals(PROMPT_BUCKETS, "le")
    # A prompt's last token is always computed, so one of exactly a block cannot hit either.
    too_short = max((count for bound, count in buckets.items() if _is_at_most(bound, unit)), default=0)
    mean = reading.evidence.mean_prompt_tokens
    if too_short > prompts / 2:
        usual = f"{min(too_short / prompts, 1):.0%} of prompts are no longer than that"
    elif mean is not None and mean <= unit:
        usual = f"the mean prompt has {mean:,.0f}"
    else:
        return
    reading.warnings.append(
        f"This hybrid model's prefixes are reused in blocks of {unit:,} tokens, and {usual}, so the usual prompt can "
        "never hit. A smaller --mamba-block-size, --mamba-ssm-cache-dtype or --prefix-match-unit makes them finer."
    )


def _is_at_most(bound: str, limit: int) -> bool:
    try:
        return float(bound) <= limit
    except ValueError:
        return False


ADAPTER = Adapter("vllm", "vllm_", FAMILIES, read, labels=LABELS, publishers=PUBLISHERS)
