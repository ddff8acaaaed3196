"""What moves next."""

from bisect import bisect_left, insort
from collections.abc import Iterable

from ..config import TIERS, Tier
from .page import KVPage

_Rank = tuple[bool, int, int]


class EvictionPolicy:
    """Each tier's pages in the order in which they leave it.

    Idle pages go first, the least recently used ahead; a chain is released from its end, so children go before their
    parents. Pages of running requests follow, the latest in its sequence ahead. Decoding reads every page at every
    step, where LRU would miss each time; this order keeps a sequence's beginning in place and streams the rest.
    """

    def __init__(self) -> None:
        self._queues: dict[Tier, list[tuple[_Rank, KVPage]]] = {tier: [] for tier in TIERS}
        self._also_on_disk: dict[KVPage, None] = {}

    def add(self, page: KVPage) -> None:
        if _movable(page):
            insort(self._queues[page.tier], (_rank(page), page))
        if page.file and page.in_memory and not page.moving_to:
            self._also_on_disk[page] = None

    def remove(self, page: KVPage) -> None:
        if _movable(page):
            queue = self._queues[page.tier]
            del queue[bisect_left(queue, (_rank(page),))]
        self._also_on_disk.pop(page, None)

    def victim(self, tier: Tier, *, live: bool) -> KVPage | None:
        """The next page to leave ``tier``: one that a request holds only if ``live``."""
        queue = self._queues[tier]
        return queue[0][1] if queue and (live or not queue[0][1].ref_count) else None

    def oldest_idle(self, tiers: Iterable[Tier]) -> KVPage | None:
        """The page whose loss costs least."""
        return min(filter(None, (self.victim(tier, live=False) for tier in tiers)), key=_rank, default=None)

    def spare_file(self) -> KVPage | None:
        """A page whose file can go with no loss, since it is in memory too."""
        return next(iter(self._also_on_disk), None)


def _movable(page: KVPage) -> bool:
    placed = page.in_memory or page.file is not None
    return placed and page.sealed and not (page.dropped or page.moving_to or page.protected)


def _rank(page: KVPage) -> _Rank:
    return (True, -page.index, page.serial) if page.ref_count else (False, page.last_used, page.serial)
