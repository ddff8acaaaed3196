"""Reading one upstream's page. If it cannot be read, it is down; but the sidecar's own delays never make it so."""

import asyncio
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import aiohttp

from ...collectors.adapter import Extra
from ...collectors.page import Page, PageError
from ...collectors.pages.engines import EnginePage
from ...collectors.snapshot import Advice, Source
from ...collectors.upstream import PageHistory, UnknownUpstreamError, detect, parse
from ...common.log_throttle import LogThrottle
from ...reports import Report
from ...reports.types import Reason
from .clock import UpstreamClock
from .extras import Extras
from .fetch import (
    OUT_OF_FILES,
    FetchedBody,
    FetchError,
    OwnLimitError,
    UpstreamClient,
    is_out_of_files,
    without_secrets,
)
from .single_flight import SingleFlight

if TYPE_CHECKING:
    from .events.event_feed import EventFeed

EXTRA_WAIT = 0.5
_NOT_YET = "kvgauge has not finished reading it for the first time."
_LATEST_STANDS = 90.0
_NOT_LATELY = "Nothing has read it for over 90 s. Have Prometheus scrape kvgauge, or lower --upstream.interval."
_TOO_SLOW = "the scrape's deadline came first; give kvgauge more CPU, or use discovery, which reads in the background"

log = logging.getLogger("kvgauge.upstream")
_throttle = LogThrottle(log)
# All upstreams share these. More would only contend for the interpreter, but with one a huge page would stop the rest.
_parsers = ThreadPoolExecutor(2, "kvgauge-parse")


class Target:
    """One upstream that the sidecar reads: its client, its page history, its extras and its KV events."""

    def __init__(
        self, name: str, client: UpstreamClient, timeout: float, clock: UpstreamClock, feed: "EventFeed | None" = None
    ) -> None:
        self.feed = feed
        self._name = name
        self._client = client
        self._timeout = timeout
        self._clock = clock
        self._history = PageHistory(name)
        self._reading: SingleFlight[list[Source]] = SingleFlight()
        self._extras = Extras(name, client, timeout, clock)
        self._fetching_since: float | None = None
        self._read_at: float | None = None
        self._problem: str | None = ""
        self._latest: list[Source] = []
        self._latest_at = time.monotonic()

    @property
    def has_been_read(self) -> bool:
        return bool(self._latest)

    @property
    def idle_seconds(self) -> float:
        """The time since the last attempt to read it ended."""
        return time.monotonic() - self._latest_at

    def latest(self) -> list[Source]:
        """Its sources as last read, unless that is too long ago to tell whether it is up."""
        if self._latest and self.idle_seconds < _LATEST_STANDS:
            return self._latest
        advice = Advice(warnings=(_NOT_LATELY if self._latest else _NOT_YET,))
        return [Source(Report(source=self._name), self._read_at, "stale", advice, unread=True)]

    async def sources(self, session: aiohttp.ClientSession, wait: float | None = None) -> list[Source]:
        """The upstream's sources now. ``wait`` is how long this caller can wait, which may be less than the timeout."""
        try:
            async with asyncio.timeout(wait):
                return await self._reading.get(lambda: self._read(session))
        except TimeoutError:
            # It is the upstream's fault only if it has had most of that time to itself.
            if wait and self._fetching_since is not None and self._clock.now - self._fetching_since >= wait / 2:
                return self._down("unreachable", "it did not answer before the scrape's own deadline")
            return self._unread(_TOO_SLOW)

    async def _read(self, session: aiohttp.ClientSession) -> list[Source]:
        self._latest = await self._attempt(session)
        self._latest_at = time.monotonic()
        return self._latest

    async def _attempt(self, session: aiohttp.ClientSession) -> list[Source]:
        try:
            sources = await self._read_page(session)
        except OwnLimitError as error:
            return self._unread(str(error))
        except TimeoutError:
            return self._failed("unreachable", f"it did not send its page within {self._timeout:g}s")
        except FetchError as error:
            return self._failed(error.reason, str(error))
        except PageError as error:
            return self._failed("unsupported" if isinstance(error, UnknownUpstreamError) else "invalid", str(error))
        except Exception as error:  # An adapter's fault costs its own source, not the scrape.
            if is_out_of_files(error):  # The adapters are imported when the first page needs them.
                return self._unread(OUT_OF_FILES)
            return self._down("invalid", f"its adapter failed: {error!r}")
        if self._problem is not None:
            log.info("upstream %r is %s", self._name, sources[0].report.backend)
        self._read_at, self._problem = sources[0].reported_at, None
        return sources

    async def _read_page(self, session: aiohttp.ClientSession) -> list[Source]:
        self._fetching_since = began = self._clock.now
        try:
            async with self._clock.timeout(self._timeout):
                body = await self._client.get(session, self._client.url)
        finally:
            self._fetching_since = None
        time_left = self._timeout - (self._clock.now - began)
        engines = await asyncio.wrap_future(_parsers.submit(lambda: detect(parse_body(body))))
        if len(engines) > 1:
            # Extras and KV events are those of one engine. Without them nothing here needs the event loop.
            return await asyncio.wrap_future(_parsers.submit(self._history.sources, engines, {}, time.time()))
        [engine], restarts = engines, self._history.restarts
        wanted = {name: extra for name, extra in engine.adapter.extras.items() if extra.when(engine.page)}
        await self._read_extras(session, engine, list(wanted.values()), min(EXTRA_WAIT, time_left))
        extras = {name: self._extras.answers[extra].value for name, extra in wanted.items()}
        sources = self._history.sources(engines, extras, time.time(), self.feed.join if self.feed else None)
        if self._history.restarts > restarts:
            self._extras.expire()
        return sources

    async def _read_extras(
        self, session: aiohttp.ClientSession, engine: EnginePage, extras: list[Extra], wait: float
    ) -> None:
        await self._extras.refresh(session, extras, wait)

    def _failed(self, reason: Reason, problem: str) -> list[Source]:
        if self.feed:
            self.feed.page_failed()
        return self._down(reason, problem)

    def _down(self, reason: Reason, problem: str) -> list[Source]:
        message = f"Cannot read {without_secrets(self._client.url)}: {problem}."
        if problem != self._problem:
            self._problem = problem
            log.warning("upstream %r is down. %s", self._name, message)
        return [Source(Report(source=self._name), self._read_at, reason, Advice(warnings=(message,)))]

    def _unread(self, cause: str) -> list[Source]:
        """The source while the sidecar has no reading of it, through no fault of the upstream."""
        _throttle.warning(cause, "upstream %r, and maybe others, could not be read in time: %s", self._name, cause)
        advice = Advice(warnings=(f"There is no current reading, which is not the upstream's fault: {cause}.",))
        return [Source(Report(source=self._name), self._read_at, "stale", advice, unread=True)]


def parse_body(body: FetchedBody) -> Page:
    page = parse(body.text)
    ending = "# EOF" if body.content_type == "application/openmetrics-text" else ""
    # Every line of a page ends in a newline; without one, the last value may have lost digits.
    if not body.text.rstrip().endswith(ending) or not body.text.rstrip(" \t").endswith(("\n", "# EOF")):
        raise PageError("it is cut short")
    return page
