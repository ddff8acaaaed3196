"""The prefix lookup: finding the longest cached prefix of each prompt, and putting it into a batch."""

import logging
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

import torch

from ...reports.tiers import TIERS, Tier
from ...reports.types import MissCause
from ..blocks.block_table import BlockTable
from ..blocks.keys import chain
from ..blocks.page import KVPage
from ..blocks.store import PageStore
from ..errors import LostCopyError, StorageError
from ..prompt_cache import LoadedPromptCaches
from ..telemetry.forecast import HitForecast
from ..telemetry.misses import count_misses
from .batch import Batch
from .checkpoints import LiveState, read_piece
from .miss_causes import Fate, causes_of

logger = logging.getLogger(__name__)

_READ_AHEAD_BYTES = 256 << 20  # With no limit, a long prefix would push its own start out of the kernel's cache.


class LookupPrompt(NamedTuple):
    """One row of a lookup: its leading padding, and the tokens after it whose KV depends only on their ids.

    ``rest`` has the prompt's remaining tokens, which cannot be looked up.
    """

    padding: int
    tokens: tuple[int, ...]
    rest: tuple[int, ...]


Chains = dict[LookupPrompt, list[bytes]]  # The keys of each prompt's full blocks.
PageName = tuple[bytes, int]  # A key and a group.


