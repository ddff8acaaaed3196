"""Sending reusable pages to the remote tier, in the background."""

import logging
import threading
from collections.abc import Iterable
from itertools import islice

from ..errors import StorageError
from ..telemetry.counters import Counters
from ..telemetry.remote import count_remote_failure
from ..tiers.remote import RemoteTier
from .page import KVPage
from .tier_set import TierSet

logger = logging.getLogger(__name__)

QUEUE_PAGES = 4096
_PAGES_PER_QUESTION = 64
_LAST_WAIT = 10.0  # The seconds for which a closing engine goes on sending.


class Uploads:
    """A bounded queue that no request waits for. It refers to pages, and keeps neither their bytes nor their slots.

    The store is first asked which of them it has, so a page may be offered any number of times.
    """

    def __init__(self, remote: RemoteTier, tiers: TierSet, counters: Counters) -> None:
        self._remote, self._tiers, self._counters = remote, tiers, counters
        self._changed = threading.Condition()
        self._queue: dict[tuple[bytes, int], KVPage] = {}
        self._doubtful: dict[tuple[bytes, int], None] = {}  # These are written even if the store has them.
        self._sending = self._stopped = False

    def offer(self, pages: Iterable[KVPage]) -> None:
        """If the queue is full, the later pages are left out: they are of no use without the earlier ones."""
        with self._changed:
            for page in pages:
                if page.key and (len(self._queue) < QUEUE_PAGES or (page.key, page.group) in self._queue):
                    self._queue[page.key, page.group] = page
                else:
                    self._dropped(1)
            if self._queue and not self._sending:
                self._sending = not self._remote.writes.start(self._send_all).error

    def distrust(self, pages: Iterable[tuple[bytes, int]]) -> None:
        """Replace the store's values for these keys and groups, when they are next offered."""
        with self._changed:
            self._doubtful = dict.fromkeys(islice([*pages, *self._doubtful], QUEUE_PAGES))

    def wait(self, timeout: float | None = None) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._sending, timeout)

    def close(self) -> None:
        self.wait(_LAST_WAIT)
        self._stopped = True
        self.wait()

    def _send_all(self) -> None:
        while True:
            with self._changed:
                batch = {name: self._queue.pop(name) for name in list(islice(self._queue, _PAGES_PER_QUESTION))}
                if not batch:
                    self._sending = False
                    self._changed.notify_all()
                    return
            try:
                self._send(batch)
            except Exception as error:
                # The link logs the store's failures. Any other, such as a lack of memory, must not end this loop.
                if not isinstance(error, StorageError):
                    logger.warning("cannot send a block to the remote tier: %r", error)
                count_remote_failure(self._counters, "write")
                batch.popitem()
            self._dropped(len(batch))

    def _send(self, batch: dict[tuple[bytes, int], KVPage]) -> None:
        """Leaves in ``batch`` the pages that the store did not get."""
        remote = self._remote
        if self._stopped or not remote.writes.usable:
            return
        addresses = {(key, group): remote.allocate(group, key) for key, group in batch}
        found = remote.find(list(addresses.values()), remote.writes, remote.patience())
        for (name, address), there in zip(addresses.items(), found, strict=True):
            if not there or name in self._doubtful:
                if self._stopped or (blocks := self._tiers.snapshot(batch[name], name[0])) is None:
                    continue
                remote.write(address, blocks)
                self._counters.count_total(remote_written_bytes=address.format.file_bytes)
                with self._changed:
                    self._doubtful.pop(name, None)
            del batch[name]

    def _dropped(self, pages: int) -> None:
        self._counters.count_total(remote_skipped_writes=pages)
