"""What an adapter is: a function from an upstream's metrics page to a ``Reading`` for each of its caches."""

import hashlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..reports import (
    CacheResidencyReport,
    ForecastReport,
    MissReport,
    PrefixCacheReport,
    RemoteReport,
    Report,
    ScheduleMetrics,
    Summary,
    TierReport,
    TimingReport,
)
from ..reports.tiers import HitTier, Tier
from ..reports.types import MAX_NAME_LENGTH, Reason
from .page import DisputeError, LabelRoles, Page
from .publishers import PublisherPorts
from .signals import SIGNALS
from .snapshot import MisleadingFigure

_UNSUPPORTED: tuple[Reason, None] = ("unsupported", None)

# The signals that an upstream without a prefix cache cannot have.
NEED_PREFIX_CACHE = ("prefix_hits", "forecast", "miss_causes")
EVENTS_FIX = "It comes from KV events: give the upstream --kv-events-config, and kvgauge serve the same endpoints."


class HitCount(NamedTuple):
    """Tokens looked up, and those hit by tier, from one pair of the upstream's counters. ``origin`` names it.

    ``presumed`` hits are 0 only because the upstream writes their counter with the first hit, and it is not there.
    """

    origin: str
    queries: int
    hits: dict[HitTier, int]
    presumed: bool = False

    @property
    def ratio(self) -> float | None:
        return sum(self.hits.values()) / self.queries if self.queries else None


@dataclass
class Evidence:
    """Facts on a page that can show one of its figures to be impossible. ``pages/plausibility.py`` weighs them."""

    # The tokens of all prompts, from a counter that is independent of the lookups.
    prompt_tokens: int | None = None
    # Whether the release is known to count each request's lookup once.
    counts_lookups_once: bool = False
    # Whether some other figure, such as a gauge of the hit rate, shows that there has been a hit.
    has_hit: bool = False
    # The tier under which tokens that a prefill node has handed over are counted, and whether true hits are there too.
    hand_off_tier: HitTier | None = None
    hand_off_is_mixed: bool = False
    # Whether the device's capacity is a count of blocks times a block size, which does not hold for a hybrid model.
    capacity_is_from_blocks: bool = False
    is_hybrid: bool = False
    mean_prompt_tokens: float | None = None
    # Whether the device's pinned share comes from counts of blocks that may include the host's, or probably do.
    may_count_host_blocks: bool = False
    likely_counts_host_blocks: bool = False


