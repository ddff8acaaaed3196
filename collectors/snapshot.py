"""The snapshot: the state of every source at the moment of one scrape."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from msgspec import Struct

from ..reports import GpuReport, Report
from ..reports.types import Reason
from .rows import Labels
from .signals import SIGNALS


class MisleadingFigure(Struct, frozen=True):
    """A figure on an upstream's own page that does not mean what it seems to."""

    metric: str
    shown: float
    true: float | None
    why: str


class Advice(Struct, frozen=True):
    """Fixes and warnings about a source, for people to read. None of this becomes a metric."""

    fixes: dict[str, str] = {}  # By signal.
    misleading: tuple[MisleadingFigure, ...] = ()
    warnings: tuple[str, ...] = ()
    left_out: tuple[str, ...] = ()  # The decoder's warnings, each about a value that is not in the report.
    is_contested: bool = False  # Two senders take turns under the source's name.


@dataclass(frozen=True)
class Source:
    """One rank of one source, at the moment of a scrape. While it is ``down``, its report holds only its names.

    ``signals`` are those that apply to it. They can be fewer than all, because an upstream may count hits for all of
    its ranks together, and everything else for each rank. An ``unread`` source has no figures only because the
    sidecar has fallen behind, so whether it is up is not known.
    """

    report: Report
    reported_at: float | None = None
    down: Reason | None = None
    advice: Advice = field(default_factory=Advice)
    signals: tuple[str, ...] = tuple(SIGNALS)
    unread: bool = False

    @cached_property
    def identity(self) -> Labels:
        return Labels(source=self.report.source, model=self.report.model, dp_rank=self.report.dp_rank)

    def gone_down(self, reason: Reason, advice: Advice | None = None) -> "Source":
        names = Report(source=self.report.source, model=self.report.model, dp_rank=self.report.dp_rank)
        return Source(names, self.reported_at, reason, advice or Advice())


@dataclass(frozen=True)
class Snapshot:
    """All that one scrape shows. ``own_gpus`` is the exporter's own NVML reading, or the reason that it has none.

    ``warnings`` are those that belong to no source, such as a failure of discovery.
    """

    sources: Sequence[Source]
    own_gpus: Mapping[str, GpuReport] | Reason = "not_reported"
    warnings: Sequence[str] = ()

    def absent(self, source: Source) -> dict[str, Reason]:
        """The signals that a source has no value for, each with the reason."""
        if source.down:
            return dict.fromkeys(SIGNALS, source.down)
        given = dict[str, Reason]((source.report.absent or {}).items())
        missing = [name for name, signal in SIGNALS.items() if not signal.is_present(source.report)]
        absent = {name: given.get(name, "not_reported") for name in missing}
        if not isinstance(self.own_gpus, str):
            absent.pop("gpu", None)
        elif self.own_gpus == "disabled" or absent.get("gpu") == "not_reported":
            absent["gpu"] = self.own_gpus
        return {signal: reason for signal, reason in absent.items() if signal in source.signals}
