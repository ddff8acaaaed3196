"""The adapter for a Dynamo worker's own gauges. Its page may also have its engine's metrics, which come first."""

from ..adapter import Adapter, Reading, replicas
from ..page import LabelRoles, Page

# A fraction, despite its name. Early releases have kvstats in their names.
USAGE = ("dynamo_component_gpu_cache_usage_percent", "dynamo_component_kvstats_gpu_cache_usage_percent")
BLOCKS = ("dynamo_component_total_blocks", "dynamo_component_kvstats_total_blocks")
FAMILIES = (*USAGE, *BLOCKS)
LABELS = LabelRoles(tie_breakers=("worker_id",), models=("model_name", "model"), rank="dp_rank", parts=())
ENGINE_FIX = "It comes from the engine's own metrics: turn those on in the worker."


def read(page: Page) -> list[Reading]:
    ranks = replicas(page)
    for reading, part in ranks:
        reading.absent = {
            "usage": ("no_traffic", None),
            **dict.fromkeys(("capacity", "prefix_hits"), ("disabled", ENGINE_FIX)),
        }
        with reading.reading_of("usage", part):
            if part.value(*BLOCKS) != 0:  # A worker sets both gauges to 0 until its engine first reports.
                reading.schedule.cache_usage = reading.tier("device").pinned_ratio = part.value(*USAGE)
    return [reading for reading, _ in ranks]


ADAPTER = Adapter("dynamo", FAMILIES, FAMILIES, read, companion=True, labels=LABELS)
