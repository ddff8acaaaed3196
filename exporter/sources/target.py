"""Reading one upstream during a scrape. If it cannot be read, it is down: old values are never served."""

import asyncio
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import aiohttp
import msgspec

from ...collectors.adapter import Extra
from ...collectors.page import Page, PageError
from ...collectors.pages.engines import EnginePage
from ...collectors.snapshot import Advice, Source
from ...collectors.upstream import Join, PageHistory, UnknownUpstreamError, detect, parse
from ...reports import Report
from ...reports.types import Reason
from .fetch import FetchedBody, FetchError, UpstreamClient, without_secrets
from .single_flight import SingleFlight

EXTRA_WAIT = 0.5
EXTRA_RETRY = 60.0

log = logging.getLogger("kvgauge.upstream")


@dataclass
class _ExtraState:
    """An extra's last answer, and the request for the next."""

    value: object = None
    due: float = 0
    asking: asyncio.Task[None] | None = None


class Target:
    """One upstream that the sidecar reads: its client, its page history, and the extras that its adapter needs."""

    def __init__(self, name: str, client: UpstreamClient, timeout: float, join: Join | None = None) -> None:
        self._name = name
        self._client = client
        self._timeout = timeout
        self._join = join
        self._history = PageHistory(name)
        self._reading: SingleFlight[list[Source]] = SingleFlight()
        self._parser = ThreadPoolExecutor(1, "kvgauge-parse")
        self._extras: dict[str, _ExtraState] = {}
        self._read_at: float | None = None
        self._problem: str | None = ""

    async def sources(self, session: aiohttp.ClientSession, wait: float | None = None) -> list[Source]:
        """The upstream's sources now. ``wait`` is how long this caller can wait, which may be less than the timeout."""
        try:
            async with asyncio.timeout(wait):
                return await self._reading.get(lambda: self._read(session))
        except TimeoutError:
            return self._down("unreachable", "it did not answer before the scrape's own deadline")

    async def _read(self, session: aiohttp.ClientSession) -> list[Source]:
        deadline = time.monotonic() + self._timeout
        try:
            async with asyncio.timeout(self._timeout):
                body = await self._client.get(session, self._client.url)
                engines = await asyncio.wrap_future(self._parser.submit(lambda: detect(parse_body(body))))
            restarts = self._history.restarts
            if len(engines) == 1:
                extras = await self._read_extras(session, engines[0], min(EXTRA_WAIT, deadline - time.monotonic()))
                sources = self._history.sources(engines, extras, time.time(), self._join)
            else:
                # Extras and KV events are those of one engine. Without them nothing here needs the event loop.
                sources = await asyncio.wrap_future(
                    self._parser.submit(self._history.sources, engines, {}, time.time())
                )
        except TimeoutError:
            return self._down("unreachable", f"it did not send its page within {self._timeout:g}s")
        except FetchError as error:
            return self._down(error.reason, str(error))
        except PageError as error:
            return self._down("unsupported" if isinstance(error, UnknownUpstreamError) else "invalid", str(error))
        except Exception as error:  # An adapter's fault costs its own source, not the scrape.
            return self._down("invalid", f"its adapter failed: {error!r}")
        if self._history.restarts > restarts:  # It may have come back with other flags.
            for kept in self._extras.values():
                kept.due = 0
        if self._problem is not None:
            log.info("upstream %r is %s", self._name, sources[0].report.backend)
        self._read_at, self._problem = sources[0].reported_at, None
        return sources

    def _down(self, reason: Reason, problem: str) -> list[Source]:
        message = f"Cannot read {without_secrets(self._client.url)}: {problem}."
        if problem != self._problem:
            self._problem = problem
            log.warning("upstream %r is down. %s", self._name, message)
        return [Source(Report(source=self._name), self._read_at, reason, Advice(warnings=(message,)))]

    async def _read_extras(self, session: aiohttp.ClientSession, engine: EnginePage, wait: float) -> dict[str, object]:
        """Fetch the adapter's extras. One that is slow or missing is left out, and a slow one is used next time."""
        wanted = {name: extra for name, extra in engine.adapter.extras.items() if extra.when(engine.page)}
        asked = []
        for name, extra in wanted.items():
            kept = self._extras.setdefault(name, _ExtraState())
            if not extra.max_age:
                kept.value = None
            if time.monotonic() >= kept.due and (kept.asking is None or kept.asking.done()):
                kept.asking = asyncio.create_task(self._ask(session, extra, kept))
                asked.append(kept.asking)
        if asked:
            await asyncio.wait(asked, timeout=max(wait, 0))
        return {name: self._extras[name].value for name in wanted}

    async def _ask(self, session: aiohttp.ClientSession, extra: Extra, kept: _ExtraState) -> None:
        kept.due = time.monotonic() + EXTRA_RETRY
        for path in extra.paths:
            try:
                async with asyncio.timeout(self._timeout):
                    body = await self._client.get(session, self._client.beside(path))
                kept.value = msgspec.json.decode(body.text, type=extra.type)
            except (FetchError, TimeoutError, msgspec.DecodeError, ValueError, RecursionError) as error:
                log.debug("upstream %r has no usable %s: %s", self._name, path, error)
                if isinstance(error, FetchError) and error.status == 404:
                    continue
            else:
                kept.due = time.monotonic() + extra.max_age
            return


def parse_body(body: FetchedBody) -> Page:
    page = parse(body.text)
    ending = "# EOF" if body.content_type == "application/openmetrics-text" else ""
    # Every line of a page ends in a newline; without one, the last value may have lost digits.
    if not body.text.rstrip().endswith(ending) or not body.text.rstrip(" \t").endswith(("\n", "# EOF")):
        raise PageError("it is cut short")
    return page
