"""The index of all pages."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..layout.groups import Layout
from ..telemetry.counters import Counters
from .page import KVPage
from .policy import EvictionPolicy


class Catalog:
    """Every page, and the shareable ones by key. It updates the eviction order and the gauges at each change."""

    def __init__(self, layout: Layout, counters: Counters, policy: EvictionPolicy, protected_prefix: int) -> None:
        self._layout, self._counters, self._policy = layout, counters, policy
        self._protected_prefix = protected_prefix
        self._by_key: dict[tuple[bytes, int], KVPage] = {}
        self.pages: set[KVPage] = set()

    def find(self, key: bytes, group: int) -> KVPage | None:
        return self._by_key.get((key, group))

    @contextmanager
    def changing(self, page: KVPage) -> Iterator[None]:
        """Alter ``page``, or add a new one. A report shows the state before or after the change, never part of it."""
        with self._counters.lock:
            space_before = None
            if page in self.pages:
                space_before = _space_taken(page)
                self.pages.remove(page)
                self._add_to_gauges(page, -1)
                self._policy.remove(page)
                if page.key:
                    del self._by_key[page.key, page.group]
            try:
                yield
            finally:
                if not page.dropped or page.moving_to:
                    self.pages.add(page)
                    self._add_to_gauges(page, +1)
                    if _space_taken(page) != space_before:
                        self._counters.note_peaks()
                    self._policy.add(page)
                    if page.key:
                        self._by_key[page.key, page.group] = page

    def _add_to_gauges(self, page: KVPage, sign: int) -> None:
        """Add a page's present state to the gauges, or with a negative ``sign`` take it out."""
        layout, stats, pages = self._layout, self._counters.by_group[page.group], self._counters.pages
        size = sign * layout.content_bytes(page.group, page.tokens)
        whole = sign * layout.content_bytes(page.group, layout.block_tokens)
        held = sign if page.ref_count else 0
        for tier in page.addresses:
            stats[f"{tier}_blocks"] += sign
            # The report format counts a host block whole, however few tokens it has.
            self._add_bytes(page.group, f"current_{tier}_bytes", whole if tier == "host" else size)
            pages[tier] += sign
            pages[f"held_{tier}"] += held
        if page.moving_to:
            operation = "host_demotion" if page.moving_to == "host" else "write"
            stats[f"in_flight_{operation}_blocks"] += sign
            self._add_bytes(page.group, f"in_flight_{operation}_bytes", size)
        if page.dropped:
            return
        pages["held"] += held
        if page.protected or (page.on_device and not page.sealed):
            pages["fixed_on_device"] += sign
        if page.group in layout.pieces:
            return
        stats["logical_cached_tokens"] += sign * page.tokens
        if not page.sealed:
            stats["mutable_tail_bytes"] += size
            return
        stats["compressed_latent_blocks" if layout.paged[page.group].shape.latent else "key_value_blocks"] += sign
        if page.protected:
            stats["protected_recent_blocks"] += sign
        if page.index < self._protected_prefix:
            stats["protected_prefix_blocks"] += held

    def _add_bytes(self, group: int, gauge: str, size: int) -> None:
        self._counters.by_group[group][gauge] += size
        self._counters.bytes_now[gauge] += size


def _space_taken(page: KVPage) -> object:
    """What decides a page's bytes in each tier. Most changes leave it alone, and so cannot raise a peak."""
    return page.tokens, page.moving_to, *page.addresses
