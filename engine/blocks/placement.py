"""Making room in the tiers, by carrying out the eviction policy's choices within the budgets."""

import logging

from ...reports.tiers import MEMORY_TIERS, TIERS, Tier
from ..errors import LostCopyError, StorageError
from ..telemetry.counters import Counters
from ..telemetry.losses import Losses
from .catalog import Catalog
from .page import KVPage
from .policy import EvictionPolicy
from .tier_set import TierSet
from .transfers import Transfers

logger = logging.getLogger(__name__)


class Placement:
    """Moves pages between tiers. Together the tiers act as one LRU cache: nothing is evicted while any has room.

    A page goes from the device to the host, and from there to the fastest storage tier that has room.
    """

    def __init__(
        self,
        tiers: TierSet,
        catalog: Catalog,
        policy: EvictionPolicy,
        transfers: Transfers,
        counters: Counters,
        losses: Losses,
    ) -> None:
        self._tiers, self._catalog, self._policy = tiers, catalog, policy
        self._transfers, self._counters, self._losses = transfers, counters, losses

    def free_slot(self, tier: Tier, *, live: bool) -> bool:
        """Make sure that a memory tier has a free slot. Pages of running requests move only if ``live`` allows it."""
        while not self._tiers[tier].free:
            if leaving := self._transfers.leaving(tier):
                self._transfers.wait_for(leaving[0])
            elif not self._move_one_page(tier, live=live):
                return False
        return True

    def spare_slots(self, tier: Tier, wanted: int, scale: float = 1) -> int:
        """How many slots to keep free, so that pages leave in the background and no request waits for a slot.

        ``scale`` asks about a tier that many times as large.
        """
        tiers = self._tiers
        if tier == "device" and tiers.host.slots:
            leaves_in_background = tiers.copier.asynchronous
        else:
            leaves_in_background = bool(tiers.storage)
        return min(wanted, int(scale * tiers[tier].slots) // 8) if leaves_in_background else 0

    def work_ahead(self, wanted: int) -> None:
        """Start the transfers that free the spare slots."""
        for tier in MEMORY_TIERS:
            spare = self.spare_slots(tier, wanted)
            while spare and self._tiers[tier].free + len(self._transfers.leaving(tier)) < spare:
                if self._transfers.write_errors or not self._move_one_page(tier, live=tier == "host"):
                    break

    def promote(self, page: KVPage, after: int | None) -> bool:
        """Move a held page to the device, if only idle pages have to give way. Raises if it cannot be read."""
        tiers, source = self._tiers, page.tier
        if page.moving_to or not self.free_slot("device", live=False):
            return False
        slot = tiers.device.allocate(page.group, page.key, after)
        try:
            seconds = tiers.read(page, tiers.device.data[:, slot])
        except BaseException:
            tiers.device.release(slot)
            raise
        with self._catalog.changing(page):
            page.addresses["device"] = slot
            tiers.remove(page, "host")
            self._counters.promoted(page.group, source, 1, page.tokens)
            self._counters.waited(page.group, seconds)
        return True

    def drop(self, page: KVPage) -> None:
        """Remove a page from the cache, in every tier."""
        self.remove_stored_copy(page)
        with self._catalog.changing(page):
            page.key, page.dropped = None, True
            if not page.moving_to:
                self._tiers.remove(page, *MEMORY_TIERS)
        if page.moving_to:
            self._transfers.cancel(page)

    def remove_stored_copy(self, page: KVPage) -> None:
        if storage := page.stored_in:
            # Storage can be slow, so this happens before the change, which holds up reports.
            self._tiers[storage].release(page.addresses[storage])
            with self._catalog.changing(page):
                del page.addresses[storage]
                page.copy_unchecked = False

    def _move_one_page(self, tier: Tier, *, live: bool) -> bool:
        """Take one step toward a free slot in a memory tier. Returns false if no step is possible."""
        victim = self._policy.victim(tier, live=live)
        if victim is None:
            return False
        if tier == "device" and self._host_can_take(victim):
            if self.free_slot("host", live=victim.ref_count > 0) and not victim.dropped:
                self._transfers.to_host(victim)
        elif victim.stored_in and self._should_rewrite(victim):
            self._transfers.to_storage(victim, victim.stored_in)
        elif victim.stored_in and self._can_rely_on_copy(victim):
            self._leave_memory(victim, victim.stored_in)
        elif target := self._storage_with_room():
            if not self._tiers[target].free and (redundant := self._policy.redundant_copy(target)):
                self.remove_stored_copy(redundant)
            if self._tiers[target].free:  # One small file may not be enough.
                self._transfers.to_storage(victim, target)
        else:
            return self._give_up_oldest(tier)
        return True

    def _give_up_oldest(self, tier: Tier) -> bool:
        """Free a slot in ``tier`` or below it, at the cost of the least recently used idle page."""
        # Evicting from storage that takes no writes would lose pages and gain nothing.
        candidates = [each for each in TIERS[TIERS.index(tier) :] if each not in self._transfers.write_errors]
        page = self._policy.oldest_idle(candidates)
        if page is None:
            return False
        if page.in_memory and page.stored_in:
            self._leave_memory(page, page.stored_in)
        else:
            self.evict(page)
        return True

    def _should_rewrite(self, page: KVPage) -> bool:
        return page.copy_unchecked and page.stored_in not in self._transfers.write_errors

    def _can_rely_on_copy(self, page: KVPage) -> bool:
        """An unchecked copy that cannot be written again will do for an idle page, because a lookup checks it."""
        if page.stored_in is None:
            return False
        return not page.copy_unchecked or not page.ref_count or self._should_rewrite(page)

    def _leave_memory(self, page: KVPage, storage: Tier) -> None:
        """Keep only a page's stored copy. That is checked first if a running request depends on it."""
        try:
            if page.ref_count:
                self._tiers[storage].check(page.addresses[storage])
        except StorageError as error:
            logger.warning("%s. It is written again", error)
            self._counters.count(page.group, failures=1)
            if isinstance(error, LostCopyError):
                self.remove_stored_copy(page)
            else:
                with self._catalog.changing(page):
                    page.copy_unchecked = True
        else:
            with self._catalog.changing(page):
                page.copy_unchecked = False
                self._tiers.remove(page, *MEMORY_TIERS)

    def _host_can_take(self, page: KVPage) -> bool:
        if self._tiers.host.free or self._transfers.leaving("host"):
            return True
        victim = self._policy.victim("host", live=page.ref_count > 0)
        return victim is not None and (self._can_rely_on_copy(victim) or self._storage_with_room() is not None)

    def _writable_storage(self) -> list[Tier]:
        return [tier for tier in self._tiers.storage if tier not in self._transfers.write_errors]

    def _storage_with_room(self) -> Tier | None:
        """The fastest storage tier that has a free slot, or can free one without losing a page."""
        for tier in self._writable_storage():
            if self._tiers[tier].free or self._policy.redundant_copy(tier):
                return tier
        return None

    def evict(self, page: KVPage) -> None:
        """Drop an idle page for lack of room."""
        self._losses.record(page.key, page.group, "evicted")
        self.drop(page)
        # Every group has a page for the same tokens, so only the first group's count.
        tokens = page.tokens if page.group == 0 else 0
        self._counters.count_total(evictions=self._tiers.layout.blocks_in_page(page.group), evicted_tokens=tokens)
