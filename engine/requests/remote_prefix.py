"""A request's dealings with the remote tier: fetching what its prompts lack, and offering what it has computed."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import compress

from ...common.log_throttle import LogThrottle
from ..blocks.block_table import BlockTable
from ..blocks.page import KVPage
from ..blocks.store import PageStore
from ..blocks.uploads import Uploads
from ..errors import BudgetError, LostCopyError, StorageError
from ..telemetry.remote import count_remote_failure
from ..tiers.remote import RemoteTier
from ..tiers.remote.link import Patience
from .handle import check_not_cancelled
from .prefix_lookup import Chains, PageName, PrefixLookup

logger = logging.getLogger(__name__)


@dataclass
class _Fetch:
    """How far one lookup has come."""

    chains: Chains
    max_columns: int
    patience: Patience
    missing: set[PageName] = field(default_factory=set)  # What the store has listed for the prefix, but not delivered.
    held: list[KVPage] = field(default_factory=list)  # The prefix's pages that are here, from any tier.
    fetched: set[KVPage] = field(default_factory=set)


class RemotePrefixes:
    """Fetched pages become ordinary pages of the local tiers, so a running request never needs the store again.

    It waits for the store without the page store's lock, so other requests go on meanwhile.
    """

    def __init__(self, remote: RemoteTier, store: PageStore, lookup: PrefixLookup) -> None:
        self._remote, self._store, self._lookup = remote, store, lookup
        self.uploads = Uploads(remote, store.tiers, store.counters)
        self._log = LogThrottle(logger)

    def offer(self, row: BlockTable, first_block: int = 0, *, ending: bool = False) -> None:
        """Offer the row's pages from which a later prompt could resume. Call this under the store's lock."""
        layout, catalog = self._store.layout, self._store.catalog
        passing = [page for page, _ in row.passing_checkpoint]

        def stays(page: KVPage) -> bool:
            if page.group in layout.pieces:
                return ending or page not in passing
            return ending or page.resume_point or not layout.paged[page.group].window

        pages = (catalog.find(key, group) for key in row.keys[first_block:] for group in range(len(layout.groups)))
        self.uploads.offer(filter(stays, filter(None, pages)))

    @contextmanager
    def fetching(self, chains: Chains, max_columns: int) -> Iterator[set[KVPage]]:
        """Bring in the longest prefix that the store can add to, and hold it. Gives the pages that came from there."""
        store, fetch = self._store, _Fetch(chains, max_columns, self._remote.patience())
        try:
            try:
                self._fetch(fetch)
            except StorageError:  # It has been logged.
                count_remote_failure(store.counters, "read")
            except BudgetError:  # Other requests hold the room for now, and the rest is computed as room allows.
                store.counters.count_total(remote_skipped_reads=1)
            store.counters.waited(0, self._remote.patience().seconds - fetch.patience.seconds)
            if fetch.missing:  # Taking the lock can mean waiting for another request's forward pass.
                with store.locked():
                    for key, group in fetch.missing:
                        store.losses.record(key, group, "cleared")
            yield fetch.fetched
        finally:
            if fetch.held:
                with store.locked():
                    self._release(fetch)

    def _release(self, fetch: _Fetch) -> None:
        for page in sorted(fetch.held, key=lambda page: -page.index):
            self._store.release(page)
        fetch.held.clear()

    def _keep(self, fetch: _Fetch, page: KVPage) -> None:
        """Go on holding a page, unless it is a checkpoint's. Admission reserves no room for those, so they give way."""
        if page.group in self._store.layout.pieces:
            self._store.release(page)
        else:
            fetch.held.append(page)

    def _fetch(self, fetch: _Fetch) -> None:
        store, remote = self._store, self._remote
        with store.locked():
            lacking = self._lookup.lacking(fetch.chains, fetch.max_columns)
        if not lacking:
            return
        if not remote.reads.usable:
            store.counters.count_total(remote_skipped_reads=1)
            return
        found = remote.find([remote.allocate(group, key) for key, group in lacking], remote.reads, fetch.patience)
        listed = set(compress(lacking, found))
        # After a damaged value, a shorter prefix may need other pages, such as an earlier checkpoint.
        while listed and (needed := self._hold_local_pages(fetch, listed)):
            fetch.missing.update(needed)
            if not (lost := self._bring(fetch, needed)):
                break
            listed.remove(lost)
            # What damaged one value may have damaged the next, and this request computes those too.
            self.uploads.distrust(fetch.missing)
        remote.reads.succeeded()

    def _hold_local_pages(self, fetch: _Fetch, listed: set[PageName]) -> dict[PageName, int]:
        """Keep the prefix's local pages from being evicted for the others. Returns those, with their block numbers."""
        store = self._store
        with store.locked():
            store.check_open()
            needed = self._lookup.needed(fetch.chains, fetch.max_columns, listed)
            self._release(fetch)
            for name in list(needed):
                if page := store.catalog.find(*name):
                    store.hold(page, needed.pop(name))
                    self._keep(fetch, page)
        return {name: index for name, index in needed.items() if name in listed}

    def _bring(self, fetch: _Fetch, needed: dict[PageName, int]) -> PageName | None:
        """Fetch pages in order, up to the first that is lost. Returns that one."""
        store, remote = self._store, self._remote
        names, previous = {remote.allocate(group, key): (key, group) for key, group in needed}, None
        for batch in remote.fetch(list(names), fetch.patience):
            check_not_cancelled()
            with store.locked():
                store.check_open()
                for address in batch:
                    key, group = name = names[address]
                    try:
                        page = store.load(key, group, needed[name], previous, partial(remote.read_page, address))
                    except LostCopyError as error:
                        self._log.warning(None, "%s. Its tokens are computed again", error)
                        count_remote_failure(store.counters, "read")
                        return name
                    self._keep(fetch, previous := page)
                    fetch.missing.remove(name)
                    fetch.fetched.add(page)
                    remote.release(address)
                    store.counters.count_total(remote_read_bytes=address.format.file_bytes)
        return None
