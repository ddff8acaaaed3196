"""Putting the status page together, as HTML for the first request and as JSON for each refresh."""

import base64
import hashlib
from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from ...collectors.diagnosis import FindCommands, diagnose, misses_by_model
from ...collectors.signals import SIGNALS
from ...collectors.snapshot import Snapshot
from ...collectors.wording import percent
from ...common.units import format_size
from ...reports.layers import RESIDENCY_TIERS
from .detail import Trend, make_card, trends_of
from .history import FleetHistory
from .rows import RowSubject, TableRow, source_entry, trouble_first
from .summary import summarise
from .track import POINTS
from .triage import STATES

if TYPE_CHECKING:
    import jinja2

MAX_OPEN_ROWS = 16
_TEMPLATES = Path(__file__).with_name("templates")
_SCRIPT = "".join((_TEMPLATES / name).read_text(encoding="utf-8") for name in ("dom.js", "table.js", "status.js"))
_SCRIPT_HASH = base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode()
CONTENT_SECURITY_POLICY = (
    f"default-src 'none'; script-src 'sha256-{_SCRIPT_HASH}'; "
    "style-src 'unsafe-inline'; connect-src 'self'; img-src data:"
)


class Refresh(msgspec.Struct):
    """All that changes on the page. ``ranks`` and ``details`` are for the open rows, by their keys."""

    title: str
    summary: str
    models: list[str]
    rows: list[TableRow]
    ranks: dict[str, list[TableRow]]
    details: dict[str, str]


class StatusView:
    """The page at one moment. The constructor reads ``history``; the rest, which is slower, may run on any thread.

    ``opened`` has the keys of the open rows. If it is ``None``, the reader has not chosen, and a lone source is open.
    """

    def __init__(
        self, snapshot: Snapshot, history: FleetHistory, opened: Collection[str] | None, commands: FindCommands
    ):
        self._snapshot, self._commands = snapshot, commands
        entries = trouble_first([source_entry(name, each) for name, each in history.sources.items()])
        if opened is None:
            opened = [entries[0].key] if len(entries) == 1 else []
        self._summary = summarise(history, entries)
        self._models: dict[str, int] = {}
        self._rows = [entry.row(self._models) for entry in entries]
        self._ranks: dict[str, list[TableRow]] = {}
        self._open: list[tuple[RowSubject, list[Trend]]] = []
        for entry in entries:
            self._open_row(entry, opened)

    def _open_row(self, entry: RowSubject, opened: Collection[str]) -> None:
        if entry.key not in opened:
            return
        if entry.parts:
            self._ranks[entry.key] = [part.row(self._models) for part in entry.parts]
            for part in entry.parts:
                self._open_row(part, opened)
        else:
            self._open.append((entry, trends_of(entry)))

    def refresh(self) -> Refresh:
        snapshot, summary = self._snapshot, self._summary
        trouble = [f"{count} {state}" for state in STATES[:2] if (count := summary.states[state])]
        top = _template("summary.html").render(
            summary=summary,
            warnings=snapshot.warnings,
            models=misses_by_model(snapshot),
            first_steps=[] if self._rows else self._commands(None, ""),
        )
        details = {}
        for entry, trends in self._open:
            card = make_card(diagnose(snapshot, entry.sources[0], self._commands), entry.sources[0].report)
            details[entry.key] = _template("detail.html").render(card=card, trends=trends)
        title = " · ".join([*trouble, "kvgauge"])
        return Refresh(title, top, list(self._models), self._rows, self._ranks, details)

    def html(self, version: str, telemetry_path: str) -> str:
        refresh = self.refresh()
        start = {"refresh": msgspec.to_builtins(refresh), "states": STATES, "points": POINTS, "most": MAX_OPEN_ROWS}
        template = _template("status.html")
        return template.render(page=refresh, start=start, script=_SCRIPT, version=version, metrics=telemetry_path)


def _template(name: str) -> "jinja2.Template":
    return _environment().get_template(name)


@cache
def _environment() -> "jinja2.Environment":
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
        signals=SIGNALS, layer_tiers=RESIDENCY_TIERS, format_size=format_size, format_blocks="{:,} blocks".format
    )
    return environment
