"""Reports in a user's own prometheus-client registry, with no sidecar."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from msgspec.structs import replace
from prometheus_client import Metric as Family
from prometheus_client.registry import Collector

from ..reports import Report, decode, encode
from ..reports.reporter import default_source
from .exposition import by_metric
from .model import LayerSamples, Metric, Sample, Snapshot, Source
from .samples import COLLECTORS
from .table import REPORT_METRICS

log = logging.getLogger("kvgauge.collector")


class ReportCollector(Collector):
    """Calls ``function`` at each scrape, and exports its ``Report`` as the sidecar would.

    If the function raises, the source reads down and the rest of the scrape goes on.
    """

    def __init__(self, function: Callable[[], Report], source: str | None = None) -> None:
        self._readers: list[_Reader] = []
        self.add(function, source)

    def add(self, function: Callable[[], Report], source: str | None = None) -> None:
        """Export a further source. A registry takes one ``ReportCollector``, as a metric may have only one owner."""
        if not callable(function):
            raise TypeError("ReportCollector takes a function: pass engine.report, not engine.report()")
        self._readers.append(_Reader(function, source))

    def describe(self) -> Iterator[Family]:
        return map(_family, REPORT_METRICS)

    def collect(self) -> Iterator[Family]:
        sources = [reader.read() for reader in self._readers]
        snapshot = Snapshot(list({(each.report.source, each.report.dp_rank): each for each in sources}.values()))
        return as_families(chain.from_iterable(collect(snapshot) for collect in COLLECTORS.values()))


class _Reader:
    def __init__(self, function: Callable[[], Report], source: str | None) -> None:
        self._function = function
        self._source = source
        self._last = Source(Report(source=source or default_source()))
        self._logged: set[str] = set()

    def read(self) -> Source:
        try:
            report = self._function()
            named = replace(report, source=self._source or report.source or default_source())
            # Through the wire format, so that ranges are checked and rows folded exactly as for a pushed report.
            report, warnings = decode(encode(named, "msgpack"), "msgpack")
        except Exception as error:
            self._log_once("the report function failed, so its source reads down: %r", error)
            return self._last.gone_down("invalid")
        if warnings:
            self._log_once("part of a report is left out: %s", "; ".join(warnings[:5]))
        self._last = Source(report, time.time())
        return self._last

    def _log_once(self, message: str, detail: object) -> None:
        if message not in self._logged:
            self._logged.add(message)
            log.warning(message, detail)


def as_families(samples: Iterable[Sample | LayerSamples]) -> Iterator[Family]:
    for metric, members in by_metric(samples).items():
        family = _family(metric)
        for sample in members:
            labels = sample.identity.pairs | sample.labels.pairs
            if isinstance(sample, LayerSamples):
                for layer, value in zip(sample.layers, sample.values, strict=True):
                    family.add_sample(metric.name, labels | {"layer": layer}, value)
            else:
                family.add_sample(metric.name + sample.suffix, labels, sample.value)
        yield family


def _family(metric: Metric) -> Family:
    return Family(metric.name.removesuffix("_total"), metric.help, metric.type)
