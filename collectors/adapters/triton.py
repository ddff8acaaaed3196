"""The adapter for Triton's TensorRT-LLM backend, which has one family for several figures and names each in a label."""

from ..adapter import Adapter, Reading, histogram, summary
from ..page import LabelRoles, Page, product, share, whole

BLOCKS, REQUESTS = "nv_trt_llm_kv_cache_block_metrics", "nv_trt_llm_request_metrics"
# Triton's own queue time is not the engine's: the backend takes each request at once, and has a queue of its own.
FIRST_RESPONSE = histogram("nv_inference_first_response_histogram_ms")
FAMILIES = (BLOCKS, REQUESTS, *FIRST_RESPONSE)
LABELS = LabelRoles(engines=("version",), models=("model",), parts=())


def read(page: Page) -> list[Reading]:
    if page.has(*FIRST_RESPONSE) and not page.has(BLOCKS, REQUESTS):  # Such as a tokenizer in the same ensemble.
        return []
    reading = Reading(absent=dict.fromkeys(("usage", "capacity"), ("no_traffic", None)))
    if BLOCKS not in page.names:
        reading.absent = dict.fromkeys(reading.absent, ("unsupported", f"It comes from {BLOCKS}: upgrade the backend."))
    reading.evidence.may_count_host_blocks = True
    reading.timing.first_token = summary(page, FIRST_RESPONSE, seconds_per_unit=0.001)

    def blocks(kind: str) -> float | None:
        return page.narrow(kv_cache_block_type=kind).value(BLOCKS)

    if blocks("max") == 0:  # Every gauge reads 0 until the engine's first step.
        return [reading]
    schedule, device = reading.schedule, reading.tier("device")
    schedule.active_seqs, schedule.waiting_seqs = (
        page.narrow(request_type=kind).count(REQUESTS) for kind in ("active", "waiting")
    )
    with reading.reading_of("usage", page):
        usage = blocks("fraction")
        schedule.cache_usage = device.pinned_ratio = share(blocks("used"), blocks("max")) if usage is None else usage
    with reading.reading_of("capacity", page):
        device.capacity_tokens = product(whole(blocks("max")), whole(blocks("tokens_per")))
    return [reading]


ADAPTER = Adapter("triton", "nv_trt_llm_", FAMILIES, read, labels=LABELS)
