"""The adapter for vLLM under Ray Serve. A node's page has all its workers' engines, with ``ray_`` before each name."""

from dataclasses import replace

from ..adapter import Adapter, Reading
from ..page import Page
from . import vllm

FAMILIES = tuple(f"ray_{name}" for name in vllm.FAMILIES)
LAZY_COUNTERS = "Ray writes a counter only once it has grown, so hits appear with the first one."


def read(page: Page) -> list[Reading]:
    readings = vllm.read(page.renamed("ray_", ""))
    for reading in readings:
        if reading.prefix_cache.backend != "none" and not reading.withholds("prefix_hits"):
            reading.absent["prefix_hits"] = ("no_traffic", LAZY_COUNTERS)
    return readings


ADAPTER = Adapter("ray", "ray_vllm_", FAMILIES, read, labels=replace(vllm.LABELS, engines=("WorkerId",)))
