"""Finding the longest known prefix of a prompt, and putting it into a batch."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from ..blocks.keys import chain
from ..blocks.page import KVPage
from ..blocks.store import PageStore
from ..config import TIERS, Tier
from ..errors import LostCopyError, StorageError
from ..prompt_cache import LoadedPromptCaches
from ..telemetry.forecast import HitForecast
from .batch import Batch, BlockTable

logger = logging.getLogger(__name__)

_READ_AHEAD_BYTES = 256 << 20  # With no limit, a long prefix would push its own start out of the kernel's cache.


class LookupPrompt(NamedTuple):
    """A row's leading padding, and the tokens after it whose KV depends on nothing but their ids."""

    padding: int
    tokens: tuple[int, ...]


class PrefixLookup:
    """Looks in the catalog, then in loaded prompt caches. Every method needs the store's turn."""

    def __init__(self, store: PageStore) -> None:
        self._store, self._layout = store, store.layout
        self.prompt_caches = LoadedPromptCaches(store.layout, store.counters)
        self.forecast = None if store.layout.sliding else HitForecast(store)
        self._unreadable: set[tuple[bytes | None, int]] = set()  # Left out of this lookup, and tried in the next.

    def attach(self, batch: Batch, prompts: Sequence[LookupPrompt], most: int) -> None:
        """Fill an empty batch with as many columns as all its prompts have cached, and ``most`` at most."""
        assert batch.root
        self._unreadable.clear()
        size = self._layout.block_tokens
        chains = {prompt: chain(batch.root, prompt.tokens, size) for prompt in prompts}
        for row, prompt in zip(batch.rows, prompts, strict=True):
            known = 0 if self._layout.groups[0].window else self._leading(chains[prompt])
            row.resume_at = (known * size, len(chains[prompt]) * size)
        while (found := self._take(batch, prompts, chains, self._columns(chains, most))) is None:
            batch.truncate(0)
        batch.protect()

        hits: Counter[str] = Counter()
        with self._store.counters.lock:
            # Beams and samples of one prompt are one lookup.
            for prompt, row in dict(zip(prompts, batch.rows, strict=True)).items():
                hits["query_tokens"] += len(prompt.tokens)
                self._count_hits(row, found, hits)
                alike = [each for each, its in zip(batch.rows, prompts, strict=True) if its == prompt]
                for group, pages in enumerate(row.pages):
                    gone = sum(not self._store.catalog.find(key, group) for key in chains[prompt][: len(pages)])
                    batch.count_passed(alike, group, gone * size)
            self._store.counters.count_total(**hits)
        if self.forecast:
            for prompt, keys in chains.items():
                self.forecast.looked_up(keys, len(prompt.tokens), max(0, most - prompt.padding))

    def _count_hits(self, row: BlockTable, found: dict[KVPage, Tier], hits: Counter[str]) -> None:
        """A token's tier is the slowest that any layer got it from; one behind every window takes the next block's."""
        size, tier = self._layout.block_tokens, TIERS[0]
        for index in reversed(range(self._layout.blocks(row.length))):
            tiers = [found[page] for pages in row.pages if (page := pages[index])]
            tier = max(tiers, key=TIERS.index, default=tier)
            hits[f"hit_{tier}"] += min(size, row.length - index * size)

    def _has(self, key: bytes, group: int) -> bool:
        if (key, group) in self._unreadable:
            return False
        return self._store.catalog.find(key, group) is not None or self.prompt_caches.has(key, group)

    def _leading(self, keys: list[bytes]) -> int:
        """How many leading blocks every full-attention layer has."""
        full = [g for g, group in enumerate(self._layout.groups) if not group.window]
        return next((n for n, key in enumerate(keys) if not all(self._has(key, g) for g in full)), len(keys))

    def _needed(self, tokens: int) -> list[tuple[int, int]]:
        """The (block, group) pairs that a sequence needs to go on from ``tokens``, in order."""
        partial = tokens - tokens % self._layout.block_tokens
        return sorted(
            (index, g)
            for g, group in enumerate(self._layout.groups)
            for index in self._layout.span(min(group.first_visible(tokens), partial), tokens)
        )

    def _longest(self, keys: list[bytes], most: int) -> int:
        size = self._layout.block_tokens
        tokens = max(0, min(most, self._leading(keys) * size))
        sliding = [(g, group) for g, group in enumerate(self._layout.groups) if group.window]
        while tokens and not all(
            self._has(keys[index], g)
            for g, group in sliding
            for index in self._layout.span(min(group.first_visible(tokens), tokens - tokens % size), tokens)
        ):
            tokens = (tokens - 1) // size * size
        return tokens

    def _columns(self, chains: dict[LookupPrompt, list[bytes]], columns: int) -> int:
        """Cutting one row short can move another's window onto blocks that are gone, hence the repetition."""
        while True:
            reach = min(row.padding + self._longest(keys, columns - row.padding) for row, keys in chains.items())
            if reach >= columns:
                return columns
            columns = reach

    def _take(
        self, batch: Batch, prompts: Sequence[LookupPrompt], chains: dict[LookupPrompt, list[bytes]], columns: int
    ) -> dict[KVPage, Tier] | None:
        """Hold and verify the pages. Returns the tier that each was in, or ``None`` if one turned out bad."""
        store, size = self._store, self._layout.block_tokens
        found: dict[KVPage, Tier] = {}
        missing = []
        batch.columns = columns
        for row, prompt in zip(batch.rows, prompts, strict=True):
            row.padding = min(prompt.padding, columns)
            row.length = columns - row.padding
            row.tokens, row.keys = list(prompt.tokens[: row.length]), chains[prompt][: row.length // size]
            row.pages = [[None] * self._layout.blocks(row.length) for _ in self._layout.groups]
            for index, group in self._needed(row.length):
                if page := store.catalog.find(chains[prompt][index], group):
                    store.hold(page, index)
                    row.pages[group][index], found[page], page.resume_point = page, page.tier, True
                else:
                    missing.append((row, chains[prompt][index], group, index))
        # Only now that all are held can making room for one not evict another.
        if not self._verify(list(found)):
            return None
        for row, key, group, index in missing:
            page = self._import(key, group, index, row.pages[group][index - 1] if index else None)
            if page is None:
                return None
            row.pages[group][index], found[page] = page, "disk"
        return found

    def _verify(self, pages: list[KVPage]) -> bool:
        store, after = self._store, None
        files = iter([page.file for page in pages if page.file and not page.in_memory])
        self._read_ahead(files, _READ_AHEAD_BYTES // self._layout.page_bytes)
        for page in pages:
            if not page.in_memory:
                self._read_ahead(files, 1)
            if page.moving_to:
                store.counters.count(page.group, in_flight_waits=1)
                store.transfers.wait_for(page, stay=True)
            try:
                if page.device is None and not store.placement.promote(page, after) and not page.in_memory:
                    assert store.tiers.disk and page.file
                    store.tiers.disk.check(page.file)
            except StorageError as error:
                if not isinstance(error, LostCopyError):
                    self._unreadable.add((page.key, page.group))
                store.read_failed(page, error)
                return False
            after = page.device
        return True

    def _read_ahead(self, files: Iterator[str], count: int) -> None:
        for name in islice(files, count):
            assert self._store.tiers.disk
            self._store.tiers.disk.read_ahead(name)

    def _import(self, key: bytes, group: int, index: int, after: KVPage | None) -> KVPage | None:
        store = self._store
        if page := store.catalog.find(key, group):
            store.hold(page, index)
            return page
        page = store.new_page(group, index, after)
        try:
            self.prompt_caches.read(key, group, store.tiers.memory(page))
        except BaseException as error:
            store.release(page)
            if not isinstance(error, StorageError):
                raise
            self._unreadable.add((key, group))
            logger.warning("%s. The prefix is computed again", error)
            return None
        store.resize(page, self._layout.block_tokens)
        page.resume_point = True
        return store.seal(page, key)
