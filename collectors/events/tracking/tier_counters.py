"""Counters of the blocks that were stored and removed, and of how long they lived."""

from bisect import bisect_left, bisect_right
from typing import get_args

from ....reports import Histogram, TierReport
from ....reports.types import LifetimeBound

_BOUNDS: tuple[LifetimeBound, ...] = get_args(LifetimeBound)
_MAX_LIFETIME = 10 * 365 * 86400
_SECONDS = [*map(float, _BOUNDS), _MAX_LIFETIME]


class TierCounters:
    """The stores, removals and block lifetimes of a tier, or of one medium in it."""

    def __init__(self) -> None:
        self.stored: float = 0
        self.removed: float = 0
        self._lived_at_most = [0.0] * len(_SECONDS)
        self._seconds = 0.0

    def lived(self, store_times: list[float], until: float, weight: int) -> None:
        """Count the lifetimes of sampled blocks, each of which stands for ``weight`` blocks."""
        lifetimes = sorted([until - time for time in store_times])
        # Any others come from a step in the upstream's clock.
        lifetimes = lifetimes[bisect_left(lifetimes, 0) : bisect_right(lifetimes, _MAX_LIFETIME)]
        self._seconds += weight * sum(lifetimes)
        for position, bound in enumerate(_SECONDS):
            self._lived_at_most[position] += weight * bisect_right(lifetimes, bound)

    def add(self, other: "TierCounters", factor: float = 1) -> None:
        self.stored += factor * other.stored
        self.removed += factor * other.removed
        self._seconds += factor * other._seconds
        for position, blocks in enumerate(other._lived_at_most):
            self._lived_at_most[position] += factor * blocks

    def write_to(self, report: TierReport) -> None:
        *counts, total = map(round, self._lived_at_most)
        report.stored_blocks, report.removed_blocks = round(self.stored), round(self.removed)
        report.block_lifetimes = Histogram(
            buckets=dict(zip(_BOUNDS, counts, strict=True)), count=total, sum=self._seconds
        )
