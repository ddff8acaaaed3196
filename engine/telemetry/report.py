"""The engine's state as a ``Report``."""

import importlib.metadata
import resource
import sys

from ...reports.types import MAX_NAME_LENGTH, PrefixCacheReport, Report, ScheduleMetrics, TierReport
from ..blocks.store import PageStore
from ..config import TIERS, Tier
from ..requests.prefix_lookup import PrefixLookup
from .gpu import GpuMonitor

_VERSION = importlib.metadata.version("kvgauge")


def snapshot(store: PageStore, lookup: PrefixLookup | None, gpu: GpuMonitor, *, model: str, backend: str) -> Report:
    """Everything at one instant. It takes the ledger's lock and never the turn, so it does not wait for a step."""
    counters, totals = store.counters, store.counters.totals
    report = Report(model=model[-MAX_NAME_LENGTH:], backend="kvgauge", version=_VERSION)
    report.absent = absent = {}
    with counters.lock:
        report.residency = residency = counters.residency()
        report.tiers = {tier: _tier(store, tier) for tier in TIERS if tier == "device" or store.tiers.budgets[tier]}
        usage = report.tiers["device"].pinned_ratio
        report.schedule = ScheduleMetrics(
            cache_usage=usage, active_seqs=totals["active_seqs"], waiting_seqs=totals["waiting_seqs"]
        )
        report.prefix_cache = prefix_cache = PrefixCacheReport(backend=backend)
        if lookup:
            prefix_cache.query_tokens, prefix_cache.evicted_tokens = totals["query_tokens"], totals["evicted_tokens"]
            # Prompt caches count as disk, even where there is no disk tier.
            hit = [tier for tier in TIERS if tier in report.tiers or totals[f"hit_{tier}"]]
            prefix_cache.hit_tokens = {tier: totals[f"hit_{tier}"] for tier in hit}
            report.forecast = lookup.forecast.report() if lookup.forecast else None
    if usage is None:
        absent["usage"] = "disabled"
    if not lookup:
        absent["prefix_hits"] = absent["forecast"] = "disabled"
    elif not lookup.forecast:
        absent["forecast"] = "unsupported"
    if gpus := gpu.latest:
        report.gpus = dict(gpus)
    elif gpus is not None:
        absent["gpu"] = "unreachable"

    process = resource.getrusage(resource.RUSAGE_SELF)
    residency.process_rss_bytes = process.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    residency.process_minor_page_faults, residency.process_major_page_faults = process.ru_minflt, process.ru_majflt
    return report


def _tier(store: PageStore, tier: Tier) -> TierReport:
    layout, counters, budget = store.layout, store.counters, store.tiers.budgets[tier]
    tokens = store.tiers.slots[tier] // len(layout.groups) * layout.block_tokens
    report = TierReport(capacity_bytes=budget, capacity_tokens=tokens)
    if budget:
        report.pinned_ratio = counters.pages[f"held_{tier}"] * layout.page_bytes / budget
        foreign = counters.foreign_disk_bytes if tier == "disk" else 0
        report.resident_ratio = (counters.pages[tier] * layout.page_bytes + foreign) / budget
    return report
