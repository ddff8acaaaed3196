"""What collectors take and give: sources in, samples out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from msgspec import Struct

from ..reports import GpuReport, Report
from ..reports.signals import SIGNALS, absent_signals
from ..reports.types import Reason, Signal


@dataclass(frozen=True, eq=False)
class Metric:
    """One metric family. ``name`` is as it appears in a scrape, so a counter's ends in ``_total``."""

    name: str
    type: Literal["gauge", "counter", "histogram"]
    help: str


class Labels:
    """Label pairs, and their text with a comma before each. Pairs without a value are left out."""

    __slots__ = ("pairs", "text")

    def __init__(self, **pairs: str | None) -> None:
        self.pairs = {name: value for name, value in pairs.items() if value}
        self.text = "".join(f',{name}="{_escape(value)}"' for name, value in self.pairs.items()).encode(
            errors="replace"
        )


def _escape(value: str) -> str:
    return value.replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"")


NO_LABELS = Labels()


class Sample(Struct, gc=False):
    """One series' value. The labels come in two parts, so that each part is escaped once and then shared."""

    metric: Metric
    identity: Labels
    labels: Labels
    value: float
    suffix: str = ""


class LayerSamples(Struct, gc=False):
    """One field of one source for all its layers: an object for each sample would take most of a scrape's time."""

    metric: Metric
    identity: Labels
    labels: Labels
    layers: tuple[str, ...]
    values: tuple[float, ...]


class MisleadingFigure(Struct, frozen=True):
    """A figure on an engine's own page that does not mean what it seems to."""

    metric: str
    shown: float
    true: float | None
    why: str


class Advice(Struct, frozen=True):
    """What is known of a source beyond its report, for people to read."""

    fixes: dict[Signal, str] = {}
    misleading: tuple[MisleadingFigure, ...] = ()
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Source:
    """One rank of one source, at the moment of a scrape. While it is ``down``, its report holds only its names.

    ``signals`` are those that it answers for: an engine may count hits for all ranks together, and the rest for each.
    """

    report: Report
    reported_at: float | None = None
    down: Reason | None = None
    advice: Advice = field(default_factory=Advice)
    signals: tuple[Signal, ...] = SIGNALS

    @cached_property
    def identity(self) -> Labels:
        return Labels(source=self.report.source, model=self.report.model, dp_rank=self.report.dp_rank)

    def gone_down(self, reason: Reason, advice: Advice | None = None) -> "Source":
        names = Report(source=self.report.source, model=self.report.model, dp_rank=self.report.dp_rank)
        return Source(names, self.reported_at, reason, advice or Advice())


@dataclass(frozen=True)
class Snapshot:
    """All that one scrape shows. ``own_gpus`` is the exporter's own NVML reading, or the reason that it has none."""

    sources: Sequence[Source]
    own_gpus: Mapping[str, GpuReport] | Reason = "not_reported"

    def absent(self, source: Source) -> dict[Signal, Reason]:
        if source.down:
            return dict.fromkeys(SIGNALS, source.down)
        absent = absent_signals(source.report)
        if not isinstance(self.own_gpus, str):
            absent.pop("gpu", None)
        elif self.own_gpus == "disabled" or absent.get("gpu") == "not_reported":
            absent["gpu"] = self.own_gpus
        return {signal: reason for signal, reason in absent.items() if signal in source.signals}
