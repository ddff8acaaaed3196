"""The eviction policy, which decides what leaves a tier next."""

from bisect import bisect_left, insort
from collections.abc import Iterable

from ...reports.tiers import STORAGE_TIERS, TIERS, Tier
from .page import KVPage

_Rank = tuple[bool, int, int]


class EvictionPolicy:
    """Each tier's pages, in the order in which they leave it.

    Idle pages go first, starting with the least recently used. A sequence releases its pages from the end, so a block
    goes before the blocks that it depends on.

    Pages of running requests follow, starting with the latest in its sequence. Decoding reads every page at every
    step, so LRU would miss each time. This order keeps the beginning of a sequence in place and streams the rest.
    """

    def __init__(self) -> None:
        self._queues: dict[Tier, list[tuple[_Rank, KVPage]]] = {tier: [] for tier in TIERS}
        self._also_in_memory: dict[Tier, dict[KVPage, None]] = {tier: {} for tier in STORAGE_TIERS}

    def add(self, page: KVPage) -> None:
        if _movable(page):
            insort(self._queues[page.tier], (_rank(page), page))
        if (storage := page.stored_in) and page.in_memory and not page.moving_to:
            self._also_in_memory[storage][page] = None

    def remove(self, page: KVPage) -> None:
        if _movable(page):
            queue = self._queues[page.tier]
            del queue[bisect_left(queue, (_rank(page),))]
        if storage := page.stored_in:
            self._also_in_memory[storage].pop(page, None)

    def victim(self, tier: Tier, *, live: bool) -> KVPage | None:
        """The next page to leave ``tier``. It is one that a running request holds only if ``live`` allows that."""
        queue = self._queues[tier]
        return queue[0][1] if queue and (live or not queue[0][1].ref_count) else None

    def oldest_idle(self, tiers: Iterable[Tier]) -> KVPage | None:
        """The least recently used idle page in any of ``tiers``."""
        return min(filter(None, (self.victim(tier, live=False) for tier in tiers)), key=_rank, default=None)

    def redundant_copy(self, storage: Tier) -> KVPage | None:
        """A page whose copy in ``storage`` can go without loss, because the page is in memory too."""
        return next(iter(self._also_in_memory[storage]), None)


def _movable(page: KVPage) -> bool:
    return bool(page.addresses) and page.sealed and not (page.dropped or page.moving_to or page.protected)


def _rank(page: KVPage) -> _Rank:
    return (True, -page.index, page.serial) if page.ref_count else (False, page.last_used, page.serial)
