"""The engine's state as a ``Report``."""

import importlib.metadata
import resource
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from ...reports.tiers import TIERS, Tier
from ...reports.types import MAX_NAME_LENGTH, PrefixCacheReport, Report, ScheduleMetrics, TierReport
from ..tiers.base import TierBackend
from .counters import Counters
from .forecast import HitForecast
from .gpu import GpuMonitor
from .misses import miss_report
from .remote import remote_report
from .timing import timing_report

_VERSION = importlib.metadata.version("kvgauge")


@dataclass(frozen=True, kw_only=True)
class ReportBuilder:
    """Makes one engine's reports. It never takes the store's lock, so it does not wait for a step."""

    model: str
    prefix_cache_backend: str
    reuses_prefixes: bool
    has_remote_tier: bool
    tiers: Mapping[Tier, TierBackend]
    counters: Counters
    forecast: HitForecast | None
    gpu: GpuMonitor

    def build(self) -> Report:
        totals = self.counters.totals
        report = Report(model=self.model[-MAX_NAME_LENGTH:], backend="kvgauge", version=_VERSION)
        report.absent = absent = {}
        with self.counters.lock:
            report.residency = residency = self.counters.residency()
            tiers = [tier for tier, backend in self.tiers.items() if tier == "device" or backend.budget]
            report.tiers = {tier: self._tier(tier) for tier in tiers}
            usage = report.tiers["device"].pinned_ratio
            report.schedule = ScheduleMetrics(
                cache_usage=usage, active_seqs=totals["active_seqs"], waiting_seqs=totals["waiting_seqs"]
            )
            report.prefix_cache = cache = PrefixCacheReport(backend=self.prefix_cache_backend)
            if self.reuses_prefixes:
                cache.query_tokens, cache.evicted_tokens = totals["query_tokens"], totals["evicted_tokens"]
                asked = [*tiers, "remote"] if self.has_remote_tier else tiers
                # Hits from prompt caches count as disk hits, even where there is no disk tier.
                hit_tiers = [tier for tier in TIERS if tier in asked or totals[f"hit_{tier}"]]
                cache.hit_tokens = {tier: totals[f"hit_{tier}"] for tier in hit_tiers}
                report.misses = miss_report(self.counters)
            report.forecast = self.forecast.report() if self.forecast else None
            report.remote = remote_report(self.counters) if self.has_remote_tier else None
            report.timing = timing_report(self.counters)
        if usage is None:
            absent["usage"] = "disabled"
        if not self.reuses_prefixes:
            absent["prefix_hits"] = absent["forecast"] = absent["miss_causes"] = "disabled"
        elif not self.forecast:
            absent["forecast"] = "unsupported"
        if gpus := self.gpu.latest:
            report.gpus = dict(gpus)
        elif gpus is not None:
            absent["gpu"] = "unreachable"

        process = resource.getrusage(resource.RUSAGE_SELF)
        residency.process_rss_bytes = process.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        residency.process_minor_page_faults, residency.process_major_page_faults = process.ru_minflt, process.ru_majflt
        return report

    def _tier(self, tier: Tier) -> TierReport:
        backend, pages = self.tiers[tier], self.counters.pages
        layout, budget = backend.layout, backend.budget
        # A checkpoint takes the same room after any number of tokens, so a model without attention has no such figure.
        tokens = backend.slots // len(layout.paged) * layout.block_tokens if layout.paged else None
        report = TierReport(capacity_bytes=budget, capacity_tokens=tokens)
        if budget:
            # A page counts whole, although the disk leaves out its empty levels and so can hold a few more.
            held, resident = (pages[name] * layout.page_bytes for name in (f"held_{tier}", tier))
            report.pinned_ratio = min(1.0, held / budget)
            report.resident_ratio = min(1.0, (resident + self.counters.foreign_bytes(tier)) / budget)
        return report
