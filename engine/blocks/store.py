"""A page's life, from its first token to its last user, and the lock that orders it all."""

import itertools
import logging
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from ...common.units import format_size
from ..config import CacheConfig
from ..errors import BudgetError, CacheError, LostCopyError, StorageError, UnsupportedError
from ..interrupts import uninterrupted
from ..layout.groups import Layout
from ..telemetry.counters import Counters
from ..tiers.device_copy import copier_for
from .catalog import Catalog
from .page import KVPage
from .placement import Placement
from .policy import EvictionPolicy
from .tier_set import TierSet
from .transfers import Transfers

logger = logging.getLogger(__name__)


class PageStore:
    """All pages of one engine. Every method but ``locked`` needs the turn."""

    def __init__(self, config: CacheConfig, layout: Layout, device: torch.device) -> None:
        self.config, self.layout = config, layout
        self.tiers = TierSet(config, layout, device, copier_for(device))
        self.counters = Counters(layout, config.protected_prefix_blocks)
        self.counters.allocated_host_slab(self.tiers.pinned_bytes)
        policy = EvictionPolicy()
        self.catalog = Catalog(self.counters, policy)
        self.transfers = Transfers(
            self.tiers, self.catalog, self.counters, config.disk_queue_capacity, self._apply_finished
        )
        self.placement = Placement(self.tiers, self.catalog, policy, self.transfers, self.counters)
        self.chunk_pages = layout.blocks(config.prefill_chunk_tokens) * len(layout.groups)
        self.closed = False
        self._clock = itertools.count(1)
        self._lock = threading.Lock()
        self._owner: int | None = None
        self._process = os.getpid()
        if disk := self.tiers.disk:
            for name, group, key in disk.adopt():
                page = KVPage(group, 0, layout.block_tokens, sealed=True, key=key, file=name, resume_point=True)
                with self.catalog.changing(page):
                    page.last_used = next(self._clock)
            self.counters.count(None, current_disk_bytes=disk.foreign_bytes)
            self.counters.note_peaks()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The sole right to read and move pages. Requests take turns step by step, so none sees a page move."""
        if os.getpid() != self._process:
            raise UnsupportedError("an engine does not survive fork(): create it in the process that uses it")
        if self._owner == threading.get_ident():
            raise UnsupportedError("the engine was called from inside its own forward pass: call it before or after")
        with uninterrupted(), ExitStack() as after:
            after.callback(self._apply_finished)
            with self._lock:
                self._owner = threading.get_ident()
                try:
                    for page in self.transfers.ended():
                        self.transfers.finish(page)
                    self.transfers.write_error = None
                    yield
                finally:
                    self._owner = None

    def _apply_finished(self) -> None:
        """Apply finished transfers, unless someone has the turn: they call this when they are done."""
        while self.transfers.ended() and self._lock.acquire(blocking=False):
            try:
                for page in self.transfers.ended():
                    self.transfers.finish(page)
            finally:
                self._lock.release()

    def check_open(self) -> None:
        if self.closed:
            raise CacheError("the engine is closed: create a new one")

    def new_page(self, group: int, index: int, after: KVPage | None) -> KVPage:
        """An open page with one user: on the device, unless that is full of tails and protected pages."""
        page = KVPage(group, index, ref_count=1)
        if self.placement.free_slot("device", live=True):
            with self.catalog.changing(page):
                page.device = self.tiers.device.take(after.device if after else None)
        elif self.placement.free_slot("host", live=True):
            with self.catalog.changing(page):
                page.host = self.tiers.host.take()
        else:
            raise self._no_room()
        return page

    def _no_room(self) -> CacheError:
        if error := self.transfers.write_error:
            return StorageError(f"{error}, and memory is full of running requests: free some space, or raise a budget")
        given = ", ".join(f"{tier}_budget {format_size(size)}" for tier, size in self.tiers.budgets.items())
        needed = format_size((self.counters.pages["held"] + 1) * self.layout.page_bytes)
        if self.counters.pages["held"] < sum(self.tiers.slots.values()):
            return BudgetError(
                f"the blocks that one forward pass fills must fit in memory, and they do not ({given}; running "
                f"requests need {needed} so far): raise device_budget or host_budget, or pass fewer tokens or rows"
            )
        return BudgetError(f"running requests need at least {needed}, and the tiers are full ({given}): raise a budget")

    def resize(self, page: KVPage, tokens: int) -> None:
        with self.catalog.changing(page):
            page.tokens = tokens

    def seal(self, page: KVPage, key: bytes | None) -> KVPage:
        """Make a full page immutable. If ``key`` is known already, returns the page to hold in its place."""
        twin = self.catalog.find(key, page.group) if key else None
        with self.catalog.changing(page):
            page.sealed, page.key = True, None if twin else key
        if twin is None:
            return page
        self.hold(twin, page.index)
        if not twin.in_memory:
            with self.catalog.changing(twin), self.catalog.changing(page):
                twin.device, twin.host, page.device, page.host = page.device, page.host, None, None
                twin.file_unchecked = True  # A lookup stops at the first file that it cannot read.
        self.release(page)
        return twin

    def reopen(self, page: KVPage) -> None:
        """Let a sealed page's only user write to it again. It is no longer what its key and its file say."""
        self.placement.remove_file(page)
        with self.catalog.changing(page):
            page.sealed, page.key, page.resume_point = False, None, False

    def hold(self, page: KVPage, index: int) -> None:
        if page.ref_count:
            page.ref_count += 1
        else:
            with self.catalog.changing(page):
                page.ref_count, page.index = 1, index

    def release(self, page: KVPage, *, left_window: bool = False) -> None:
        """One user fewer. Without users, a page stays only if a later prompt can use it."""
        if page.ref_count > 1:
            page.ref_count -= 1
            return
        keep = page.key is not None and (page.resume_point or not left_window)
        with self.catalog.changing(page):
            page.ref_count, page.last_used, page.resume_point = 0, next(self._clock), keep
        if not keep:
            self.placement.drop(page)

    def pin(self, page: KVPage, change: int) -> None:
        with self.catalog.changing(page):
            page.pins += change

    def read_failed(self, page: KVPage, error: StorageError) -> None:
        """Count a failed read of a held page. The page is forgotten only if its file is known to be lost."""
        logger.warning("%s", error)
        self.counters.count(page.group, failures=1)
        if not isinstance(error, LostCopyError):
            return
        with self.catalog.changing(page):
            name, page.key = page.file, None
            # Its name must be free for the recomputed page, so from now on it answers to one that no file has.
            if name and self.tiers.disk:
                self.tiers.disk.remove(name)
                self.tiers.disk.reserve()
                page.file = self.tiers.disk.name(page.group, None)

    @contextmanager
    def needing(self, page: KVPage) -> Iterator[None]:
        """Around a read of a page that a running request cannot do without."""
        try:
            yield
        except StorageError as error:
            self.read_failed(page, error)
            raise StorageError(
                f"{error}. It has the only copy of a running request's KV: run the request again"
            ) from None

    def close(self) -> None:
        self.closed = True
        try:
            self.placement.persist()
        finally:
            self.transfers.finish_all()
            for page in [page for page in self.catalog.pages if page.in_memory]:
                with self.catalog.changing(page):
                    self.tiers.free_memory(page)
                    page.dropped = page.file is None
            self.counters.released_host_slab()
            self.tiers.close()
            self.transfers.close()
