"""The adapter for vLLM under Ray Serve. A node's page has all its workers' engines, with ``ray_`` before each name."""

from dataclasses import replace

from ..adapter import Adapter, Reading
from ..page import Page
from . import vllm
from ._vllm_hits import EXTERNAL_HITS, HITS, QUERIES

FAMILIES = tuple(f"ray_{name}" for name in vllm.FAMILIES)
LAZY_COUNTERS = "Ray writes a counter only once it has grown, so hits appear with the first one."


def read(page: Page) -> list[Reading]:
    page = page.renamed("ray_", "")
    if not page.has(HITS):  # The connector's hits got through, so the device's would have too if there were any.
        zeros = [sample._replace(value=0) for sample in page.samples(EXTERNAL_HITS)]
        page = page.plus(replace(page, series={HITS: zeros}))
    readings = vllm.read(page)
    for reading in readings:
        if reading.prefix_cache.backend != "none" and not reading.withholds("prefix_hits"):
            reading.absent["prefix_hits"] = ("not_reported" if page.has(QUERIES) else "no_traffic", LAZY_COUNTERS)
    return readings


ADAPTER = Adapter("ray", "ray_vllm_", FAMILIES, read, labels=replace(vllm.LABELS, engines=("WorkerId",)))