@dataclass
class Reading:
    """One replica's report, with what else the page says about it. Fill in the parts; empty ones are dropped."""

    model: str | None = None
    dp_rank: str | None = None
    backend: str = ""
    version: str | None = None
    schedule: ScheduleMetrics = field(default_factory=ScheduleMetrics)
    residency: CacheResidencyReport = field(default_factory=CacheResidencyReport)
    tiers: dict[Tier, TierReport] = field(default_factory=dict)
    prefix_cache: PrefixCacheReport = field(default_factory=PrefixCacheReport)
    forecast: ForecastReport | None = None
    misses: MissReport | None = None
    timing: TimingReport = field(default_factory=TimingReport)
    remote: RemoteReport = field(default_factory=RemoteReport)
    evidence: Evidence = field(default_factory=Evidence)
    # Every usable pair of counters, the best first. The one chosen is kept until the upstream restarts.
    hit_counts: list[HitCount] = field(default_factory=list)
    # Each tier's size in the blocks that KV events count.
    capacity_blocks: dict[Tier, int] = field(default_factory=dict)
    # The tokens in one of the device's blocks, and how they are hashed. Replicas that differ here share no hash.
    block_tokens: int | None = None
    hash_algorithm: str | None = None
    # Tokens that were generated, and requests that have ended. The forecast needs them to account for every store.
    generated_tokens: int | None = None
    finished_requests: int | None = None
    # Why the cache does not evict as one LRU list, if the page shows that it does not.
    not_lru: str | None = None
    # A warning to show beside the forecast, if there is one.
    forecast_caveat: str | None = None
    # Whether the model has a sliding window. The upstream may cache its whole context all the same.
    sliding_window: bool = False
    # Whether the device has a pool for each kind of layer.
    several_pools: bool = False
    # Whether a lower tier is another project's, whose KV events may leave out removals.
    third_party_cache: bool = False
    # Why a signal would be absent, and the fix. Any other that is absent is "unsupported".
    absent: dict[str, tuple[Reason, str | None]] = field(default_factory=dict)
    # The signals that belong to another reading of the same page.
    elsewhere: tuple[str, ...] = ()
    misleading: list[MisleadingFigure] = field(default_factory=list)
    hit_rate_gauges: list[tuple[str, float, str, bool]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def tier(self, name: Tier) -> TierReport:
        return self.tiers.setdefault(name, TierReport())

    def count_hits(self, origin: str, queries: int | None, hits: Mapping[HitTier, int | None]) -> None:
        """Offer a pair of counters, if the page has both."""
        known = {tier: tokens for tier, tokens in hits.items() if tokens is not None}
        if queries is not None and known:
            self.hit_counts.append(HitCount(origin, queries, known))

    def presume_no_hits(self, origin: str, queries: int | None, tier: HitTier) -> None:
        """Offer the lookups alone, where the page shows that the counter of hits would appear with the first one."""
        if queries is not None:
            self.hit_counts.append(HitCount(origin, queries, {tier: 0}, presumed=True))

    def withhold(self, signal: str, why: str) -> None:
        """Say why a figure that the page has is left out."""
        self.absent[signal] = ("unreliable", why)

    def withholds(self, signal: str) -> bool:
        return self.absent.get(signal, _UNSUPPORTED)[0] == "unreliable"

    @contextmanager
    def reading_of(self, signal: str, page: Page) -> Iterator[None]:
        """Around the lines that read a signal. At a disputed figure they stop, before any falls back on another."""
        try:
            with page.strict():
                yield
        except DisputeError as error:
            self.withhold(signal, f"The page has several series of {error} that disagree.")

    def mislead(self, metric: str, shown: float | None, true: float | None, why: str) -> None:
        """Point out a figure on the page, unless it is missing or happens to be right."""
        if shown is not None and (true is None or abs(shown - true) > 0.001):
            self.misleading.append(MisleadingFigure(metric, shown, true, why))

    def mislead_on_hits(self, metric: str, shown: float | None, why: str, is_recent: bool = False) -> None:
        """The same for a gauge of the hit rate, over the source's lifetime or ``is_recent``, once hits are judged."""
        if shown is not None:
            self.hit_rate_gauges.append((metric, shown, why, is_recent))

    def report(self, source: str) -> Report:
        # Every attribute that is named like a part of the report is that part.
        parts = {name: part for name, part in vars(self).items() if name in Report.__struct_fields__}
        parts |= {
            "source": source,
            **{name: _shortened(getattr(self, name)) for name in ("model", "dp_rank", "version")},
            "tiers": {name: tier for name, tier in self.tiers.items() if tier != TierReport()},
            "absent": {name: self.absent.get(name, _UNSUPPORTED)[0] for name in SIGNALS if SIGNALS[name].per_source},
        }
        return Report(**parts)


def _shortened(name: str | None) -> str | None:
    """A name that fits in a report. Two long names that begin alike stay different."""
    if not name or len(name) <= MAX_NAME_LENGTH:
        return name or None
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
    return f"{name[: MAX_NAME_LENGTH - 9]}~{digest}"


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
class PublisherQuery:
    """How to ask an upstream where it publishes its KV events.

    ``read`` turns the answer to ``extra`` into each rank's ports, or raises ``NoPublisherError``. ``too_old`` is the
    fix for a release that does not have the path.
    """

    extra: Extra
    read: Callable[[Any], dict[int, PublisherPorts]]
    too_old: str


@dataclass(frozen=True)
class Adapter:
    """The reader of one kind of upstream. A page is of this kind if one of its metrics starts with ``prefix``.

    ``read`` is a pure function. It takes the series of ``families`` that belong to one engine and one model, as
    ``labels`` tells them apart, and each of ``extras`` by name.
    A ``companion`` may share an engine's page. There it adds the figures that the engine lacks, but never hits.
    """

    backend: str
    prefix: str | tuple[str, ...]
    families: tuple[str, ...]
    read: Callable[..., list[Reading]]
    extras: Mapping[str, Extra] = field(default_factory=dict)
    companion: bool = False
    labels: LabelRoles = field(default_factory=LabelRoles)
    publishers: PublisherQuery | None = None

    def recognises(self, names: Collection[str]) -> bool:
        return any(name.startswith(self.prefix) for name in names)


def replicas(page: Page, *names: str) -> list[tuple[Reading, Page]]:
    """A reading to fill in for each rank that ``names`` have, or else any series, and its part of the page.

    Where there are several ranks, a series without one is in no part, unless it is a setting.
    """
    label = page.roles.rank
    ranks = page.label_values(label, *names)
    if len(ranks) <= 1:
        return [(Reading(dp_rank=rank), page.narrow(**{label: rank})) for rank in ranks] or [(Reading(), page)]
    parts, settings = page.split(label), without_rank(page).settings()
    return [(Reading(dp_rank=rank), parts[rank,].plus(settings)) for rank in ranks]


def without_rank(page: Page) -> Page:
    return page.narrow(**{page.roles.rank: ""})


def with_whole_engine(ranks: list[Reading], whole: Reading) -> list[Reading]:
    """The readings of several ranks, and one more for what the engine counts for all of them together."""
    whole.elsewhere = tuple(SIGNALS)
    if any(rank.hit_counts or rank.withholds("prefix_hits") for rank in ranks):
        whole.hit_counts = []
        has_figures = (whole.timing, whole.residency) != (TimingReport(), CacheResidencyReport())
        return [*ranks, whole] if has_figures else ranks
    for rank in ranks:
        rank.elsewhere = ("prefix_hits",)
    whole.elsewhere = tuple(signal for signal in SIGNALS if signal != "prefix_hits")
    return [*ranks, whole]


def histogram(name: str) -> tuple[str, str]:
    """The two series of a histogram that give its mean."""
    return f"{name}_count", f"{name}_sum"


def summary(page: Page, names: tuple[str, str], seconds_per_unit: float = 1) -> Summary | None:
    count, total = page.total(names[0]), page.sum(names[1])
    return None if count is None or total is None else Summary(count=count, sum=total * seconds_per_unit)


def hits_by_tier(counts: Mapping[str, int], tiers: Mapping[str, HitTier]) -> dict[HitTier, int]:
    """Hits by our tiers, from hits by an upstream's names for them. A name that ``tiers`` lacks is ``unknown``."""
    hits: Counter[HitTier] = Counter()
    for name, tokens in counts.items():
        hits[tiers.get(name, "unknown")] += tokens
    return dict(hits)


def difference(total: int | None, part: int | None) -> int | None:
    return None if total is None or part is None or part > total else total - part
