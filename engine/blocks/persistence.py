"""Copying reusable pages to storage while they stay in memory: when the engine is idle, on demand, and at the end."""

import logging
import threading
import time
from contextlib import suppress

from ...reports.tiers import Tier
from ..errors import StorageError
from .page import KVPage
from .store import PageStore

logger = logging.getLogger(__name__)

IDLE_SECONDS = 1.0


class Persistence:
    """Copies one page at a time, and waits for storage without the store's lock, unless a read of the page has failed.

    The most recently used page goes first. That puts each block before its successors, so that a process which is
    killed halfway still leaves usable prefixes.
    """

    def __init__(self, store: PageStore) -> None:
        self._store = store
        self._one_at_a_time = threading.Lock()
        self._stopped = threading.Event()
        self._idle_at = 0.0
        self._thread: threading.Thread | None = None

    def postpone(self) -> None:
        """Note that a request has just used the store. Call this under the store's lock."""
        self._idle_at = time.monotonic() + IDLE_SECONDS
        if self._store.tiers.storage and not (self._thread or self._store.closed):
            # The thread ends when all is copied, so that it does not keep an engine alive that nobody closed.
            self._thread = threading.Thread(target=self._copy_when_idle, name="kvgauge-idle", daemon=True)
            try:
                self._thread.start()
            except RuntimeError as error:
                self._thread = None
                self._store.warn_once(logger, f"blocks cannot be copied to disk in the background: {error}")

    def _copy_when_idle(self) -> None:
        while not self._stopped.wait(self._idle_at - time.monotonic()):
            if (idle_at := self._idle_at) > time.monotonic():
                continue
            # A failed write has been logged and counted. The writer refuses work once the interpreter is ending.
            with suppress(StorageError, RuntimeError):
                self._use_spare_space(idle_at)
            with self._store.locked():
                if self._idle_at == idle_at:
                    self._thread = None
                    return

    def _use_spare_space(self, idle_at: float) -> None:
        now = time.time_ns()
        for age, page in enumerate(self._by_recency()):
            if self._idle_at != idle_at or self._stopped.is_set():
                return
            if page.in_memory and not self._is_stored(page):
                if not self._copy(page, None):
                    return
                self._record_age(page, now, age)

    def persist(self) -> bool:
        """Store the most recently used pages in place of older ones, in order. Returns whether all of them fit."""
        pages, capacity = self._by_recency(), sum(backend.slots for backend in self._store.tiers.storage.values())
        # Older copies make way one at a time, so that they stay if nothing can be written.
        surplus = [page for page in pages[capacity:] if page.stored_in]
        try:
            for page in pages[:capacity]:
                if (page.copy_unchecked or not self._is_stored(page)) and not self._copy(page, surplus):
                    break
        finally:
            now = time.time_ns()
            for age, page in enumerate(pages):
                self._record_age(page, now, age)
        return all(page.stored_in or page.moving_to for page in pages)

    def stop(self) -> None:
        self._stopped.set()
        if thread := self._thread:
            thread.join()

    def _by_recency(self) -> list[KVPage]:
        with self._store.locked():
            pages = list(self._store.catalog.pages)
        return sorted(
            (page for page in pages if page.key),
            key=lambda page: (0, page.index) if page.ref_count else (1, -page.last_used),
        )

    def _is_stored(self, page: KVPage) -> bool:
        """Whether it has a stored copy. One that has vanished is forgotten, if the page can be written again."""
        tiers, addresses = self._store.tiers, dict(page.addresses)
        tier = next((tier for tier in tiers.storage if tier in addresses), None)
        if tier and page.in_memory and not tiers[tier].has(addresses[tier]):
            with self._store.locked():
                if page.in_memory:
                    self._store.placement.remove_stored_copy(page)
            return False
        return tier is not None

    def _copy(self, page: KVPage, surplus: list[KVPage] | None) -> bool:
        """Returns false if there is no room. Without ``surplus``, it takes only space that nothing else uses."""
        store = self._store
        with self._one_at_a_time:
            while True:
                with store.locked():
                    if surplus is not None and page.in_memory and page.copy_unchecked and not page.moving_to:
                        store.transfers.rewrite(page)
                    if page.key is None or page.stored_in:
                        return True
                    if not (transfer := store.transfers.of(page)):
                        if not (tier := self._room(surplus)):
                            return False
                        transfer = store.transfers.copy_to_storage(page, tier)
                transfer.synchronize()
                store.transfers.check(transfer)

    def _room(self, surplus: list[KVPage] | None) -> Tier | None:
        storage, placement = self._store.tiers.storage, self._store.placement
        if surplus is None:
            return next((tier for tier, backend in storage.items() if backend.has_spare_slot), None)
        while surplus and not any(backend.free for backend in storage.values()):
            page = surplus.pop()
            if page.in_memory:
                placement.remove_stored_copy(page)
            elif not (page.ref_count or page.dropped):
                placement.evict(page)
        return next((tier for tier, backend in storage.items() if backend.free), None)

    def _record_age(self, page: KVPage, now: int, age: int) -> None:
        for tier, address in dict(page.addresses).items():
            self._store.tiers[tier].record_last_use(address, now - 1000 * age)
