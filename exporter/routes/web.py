"""The web listener's routes. None of them changes anything."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping

import msgspec
from aiohttp import web

from ...collectors.diagnosis import diagnose
from ...collectors.metrics.render import render
from ...collectors.metrics.samples import Collector
from ...collectors.snapshot import Snapshot
from ...reports.transport import REPORTS_PATH
from ..http.streaming import ResponseStreamer
from .metrics import OPENMETRICS, accepts_gzip, choose_content_type, run_collectors
from .push import json_response
from .status import CONTENT_SECURITY_POLICY, status_page

PROBES = ("/-/healthy", "/-/ready")
STATUS_API = "/api/v1/status"
_STATUS_HEADERS = {
    "Content-Type": "text/html; charset=utf-8",
    "Content-Security-Policy": CONTENT_SECURITY_POLICY,
    "Cache-Control": "no-store",
}


class WebRoutes:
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
        self._streamer = ResponseStreamer()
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

    async def _metrics(self, request: web.Request) -> web.StreamResponse:
        content_type = choose_content_type(",".join(request.headers.getall("Accept", ())))
        response = web.StreamResponse(headers={"Content-Type": content_type, "Vary": "Accept, Accept-Encoding"})
        if accepts_gzip(request.headers.get("Accept-Encoding", "")):
            response.headers["Content-Encoding"] = "gzip"
        waiters = list(self._scrape_waiters)
        snapshot = await self._snapshot(_scrape_timeout(request))

        def page() -> Iterator[bytes]:
            yield from render(run_collectors(self._collectors, snapshot), content_type == OPENMETRICS)

        if await self._streamer.send(request, response, page()):
            for waiter in waiters:
                waiter.set()
        return response

    async def _status(self, request: web.Request) -> web.StreamResponse:
        response = web.StreamResponse(headers=_STATUS_HEADERS)
        snapshot = await self._snapshot(None)

        def page() -> Iterator[bytes]:
            yield status_page(snapshot, self._telemetry_path).encode(errors="replace")

        await self._streamer.send(request, response, page())
        return response

    async def _status_api(self, request: web.Request) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": "application/json"})
        snapshot = await self._snapshot(None)

        def page() -> Iterator[bytes]:
            yield msgspec.json.encode({"sources": [diagnose(snapshot, source) for source in snapshot.sources]}) + b"\n"

        await self._streamer.send(request, response, page())
        return response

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
