"""The diagnosis of a source: each signal's finding, or why the signal is absent and what to do about that."""

from msgspec import Struct
from msgspec.structs import replace

from ..reports import Report
from .signal import Finding
from .signals import SIGNALS
from .signals.miss_causes import added_up
from .snapshot import MisleadingFigure, Snapshot, Source
from .wording import REASONS

_LEFT_OUT = "What a replica without KV events holds is not seen, so the others may count it as new or evicted."


class Diagnosis(Struct):
    """All that doctor and the status page say about one source. It is also the JSON that they give."""

    source: str | None
    model: str | None
    dp_rank: str | None
    backend: str | None
    version: str | None
    prefix_cache_backend: str | None
    up: bool
    signals: dict[str, Finding]
    misleading: tuple[MisleadingFigure, ...]
    warnings: tuple[str, ...]
    unread: bool = False  # The sidecar has fallen behind, so it does not know whether the source is up.


class ModelMisses(Struct):
    """The miss causes of a model, summed over the ``replicas`` that have them, out of ``all_replicas``."""

    model: str | None
    replicas: int
    all_replicas: int
    finding: Finding


class Status(Struct, omit_defaults=True):
    """The diagnosis of every source, the sums for each model, and the warnings that belong to no source."""

    sources: list[Diagnosis]
    models: tuple[ModelMisses, ...] = ()
    warnings: tuple[str, ...] = ()


def diagnose_all(snapshot: Snapshot) -> Status:
    sources = [diagnose(snapshot, source) for source in snapshot.sources]
    return Status(sources, tuple(misses_by_model(snapshot)), tuple(snapshot.warnings))


def misses_by_model(snapshot: Snapshot) -> list[ModelMisses]:
    """The sums for each model that has several replicas, and miss causes from any of them."""
    signal = SIGNALS["miss_causes"]
    by_model: dict[str | None, list[Report]] = {}
    for source in snapshot.sources:
        if signal.name in source.signals:
            by_model.setdefault(source.report.model, []).append(source.report)
    found = []
    for model, reports in by_model.items():
        parts = [report.misses for report in reports if report.misses and signal.is_present(report)]
        if parts and len(reports) > 1:
            finding = signal.describe(Report(misses=added_up(parts)))
            if left_out := sorted({str(report.source) for report in reports if not signal.is_present(report)}):
                names = ", ".join(left_out[:3]) + " and others" * (len(left_out) > 3)
                finding = replace(finding, fix=f"This leaves out {names}. {_LEFT_OUT}")
            found.append(ModelMisses(model, len(parts), len(reports), finding))
    return found


def diagnose(snapshot: Snapshot, source: Source) -> Diagnosis:
    report, advice, absent = source.report, source.advice, snapshot.absent(source)
    machine = report if isinstance(snapshot.own_gpus, str) else Report(gpus=dict(snapshot.own_gpus))
    findings = {}
    for name in source.signals:
        signal = SIGNALS[name]
        if reason := absent.get(name):
            # A signal's general advice is of no use while the whole source is down.
            fix = advice.fixes.get(name) or (None if source.down else signal.fixes.get(reason))
            findings[name] = Finding(None, REASONS[reason], reason, fix)
        else:
            findings[name] = signal.describe(report if signal.per_source else machine)
    contradictions = [warning for signal in SIGNALS.values() for warning in signal.contradictions(report)]
    return Diagnosis(
        source=report.source,
        model=report.model,
        dp_rank=report.dp_rank,
        backend=report.backend,
        version=report.version,
        prefix_cache_backend=report.prefix_cache.backend if report.prefix_cache else None,
        up=not source.down,
        signals=findings,
        misleading=advice.misleading,
        warnings=(*advice.warnings, *contradictions),
        unread=source.unread,
    )
