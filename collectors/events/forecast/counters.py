"""The forecast's exported counters: the sum of one window after another."""

from collections import Counter, defaultdict
from typing import cast

from ....forecast.evictions import SCALES
from ....reports import ForecastReport
from ....reports.tiers import Tier
from ....reports.types import Scale
from .window import ForecastWindow, Measured, Series

_ALL_SERIES: list[Series] = [*(("device", scale) for scale in SCALES), *(("host", scale) for scale in SCALES)]


class ForecastCounters:
    """The tokens that were looked up, those that hit, and those that each larger cache would have hit.

    They outlive a restart of the upstream, and never fall. All the series that are shown cover the same lookups.
    """

    def __init__(self) -> None:
        self.requests_queued = False
        self._window: ForecastWindow | None = None
        self._open = Measured(0, 0, {})
        # The sums over the windows before the open one.
        self._queries = 0
        self._hits = 0
        self._gains: defaultdict[Series, float] = defaultdict(float)
        self._unmeasured_misses: Counter[Series] = Counter()  # Those of the time in which a series was not warm.
        self._shown: dict[Series, int] = {}

    @property
    def queries(self) -> int:
        return self._queries + self._open.queries

    @property
    def required(self) -> set[Series]:
        """The series that a new window must have. All counters wait for the device's scales that have been shown."""
        shown = {series for series in self._shown if series[0] == "device"} if self.queries else set()
        return shown | {("device", SCALES[0])}

    def update(self, window: ForecastWindow, measured: Measured, fair_sample: int) -> None:
        """Take a window's latest figures. ``fair_sample`` is how many misses give a steady share."""
        if window is not self._window:
            self._close()
        self._window, self._open = window, measured
        if measured.misses >= fair_sample:
            for series in sorted(measured.gains):
                if self._unmeasured_misses[series]:
                    self._bring_level(series)

    def report(self, with_host: bool) -> ForecastReport:
        hits = self._hits + self._open.hits
        tiers: dict[Tier, dict[Scale, int]] = {"device": {}, "host": {}}
        for series, gain in sorted(self._open.gains.items()):
            if not self._unmeasured_misses[series]:
                tokens = round(hits + self._gains[series] + gain)
                self._shown[series] = max(self._shown.get(series, 0), tokens)
                tiers[series[0]][cast(Scale, str(series[1]))] = self._shown[series]
        return ForecastReport(
            query_tokens=self.queries,
            actual_hit_tokens=hits,
            hit_tokens=tiers["device"],
            tier_hit_tokens={"host": tiers["host"]} if with_host and tiers["host"] else None,
        )

    def _close(self) -> None:
        self._queries += self._open.queries
        self._hits += self._open.hits
        for series in _ALL_SERIES:
            if series in self._open.gains:
                self._gains[series] += self._open.gains[series]
            else:
                self._unmeasured_misses[series] += self._open.misses

    def _bring_level(self, series: Series) -> None:
        """Start a late series as if it had always saved its present share of the misses."""
        tier, scale = series
        added = self._open.gains[series] * self._unmeasured_misses.pop(series) / self._open.misses
        smaller = [self._gains[tier, each] for each in SCALES if each < scale]
        self._gains[series] = max([self._gains[series] + added, *smaller])
