"""Making room: carries out the policy's choices, within the budgets."""

import logging
import time

from ..config import TIERS, Tier
from ..errors import LostCopyError, StorageError
from ..telemetry.counters import Counters
from .catalog import Catalog
from .page import KVPage
from .policy import EvictionPolicy
from .tier_set import TierSet
from .transfers import Transfers

logger = logging.getLogger(__name__)


class Placement:
    """Moves pages between tiers. Together the tiers act as one LRU cache: nothing is lost while any has room."""

    def __init__(
        self, tiers: TierSet, catalog: Catalog, policy: EvictionPolicy, transfers: Transfers, counters: Counters
    ) -> None:
        self._tiers, self._catalog, self._policy = tiers, catalog, policy
        self._transfers, self._counters = transfers, counters

    def free_slot(self, tier: Tier, *, live: bool) -> bool:
        """See that a memory tier has a free slot, moving pages of running requests down only if ``live``."""
        while not self._tiers.slab(tier).free:
            if leaving := self._transfers.leaving(tier):
                self._transfers.wait_for(leaving[0])
            elif not self._move_one_page(tier, live=live):
                return False
        return True

    def spare_slots(self, tier: Tier, wanted: int, scale: float = 1) -> int:
        """Slots to keep free, so that pages leave in the background and not while a request waits for their slot.

        ``scale`` asks about a tier that many times as large.
        """
        slots = self._tiers.slots
        to_disk = slots["disk"] and (tier == "host" or not slots["host"])
        to_host = tier == "device" and slots["host"] and self._tiers.copier.asynchronous
        return min(wanted, int(scale * slots[tier]) // 8) if to_disk or to_host else 0

    def work_ahead(self, wanted: int) -> None:
        """Start the transfers that free the spare slots."""
        for tier in TIERS[:2]:
            spare, slab = self.spare_slots(tier, wanted), self._tiers.slab(tier)
            while spare and slab.free + len(self._transfers.leaving(tier)) < spare:
                if self._transfers.write_error or not self._move_one_page(tier, live=tier == "host"):
                    break

    def promote(self, page: KVPage, after: int | None) -> bool:
        """Bring a held page to the device to stay, if only idle pages need give way. Raises if its file is bad."""
        tiers, source = self._tiers, page.tier
        if page.moving_to or not self.free_slot("device", live=False):
            return False
        slot = tiers.device.take(after)
        try:
            seconds = tiers.read(page, tiers.device.data[:, slot])
        except BaseException:
            tiers.device.give_back(slot)
            raise
        with self._catalog.changing(page):
            page.device = slot
            tiers.free_memory(page, "host")
            self._counters.promoted(page.group, source, 1, page.tokens)
            self._counters.waited(page.group, seconds)
        return True

    def drop(self, page: KVPage) -> None:
        """Forget a page, in every tier."""
        self.remove_file(page)
        with self._catalog.changing(page):
            page.key, page.dropped = None, True
            if not page.moving_to:
                self._tiers.free_memory(page)
        if page.moving_to:
            self._transfers.cancel(page)

    def remove_file(self, page: KVPage) -> None:
        if page.file and self._tiers.disk:
            self._tiers.disk.remove(page.file)
            with self._catalog.changing(page):
                page.file, page.file_unchecked = None, False

    def persist(self) -> None:
        """Put the most recently used pages on disk, as many as it holds, and record their order. None may be held."""
        disk = self._tiers.disk
        if not disk:
            return
        self._transfers.finish_all()
        pages = sorted(self._catalog.pages, key=lambda page: page.last_used, reverse=True)
        for page in pages[disk.slots :]:
            self._evict(page)
        # Parents come first, so that an interrupted close leaves chains that can be hit.
        for page in pages[: disk.slots]:
            while not (page.file or disk.has_room):
                self._remove_foreign()
            if (page.file_unchecked or not page.file) and not self._transfers.write_error:
                self._transfers.to_disk(page)
        self._transfers.finish_all()
        now = time.time_ns()
        for age, page in enumerate(pages):
            if page.file:
                disk.stamp(page.file, now - 1000 * age)

    def _move_one_page(self, tier: Tier, *, live: bool) -> bool:
        """Take one step toward a free slot in ``tier``. False if there is none to take."""
        victim = self._policy.victim(tier, live=live)
        if victim is None:
            return False
        if tier == "device" and self._host_can_take(victim):
            if self.free_slot("host", live=victim.ref_count > 0) and not victim.dropped:
                self._transfers.to_host(victim)
        elif victim.file_unchecked and not self._transfers.write_error:
            self._transfers.to_disk(victim)
        elif victim.file and self._may_rely_on_file(victim):
            self._leave_to_file(victim, victim.file)
        elif self._disk_can_take():
            self._clear_disk()
            self._transfers.to_disk(victim)
        elif doomed := self._policy.oldest_idle(self._usable(TIERS[TIERS.index(tier) :])):
            if doomed.in_memory and doomed.file:
                self._leave_to_file(doomed, doomed.file)
            else:
                self._evict(doomed)
        else:
            return False
        return True

    def _may_rely_on_file(self, page: KVPage) -> bool:
        """An unchecked file that cannot be written again will do for an idle page, since a lookup checks it."""
        return page.file is not None and not (page.file_unchecked and page.ref_count and self._transfers.write_error)

    def _leave_to_file(self, page: KVPage, name: str) -> None:
        """A running request will have no other copy, so for one the file is checked first."""
        try:
            if page.ref_count and self._tiers.disk:
                self._tiers.disk.check(name)
        except StorageError as error:
            logger.warning("%s. It is written again", error)
            self._counters.count(page.group, failures=1)
            if isinstance(error, LostCopyError):
                self.remove_file(page)
            else:
                with self._catalog.changing(page):
                    page.file_unchecked = True
        else:
            with self._catalog.changing(page):
                page.file_unchecked = False
                self._tiers.free_memory(page)

    def _usable(self, tiers: tuple[Tier, ...]) -> tuple[Tier, ...]:
        # Evicting from a disk that takes no writes would lose pages and gain nothing.
        return tiers[:-1] if self._transfers.write_error else tiers

    def _host_can_take(self, page: KVPage) -> bool:
        if self._tiers.host.free or self._transfers.leaving("host"):
            return True
        victim = self._policy.victim("host", live=page.ref_count > 0)
        return victim is not None and (self._may_rely_on_file(victim) or self._disk_can_take())

    def _disk_can_take(self) -> bool:
        disk = self._tiers.disk
        if not disk or self._transfers.write_error:
            return False
        return disk.free_bytes + disk.foreign_bytes >= disk.file_bytes or self._policy.spare_file() is not None

    def _clear_disk(self) -> None:
        disk = self._tiers.disk
        while disk and not disk.has_room:
            if disk.foreign:
                self._remove_foreign()
            elif page := self._policy.spare_file():
                self.remove_file(page)

    def _remove_foreign(self) -> None:
        assert self._tiers.disk
        self._counters.count(None, current_disk_bytes=-self._tiers.disk.remove_foreign())

    def _evict(self, page: KVPage) -> None:
        self.drop(page)
        tokens = 0 if page.group else page.tokens
        self._counters.count_total(evictions=self._tiers.layout.depth, evicted_tokens=tokens)
