"""All the upstreams that the sidecar reads, with their metrics pages and their KV events."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from functools import partial
from typing import TYPE_CHECKING

from yarl import URL

from ...collectors.metrics.samples import Collector
from ...collectors.snapshot import Source
from ..settings import UpstreamSettings
from .event_feeds import EventFeeds
from .fetch import UpstreamClient, open_session

if TYPE_CHECKING:
    from .target import Target

# The share of the scraper's timeout that is kept back for rendering and sending our own page.
SCRAPE_MARGIN = 0.2


class TargetSet:
    """A ``Target`` for each ``--upstream`` flag, and the KV event feeds that belong to them."""

    def __init__(self, settings: UpstreamSettings) -> None:
        settings.check()
        self._events = EventFeeds(
            settings.events, settings.events_bind, settings.events_replay, settings.events_max_blocks
        )
        self._upstreams = {name: self._target(name, url, settings) for name, url in settings.upstream}
        self.collect: Collector = self._events.collect

    def _target(self, name: str, url: URL, settings: UpstreamSettings) -> "Target":
        from .target import Target  # A sidecar without upstreams never loads the adapters.

        token_file, ca_file = dict(settings.upstream_token_file).get(name), dict(settings.upstream_ca_file).get(name)
        client = UpstreamClient(url, settings.upstream_max_size, token_file, ca_file)
        join = partial(self._events.join, name) if name in self._events else None
        return Target(name, client, settings.upstream_timeout, join)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with open_session() as self._session:
            self._events.start()
            watchers = [asyncio.create_task(self._watch(name)) for name in self._upstreams if name in self._events]
            try:
                yield
            finally:
                for watcher in watchers:
                    watcher.cancel()
                await self._events.stop()

    async def sources(self, scrape_timeout: float | None) -> list[Source]:
        wait = scrape_timeout and scrape_timeout * (1 - SCRAPE_MARGIN)
        read = await asyncio.gather(*(each.sources(self._session, wait) for each in self._upstreams.values()))
        return [source for sources in read for source in sources]

    async def _watch(self, name: str) -> None:
        """Fetch a page outside a scrape when the events need one: it gives the ranks, capacity and first counts."""
        while True:
            if self._events.needs_page(name):
                await self._upstreams[name].sources(self._session)
            await asyncio.sleep(1)
