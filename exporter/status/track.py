"""The recent past of one rank, one source or the whole fleet, in a fixed amount of memory."""

import math
import string
from array import array
from collections import deque
from typing import NamedTuple

# "Recent" figures cover this many seconds, in steps of INTERVAL.
WINDOW = 60.0
INTERVAL = 5.0
# A graph has 15 minutes.
POINTS, POINT_SECONDS = 45, 20

QUERIES, HITS, PREEMPTIONS = "queries", "hits", "preemptions"
_SERIES = ("usage", "hit_ratio", "waiting", "preemptions")
_LEVELS = string.ascii_uppercase + string.ascii_lowercase
_NO_POINTS = array("f", [math.nan] * POINTS)

# How far each counter has grown. One that was not measured has no key.
Growth = dict[str, int]


class Observation(NamedTuple):
    """The gauges at one moment, and the counters' growth since the observation before. Some ranks may be down."""

    usage: float | None
    waiting: int | None
    growth: Growth
    is_partial: bool = False


class Graph(NamedTuple):
    """A letter for each point up to now: from A for 0 to z for ``top``, or a space where nothing was measured."""

    points: str
    top: float


class Track:
    """Keeps the counters' growth over the last minute, and the points of four graphs. Times are monotonic."""

    def __init__(self, now: float) -> None:
        self._steps: deque[tuple[float, Growth]] = deque()
        self._series = {name: array("f", _NO_POINTS) for name in _SERIES}
        self._point = int(now // POINT_SECONDS)
        self._point_growth: Growth = {}
        self._has_been_up = False
        self._is_gap = False

    def add(self, now: float, seen: Observation | None) -> None:
        """Take an observation, or ``None`` while the source is down. Any outage of it or of a rank leaves a gap."""
        self._advance(now)
        if seen is None:
            self.forget_recent()
        elif seen.growth:
            if not self._steps or now - self._steps[-1][0] >= INTERVAL - 1:
                self._steps.append((now, {}))
            add_growth(self._steps[-1][1], seen.growth)
        if seen is None or seen.is_partial:
            self._is_gap = self._has_been_up
            for points in self._series.values():
                points[-1] = math.nan
        elif not self._is_gap:
            self._has_been_up = True
            self._draw(seen)

    def forget_recent(self) -> None:
        """Start the last minute anew, since its growth is not that of the counters that there are now."""
        self._steps.clear()

    def recent(self, counter: str) -> int | None:
        """A counter's growth over the last minute, or as much of it as was seen."""
        found = [growth[counter] for _, growth in self._steps if counter in growth]
        return sum(found) if found else None

    def graph(self, name: str, top: float | None = None) -> Graph:
        """One series, scaled to ``top`` or else to its highest point. Only a true 0 is drawn at the bottom."""
        points = self._series[name]
        top = top or max([1.0, *(point for point in points if point == point)])
        scale = (len(_LEVELS) - 1) / top
        letters = [_LEVELS[round(point * scale) or point > 0] if point == point else " " for point in points]
        return Graph("".join(letters).lstrip(), top)

    def _advance(self, now: float) -> None:
        # A step began up to an interval before its first observation.
        while self._steps and now - self._steps[0][0] > WINDOW - INTERVAL:
            self._steps.popleft()
        if passed := min(int(now // POINT_SECONDS) - self._point, POINTS):
            self._series = {name: points[passed:] + _NO_POINTS[:passed] for name, points in self._series.items()}
            self._point, self._point_growth, self._is_gap = int(now // POINT_SECONDS), {}, False

    def _draw(self, seen: Observation) -> None:
        """A point has the peak of each gauge, so that a short spike is not lost."""
        series, grown = self._series, self._point_growth
        for points, gauge in ((series["usage"], seen.usage), (series["waiting"], seen.waiting)):
            if gauge is not None and not points[-1] >= gauge:  # This is also true while the point is still NaN.
                points[-1] = gauge
        add_growth(grown, seen.growth)
        if grown.get(QUERIES):
            series["hit_ratio"][-1] = grown[HITS] / grown[QUERIES] if grown[HITS] <= grown[QUERIES] else math.nan
        if PREEMPTIONS in grown:
            series["preemptions"][-1] = grown[PREEMPTIONS]


def add_growth(total: Growth, part: Growth) -> None:
    for counter, grown in part.items():
        total[counter] = total.get(counter, 0) + grown
