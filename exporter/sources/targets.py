"""All the engines that the sidecar reads: their pages, and their events."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from yarl import URL

from ...collectors.metrics.samples import Collector
from ...collectors.snapshot import Source
from .event_feeds import EventFeeds
from .fetch import UpstreamClient, open_session
from .target import Target

# The share left of the scraper's own timeout, for rendering and sending the page.
SCRAPE_MARGIN = 0.2


@dataclass(frozen=True)
class UpstreamSettings:
    """The ``--upstream`` and ``--events`` flags of ``kvgauge serve``."""

    upstream: Sequence[tuple[str, URL]]
    upstream_timeout: float
    upstream_max_size: int
    upstream_token_file: Sequence[tuple[str, Path]]
    upstream_ca_file: Sequence[tuple[str, Path]]
    events: Sequence[tuple[str, str]]
    events_bind: Sequence[tuple[str, str]]
    events_replay: Sequence[tuple[str, str]]
    events_max_blocks: int

    def check(self) -> None:
        names = [name for name, _ in self.upstream]
        for flag, pairs, repeatable in (
            ("--upstream", self.upstream, False),
            ("--upstream.token-file", self.upstream_token_file, False),
            ("--upstream.ca-file", self.upstream_ca_file, False),
            ("--events", self.events, True),
            ("--events.bind", self.events_bind, True),
            ("--events.replay", self.events_replay, True),
        ):
            for name, times in Counter(name for name, _ in pairs).items():
                if name not in names:
                    raise ValueError(f"{flag} names {name!r}, but there is no --upstream {name}=URL")
                if times > 1 and not repeatable:
                    raise ValueError(f"{flag} names {name!r} twice; give each upstream a name of its own")


class TargetSet:
    def __init__(self, settings: UpstreamSettings) -> None:
        settings.check()
        self._events = EventFeeds(
            settings.events, settings.events_bind, settings.events_replay, settings.events_max_blocks
        )
        tokens, authorities = dict(settings.upstream_token_file), dict(settings.upstream_ca_file)
        self._upstreams = {
            name: Target(
                name,
                UpstreamClient(url, settings.upstream_max_size, tokens.get(name), authorities.get(name)),
                settings.upstream_timeout,
                partial(self._events.join, name) if name in self._events else None,
            )
            for name, url in settings.upstream
        }
        self.collect: Collector = self._events.collect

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
        """The one fetch outside a scrape: events need a page for the ranks, the capacity and a starting point."""
        while True:
            if self._events.needs_page(name):
                await self._upstreams[name].sources(self._session)
            await asyncio.sleep(1)
