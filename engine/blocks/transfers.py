"""Pages on their way down: the queue, completion and cancellation."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

from ..config import Tier
from ..telemetry.counters import Counters
from ..tiers.device_copy import Completion
from .catalog import Catalog
from .page import KVPage
from .tier_set import TierSet

logger = logging.getLogger(__name__)


@dataclass
class _Write:
    name: str
    future: Future[None]
    replaces: bool  # whether an older file has this name, and stays if the write fails

    def query(self) -> bool:
        return self.future.done()

    def synchronize(self) -> None:
        if not self.future.cancelled():
            wait([self.future])


class Transfers:
    """A transfer owns its source and its target until it has ended, even if its page is dropped meanwhile.

    The writer thread touches only bytes. Whoever has the store's turn applies the results; ``on_written`` tells
    the store that there is one to apply.
    """

    def __init__(
        self, tiers: TierSet, catalog: Catalog, counters: Counters, capacity: int, on_written: Callable[[], None]
    ) -> None:
        self._tiers, self._catalog, self._counters = tiers, catalog, counters
        self._capacity, self._on_written = capacity, on_written
        self._running: dict[KVPage, Completion] = {}
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="kvgauge-disk")
        self._failing = False
        self.write_error: BaseException | None = None  # set until the store decides to try the disk again
        if tiers.disk:
            counters.count_total(queue_capacity=capacity)

    def leaving(self, tier: Tier) -> list[KVPage]:
        """The pages that will free a slot of ``tier``, the first started ahead."""
        return [page for page in self._running if page.tier == tier]

    def to_host(self, page: KVPage) -> None:
        """Start a demotion into a free host slot."""
        source = self._tiers.memory(page)
        with self._catalog.changing(page):
            page.host, page.moving_to = self._tiers.host.take(), "host"
        self._running[page] = self._tiers.copier.copy(zip(self._tiers.host.data[:, page.host], source, strict=True))
        if self._running[page].query():
            self.finish(page)

    def to_disk(self, page: KVPage) -> None:
        """Start a write into free disk space, or over the page's own file, once the queue has room."""
        disk = self._tiers.disk
        assert disk
        queued = [other for other in self._running if other.moving_to == "disk"]
        if len(queued) == self._capacity:
            self._counters.count_total(queue_backpressure=1)
            self.wait_for(queued.pop(0))
        name = page.file or disk.name(page.group, page.key)
        future = self._writer.submit(disk.write, name, self._tiers.memory(page))
        if not page.file:
            disk.reserve()
        self._running[page] = _Write(name, future, replaces=page.file is not None)
        with self._catalog.changing(page):
            page.moving_to, page.file, page.file_unchecked = "disk", None, False
            self._counters.at_least(None, "queue_peak_occupancy", len(queued) + 1)
        future.add_done_callback(lambda _: self._on_written())

    def wait_for(self, page: KVPage, *, stay: bool = False) -> None:
        """Finish a transfer that the caller cannot go on without."""
        began = time.perf_counter()
        self._running[page].synchronize()
        self._counters.waited(page.group, time.perf_counter() - began)
        self.finish(page, stay=stay)

    def cancel(self, page: KVPage) -> None:
        """Call off the transfer of a dropped page. One that has begun runs to its end, and is thrown away."""
        self._counters.count_total(cancellations=self._tiers.layout.depth)
        transfer = self._running[page]
        if isinstance(transfer, _Write) and transfer.future.cancel():
            self.finish(page)

    def ended(self) -> list[KVPage]:
        """Safe in any thread."""
        return [page for page, transfer in self._running.copy().items() if transfer.query()]

    def finish_all(self, target: Tier | None = None) -> None:
        for page in [page for page in self._running if target in (None, page.moving_to)]:
            self.finish(page)

    def finish(self, page: KVPage, *, stay: bool = False) -> None:
        """Wait for a transfer and apply it. With ``stay``, a written page keeps its place in memory too."""
        self._running[page].synchronize()
        transfer, disk = self._running.pop(page), self._tiers.disk
        name, failed = None, False
        if isinstance(transfer, _Write) and disk:
            failed = not transfer.future.cancelled() and self._failed(transfer.future.exception())
            if page.dropped or (failed and not transfer.replaces):
                disk.remove(transfer.name)
            else:
                name = transfer.name
        with self._catalog.changing(page):
            target, page.moving_to = page.moving_to, None
            if page.dropped:
                self._tiers.free_memory(page)
            elif failed:
                page.file, page.file_unchecked = name, name is not None
                self._counters.count(page.group, failures=1)
            else:
                page.file = name or page.file
                if not (name and stay):
                    self._tiers.free_memory(page, None if name else "device")
                self._counters.count(
                    page.group, transfer_bytes=self._tiers.layout.block_bytes, **{f"{target}_demotions": 1}
                )

    def _failed(self, error: BaseException | None) -> bool:
        if error and not self._failing:
            logger.warning("%s. Until writes work again, blocks that leave memory are dropped", error)
        self._failing = error is not None
        self.write_error = error or self.write_error
        return self._failing

    def close(self) -> None:
        self._writer.shutdown()
