"""The diagnosis of a source: each signal's finding, or why the signal is absent and what to do about that."""

from collections.abc import Callable
from difflib import get_close_matches

from msgspec import Struct
from msgspec.structs import replace

from ..reports import Report
from ..reports.types import Reason
from .signal import Command, Finding, Signal
from .signals import SIGNALS
from .signals.miss_causes import added_up
from .snapshot import MisleadingFigure, Snapshot, Source
from .wording import REASONS

_LEFT_OUT = "What a replica without KV events holds is not seen, so the others may count it as new or evicted."
_CHECK_THE_UPSTREAM = "Check that the engine is running and read its log. Then try its URL from where kvgauge runs."
_NEXT_STEPS: dict[Reason, str] = {
    "stale": "Its sender has stopped, hangs, or cannot reach the push listener. Read the sender's log.",
    "not_reported": "Start its sender, and check that it uses exactly this name and kvgauge's push address.",
}

# Gives the commands that carry out a sentence about a source. Without a source, it gives those that bring a first one.
FindCommands = Callable[[Source | None, str], list[Command]]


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
    next_step: str | None = None  # What to do about a source that is down.
    commands: list[Command] = []  # They carry out the warnings and the next step.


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


def _no_commands(source: Source | None, sentence: str) -> list[Command]:
    return []


def diagnose_all(snapshot: Snapshot, commands: FindCommands = _no_commands) -> Status:
    sources = [diagnose(snapshot, source, commands) for source in snapshot.sources]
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
        measured = [(report, signal.is_present(report)) for report in reports]
        parts = [report.misses for report, is_present in measured if report.misses and is_present]
        if parts and len(reports) > 1:
            finding = signal.describe(Report(misses=added_up(parts)))
            if left_out := sorted({str(report.source) for report, is_present in measured if not is_present}):
                names = ", ".join(left_out[:3]) + " and others" * (len(left_out) > 3)
                finding = replace(finding, fix=f"This leaves out {names}. {_LEFT_OUT}")
            found.append(ModelMisses(model, len(parts), len(reports), finding))
    return found


def diagnose(snapshot: Snapshot, source: Source, commands: FindCommands = _no_commands) -> Diagnosis:
    report, advice, absent = source.report, source.advice, snapshot.absent(source)
    machine = report if isinstance(snapshot.own_gpus, str) else Report(gpus=dict(snapshot.own_gpus))
    findings = {}
    for name in source.signals:
        signal = SIGNALS[name]
        if reason := absent.get(name):
            # A signal's general advice is of no use while the whole source is down.
            fix = advice.fixes.get(name) or (None if source.down else signal.fixes.get(reason))
            finding = Finding(None, _why_absent(signal, reason, advice.left_out), reason, fix)
        else:
            finding = signal.describe(report if signal.per_source else machine)
        if not source.down:
            finding.commands = commands(source, " ".join([finding.fix or "", *finding.details]))
        findings[name] = finding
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
        warnings=(*advice.warnings, *advice.left_out, *contradictions),
        unread=source.unread,
        next_step=_NEXT_STEPS.get(source.down, _CHECK_THE_UPSTREAM) if source.down and not source.unread else None,
        commands=commands(source, " ".join(advice.warnings)),
    )


def _why_absent(signal: Signal, reason: Reason, left_out: tuple[str, ...]) -> str:
    """The reason in words. If the sender may have meant to send the signal, that is the warning that it got."""
    if reason in ("not_reported", "invalid"):
        for warning in left_out:
            if any(_may_have_meant(warning.partition(": ")[0], path) for group in signal.paths for path in group):
                return f"It was left out, with this warning: {warning}."
    return REASONS[reason]


def _may_have_meant(sent: str, path: str) -> bool:
    """Whether a key that was sent is on ``path``, or is one of its keys misspelt."""
    steps = zip(sent.split("."), path.split("."), strict=False)
    return all("*" in (key, step) or get_close_matches(key, [step], cutoff=0.8) for key, step in steps)
