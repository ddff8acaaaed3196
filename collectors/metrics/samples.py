"""Samples, and the collectors that make them from a snapshot. A value that is ``None`` gives no sample."""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import groupby
from typing import Any

from msgspec import Struct, defstruct
from msgspec.structs import astuple

from ...reports.layers import LAYER_FIELDS, NO_STATS
from ...reports.types import Report
from ..figures import buckets_of, find
from ..rows import NO_LABELS, Labels, Metric, Row
from ..snapshot import Snapshot, Source
from .table import GPU_ROWS, LAST_REPORT, LAYER_ROWS, SIGNAL_ABSENT, SOURCE_INFO, SOURCE_ROWS, SOURCE_UP


class Sample(Struct, gc=False):
    """One series' value. The labels come in two parts, so that each part is escaped once and then shared."""

    metric: Metric
    identity: Labels
    labels: Labels
    value: float
    suffix: bytes = b""


class LayerSamples(Struct, gc=False):
    """One field's values for all layers of a source. A ``Sample`` for each would take most of a scrape's time."""

    metric: Metric
    identity: Labels
    labels: Labels
    by_layer: Struct  # Encoded, it maps each layer that has a value to that value. There is at least one.


Collector = Callable[[Snapshot], Iterable[Sample | LayerSamples]]

_labels = lru_cache(maxsize=1024)(Labels)
_LAYER_COLUMNS = [(row, LAYER_FIELDS.index(row.path[0])) for row in LAYER_ROWS]


def _is_plain(row: Row) -> bool:
    """Whether the row is one number in a part at the top of a report, as most are."""
    return len(row.path) == 2 and not row.key and row.metric.type in ("gauge", "counter")


# Neighbouring plain rows mostly read the same part, which is then looked up once for all of them.
_ROW_GROUPS = [
    (part, [(row, row.path[-1]) for row in rows])
    for part, rows in groupby(SOURCE_ROWS, lambda row: row.path[0] if _is_plain(row) else None)
]


def collect_sources(snapshot: Snapshot) -> Iterator[Sample]:
    """Which sources are up, what each one is, and which signals it lacks."""
    ranks_of: dict[str | None, list[Source]] = {}
    for source in snapshot.sources:
        report = source.report
        ranks_of.setdefault(report.source, []).append(source)
        if not source.down:
            cache = report.prefix_cache.backend if report.prefix_cache else None
            info = _labels(backend=report.backend, version=report.version, prefix_cache_backend=cache)
            yield Sample(SOURCE_INFO, source.identity, info, 1)
        for signal, reason in snapshot.absent(source).items():
            yield Sample(SIGNAL_ABSENT, source.identity, _labels(signal=signal, reason=reason), 1)
    for name, ranks in ranks_of.items():
        identity = Labels(source=name)
        if not any(rank.unread for rank in ranks):
            yield Sample(SOURCE_UP, identity, NO_LABELS, int(not any(rank.down for rank in ranks)))
        if times := [rank.reported_at for rank in ranks if rank.reported_at is not None]:
            yield Sample(LAST_REPORT, identity, NO_LABELS, max(times))


def collect_cache(snapshot: Snapshot) -> list[Sample]:
    """Every field of every report, except those of layers and GPUs."""
    samples: list[Sample] = []
    for source in snapshot.sources:
        report, identity = source.report, source.identity
        for name, rows in _ROW_GROUPS:
            if name is None:
                for row, _ in rows:
                    for key, value in find(report, row.path):
                        labels = _keyed(row.labels, row.key, key) if row.key else row.labels
                        if isinstance(value, Struct):
                            samples += _distribution(row.metric, identity, labels, value)
                        else:
                            samples.append(Sample(row.metric, identity, labels, value))
            elif (part := getattr(report, name)) is not None:
                samples += [
                    Sample(row.metric, identity, row.labels, value)
                    for row, field in rows
                    if (value := getattr(part, field)) is not None
                ]
    return samples


def collect_layers(snapshot: Snapshot) -> Iterator[LayerSamples]:
    for source in snapshot.sources:
        residency = source.report.residency
        if residency is None:
            continue
        rows = {str(row.global_layer): row.stats or NO_STATS for row in residency.per_layer or ()}
        if residency.per_layer_overflow is not None:
            rows["overflow"] = residency.per_layer_overflow
        if not rows:
            continue
        by_layer = _by_layer_type(tuple(rows))
        columns = list(zip(*map(astuple, rows.values()), strict=True))
        for row, column in _LAYER_COLUMNS:
            values = columns[column]
            if values[0] is not None or values.count(None) < len(values):
                yield LayerSamples(row.metric, source.identity, row.labels, by_layer(*values))


@lru_cache(maxsize=256)
def _by_layer_type(layers: tuple[str, ...]) -> type[Struct]:
    """A struct with a field for each layer. Filling and encoding one takes a third of the time that a dict does."""
    names = {f"layer_{layer}": layer for layer in layers}
    return defstruct("ByLayer", [(name, object, None) for name in names], rename=names, omit_defaults=True, gc=False)


def collect_gpus(snapshot: Snapshot) -> Iterator[Sample]:
    """One series for each card: the sidecar's own reading if it has one, and otherwise the newest that was pushed."""
    if snapshot.own_gpus == "disabled":
        return
    reports = [source.report for source in sorted(snapshot.sources, key=lambda source: source.reported_at or 0)]
    if not isinstance(snapshot.own_gpus, str):
        reports.append(Report(gpus=dict(snapshot.own_gpus)))
    for row in GPU_ROWS:
        for uuid, value in {uuid: value for report in reports for uuid, value in find(report, row.path)}.items():
            yield Sample(row.metric, NO_LABELS, _labels(uuid=uuid), value)


@lru_cache(maxsize=256)
def _keyed(labels: Labels, name: str, value: str) -> Labels:
    return Labels(**labels.pairs, **{name: value})


@lru_cache(maxsize=256)
def _bucket(labels: Labels, bound: float) -> Labels:
    return Labels(**labels.pairs, le=str(bound).replace("inf", "+Inf"))


def _distribution(metric: Metric, identity: Labels, labels: Labels, value: Any) -> Iterator[Sample]:
    """The series of a summary or a histogram. One that is partial has none."""
    if value.count is None or value.sum is None:
        return
    if metric.type == "histogram":
        if not (buckets := buckets_of(value)):
            return
        for bound, count in buckets:
            yield Sample(metric, identity, _bucket(labels, bound), count, b"_bucket")
    yield Sample(metric, identity, labels, value.count, b"_count")
    yield Sample(metric, identity, labels, value.sum, b"_sum")


COLLECTORS: dict[str, Collector] = {
    "sources": collect_sources,
    "cache": collect_cache,
    "layers": collect_layers,
    "nvml": collect_gpus,
}
