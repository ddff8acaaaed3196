"""Which page is where."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..telemetry.counters import Counters
from .page import KVPage
from .policy import EvictionPolicy


class Catalog:
    """Every page, and the shareable ones by key. It keeps the policy and the ledger in step with each change."""

    def __init__(self, counters: Counters, policy: EvictionPolicy) -> None:
        self._counters = counters
        self._policy = policy
        self._by_key: dict[tuple[bytes, int], KVPage] = {}
        self.pages: set[KVPage] = set()

    def find(self, key: bytes, group: int) -> KVPage | None:
        return self._by_key.get((key, group))

    @contextmanager
    def changing(self, page: KVPage) -> Iterator[None]:
        """Alter ``page``, or add a new one, as a single event for whoever reads the ledger."""
        with self._counters.lock:
            if page in self.pages:
                self.pages.remove(page)
                self._counters.tally(page, -1)
                self._policy.remove(page)
                if page.key:
                    del self._by_key[page.key, page.group]
            try:
                yield
            finally:
                if not page.dropped or page.moving_to:
                    self.pages.add(page)
                    self._counters.tally(page, +1)
                    self._counters.note_peaks()
                    self._policy.add(page)
                    if page.key:
                        self._by_key[page.key, page.group] = page
