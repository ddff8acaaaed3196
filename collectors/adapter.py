"""What an adapter is: a function from an upstream's metrics page to a ``Reading`` for each of its caches."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ..reports import CacheResidencyReport, ForecastReport, PrefixCacheReport, Report, ScheduleMetrics, TierReport
from ..reports.tiers import HitTier, Tier
from ..reports.types import MAX_NAME_LENGTH, Reason
from .page import Page, PageError
from .signals import SIGNALS
from .snapshot import MisleadingFigure

MAX_REPLICAS = 256
_UNSUPPORTED: tuple[Reason, None] = ("unsupported", None)

EVENTS_FIX = (
    "It comes from KV events: give the upstream --kv-events-config with the endpoint tcp://127.0.0.1:5557, "
    "and kvgauge serve --events.bind for it."
)


class HitCount(NamedTuple):
    """Tokens looked up, and those hit by tier, from one pair of the upstream's counters. ``origin`` names it."""

    origin: str
    queries: int
    hits: dict[HitTier, int]

    @property
    def ratio(self) -> float | None:
        return sum(self.hits.values()) / self.queries if self.queries else None


@dataclass
class Reading:
    """One replica's report, with what else the page says about it. Fill in the parts; empty ones are dropped."""

    model: str | None = None
    dp_rank: str | None = None
    version: str | None = None
    schedule: ScheduleMetrics = field(default_factory=ScheduleMetrics)
    residency: CacheResidencyReport = field(default_factory=CacheResidencyReport)
    tiers: dict[Tier, TierReport] = field(default_factory=dict)
    prefix_cache: PrefixCacheReport = field(default_factory=PrefixCacheReport)
    forecast: ForecastReport | None = None
    # Every usable pair of counters, the best first. The one chosen is kept until the upstream restarts.
    hit_counts: list[HitCount] = field(default_factory=list)
    # Each tier's size in the blocks that KV events count.
    capacity_blocks: dict[Tier, int] = field(default_factory=dict)
    # Tokens that were generated, and requests that have ended. The forecast needs them to account for every store.
    generated_tokens: int | None = None
    finished_requests: int | None = None
    # Why the cache does not evict as one LRU list, if the page shows that it does not.
    not_lru: str | None = None
    # A warning to show beside the forecast, if there is one.
    forecast_caveat: str | None = None
    # Whether the model has a sliding window. The upstream may cache its whole context all the same.
    sliding_window: bool = False
    # Whether a lower tier is another project's, whose KV events may leave out removals.
    third_party_cache: bool = False
    # Why a signal would be absent, and the fix. Any other that is absent is "unsupported".
    absent: dict[str, tuple[Reason, str | None]] = field(default_factory=dict)
    # The signals that belong to another reading of the same page.
    elsewhere: tuple[str, ...] = ()
    misleading: list[MisleadingFigure] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def tier(self, name: Tier) -> TierReport:
        return self.tiers.setdefault(name, TierReport())

    def count_hits(self, origin: str, queries: int | None, hits: Mapping[HitTier, int | None]) -> None:
        """Offer a pair of counters, if the page has both."""
        known = {tier: tokens for tier, tokens in hits.items() if tokens is not None}
        if queries is not None and known:
            self.hit_counts.append(HitCount(origin, queries, known))

    def mislead(self, metric: str, shown: float | None, true: float | None, why: str) -> None:
        """Point out a figure on the page, unless it is missing or happens to be right."""
        if shown is not None and (true is None or abs(shown - true) > 0.001):
            self.misleading.append(MisleadingFigure(metric, shown, true, why))

    def mislead_on_hits(self, metric: str, shown: float | None, why: str) -> None:
        self.mislead(metric, shown, self.hit_counts[0].ratio if self.hit_counts else None, why)

    def report(self, source: str, backend: str) -> Report:
        model, dp_rank, version = (
            name[:MAX_NAME_LENGTH] if name else None for name in (self.model, self.dp_rank, self.version)
        )
        # Every attribute that is named like a part of the report is that part.
        parts = {name: part for name, part in vars(self).items() if name in Report.__struct_fields__}
        parts |= {
            "source": source,
            "model": model,
            "dp_rank": dp_rank,
            "backend": backend,
            "version": version,
            "tiers": {name: tier for name, tier in self.tiers.items() if tier != TierReport()},
            "absent": {name: self.absent.get(name, _UNSUPPORTED)[0] for name in SIGNALS if SIGNALS[name].per_source},
        }
        return Report(**parts)


@dataclass(frozen=True)
class Extra:
    """JSON that an upstream serves beside its page. Only the fields of ``type`` are ever decoded.

    It is fetched if ``when`` is true of the page. The ``paths`` are tried in turn, and the answer is kept for
    ``max_age`` seconds.
    """

    paths: tuple[str, ...]
    type: type
    max_age: float
    when: Callable[[Page], bool] = lambda page: True


@dataclass(frozen=True)
class Adapter:
    """The reader of one kind of upstream. A page is of this kind if one of its metrics starts with ``prefix``.

    ``read`` is a pure function. It takes the page, with the series of ``families``, and each of ``extras`` by name.
    A ``companion`` is a cache layer that may share another upstream's page. There it adds its tiers but not its hits.
    """

    backend: str
    prefix: str
    families: tuple[str, ...]
    read: Callable[..., list[Reading]]
    extras: Mapping[str, Extra] = field(default_factory=dict)
    companion: bool = False

    def recognises(self, page: Page) -> bool:
        return any(name.startswith(self.prefix) for name in page.names)


def replicas(page: Page, rank_label: str, *names: str) -> Iterator[tuple[Reading, Page]]:
    """A reading to fill in for each separate cache, and its part of the page.

    The ranks are the values of ``rank_label`` on ``names``. A router's page has several workers, which are kept apart.
    """
    workers = _values(page, "worker_addr")
    found = 0
    for worker in workers:
        of_worker = page.narrow(worker_addr=worker)
        for model in _values(of_worker, "model_name", *names):
            of_model = of_worker.narrow(model_name=model)
            for rank in _values(of_model, rank_label, *names):
                if (found := found + 1) > MAX_REPLICAS:
                    raise PageError(f"it describes over {MAX_REPLICAS} caches")
                name = "/".join(filter(None, (worker, rank))) if len(workers) > 1 else rank
                yield Reading(model, name), of_model.narrow(**{rank_label: rank}) if rank else of_model


def _values(page: Page, label: str, *names: str) -> list[str]:
    return [value for value in page.label_values(label, *names) if value] or [""]
