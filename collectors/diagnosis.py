"""The diagnosis of a source: each signal's finding, or why the signal is absent and what to do about that."""

from msgspec import Struct

from ..reports import Report
from .signal import Finding
from .signals import SIGNALS
from .snapshot import MisleadingFigure, Snapshot, Source
from .wording import REASONS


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
    )
