"""The adapter for LMDeploy.

Its usage figure means pinned space or resident space, depending on its backend and an environment variable. So it is
exported as usage, and as neither of those.
"""

from ..adapter import Adapter, Reading, replicas
from ..page import Page

USAGE, HIT_RATE = "lmdeploy_gpu_cache_usage_perc", "lmdeploy_prefix_cache_hit_rate"
RUNNING, WAITING = "lmdeploy_num_requests_running", "lmdeploy_num_requests_waiting"
CACHED = "lmdeploy_cached_tokens_total"
# The first name is preferred: like CACHED, it grows when a request ends, so the two stay in step.
PROMPT_TOKENS = ("lmdeploy_request_prompt_tokens_sum", "lmdeploy_prompt_tokens_total")
FAMILIES = (USAGE, HIT_RATE, RUNNING, WAITING, CACHED, *PROMPT_TOKENS)


def read(page: Page) -> list[Reading]:
    readings = []
    for reading, part in replicas(page, "engine", *FAMILIES):
        reading.count_hits(CACHED, part.count(*PROMPT_TOKENS), {"device": part.count(CACHED)})
        reading.absent["prefix_hits"] = ("unsupported", "LMDeploy counts cached tokens from 0.14.")
        reading.mislead_on_hits(
            "lmdeploy:prefix_cache_hit_rate", part.value(HIT_RATE), "It reads 0 without lookups, and is up to 10 s old."
        )
        # The gauges read 0 until LMDeploy first polls its scheduler, and only traffic shows that it has.
        if any(part.value(name) for name in FAMILIES) or not part.samples(PROMPT_TOKENS[1]):
            schedule = reading.schedule
            schedule.cache_usage = part.value(USAGE)
            schedule.active_seqs, schedule.waiting_seqs = part.count(RUNNING), part.count(WAITING)
        else:
            reading.absent["usage"] = ("no_traffic", None)
        readings.append(reading)
    return readings


ADAPTER = Adapter("lmdeploy", "lmdeploy_", FAMILIES, read)
