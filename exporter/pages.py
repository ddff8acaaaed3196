"""The web listener's routes. None of them changes anything."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from aiohttp import web

from ..collectors.diagnosis import diagnose
from ..collectors.exposition import render
from ..collectors.model import Snapshot
from ..collectors.samples import Collector
from ..reports.transport import REPORTS_PATH
from .push import json_response
from .scrape import OPENMETRICS, accepts_gzip, batches, choose_content_type, run_collectors
from .status import CONTENT_SECURITY_POLICY, status_page

PROBES = ("/-/healthy", "/-/ready")
STATUS_API = "/api/v1/status"
WRITE_TIMEOUT = 10.0

_Result = TypeVar("_Result")


class Pages:
    """``snapshot`` is given the seconds that the scraper will wait, if it said."""

    def __init__(
        self,
        snapshot: Callable[[float | None], Awaitable[Snapshot]],
        collectors: Mapping[str, Collector],
        telemetry_path: str,
    ) -> None:
        if not telemetry_path.startswith("/") or any(character in telemetry_path for character in "{}?# "):
            raise ValueError(f"--web.telemetry-path must be a plain path such as /metrics, not {telemetry_path!r}")
        if telemetry_path in ("/", STATUS_API, REPORTS_PATH, *PROBES):
            raise ValueError(f"--web.telemetry-path cannot be {telemetry_path}, which serves something else")
        self._snapshot = snapshot
        self._collectors = collectors
        self._telemetry_path = telemetry_path
        # Rendering stays off the event loop, so that probes and pushes are answered during a large scrape.
        self._worker = ThreadPoolExecutor(1, "kvgauge-render")
        self._scrape_waiters: list[asyncio.Event] = []

    def application(self) -> web.Application:
        app = web.Application()
        app.router.add_get("/", self._status)
        app.router.add_get(STATUS_API, self._status_api)
        app.router.add_get(self._telemetry_path, self._metrics)
        for probe in PROBES:
            app.router.add_get(probe, self._probe)
        app.router.add_route("*", REPORTS_PATH + "{rest:.*}", self._wrong_listener)
        return app

    async def next_scrape(self) -> None:
        """Wait until a scrape that begins after now has been sent whole."""
        self._scrape_waiters.append(scraped := asyncio.Event())
        await scraped.wait()

    async def _off_loop(self, work: Callable[[], _Result]) -> _Result:
        return await asyncio.wrap_future(self._worker.submit(work))

    async def _metrics(self, request: web.Request) -> web.StreamResponse:
        content_type = choose_content_type(",".join(request.headers.getall("Accept", ())))
        gzip = accepts_gzip(request.headers.get("Accept-Encoding", ""))
        response = web.StreamResponse(headers={"Content-Type": content_type, "Vary": "Accept, Accept-Encoding"})
        if gzip:
            response.headers["Content-Encoding"] = "gzip"
        if request.method == "HEAD":
            return response
        waiters = list(self._scrape_waiters)
        snapshot = await self._snapshot(_scrape_timeout(request))

        def page() -> Iterator[bytes]:
            yield from render(run_collectors(self._collectors, snapshot), content_type == OPENMETRICS)

        pieces, last = batches(page(), gzip), False
        try:
            while not last:
                piece, last = await self._off_loop(lambda: next(pieces))
                async with asyncio.timeout(WRITE_TIMEOUT):
                    await response.prepare(request)
                    await (response.write_eof(piece) if last else response.write(piece))
        except (TimeoutError, ConnectionError):
            if request.transport:
                request.transport.abort()
            return response
        for waiter in waiters:
            waiter.set()
        return response

    async def _status(self, _: web.Request) -> web.Response:
        snapshot = await self._snapshot(None)
        page = await self._off_loop(lambda: status_page(snapshot, self._telemetry_path))
        headers = {"Content-Security-Policy": CONTENT_SECURITY_POLICY, "Cache-Control": "no-store"}
        return web.Response(
            body=page.encode(errors="replace"), content_type="text/html", charset="utf-8", headers=headers
        )

    async def _status_api(self, _: web.Request) -> web.Response:
        snapshot = await self._snapshot(None)
        found = await self._off_loop(lambda: [diagnose(snapshot, source) for source in snapshot.sources])
        return json_response({"sources": found})

    async def _probe(self, _: web.Request) -> web.Response:
        """Up means healthy and ready: no probe depends on a source."""
        return web.Response(text="OK\n")

    async def _wrong_listener(self, _: web.Request) -> web.Response:
        return json_response({"error": "this is the web listener; reports go to --push.listen-address"}, 404)


def _scrape_timeout(request: web.Request) -> float | None:
    try:
        seconds = float(request.headers["X-Prometheus-Scrape-Timeout-Seconds"])
    except (KeyError, ValueError):
        return None
    return seconds if seconds > 0 else None