class PrefixLookup:
    """Looks for blocks in the catalog, then in the loaded prompt caches. Use it only under the store's lock."""

    def __init__(self, store: PageStore) -> None:
        self._store, self._layout = store, store.layout
        self._unreadable: set[tuple[bytes | None, int]] = set()  # Left out of this lookup, and tried in the next.
        self.prompt_caches = LoadedPromptCaches(store.layout, store.counters)
        self._full = [group for group, kind in enumerate(store.layout.paged) if not kind.window]
        self.forecast: HitForecast | None = None
        if not (store.layout.sliding or store.layout.states):
            tiers = [tier for tier, backend in store.tiers.backends.items() if backend.slots]
            self.forecast = HitForecast(store.counters, store.layout.block_tokens, tiers, store.reusable_slots)
            restored = sorted(store.catalog.pages, key=lambda page: -page.last_used)
            self.forecast.used([page.key for page in restored if page.key])

    def chains(self, root: bytes, prompts: Sequence[LookupPrompt]) -> Chains:
        return {prompt: chain(root, prompt.tokens, self._layout.block_tokens) for prompt in prompts}

    def lacking(self, chains: Chains, max_columns: int) -> list[PageName]:
        """The pages that are not here, of those prompts that could resume a block later than they can now."""
        self._unreadable.clear()
        size, groups = self._layout.block_tokens, range(len(self._layout.groups))
        names: dict[PageName, None] = {}
        for prompt, keys in chains.items():
            most = min(max_columns - prompt.padding, len(keys) * size)
            if self._longest_prefix(keys, most) < (most // size * size if self._layout.states else most):
                names |= {(key, group): None for key in keys for group in groups if not self._has(key, group)}
        return list(names)

    def needed(self, chains: Chains, max_columns: int, elsewhere: Container[PageName]) -> dict[PageName, int]:
        """Each page of the longest prefix, with its block number, if the pages ``elsewhere`` were here too."""
        self._unreadable.clear()
        columns = self._cached_columns(chains, max_columns, elsewhere)
        places = (
            (index, group, keys[index])
            for prompt, keys in chains.items()
            for index, group in self._places(columns - prompt.padding)
        )
        return {(key, group): index for index, group, key in sorted(places)}

    def _places(self, tokens: int) -> list[tuple[int, int]]:
        """The block number and the group of each page that a sequence needs in order to go on from ``tokens``."""
        layout = self._layout
        return sorted((index, group) for group in range(len(layout.groups)) for index in layout.needed(group, tokens))

    def attach(
        self,
        batch: Batch,
        prompts: Sequence[LookupPrompt],
        chains: Chains,
        max_columns: int,
        state: LiveState | None,
        fetched: Container[KVPage],
    ) -> None:
        """Fill an empty batch with as many columns as all of its prompts have cached, up to ``max_columns``.

        The ``fetched`` pages have just come from the remote tier, and count as its hits.
        """
        self._unreadable.clear()
        size = self._layout.block_tokens
        for row, prompt in zip(batch.rows, prompts, strict=True):
            known = self._leading_blocks(chains[prompt]) if self._full else 0
            row.resume_at = (known * size, len(chains[prompt]) * size)
            if state:
                # The same prompt again must compute its last token, and so cannot use a checkpoint after that.
                protected = self._store.config.protected_prefix_blocks
                row.resume_at += ((len(prompt.tokens) - 1) // size * size, protected * size)
        while True:
            found = self._take(batch, prompts, chains, self._cached_columns(chains, max_columns))
            if found is not None and (state is None or self._resume(batch, state)):
                break
            batch.truncate(0)
        found |= {page: "remote" for page in found if page in fetched}

        # Beams and samples of one prompt count as one lookup.
        lookups = dict(zip(prompts, batch.rows, strict=True))
        missed: Counter[MissCause] = Counter()
        for prompt, row in lookups.items():
            missed += self._missed(prompt, chains[prompt], row.length, max_columns - prompt.padding)
        hits: Counter[str] = Counter()
        for row in lookups.values():
            hits["query_tokens"] += row.length
            self._count_hits(row, found, hits)
        batch.release_checkpoints()
        batch.protect()
        with self._store.counters.lock:
            for prompt, row in lookups.items():
                same_prompt = [each for each, its in zip(batch.rows, prompts, strict=True) if its == prompt]
                for group, pages in enumerate(row.pages):
                    gone = sum(not self._store.catalog.find(key, group) for key in chains[prompt][: len(pages)])
                    batch.count_passed(same_prompt, group, gone * size)
            self._store.counters.count_total(**hits)
            count_misses(self._store.counters, missed)
        if self.forecast:
            for prompt, keys in chains.items():
                tokens = len(prompt.tokens) + len(prompt.rest)
                self.forecast.looked_up(keys, tokens, max(0, max_columns - prompt.padding))

    def explain_bypass(self, reason: str) -> None:
        self._store.warn_once(logger, f"a prompt bypassed the prefix cache, since {reason}")

    def bypass(self, tokens: int, reason: str) -> None:
        """Count the prompt tokens of a call that cannot use the cache at all."""
        self.explain_bypass(reason)
        count_misses(self._store.counters, {"bypassed": tokens})
        if self.forecast:
            self.forecast.looked_up([], tokens, 0)

    def withhold(self, root: bytes, prompts: Sequence[LookupPrompt], reason: str) -> None:
        """Note that the blocks of prompts that were looked up stay private, so that a repeat is not taken for new."""
        self.explain_bypass(reason)
        for keys in self.chains(root, prompts).values():
            for key in keys:
                if self._fate_of(key, 0) != "cached":
                    self._store.losses.record(key, 0, "bypassed")

    def _missed(self, prompt: LookupPrompt, keys: list[bytes], hit: int, max_tokens: int) -> Counter[MissCause]:
        """The causes of the tokens after the first ``hit``. The call allowed it to reuse ``max_tokens`` at most."""
        reusable = max(hit, self._longest_prefix(keys, len(prompt.tokens) + len(prompt.rest) - 1))
        missed = causes_of(self._layout, keys, reusable, len(prompt.tokens), self._fate_of)
        missed["bypassed"] += reusable - hit + len(prompt.rest)
        if reusable > max(hit, max_tokens):
            self.explain_bypass("the call asks for outputs at tokens that are cached")
        elif reusable > hit:
            self.explain_bypass("the rows of a batch resume at one column, and the others could not resume as late")
        return missed

    def _fate_of(self, key: bytes, group: int) -> Fate:
        if self._has(key, group):
            return "cached"
        if (key, group) in self._unreadable:
            return "cleared"
        loss = self._store.losses.find(key, group)
        return loss or ("cleared" if self.prompt_caches.is_damaged(key, group) else None)

    def _count_hits(self, row: BlockTable, found: dict[KVPage, Tier], hits: Counter[str]) -> None:
        """Count each token for the slowest tier that any layer got it from.

        A block that lies behind every sliding window was not read at all, and counts for the next block's tier. A
        checkpoint stands for every token.
        """
        size, tier = self._layout.block_tokens, TIERS[0]
        checkpoint = [found[page] for page in row.checkpoint]
        for index in reversed(range(self._layout.blocks(row.length))):
            tiers = [found[page] for pages in row.pages if (page := pages[index])]
            tier = max(tiers + checkpoint, key=TIERS.index, default=tier)
            hits[f"hit_{tier}"] += min(size, row.length - index * size)

    def _has(self, key: bytes, group: int, elsewhere: Container[PageName] = ()) -> bool:
        if (key, group) in self._unreadable:
            return False
        here = self._store.catalog.find(key, group) is not None or self.prompt_caches.has(key, group)
        return here or (key, group) in elsewhere

    def _leading_blocks(self, keys: list[bytes], elsewhere: Container[PageName] = ()) -> int:
        """How many leading blocks every full-attention layer has."""
        for index, key in enumerate(keys):
            if not all(self._has(key, group, elsewhere) for group in self._full):
                return index
        return len(keys)

    def _longest_prefix(self, keys: list[bytes], max_tokens: int, elsewhere: Container[PageName] = ()) -> int:
        """The most tokens from which one prompt can resume: every layer has all that it can see from there."""
        layout, size = self._layout, self._layout.block_tokens
        tokens = max(0, min(max_tokens, self._leading_blocks(keys, elsewhere) * size))
        others = [(number, group.kind) for number, group in enumerate(layout.groups) if number not in self._full]
        while tokens and not all(
            kind.resumes_at(tokens, size)
            and all(self._has(keys[index], group, elsewhere) for index in kind.needed(tokens, size))
            for group, kind in others
        ):
            tokens = (tokens - 1) // size * size
        return tokens

    def _cached_columns(self, chains: Chains, columns: int, elsewhere: Container[PageName] = ()) -> int:
        """The most columns, up to ``columns``, from which every row can resume."""
        # Cutting one row short can move another row's window onto blocks that are gone, so this repeats.
        while True:
            reach = min(
                row.padding + self._longest_prefix(keys, columns - row.padding, elsewhere)
                for row, keys in chains.items()
            )
            if reach >= columns:
                return columns
            columns = reach

    def _take(
        self, batch: Batch, prompts: Sequence[LookupPrompt], chains: Chains, columns: int
    ) -> dict[KVPage, Tier] | None:
        """Hold and verify the pages. Returns the tier that each was in, or ``None`` if one could not be read."""
        store, layout = self._store, self._layout
        found: dict[KVPage, Tier] = {}
        in_prompt_caches = []
        batch.columns = columns
        for row, prompt in zip(batch.rows, prompts, strict=True):
            row.padding = min(prompt.padding, columns)
            row.length = columns - row.padding
            row.tokens, row.keys = (
                list(prompt.tokens[: row.length]),
                chains[prompt][: row.length // layout.block_tokens],
            )
            row.pages = [[None] * layout.blocks(row.length) for _ in layout.paged]
            for index, group in self._places(row.length):
                if page := store.catalog.find(chains[prompt][index], group):
                    store.hold(page, index, resume_point=True)
                    row.place(page)
                    found[page] = page.tier
                else:
                    in_prompt_caches.append((row, chains[prompt][index], group, index))
        # All pages are held before any is loaded, so that making room for one cannot evict another.
        if not self._verify(list(found)):
            return None
        for row, key, group, index in in_prompt_caches:
            after = row.pages[group][index - 1] if index and group not in layout.pieces else None
            page = self._import(key, group, index, after)
            if page is None:
                return None
            row.place(page)
            found[page] = "disk"
        return found

    def _resume(self, batch: Batch, state: LiveState) -> bool:
        """Set the live state from the rows' checkpoints. Returns false if one could not be read."""
        if not batch.columns:
            return True
        # Rows that resume at one checkpoint read it once. A row that is still in its padding has a state of zeros.
        zeros = partial(self._store.tiers.device.data.new_zeros, self._layout.state_bytes, dtype=torch.uint8)
        packed = {checkpoint: zeros() for checkpoint in dict.fromkeys(tuple(row.checkpoint) for row in batch.rows)}
        for checkpoint, target in packed.items():
            for page in checkpoint:
                try:
                    read_piece(self._store, page, target)
                except StorageError as error:
                    self._read_failed(page, error)
                    return False
        state.unpack([packed[tuple(row.checkpoint)] for row in batch.rows])
        return True

    def _read_failed(self, page: KVPage, error: StorageError) -> None:
        if not isinstance(error, LostCopyError):
            self._unreadable.add((page.key, page.group))
        self._store.read_failed(page, error)

    def _verify(self, pages: list[KVPage]) -> bool:
        """Promote the pages that fit on the device, and check the stored copies of the rest."""
        store, previous_slot = self._store, None
        stored = iter([page for page in pages if not page.in_memory])
        self._read_ahead(stored, _READ_AHEAD_BYTES // self._layout.page_bytes)
        for page in pages:
            if not page.in_memory:
                self._read_ahead(stored, 1)
            if page.moving_to:
                store.counters.count(page.group, in_flight_waits=1)
                store.transfers.wait_for(page, keep_in_memory=True)
            try:
                if not page.on_device:
                    store.placement.promote(page, previous_slot)
                # A checkpoint is read right after this, which checks it too.
                if not page.in_memory and page.group not in self._layout.pieces:
                    store.tiers[page.tier].check(page.address)
            except StorageError as error:
                self._read_failed(page, error)
                return False
            previous_slot = page.device_slot
        return True

    def _read_ahead(self, pages: Iterator[KVPage], count: int) -> None:
        for page in islice(pages, count):
            self._store.tiers[page.tier].read_ahead(page.address)

    def _import(self, key: bytes, group: int, index: int, after: KVPage | None) -> KVPage | None:
        """A held page, read from a prompt cache. Returns ``None`` if it could not be read."""
        try:
            return self._store.load(key, group, index, after, partial(self.prompt_caches.read, key, group))
        except StorageError as error:
            self._unreadable.add((key, group))
            logger.warning("%s. The prefix is computed again", error)
            return None
