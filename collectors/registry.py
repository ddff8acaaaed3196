"""Exporting reports through a user's own prometheus-client registry, with no sidecar."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from msgspec import to_builtins
from msgspec.structs import replace
from prometheus_client import Metric as Family
from prometheus_client.registry import Collector

from ..common.log_throttle import RecurringWarnings
from ..reports import Report, encode
from ..reports.reporter import default_source
from .metrics.render import by_metric
from .metrics.samples import COLLECTORS, LayerSamples, Sample
from .metrics.table import REPORT_METRICS
from .rows import Metric
from .signals import decode_report
from .snapshot import Snapshot, Source

log = logging.getLogger("kvgauge.collector")


class ReportCollector(Collector):
    """A prometheus-client collector that calls ``function`` at each scrape and exports the ``Report`` it returns.

    If the function raises, the source reads down and the rest of the scrape goes on.
    """

    def __init__(self, function: Callable[[], Report], source: str | None = None) -> None:
        self._readers: list[_ReportFunction] = []
        self._clashes = RecurringWarnings(log)
        self.add(function, source)

    def add(self, function: Callable[[], Report], source: str | None = None) -> None:
        """Export a further source. A registry takes one ``ReportCollector``, as a metric may have only one owner."""
        if not callable(function):
            raise TypeError("ReportCollector takes a function: pass engine.report, not engine.report()")
        self._readers.append(_ReportFunction(function, source))

    def describe(self) -> Iterator[Family]:
        return map(_family, REPORT_METRICS)

    def collect(self) -> Iterator[Family]:
        sources: dict[tuple[str | None, str | None], Source] = {}
        for source in (reader.read() for reader in self._readers):
            name = source.report.source
            if sources.setdefault((name, source.report.dp_rank), source) is not source:
                self._clashes.warn(name, "two functions report as %r, and the second is left out: name it", name)
        snapshot = Snapshot(list(sources.values()))
        return as_families(chain.from_iterable(collect(snapshot) for collect in COLLECTORS.values()))


class _ReportFunction:
    """One function that returns reports, and the last source that it gave."""

    def __init__(self, function: Callable[[], Report], source: str | None) -> None:
        self._function = function
        self._source = source
        self._last = Source(Report(source=source or default_source()))
        self._failures, self._warnings = RecurringWarnings(log), RecurringWarnings(log)

    def read(self) -> Source:
        try:
            report = self._function()
            named = replace(report, source=self._source or report.source or default_source())
            # Through the wire format, so that ranges are checked and rows folded exactly as for a pushed report.
            report, warnings = decode_report(encode(named, "msgpack"), "msgpack")
        except Exception as error:
            self._failures.warn(type(error), "the report function failed, so its source reads down: %r", error)
            return self._last.gone_down("invalid")
        self._failures.end()
        self._warnings.left_out(warnings)
        self._last = Source(report, time.time())
        return self._last


def as_families(samples: Iterable[Sample | LayerSamples]) -> Iterator[Family]:
    for metric, members in by_metric(samples).items():
        family = _family(metric)
        for sample in members:
            labels = sample.identity.pairs | sample.labels.pairs
            if isinstance(sample, LayerSamples):
                for layer, value in to_builtins(sample.by_layer).items():
                    family.add_sample(metric.name, labels | {"layer": layer}, value)
            else:
                family.add_sample(metric.name + sample.suffix.decode(), labels, sample.value)
        yield family


def _family(metric: Metric) -> Family:
    return Family(metric.name.removesuffix("_total"), metric.help, metric.type)
