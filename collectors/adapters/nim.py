"""The adapter for NVIDIA NIM, whose page at ``/v1/metrics`` has vLLM's names without their prefix.

Newer NIMs pass on their engine's own metrics. If a page has both, those are read, and these only fill gaps.
"""

from ..adapter import Adapter, Reading
from ..page import Page
from . import vllm

FAMILIES = tuple(name.removeprefix("vllm_") for name in vllm.FAMILIES)
# Names such as prompt_tokens_total are on many programs' pages, so only these identify a NIM.
MARKS = ("gpu_cache_usage_perc", "kv_cache_usage_perc", "num_requests_running", "num_request_max")


def read(page: Page) -> list[Reading]:
    readings = vllm.read(page.renamed("", "vllm_"))
    for reading in readings:
        # The advice for vLLM names flags that a NIM does not take.
        reading.absent = {signal: why for signal, why in reading.absent.items() if reading.withholds(signal)}
        reading.absent.setdefault("usage", ("no_traffic", None))
        if reading.prefix_cache.backend == "none":
            reading.absent["prefix_hits"] = ("disabled", "Start the NIM with NIM_ENABLE_KV_CACHE_REUSE=1.")
    return readings


ADAPTER = Adapter("nim", MARKS, FAMILIES, read, companion=True, labels=vllm.LABELS)
