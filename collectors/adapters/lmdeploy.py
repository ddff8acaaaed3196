"""The adapter for LMDeploy.

Its usage figure means pinned space or resident space, depending on its backend and an environment variable. So it is
exported as usage, and as neither of those.
"""

from ..adapter import Adapter, Reading, difference, histogram, replicas, summary
from ..page import LabelRoles, Page

USAGE, HIT_RATE = "lmdeploy_gpu_cache_usage_perc", "lmdeploy_prefix_cache_hit_rate"
RUNNING, WAITING = "lmdeploy_num_requests_running", "lmdeploy_num_requests_waiting"
CACHED = "lmdeploy_cached_tokens_total"
# The first name is preferred: like CACHED, it grows when a request ends, so the two stay in step.
PROMPT_TOKENS = ("lmdeploy_request_prompt_tokens_sum", "lmdeploy_prompt_tokens_total")
FIRST_TOKEN, QUEUE = histogram("lmdeploy_time_to_first_token_seconds"), histogram("lmdeploy_request_queue_time_seconds")
PREFILL_SECONDS = "lmdeploy_request_prefill_time_seconds_sum"
FAMILIES = (USAGE, HIT_RATE, RUNNING, WAITING, CACHED, *PROMPT_TOKENS, *FIRST_TOKEN, *QUEUE, PREFILL_SECONDS)
LABELS = LabelRoles(models=("model_name",), rank="engine", parts=())


def read(page: Page) -> list[Reading]:
    ranks = replicas(page)
    for reading, part in ranks:
        reading.absent["prefix_hits"] = ("unsupported", "LMDeploy counts cached tokens from 0.14.")
        with reading.reading_of("prefix_hits", part):
            reading.count_hits(CACHED, part.count(*PROMPT_TOKENS), {"device": part.count(CACHED)})
        reading.mislead_on_hits(
            "lmdeploy:prefix_cache_hit_rate", part.value(HIT_RATE), "It reads 0 without lookups, and is up to 10 s old."
        )
        # The gauges read 0 until LMDeploy first polls its scheduler, and only traffic shows that it has.
        if any(part.value(name) for name in FAMILIES) or not part.has(PROMPT_TOKENS[1]):
            schedule = reading.schedule
            with reading.reading_of("usage", part):
                schedule.cache_usage = part.value(USAGE)
            schedule.active_seqs, schedule.waiting_seqs = part.count(RUNNING), part.count(WAITING)
        else:
            reading.absent["usage"] = ("no_traffic", None)

        timing = reading.timing
        timing.first_token, timing.queue = summary(part, FIRST_TOKEN), summary(part, QUEUE)
        timing.prefill_seconds = part.sum(PREFILL_SECONDS)
        timing.prefill_tokens = difference(part.count(PROMPT_TOKENS[0]), part.count(CACHED))
    return [reading for reading, _ in ranks]


ADAPTER = Adapter("lmdeploy", "lmdeploy_", FAMILIES, read, labels=LABELS)
