"""The set of blocks in one medium of one publisher, and each tier's counters."""

from bisect import bisect_left
from collections import Counter
from typing import get_args

from ...reports import Histogram
from ...reports.tiers import Tier
from ...reports.types import LifetimeBound

_BOUNDS: tuple[LifetimeBound, ...] = get_args(LifetimeBound)
_SECONDS = [float(bound) for bound in _BOUNDS]
_MAX_LIFETIME = 10 * 365 * 86400
_TIER_OF_MEDIUM: dict[str, Tier] = {
    "gpu": "device",
    "cpu": "host",
    "cpu_pinned": "host",
    "fs": "disk",
    "disk": "disk",
    "storage": "disk",
    "obj": "remote",
    "external": "remote",
}


def tier_of(medium: str, locality: str | None) -> Tier | None:
    tier = _TIER_OF_MEDIUM.get(medium)
    return "remote" if tier == "disk" and (locality or "").lower() == "remote" else tier


class TierCounters:
    """One tier's stores, removals and block lifetimes. They keep counting across gaps, clears and restarts."""

    def __init__(self) -> None:
        self.stored = 0
        self.removed = 0
        self._lifetimes = [0] * (len(_BOUNDS) + 1)
        self._seconds = 0.0

    def lived(self, seconds: float, blocks: int) -> None:
        if 0 <= seconds <= _MAX_LIFETIME:  # Anything else comes from a step in the upstream's clock.
            self._lifetimes[bisect_left(_SECONDS, seconds)] += blocks
            self._seconds += seconds * blocks

    def lifetimes(self) -> Histogram:
        buckets = {bound: sum(self._lifetimes[: position + 1]) for position, bound in enumerate(_BOUNDS)}
        return Histogram(buckets=buckets, count=sum(self._lifetimes), sum=self._seconds)


class BlockSet:
    """The blocks in one medium, each with the time at which it was stored.

    With ``counts_copies``, a block that was stored twice stays until it has been removed twice.
    """

    def __init__(self, tier: Tier | None, counts_copies: bool) -> None:
        self.tier = tier
        self.counts_copies = counts_copies
        self.block_tokens = 0
        self.clear()

    def __len__(self) -> int:
        return len(self.blocks) + self._extra_copies

    def clear(self) -> None:
        self.blocks: dict[int, float] = {}
        self.forget_copies()

    def forget_copies(self) -> None:
        self._copies: Counter[int] = Counter()
        self._extra_copies = 0

    def store(self, keys: list[int], time: float) -> None:
        blocks = self.blocks
        for key in keys:
            if key not in blocks:
                blocks[key] = time
            elif self.counts_copies:
                self._copies[key] += 1
                self._extra_copies += 1

    def remove(self, keys: list[int], time: float, counters: TierCounters | None) -> list[int]:
        """Returns the blocks that are now gone, including any that were stored before tracking began."""
        if self._extra_copies:
            keys = [key for key in keys if key not in self._copies or not self._remove_copy(key)]
        pop = self.blocks.pop
        times = [pop(key, None) for key in keys]
        if counters:
            for stored, blocks in Counter(times).items():
                if stored is not None:
                    counters.lived(time - stored, blocks)
        return keys

    def _remove_copy(self, key: int) -> bool:
        self._extra_copies -= 1
        self._copies[key] -= 1
        if not self._copies[key]:
            del self._copies[key]
        return True
