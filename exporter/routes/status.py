"""The status page, and the same diagnosis as JSON. The page loads nothing from outside."""

import base64
import hashlib
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from aiohttp import web

from ...collectors.diagnosis import diagnose_all, misses_by_model
from ...collectors.signals import SIGNALS
from ...collectors.snapshot import Snapshot
from ...collectors.wording import percent
from ...common.units import format_size
from ...reports.layers import RESIDENCY_TIERS
from ..http.streaming import ResponseStreamer
from .metrics import TakeSnapshot, own_version
from .status_cards import make_card

if TYPE_CHECKING:
    import jinja2

STATUS_API = "/api/v1/status"
_TEMPLATES = Path(__file__).with_name("templates")
_SCRIPT = (_TEMPLATES / "status.js").read_text(encoding="utf-8")
_SCRIPT_HASH = base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode()
_PAGE_HEADERS = {
    "Content-Type": "text/html; charset=utf-8",
    "Content-Security-Policy": (
        f"default-src 'none'; script-src 'sha256-{_SCRIPT_HASH}'; "
        "style-src 'unsafe-inline'; connect-src 'self'; img-src data:"
    ),
    "Cache-Control": "no-store",
}


class StatusRoutes:
    """The handlers of the status page and the status API."""

    def __init__(self, snapshot: TakeSnapshot, streamer: ResponseStreamer, telemetry_path: str) -> None:
        self._snapshot, self._streamer, self._telemetry_path = snapshot, streamer, telemetry_path

    async def page(self, request: web.Request) -> web.StreamResponse:
        response = web.StreamResponse(headers=_PAGE_HEADERS)
        snapshot = await self._snapshot(None)

        def body() -> Iterator[bytes]:
            yield status_page(snapshot, self._telemetry_path).encode(errors="replace")

        await self._streamer.send(request, response, body())
        return response

    async def api(self, request: web.Request) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": "application/json"})
        snapshot = await self._snapshot(None)

        def body() -> Iterator[bytes]:
            yield msgspec.json.encode(diagnose_all(snapshot)) + b"\n"

        await self._streamer.send(request, response, body())
        return response


def status_page(snapshot: Snapshot, telemetry_path: str) -> str:
    cards = [make_card(snapshot, source) for source in snapshot.sources]
    models = misses_by_model(snapshot)
    return _template().render(cards=cards, models=models, warnings=snapshot.warnings, telemetry_path=telemetry_path)


@cache
def _template() -> "jinja2.Template":
    import jinja2  # Imported at the first request, to keep start-up short.

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        auto_reload=False,
    )
    environment.filters["percent"] = percent
    environment.globals.update(
        version=own_version(),
        script=_SCRIPT,
        signals=SIGNALS,
        layer_tiers=RESIDENCY_TIERS,
        format_size=format_size,
        format_blocks="{:,} blocks".format,
    )
    return environment.get_template("status.html")
