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
_LEVELS = (string.ascii_uppercase + string.ascii_lowercase).encode()
_GAP = ord(" ")  # It sorts below every level.
_NO_COUNTS = array("f", [math.nan] * POINTS)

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
        # Ratios have a fixed scale and are in every row, so they are kept as the letters that the page gets.
        self._ratios = {name: bytearray(b" " * POINTS) for name in ("usage", "hit_ratio")}
        self._counts = {name: array("f", _NO_COUNTS) for name in ("waiting", "preemptions")}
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
            for letters in self._ratios.values():
                letters[-1] = _GAP
            for counts in self._counts.values():
                counts[-1] = math.nan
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

    def graph(self, name: str) -> Graph:
        """A ratio from 0 to 1, or a count from 0 to its highest point."""
        if name in self._ratios:
            return Graph(self._ratios[name].decode().lstrip(), 1)
        counts = self._counts[name]
        top = max([1.0, *(count for count in counts if not math.isnan(count))])
        return Graph(
            bytes(_GAP if math.isnan(count) else _letter(count / top) for count in counts).decode().lstrip(), top
        )

    def _advance(self, now: float) -> None:
        # A step began up to an interval before its first observation.
        while self._steps and now - self._steps[0][0] > WINDOW - INTERVAL:
            self._steps.popleft()
        if passed := min(int(now // POINT_SECONDS) - self._point, POINTS):
            self._ratios = {name: letters[passed:] + b" " * passed for name, letters in self._ratios.items()}
            self._counts = {name: counts[passed:] + _NO_COUNTS[:passed] for name, counts in self._counts.items()}
            self._point, self._point_growth, self._is_gap = int(now // POINT_SECONDS), {}, False

    def _draw(self, seen: Observation) -> None:
        """A point has the peak of each gauge, so that a short spike is not lost."""
        usage, waiting, grown = self._ratios["usage"], self._counts["waiting"], self._point_growth
        if seen.usage is not None:
            usage[-1] = max(usage[-1], _letter(seen.usage))
        if seen.waiting is not None and (math.isnan(waiting[-1]) or waiting[-1] < seen.waiting):
            waiting[-1] = seen.waiting
        add_growth(grown, seen.growth)
        if queries := grown.get(QUERIES):
            self._ratios["hit_ratio"][-1] = _letter(grown[HITS] / queries) if grown[HITS] <= queries else _GAP
        if PREEMPTIONS in grown:
            self._counts["preemptions"][-1] = grown[PREEMPTIONS]


def _letter(ratio: float) -> int:
    """Only a true 0 is drawn at the bottom."""
    return _LEVELS[round(ratio * (len(_LEVELS) - 1)) or ratio > 0]


def add_growth(total: Growth, part: Growth) -> None:
    for counter, grown in part.items():
        total[counter] = total.get(counter, 0) + grown
