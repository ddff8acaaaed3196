"""A discovered engine, whose page is read in the background so that a scrape never waits for a fleet."""

import asyncio
import time

import aiohttp

from ...collectors.adapter import Extra
from ...collectors.pages.engines import EnginePage
from ...collectors.snapshot import Source
from ..discovery.listing import ListedEngine
from ..settings import UpstreamSettings
from .clock import UpstreamClock
from .discovered_feed import DiscoveredFeed
from .events.event_hub import EventHub
from .fetch import UpstreamClient
from .target import Target

# How soon a page is read when it should not wait for its interval.
PROMPTLY = 1.0
# A reading is served for this many intervals, plus the time that the next one may take.
INTERVALS_SERVED = 3
_TOO_OLD = "its last page is too old; give kvgauge more CPU, or raise --discovery.interval"


class DiscoveredTarget(Target):
    """Reads an engine's page once in each interval, and keeps the latest. It also asks where the KV events are."""

    def __init__(self, engine: ListedEngine, settings: UpstreamSettings, clock: UpstreamClock, hub: EventHub) -> None:
        client = UpstreamClient(engine.url, settings.upstream_max_size, None, None)
        self._feed = DiscoveredFeed(engine, hub)
        super().__init__(engine.source, client, settings.upstream_timeout, clock, self._feed)
        self.engine = engine
        self._interval = settings.discovery_interval

    def latest(self) -> list[Source]:
        """Its sources as last read. There is none until the first attempt has ended."""
        if self._latest and self.idle_seconds > INTERVALS_SERVED * self._interval + self._timeout:
            return self._unread(_TOO_OLD)
        return self._latest

    async def run(self, session: aiohttp.ClientSession, phase: float, delay: float) -> None:
        """Read from after ``delay`` until cancelled. ``phase``, from 0 to 1, is this engine's place in an interval."""
        await asyncio.sleep(delay)
        while True:
            await self._read(session)
            now = time.monotonic()
            due = now + self._interval - (now - phase * self._interval) % self._interval
            while (left := due - time.monotonic()) > 0:
                await asyncio.sleep(min(left, PROMPTLY))
                if self._wants_page():
                    break

    def close(self) -> None:
        self._extras.close()
        self._feed.close()

    def _wants_page(self) -> bool:
        # An engine that is starting should be seen before its first request, so that all of its events count.
        if down := self._latest[0].down:
            return down == "unreachable"
        answer = self._extras.urgent and self._extras.answers[self._extras.urgent]
        return self._feed.needs_page or bool(answer and (answer.is_new or answer.is_due))

    async def _read_page(self, session: aiohttp.ClientSession) -> list[Source]:
        # It may have restarted with other ports, and a page does not always show a restart.
        if self._feed.lost_a_publisher() or self._problem:
            self._extras.expire()
        self._extras.urgent = None
        return await super()._read_page(session)

    async def _read_extras(
        self, session: aiohttp.ClientSession, engine: EnginePage, extras: list[Extra], wait: float
    ) -> None:
        query = engine.adapter.publishers if self._feed.asks else None
        self._extras.urgent = query.extra if query else None
        await self._extras.refresh(session, [*extras, query.extra] if query else extras, wait)
        if self._feed.asks:
            self._feed.learn(query, self._extras.answers[query.extra] if query else None)
