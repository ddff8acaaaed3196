"""The page store: a page's life from its first token to its last user, and the lock that orders all of it."""

import itertools
import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch

from ...common.units import format_size
from ...reports.tiers import MEMORY_TIERS, Tier
from ..config import CacheConfig
from ..errors import BudgetError, CacheError, LostCopyError, StorageError, UnsupportedError
from ..interrupts import uninterrupted
from ..layout.groups import Layout
from ..telemetry.counters import Counters
from ..telemetry.losses import Losses
from ..tiers.device_copy import copier_for
from .catalog import Catalog
from .page import KVPage
from .placement import Placement
from .policy import EvictionPolicy
from .tier_set import TierSet
from .transfers import Transfers

logger = logging.getLogger(__name__)


class PageStore:
    """All pages of one engine. Call the methods that touch pages only inside ``locked``."""

    def __init__(self, config: CacheConfig, layout: Layout, device: torch.device) -> None:
        self.config, self.layout = config, layout
        self.tiers = tiers = TierSet(config, layout, device, copier_for(device))
        self.counters = counters = Counters(layout)
        counters.set_pinned_host_bytes(tiers.host.pinned_bytes)
        policy = EvictionPolicy()
        self.catalog = Catalog(layout, counters, policy, config.protected_prefix_blocks)
        self.transfers = Transfers(tiers, self.catalog, counters, config.disk_queue_capacity, self._apply_finished)
        self.losses = Losses(tiers.total_slots)
        self.placement = Placement(tiers, self.catalog, policy, self.transfers, counters, self.losses)
        self.chunk_pages = layout.blocks(config.prefill_chunk_tokens) * len(layout.paged) + len(layout.pieces)
        self.closed = False
        self._warned: set[str] = set()
        self._clock = itertools.count(1)
        self._lock = threading.Lock()
        self._owner: int | None = None
        self._process = os.getpid()
        for tier in tiers.storage:
            self._restore(tier)

    def _restore(self, tier: Tier) -> None:
        backend = self.tiers[tier]
        for address, group, key in backend.restore():
            if self.catalog.find(key, group):  # A faster tier has it too.
                backend.release(address)
                continue
            page = KVPage(group, 0, self.layout.block_tokens, sealed=True, key=key, resume_point=True)
            with self.catalog.changing(page):
                page.addresses[tier], page.last_used = address, next(self._clock)
        self.counters.set_foreign_bytes(tier, backend.foreign_bytes)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The sole right to read and move pages. A request holds it for one step, so no page moves during a step."""
        if os.getpid() != self._process:
            raise UnsupportedError("an engine does not survive fork(): create it in the process that uses it")
        if self._owner == threading.get_ident():
            raise UnsupportedError("the engine was called from inside its own forward pass: call it before or after")
        with uninterrupted(), ExitStack() as after:
            after.callback(self._apply_finished)
            with self._lock:
                self._owner = threading.get_ident()
                try:
                    self.transfers.apply_ended()
                    self.transfers.write_errors.clear()
                    yield
                finally:
                    self._owner = None

    def _apply_finished(self) -> None:
        """Apply the transfers that have ended. If another thread has the lock, it does so when it lets go."""
        while self.transfers.any_ended() and self._lock.acquire(blocking=False):
            try:
                self.transfers.apply_ended()
            finally:
                self._lock.release()

    def warn_once(self, log: logging.Logger, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning("%s. This is logged only once", message)

    def check_open(self) -> None:
        if self.closed:
            raise CacheError("the engine is closed: create a new one")

    def reusable_slots(self, scale: float, only: Tier | None) -> int:
        """How many pages could hold prefixes at a lookup, if all tiers or ``only`` one were ``scale`` times as large.

        The spare slots are empty then, and so is the slot of the previous request's tail.
        """
        scales = {tier: scale if only in (None, tier) else 1 for tier in self.tiers.backends}
        spare = sum(self.placement.spare_slots(tier, self.chunk_pages, scales[tier]) for tier in MEMORY_TIERS)
        return int(sum(scales[tier] * backend.slots for tier, backend in self.tiers.backends.items())) - spare - 1

    def new_page(self, group: int, index: int, after: KVPage | None) -> KVPage:
        """An open page with one user. It goes to the host if the device is full of tails and protected pages."""
        for tier in MEMORY_TIERS:
            if self.placement.free_slot(tier, live=True):
                page, neighbour = KVPage(group, index, ref_count=1), after.addresses.get(tier) if after else None
                with self.catalog.changing(page):
                    page.addresses[tier] = self.tiers[tier].allocate(group, None, neighbour)
                if self.layout.content_bytes(group, self.layout.block_tokens) < self.layout.page_bytes:
                    self.tiers.view(page).zero_()  # What the slot held before must not go into this page's file.
                return page
        raise self._no_room()

    def load(
        self, key: bytes, group: int, index: int, after: KVPage | None, fill: Callable[[torch.Tensor], None]
    ) -> KVPage:
        """Hold the page that has this key. Unless it is here already, ``fill`` writes its blocks into a new one."""
        if page := self.catalog.find(key, group):
            self.hold(page, index)
            return page
        page = self.new_page(group, index, after)
        try:
            fill(self.tiers.view(page))
            self.tiers.copier.drain()
        except BaseException:
            self.release(page)
            raise
        self.resize(page, self.layout.block_tokens)
        return self.seal(page, key, resume_point=True)

    def _no_room(self) -> CacheError:
        if error := next(iter(self.transfers.write_errors.values()), None):
            return StorageError(f"{error}, and memory is full of running requests: fix that, or raise a budget")
        given = self._budgets()
        needed = format_size((self.counters.pages["held"] + 1) * self.layout.page_bytes)
        if self.counters.pages["held"] < self.tiers.total_slots:
            return BudgetError(
                f"the blocks that one forward pass fills must fit in memory, and they do not ({given}; running "
                f"requests need {needed} so far): raise device_budget or host_budget, or pass fewer tokens or rows"
            )
        return BudgetError(f"running requests need at least {needed}, and the tiers are full ({given}): raise a budget")

    def check_room(self, pages: int) -> None:
        """Raise if one request could not hold this many pages even with all tiers to itself."""
        if pages > self.tiers.total_slots:
            needed = format_size(pages * self.layout.page_bytes)
            raise BudgetError(
                f"this request needs at least {needed}, which is more than all tiers hold ({self._budgets()}): "
                "raise a budget, or pass fewer tokens"
            )

    def _budgets(self) -> str:
        return ", ".join(f"{tier}_budget {format_size(size)}" for tier, size in self.tiers.budgets.items())

    def resize(self, page: KVPage, tokens: int) -> None:
        with self.catalog.changing(page):
            page.tokens = tokens

    def seal(self, page: KVPage, key: bytes | None, *, resume_point: bool) -> KVPage:
        """Make a full page immutable, and return it. If a page with this key exists, that one takes its place."""
        existing = self.catalog.find(key, page.group) if key else None
        with self.catalog.changing(page):
            page.sealed, page.key = True, None if existing else key
            page.resume_point |= resume_point
        if existing is None:
            if key:
                self.losses.forget(key, page.group)
            return page
        self.hold(existing, page.index, resume_point=resume_point)
        if not existing.in_memory:
            with self.catalog.changing(existing), self.catalog.changing(page):
                existing.addresses.update(page.addresses)
                page.addresses.clear()
                # It was computed again, so a lookup failed on its stored copy or stopped before reaching it.
                existing.copy_unchecked = True
        self.release(page)
        return existing

    def reopen(self, page: KVPage) -> None:
        """Let a sealed page's only user write to it again. Its key and its stored copy no longer describe it."""
        self.losses.record(page.key, page.group, "evicted")  # A page with a key is reopened only for lack of room.
        self.placement.remove_stored_copy(page)
        with self.catalog.changing(page):
            page.sealed, page.key, page.resume_point = False, None, False

    def hold(self, page: KVPage, index: int, *, resume_point: bool = False) -> None:
        """Add a user, for whom the page is block number ``index``."""
        with self.catalog.changing(page):
            page.ref_count += 1
            page.index = index
            page.resume_point |= resume_point

    def release(self, page: KVPage, *, left_window: bool = False) -> None:
        """Remove a user. Without users, a page stays only if a later prompt can use it."""
        with self.catalog.changing(page):
            page.ref_count -= 1
            if page.ref_count:
                return
            reusable = page.key is not None and (page.resume_point or not left_window)
            page.last_used, page.resume_point = next(self._clock), reusable
        if not reusable:
            self.losses.record(page.key, page.group, "passed")
            self.placement.drop(page)

    def pin(self, page: KVPage, change: int) -> None:
        with self.catalog.changing(page):
            page.pins += change

    def read_failed(self, page: KVPage, error: StorageError) -> None:
        """Count a failed read of a held page. The page is forgotten only if its copy is known to be lost."""
        logger.warning("%s", error)
        self.counters.count(page.group, failures=1)
        if isinstance(error, LostCopyError) and (tier := page.stored_in):
            self.losses.record(page.key, page.group, "cleared")
            with self.catalog.changing(page):
                # The recomputed page needs this address. Until its last user leaves, this one gets an empty slot.
                self.tiers.remove(page, tier)
                page.key, page.addresses[tier] = None, self.tiers[tier].allocate(page.group, None)

    @contextmanager
    def reading_live(self, page: KVPage) -> Iterator[None]:
        """Wraps the read of a page that a running request cannot do without, and explains a failure to its caller."""
        try:
            yield
        except StorageError as error:
            self.read_failed(page, error)
            raise StorageError(
                f"{error}. It was the only copy of a running request's KV: run the request again"
            ) from None

    def close(self) -> None:
        """Free the memory. Pages that storage had no room for count as evicted."""
        self.closed = True
        self.transfers.finish_all()
        for page in [page for page in self.catalog.pages if page.in_memory]:
            if self.tiers.storage and not page.stored_in:
                self.placement.evict(page)
                continue
            with self.catalog.changing(page):
                self.tiers.remove(page, *MEMORY_TIERS)
                page.dropped = not page.addresses
        self.counters.set_pinned_host_bytes(0)
        self.tiers.close()
        self.transfers.close()
