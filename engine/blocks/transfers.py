"""Demotions and copies that run in the background: starting them, applying their results and cancelling them."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

from ...reports.tiers import MEMORY_TIERS, Tier
from ..telemetry.counters import Counters
from ..tiers.base import Address
from ..tiers.device_copy import Completion
from .catalog import Catalog
from .page import KVPage
from .tier_set import TierSet

logger = logging.getLogger(__name__)


@dataclass
class _StorageWrite:
    """A write on the writer thread. It is a ``Completion``, as a copy to the host is."""

    tier: Tier
    address: Address
    future: Future[Any]
    replaces_copy: bool  # The address holds an older copy, which stays if this write fails.

    def query(self) -> bool:
        return self.future.done()

    def synchronize(self) -> None:
        if not self.future.cancelled():
            wait([self.future])


class Transfers:
    """The pages that are on their way to a slower tier.

    A transfer keeps its source and its target until it has ended, even if its page is dropped meanwhile. The writer
    thread touches only bytes. Results are applied under the store's lock, and ``on_written`` tells the store that one
    is waiting.
    """

    def __init__(
        self, tiers: TierSet, catalog: Catalog, counters: Counters, capacity: int, on_written: Callable[[], None]
    ) -> None:
        self._tiers, self._catalog, self._counters = tiers, catalog, counters
        self._capacity, self._on_written = capacity, on_written
        self._running: dict[KVPage, Completion] = {}
        self._copies: dict[KVPage, _StorageWrite] = {}  # These leave their page free to be used, moved or dropped.
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="kvgauge-disk")
        self._failing: set[Tier] = set()
        # The tiers whose writes have failed. The store clears this at each step, so that they are tried again.
        self.write_errors: dict[Tier, BaseException] = {}
        if tiers.storage:
            counters.count_total(queue_capacity=capacity)

    def leaving(self, tier: Tier) -> list[KVPage]:
        """The pages that are about to free a slot of ``tier``, oldest transfer first."""
        return [page for page in self._running if page.tier == tier]

    def to_host(self, page: KVPage) -> None:
        """Start a demotion into a free host slot."""
        host, source = self._tiers.host, self._tiers.view(page)
        with self._catalog.changing(page):
            page.addresses["host"], page.moving_to = host.allocate(page.group, page.key), "host"
        self._running[page] = host.write(page.addresses["host"], source)
        if self._running[page].query():
            self.finish(page)

    def to_storage(self, page: KVPage, tier: Tier) -> None:
        """Start a write into a free slot of ``tier``, or over the page's own copy there. Waits if the queue is full."""
        backend = self._tiers[tier]
        queued = [other for other, transfer in self._running.items() if isinstance(transfer, _StorageWrite)]
        if len(queued) == self._capacity:
            self._counters.count_total(queue_backpressure=1)
            self.wait_for(queued.pop(0))
        replaces_copy = tier in page.addresses
        address = page.addresses[tier] if replaces_copy else backend.allocate(page.group, page.key)
        self._counters.set_foreign_bytes(tier, backend.foreign_bytes)
        future = self._writer.submit(backend.write, address, self._tiers.view(page))
        self._running[page] = _StorageWrite(tier, address, future, replaces_copy)
        with self._catalog.changing(page):
            page.addresses.pop(tier, None)
            page.moving_to, page.copy_unchecked = tier, False
            self._counters.raise_peak(None, "queue_peak_occupancy", len(queued) + 1)
        future.add_done_callback(lambda _: self._on_written())

    def rewrite(self, page: KVPage) -> None:
        """Write a page over its own doubtful copy, and keep it in memory. Raises if that fails."""
        assert page.stored_in
        self.to_storage(page, page.stored_in)
        transfer = self._running[page]
        self.finish(page, keep_in_memory=True)
        self.check(transfer)

    def copy_to_storage(self, page: KVPage, tier: Tier) -> Completion:
        """Start writing a page that stays in memory, into a free slot of ``tier``. No request ever waits for this."""
        backend, key = self._tiers[tier], page.key
        address = backend.allocate(page.group, key)
        self._counters.set_foreign_bytes(tier, backend.foreign_bytes)

        def write() -> bytes | None:
            if (blocks := self._tiers.snapshot(page, key)) is None:
                return None
            backend.write(address, blocks)
            return key

        self._copies[page] = copy = _StorageWrite(tier, address, self._writer.submit(write), replaces_copy=False)
        copy.future.add_done_callback(lambda _: self._on_written())
        return copy

    def of(self, page: KVPage) -> Completion | None:
        """The page's running transfer or copy. One may wait for it without the store's lock."""
        return self._running.get(page) or self._copies.get(page)

    def check(self, ended: Completion) -> None:
        """Raise the error of a write that has failed."""
        if isinstance(ended, _StorageWrite) and not ended.future.cancelled():
            ended.future.result()

    def wait_for(self, page: KVPage, *, keep_in_memory: bool = False) -> None:
        """Finish a transfer that the caller cannot go on without, and count the wait."""
        began = time.perf_counter()
        self._running[page].synchronize()
        self._counters.waited(page.group, time.perf_counter() - began)
        self.finish(page, keep_in_memory=keep_in_memory)

    def cancel(self, page: KVPage) -> None:
        """Call off the transfer of a dropped page. One that has begun runs to its end, and its result is discarded."""
        self._counters.count_total(cancellations=self._tiers.layout.blocks_in_page(page.group))
        transfer = self._running[page]
        if isinstance(transfer, _StorageWrite) and transfer.future.cancel():
            self.finish(page)

    def any_ended(self) -> bool:
        """Whether a result is waiting to be applied. Any thread may ask."""
        return any(
            transfer.query() for running in (self._running, self._copies) for transfer in running.copy().values()
        )

    def apply_ended(self) -> None:
        for page in [page for page, transfer in self._running.items() if transfer.query()]:
            self.finish(page)
        for page in [page for page, copy in self._copies.items() if copy.query()]:
            self._apply_copy(page)

    def finish_all(self, target: Tier | None = None) -> None:
        for page in [page for page in self._running if target in (None, page.moving_to)]:
            self.finish(page)
        for page in [page for page, copy in self._copies.items() if target in (None, copy.tier)]:
            self._apply_copy(page)

    def _apply_copy(self, page: KVPage) -> None:
        self._copies[page].synchronize()
        copy = self._copies.pop(page)
        if failed := self._note_outcome(copy.tier, copy.future.exception()):
            self._counters.count(page.group, failures=1)
        stored_otherwise = page.stored_in or page.moving_to in self._tiers.storage
        if failed or stored_otherwise or page.key is None or page.key != copy.future.result():
            self._tiers[copy.tier].release(copy.address)
            return
        with self._catalog.changing(page):
            page.addresses[copy.tier] = copy.address
            self._count_demotion(page, copy.tier)

    def finish(self, page: KVPage, *, keep_in_memory: bool = False) -> None:
        """Wait for a transfer and apply it. ``keep_in_memory`` lets a page that was written to storage stay too."""
        self._running[page].synchronize()
        transfer = self._running.pop(page)
        if isinstance(transfer, _StorageWrite):
            self._apply_write(page, transfer, keep_in_memory)
            return
        with self._catalog.changing(page):
            page.moving_to = None
            if page.dropped:
                self._tiers.remove(page, *MEMORY_TIERS)
            else:
                self._tiers.remove(page, "device")
                self._count_demotion(page, "host")

    def _apply_write(self, page: KVPage, write: _StorageWrite, keep_in_memory: bool) -> None:
        failed = not write.future.cancelled() and self._note_outcome(write.tier, write.future.exception())
        has_copy = not page.dropped and (write.replaces_copy or not failed)
        if not has_copy:
            self._tiers[write.tier].release(write.address)
        with self._catalog.changing(page):
            page.moving_to = None
            if has_copy:
                page.addresses[write.tier], page.copy_unchecked = write.address, failed
            if page.dropped:
                self._tiers.remove(page, *MEMORY_TIERS)
            elif failed:
                self._counters.count(page.group, failures=1)
            else:
                if not keep_in_memory:
                    self._tiers.remove(page, *MEMORY_TIERS)
                self._count_demotion(page, write.tier)

    def _count_demotion(self, page: KVPage, target: Tier) -> None:
        size = self._tiers.layout.content_bytes(page.group, page.tokens)
        self._counters.count(page.group, transfer_bytes=size, **{f"{target}_demotions": 1})

    def _note_outcome(self, tier: Tier, error: BaseException | None) -> bool:
        """Returns whether the write failed. Only the first of a series of failures is logged."""
        if error is None:
            self._failing.discard(tier)
            return False
        if tier not in self._failing:
            logger.warning("%s. Until writes work again, blocks that leave memory are dropped", error)
        self._failing.add(tier)
        self.write_errors[tier] = error
        return True

    def close(self) -> None:
        self._writer.shutdown()
