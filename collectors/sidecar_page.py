"""Reading a sidecar's own metrics page back into sources, so that doctor can diagnose a saved one."""

from typing import Any

import msgspec

from ..reports import ReportError
from ..reports.types import Reason
from .metrics.table import BUILD_INFO, GPU_ROWS, SIGNAL_ABSENT, SOURCE_INFO, SOURCE_ROWS, SOURCE_UP
from .page import Page, PageError
from .pages.parser import parse_page
from .rows import Row
from .signals import decode_report
from .snapshot import Snapshot, Source

_ROWS = [row for row in SOURCE_ROWS if row.metric.type in ("gauge", "counter")]
# Those of a source as a whole. No finding reads the histograms of a tier.
_HISTOGRAMS = [row for row in SOURCE_ROWS if row.metric.type == "histogram" and row.key is None]
_FAMILIES = frozenset(
    {SOURCE_INFO.name, SIGNAL_ABSENT.name, *(row.metric.name for row in (*_ROWS, *GPU_ROWS))}
    | {f"{row.metric.name}_{part}" for row in _HISTOGRAMS for part in ("bucket", "count", "sum")}
)
_IDENTITY = ("source", "model", "dp_rank")


def is_sidecar(page: Page) -> bool:
    return BUILD_INFO.name in page.names or SOURCE_UP.name in page.names


def read_sidecar_page(text: str) -> Snapshot:
    page = parse_page(text, _FAMILIES)
    reports: dict[tuple[str | None, ...], dict[str, Any]] = {}

    def report_of(labels: dict[str, str]) -> dict[str, Any]:
        names = {name: labels.get(name) for name in _IDENTITY}
        return reports.setdefault(tuple(names.values()), names)

    up = set()
    for sample in page.samples(SOURCE_INFO.name):
        labels = sample.labels
        report_of(labels).update(backend=labels.get("backend"), version=labels.get("version"))
        report_of(labels)["prefix_cache"] = {"backend": labels.get("prefix_cache_backend")}
        up.add(tuple(labels.get(name) for name in _IDENTITY))
    for sample in page.samples(SIGNAL_ABSENT.name):
        report_of(sample.labels).setdefault("absent", {})[sample.labels.get("signal", "")] = sample.labels.get("reason")
    for row in _ROWS:
        for sample in page.samples(row.metric.name):
            if row.labels.pairs.items() <= sample.labels.items():
                _put(report_of(sample.labels), _path(row, sample.labels), sample.value)
    for row in _HISTOGRAMS:
        for part in ("bucket", "count", "sum"):
            for sample in page.samples(f"{row.metric.name}_{part}"):
                if (bound := sample.labels.get("le", "")) != "+Inf":
                    path = ("buckets", bound.removesuffix(".0")) if part == "bucket" else (part,)
                    _put(report_of(sample.labels), (*row.path, *path), sample.value)
    cards: dict[str, Any] = {"source": "cards"}
    for row in GPU_ROWS:
        for sample in page.samples(row.metric.name):
            _put(cards, _path(row, sample.labels), sample.value)

    try:
        sources = []
        for identity, fields in reports.items():
            report = decode_report(msgspec.json.encode(fields)).report
            reasons: list[Reason] = [*(report.absent or {}).values(), "not_reported"]
            down = None if identity in up else reasons[0]
            sources.append(Source(report, down=down))
        return Snapshot(sources, decode_report(msgspec.json.encode(cards)).report.gpus or "not_reported")
    except ReportError as error:
        raise PageError(f"it is not as a sidecar writes it ({error})") from None


def _path(row: Row, labels: dict[str, str]) -> tuple[str, ...]:
    return tuple(labels.get(row.key or "", "") if step == "*" else step for step in row.path)


def _put(report: dict[str, Any], path: tuple[str, ...], value: float) -> None:
    *parents, name = path
    for parent in parents:
        report = report.setdefault(parent, {})
    report[name] = value
