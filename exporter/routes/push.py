"""The push listener's routes."""

import asyncio
import hmac
import itertools
import logging
from collections.abc import Container, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from ...collectors.metrics.samples import Sample
from ...collectors.metrics.table import REPORTS_ACCEPTED, REPORTS_PARTIAL, REPORTS_REFUSED
from ...collectors.rows import NO_LABELS, Labels
from ...collectors.signals import decode_report
from ...collectors.snapshot import Snapshot
from ...common.files import read_token
from ...common.log_throttle import LogThrottle
from ...reports.codec import Format, encode
from ...reports.errors import ReportError, ReportTooLargeError
from ...reports.transport import REPORTS_PATH
from ..http.arrival import Arrivals
from ..http.body import LARGE_BODY, BodyReader, RefusalError
from ..http.streaming import ResponseStreamer
from ..sources.pushed import OutOfOrderError, PushedReports, StoreFullError

REFUSALS = ("invalid", "too_large", "timeout", "conflict", "too_many_sources", "out_of_order", "unauthorized")
_MSGPACK = ("application/msgpack", "application/x-msgpack", "application/vnd.msgpack")

log = logging.getLogger("kvgauge.push")


def json_response(content: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(content) + b"\n", status=status, content_type="application/json")


class PushRoutes:
    """The push API: posting, listing and deleting reports, with the counters of what it accepted and refused."""

    def __init__(self, store: PushedReports, max_body: int, upstreams: Container[str], token_file: Path | None) -> None:
        self._store = store
        self._bodies = BodyReader(max_body)
        self._arrivals = Arrivals()
        self._upstreams = upstreams
        self._token_file = token_file
        self._worker = ThreadPoolExecutor(1, "kvgauge-decode")
        self._streamer = ResponseStreamer()
        self._throttle = LogThrottle(log)
        self._accepted = 0
        self._partial = 0
        self._refused = dict.fromkeys(REFUSALS, 0)
        if token_file:
            read_token(token_file)

    def application(self) -> web.Application:
        app = web.Application(middlewares=[self._guard])
        app.cleanup_ctx.append(self._arrivals.watch)
        app.router.add_post(REPORTS_PATH, self._post)
        app.router.add_get(REPORTS_PATH, self._list)
        app.router.add_delete(REPORTS_PATH + r"/{source:[\s\S]+}", self._delete)
        return app

    def collect(self, _: Snapshot) -> Iterator[Sample]:
        yield Sample(REPORTS_ACCEPTED, NO_LABELS, NO_LABELS, self._accepted)
        yield Sample(REPORTS_PARTIAL, NO_LABELS, NO_LABELS, self._partial)
        for reason, count in self._refused.items():
            yield Sample(REPORTS_REFUSED, NO_LABELS, Labels(reason=reason), count)

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            self._authorize(request)
            return await handler(request)
        except RefusalError as refusal:
            if request.method == "POST":
                self._refused[refusal.reason] += 1
                self._throttle.warning(refusal.reason, "refused a report: %s", refusal)
            response = json_response({"error": str(refusal)}, refusal.status)
            if refusal.status == 401:
                response.headers["WWW-Authenticate"] = "Bearer"
            if not request.content.at_eof():
                response.force_close()
            return response
        except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as error:
            message = (
                f"this is kvgauge's push listener: POST reports to {REPORTS_PATH}; metrics are on the web listener"
            )
            response = json_response({"error": message}, error.status)
            if allowed := error.headers.get("Allow"):
                response.headers["Allow"] = allowed
            return response

    def _authorize(self, request: web.Request) -> None:
        if self._token_file is None:
            return
        try:
            token = read_token(self._token_file)  # At every request, so that a rotated Secret takes effect at once.
        except ValueError as error:
            self._throttle.warning("token", "%s", error)
            raise RefusalError(503, "unauthorized", "the sidecar cannot read its token file") from None
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(
            given.strip().encode(errors="replace"), token.encode()
        ):
            raise RefusalError(401, "unauthorized", "send the token of --push.token-file as Authorization: Bearer")

    async def _post(self, request: web.Request) -> web.Response:
        format: Format = "msgpack" if request.content_type in _MSGPACK else "json"
        try:
            async with self._bodies.read(request) as body:
                arrived = self._arrivals.late_arrival(request)
                if len(body) <= LARGE_BODY:
                    report, warnings = decode_report(body, format)
                else:
                    report, warnings = await asyncio.wrap_future(self._worker.submit(decode_report, body, format))
            self._check_owner(report.source)
            self._store.put(report, arrived, warnings)
        except ReportTooLargeError as error:
            raise RefusalError(413, "too_large", str(error)) from None
        except ReportError as error:
            raise RefusalError(400, "invalid", str(error)) from None
        except StoreFullError as error:
            raise RefusalError(429, "too_many_sources", str(error)) from None
        except OutOfOrderError as error:
            self._refused["out_of_order"] += 1
            return json_response({"warnings": [str(error)]})
        self._accepted += 1
        if not warnings:
            return web.Response(status=204)
        self._partial += 1
        self._throttle.warning("partial", "left out part of a report of %r: %s", report.source, warnings[0])
        return json_response({"warnings": warnings})

    async def _list(self, request: web.Request) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": "application/json"})
        reports = [source.report for source in self._store.sources() if not source.down]
        items = (b"," * bool(position) + encode(report) for position, report in enumerate(reports))
        await self._streamer.send(request, response, itertools.chain([b"["], items, [b"]\n"]))
        return response

    async def _delete(self, request: web.Request) -> web.Response:
        name = request.match_info["source"]
        self._check_owner(name)
        if not self._store.forget(name):
            return json_response({"error": f"no source is named {name!r}"}, 404)
        return web.Response(status=204)

    def _check_owner(self, name: str | None) -> None:
        if name in self._upstreams:
            raise RefusalError(
                409, "conflict", f"source: {name!r} is an --upstream or a discovered engine; choose another"
            )
