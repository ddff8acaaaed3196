"""The routes of the status page, which loads nothing from outside, and of the same diagnosis as JSON."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Protocol

import msgspec
from aiohttp import web

from ...collectors.diagnosis import FindCommands, diagnose_all
from ...collectors.snapshot import Snapshot, Source
from ..http.negotiation import accepts_gzip
from ..http.streaming import ResponseStreamer
from ..status.history import FleetHistory
from ..status.page import CONTENT_SECURITY_POLICY, MAX_OPEN_ROWS, StatusView
from ..status.track import INTERVAL
from .metrics import own_version

STATUS_API = "/api/v1/status"


class Sources(Protocol):
    """What the web listener needs to know of the sidecar's sources."""

    def snapshot(self, scrape_timeout: float | None) -> Awaitable[Snapshot]:
        """Read every source. The argument is how many seconds the scraper will wait, if it said so."""

    def latest(self) -> list[Source]:
        """Every source as it was last read."""

    def latest_snapshot(self) -> Awaitable[Snapshot]:
        """The same with the GPUs and the warnings. Only an upstream that has never been read is asked."""

    def commands(self) -> FindCommands:
        """The commands that carry out fixes, for the sources of this moment."""


class StatusRoutes:
    """The handlers of the status page and the status API, and the history that the page draws on."""

    def __init__(self, sources: Sources, streamer: ResponseStreamer, telemetry_path: str) -> None:
        self._sources, self._streamer, self._telemetry_path = sources, streamer, telemetry_path
        self._history = FleetHistory(time.monotonic())

    async def keep_history(self) -> None:
        """Record the sources until cancelled, so that there is a history before anyone opens the page."""
        while True:
            self._history.record(self._sources.latest(), time.monotonic())
            await asyncio.sleep(INTERVAL)

    async def page(self, request: web.Request) -> web.StreamResponse:
        """The page, or with ``?refresh`` what changes on it. One path serves both, behind any proxy's prefix."""
        snapshot = await self._sources.latest_snapshot()
        self._history.record(snapshot.sources, time.monotonic())
        opened = request.query["open"].split(",")[-MAX_OPEN_ROWS:] if "open" in request.query else None
        view = StatusView(snapshot, self._history, opened, self._sources.commands())
        if "refresh" in request.query:
            return await self._send(request, "application/json", lambda: msgspec.json.encode(view.refresh()))
        return await self._send(
            request,
            "text/html; charset=utf-8",
            lambda: view.html(own_version(), self._telemetry_path).encode(errors="replace"),
        )

    async def api(self, request: web.Request) -> web.StreamResponse:
        snapshot, commands = await self._sources.snapshot(None), self._sources.commands()
        return await self._send(
            request, "application/json", lambda: msgspec.json.encode(diagnose_all(snapshot, commands)) + b"\n"
        )

    async def _send(self, request: web.Request, content_type: str, build: Callable[[], bytes]) -> web.StreamResponse:
        headers = {"Content-Type": content_type, "Content-Security-Policy": CONTENT_SECURITY_POLICY}
        response = web.StreamResponse(headers=headers | {"Cache-Control": "no-store"})
        if accepts_gzip(request.headers.get("Accept-Encoding", "")):
            response.headers["Content-Encoding"] = "gzip"

        def body() -> Iterator[bytes]:  # The streamer runs this on its worker thread.
            yield build()

        await self._streamer.send(request, response, body())
        return response
