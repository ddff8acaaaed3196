"""The web listener's application."""

from collections.abc import Mapping

from aiohttp import web

from ...collectors.metrics.samples import Collector
from ...reports.transport import REPORTS_PATH
from ..http.streaming import ResponseStreamer
from .metrics import MetricsRoute
from .push import json_response
from .status import STATUS_API, Sources, StatusRoutes

# These need no password or certificate: the kubelet has neither, and they reveal nothing.
PROBES = ("/-/healthy", "/-/ready")


class WebRoutes:
    """The web listener's routes: metrics, status page and probes. None of them changes anything."""

    def __init__(self, sources: Sources, collectors: Mapping[str, Collector], telemetry_path: str) -> None:
        if not telemetry_path.startswith("/") or any(character in telemetry_path for character in "{}?# "):
            raise ValueError(f"--web.telemetry-path must be a plain path such as /metrics, not {telemetry_path!r}")
        if telemetry_path in ("/", STATUS_API, REPORTS_PATH, *PROBES):
            raise ValueError(f"--web.telemetry-path cannot be {telemetry_path}, which serves something else")
        streamer = ResponseStreamer()
        self._telemetry_path = telemetry_path
        self.status = StatusRoutes(sources, streamer, telemetry_path)
        self.metrics = MetricsRoute(sources.snapshot, streamer, collectors)

    def application(self) -> web.Application:
        app = web.Application()
        app.router.add_get("/", self.status.page)
        app.router.add_get(STATUS_API, self.status.api)
        app.router.add_get(self._telemetry_path, self.metrics.handle)
        for probe in PROBES:
            app.router.add_get(probe, _probe)
        app.router.add_route("*", REPORTS_PATH + "{rest:.*}", _wrong_listener)
        return app


async def _probe(_: web.Request) -> web.Response:
    """A sidecar that answers is healthy and ready. No probe depends on a source."""
    return web.Response(text="OK\n")


async def _wrong_listener(_: web.Request) -> web.Response:
    return json_response({"error": "this is the web listener; reports go to --push.listen-address"}, 404)
