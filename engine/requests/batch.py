"""The batch: one request's sequences, and the bookkeeping as they grow, shrink and fork."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ..blocks.block_table import BlockTable, PassedTokens
from ..blocks.keys import chain
from ..blocks.page import KVPage
from ..blocks.store import PageStore
from ..errors import BudgetError, UnsupportedError


class Batch:
    """One request's sequences, as rows of equal width that grow a step at a time. Use it only under the store's lock.

    A column is a position in the padded input. ``root`` starts the rows' keys; without one, their pages are private.
    Each row's ``recent`` newest blocks are protected from leaving the device.
    """

    def __init__(self, store: PageStore, rows: int, root: bytes | None, recent: int) -> None:
        self.store, self.root = store, root
        self._layout, self._recent = store.layout, recent
        self.rows = [BlockTable([[] for _ in store.layout.paged]) for _ in range(rows)]
        self.columns = 0
        # A later prompt may diverge anywhere, so each sequence stays resumable at every multiple of this many tokens.
        self.resume_interval = self._layout.block_tokens * max(
            1, store.config.prefill_chunk_tokens // self._layout.block_tokens
        )
        self._pinned: set[KVPage] = set()

    def room(self) -> int:
        """The most columns that the next step should add, so that the blocks it fills fit on the device."""
        pages, tiers, size = self.store.counters.pages, self.store.tiers, self._layout.block_tokens
        if not self._layout.paged:
            return sys.maxsize
        free = min(tiers.device.slots - pages["fixed_on_device"], tiers.total_slots - pages["held"])
        # A tail that is sealed or shared is copied before it is written.
        tails = [group[-1] for row in self.rows if row.length % size for group in row.pages]
        free -= sum(tail.sealed or tail.ref_count > 1 for tail in tails if tail)
        new_blocks = max(0, free) // (len(self.rows) * len(self._layout.paged))
        left_in_tails = [-row.length % size for row in self.rows]
        # A row with no room at all still gets one block, which then goes to the host.
        return min((left + new_blocks * size) or size for left in left_in_tails)

    def extend(self, columns: int, padding: Sequence[int]) -> None:
        """Make writable room for more columns, given each row's total leading padding. ``truncate`` undoes it."""
        self.columns += columns
        for row, pad in zip(self.rows, padding, strict=True):
            row.padding = min(pad, self.columns)
            start, row.length = row.length, self.columns - row.padding
            for group, pages in enumerate(row.pages):
                for index in self._layout.span(start, row.length):
                    if index == len(pages):
                        pages.append(self._new_tail(group, index, pages[-1] if pages else None))
                    page = pages[index] = self._writable(pages[index])
                    size = self._layout.block_tokens
                    self.store.resize(page, min(size, row.length - index * size))

    def _new_tail(self, group: int, index: int, after: KVPage | None) -> KVPage:
        page = self.store.new_page(group, index, after)
        self.store.counters.count_total(tail_allocations=self._layout.blocks_in_page(page.group))
        return page

    def _writable(self, page: KVPage | None) -> KVPage:
        """A page that this row may write to: the page itself, or a copy if it is shared or reusable."""
        assert page
        store = self.store
        if page.ref_count == 1 and not page.sealed:
            return page
        if page.key is None and self._reopen(page):
            return page
        try:
            copy = self._new_tail(page.group, page.index, page)
        except BudgetError:
            if self._reopen(page):
                return page
            raise
        try:
            with store.reading_live(page):
                seconds = store.tiers.read(page, store.tiers.view(copy))
        except BaseException:
            store.release(copy)
            raise
        if copy.on_device and not page.on_device:
            store.counters.promoted(page.group, page.tier, 1, page.tokens)
            store.counters.waited(page.group, seconds)
        store.release(page)
        return copy

    def _reopen(self, page: KVPage) -> bool:
        if page.ref_count > 1 or not page.in_memory or page.moving_to:
            return False
        self.store.reopen(page)
        self.store.counters.count_total(tail_allocations=self._layout.blocks_in_page(page.group))
        return True

    def promote(self) -> None:
        """Move pages to the device for as long as it has slots that no request holds."""
        counters = self.store.counters
        all_on_device = counters.pages["held_device"] == counters.pages["held"]
        if all_on_device or counters.pages["held_device"] == self.store.tiers.device.slots:
            return
        for row in self.rows:
            after = None
            for page in reversed(row.held()):
                if not page.on_device and page.sealed and not page.moving_to:
                    with self.store.reading_live(page):
                        if not self.store.placement.promote(page, after):
                            return
                after = page.device_slot

    def commit(self, starts: Sequence[int], tokens: Sequence[Sequence[int]]) -> None:
        """End a step that began at the lengths ``starts``. ``tokens`` are each row's new tokens that may be shared."""
        size = self._layout.block_tokens
        for row, start, seen in zip(self.rows, starts, tokens, strict=True):
            if self.root and len(row.tokens) == start:
                row.tokens += seen
                row.keys += chain(row.keys[-1] if row.keys else self.root, row.tokens[len(row.keys) * size :], size)
            for index in range(start // size, row.length // size):
                key = row.keys[index] if index < len(row.keys) else None
                in_protected_prefix = index < self.store.config.protected_prefix_blocks
                stops = (*row.resume_at, self.next_interval(index * size))
                for kind, pages in zip(self._layout.paged, row.pages, strict=True):
                    page = pages[index]
                    assert page
                    windows = (self._layout.span(kind.first_visible(stop - 1), stop) for stop in stops)
                    needed_to_resume = any(index in window for window in windows)
                    pages[index] = self.store.seal(page, key, resume_point=in_protected_prefix or needed_to_resume)
                self.store.counters.count_total(block_seals=len(self._layout.attention))
        self.protect()

    def next_interval(self, tokens: int) -> int:
        """The first multiple of ``resume_interval`` after ``tokens``."""
        return (tokens // self.resume_interval + 1) * self.resume_interval

    def slide(self) -> None:
        """Let go of the blocks that have left their window."""
        size = self._layout.block_tokens
        leaving: dict[KVPage, list[BlockTable]] = {}
        for row in self.rows:
            # The next turn of a chat resumes at the last full block, and needs the window that ends there.
            position = row.length // size * size - 1 if self.root else row.length
            for group, pages in enumerate(row.pages):
                for index in reversed(range(self._layout.needed(group, position).start)):
                    if (page := pages[index]) is None or index < self.store.config.protected_prefix_blocks:
                        break
                    pages[index] = None
                    leaving.setdefault(page, []).append(row)
        if leaving:
            self.protect()
        for page, rows in leaving.items():
            for _ in rows:
                self.store.release(page, left_window=True)
            if page.dropped:
                self.count_passed(rows, page.group, size)
                self.store.counters.count_total(discarded_sliding_blocks=self._layout.blocks_in_page(page.group))

    def count_passed(self, rows: Sequence[BlockTable], group: int, tokens: int) -> None:
        """Count tokens that the window has left behind as cached, for as long as one of these rows is in the batch."""
        passed = PassedTokens(group, tokens)
        for row in rows:
            row.passed.append(passed)
        self.store.counters.count(group, logical_cached_tokens=tokens)

    def _forget_passed(self, rows: Iterable[BlockTable]) -> None:
        """Stop counting the passed tokens that no other row shares."""
        gone: set[PassedTokens] = set()
        for row in rows:
            gone.update(row.passed)
            row.passed.clear()
        for passed in gone.difference(*(row.passed for row in self.rows)):
            self.store.counters.count(passed.group, logical_cached_tokens=-passed.tokens)

    def protect(self) -> None:
        """Pin each row's newest full blocks, and no others."""
        pinned = set()
        for row in self.rows:
            full = row.length // self._layout.block_tokens
            pinned |= {page for pages in row.pages for page in pages[max(0, full - self._recent) : full] if page}
        for page in pinned ^ self._pinned:
            self.store.pin(page, +1 if page in pinned else -1)
        self._pinned = pinned

    def truncate(self, columns: int) -> None:
        """Keep the first ``columns`` columns."""
        lengths = [max(0, columns - row.padding) for row in self.rows]
        for row, length in zip(self.rows, lengths, strict=True):
            for group, pages in enumerate(row.pages):
                if not all(pages[index] for index in self._layout.needed(group, length)):
                    raise UnsupportedError(
                        f"cannot crop to {columns} tokens: the sliding window has discarded blocks that they need. "
                        "Call activate_past_recording() on the cache before adding tokens that you may take back"
                    )
        self.columns, size = columns, self._layout.block_tokens
        leaving: list[KVPage] = []
        for row, length in zip(self.rows, lengths, strict=True):
            row.padding, row.length = min(row.padding, columns), length
            del row.tokens[length:], row.keys[length // size :]
            for pages in row.pages:
                leaving += filter(None, pages[self._layout.blocks(length) :])
                del pages[self._layout.blocks(length) :]
                if length % size and (tail := pages[-1]) and not tail.sealed:
                    self.store.resize(tail, length % size)
        self.protect()
        for page in sorted(leaving, key=lambda page: -page.index):
            self.store.release(page)
        if not columns:
            self.release_checkpoints()
            self._forget_passed(self.rows)

    def release_checkpoints(self) -> None:
        for row in self.rows:
            pages, row.checkpoint = row.checkpoint, ()
            for page in reversed(pages):
                self.store.release(page)

    def join(self, others: Sequence["Batch"]) -> None:
        """Take over the rows of batches that have all reached one column. This one must be empty."""
        self.rows, self.columns = [row for other in others for row in other.rows], others[0].columns
        self.protect()
        for other in others:
            other.rows = []
            other.protect()

    def select(self, indices: Sequence[int]) -> None:
        """Keep these rows, in this order. One that is named twice shares its pages until it writes."""
        chosen = [self.rows[index] for index in indices]
        unused, self.rows = dict.fromkeys(self.rows), []
        for row in chosen:
            if row in unused:
                del unused[row]
                self.rows.append(row)
                continue
            own = [[*pages] for pages in row.pages]
            self.rows.append(replace(row, pages=own, tokens=[*row.tokens], keys=[*row.keys], passed=[*row.passed]))
            for page in row.held():
                self.store.hold(page, page.index)
        self.protect()
        for row in unused:
            for page in row.held():
                self.store.release(page)
        self._forget_passed(unused)
