"""One scrape: running the collectors, each failing alone, and encoding the page as the scraper asked."""

import logging
import time
from collections.abc import Iterator, Mapping
from functools import cache
from importlib.metadata import version

from ...collectors.metrics.samples import Collector
from ...collectors.metrics.table import BUILD_INFO, COLLECTOR_DURATION, COLLECTOR_SUCCESS
from ...collectors.snapshot import NO_LABELS, Labels, LayerSamples, Metric, Sample, Snapshot
from ...common.log_throttle import LogThrottle

OPENMETRICS = "application/openmetrics-text; version=1.0.0; charset=utf-8"
TEXT_1 = "text/plain; version=1.0.0; charset=utf-8; escaping=underscores"
TEXT = "text/plain; version=0.0.4; charset=utf-8"

_OFFERS = {
    ("application/openmetrics-text", "1.0.0"): OPENMETRICS,
    ("application/openmetrics-text", None): OPENMETRICS,
    ("text/plain", "1.0.0"): TEXT_1,
    ("text/plain", "0.0.4"): TEXT,
    ("text/plain", None): TEXT,
    ("text/*", None): TEXT,
    ("*/*", None): TEXT,
}

_throttle = LogThrottle(logging.getLogger("kvgauge.scrape"))


def _preferences(header: str) -> list[tuple[str, dict[str, str]]]:
    """The items of an Accept or Accept-Encoding header, the most wanted first, less those refused with q=0."""
    weighted = []
    for item in header.lower().split(","):
        name, *rest = (part.strip() for part in item.split(";"))
        parameters = {key.strip(): value.strip(' "') for key, _, value in (part.partition("=") for part in rest)}
        try:
            weight = float(parameters.get("q", 1))
        except ValueError:
            continue
        if weight > 0:
            weighted.append((weight, name, parameters))
    return [(name, parameters) for _, name, parameters in sorted(weighted, key=lambda item: -item[0])]


def choose_content_type(accept: str) -> str:
    offers = (_OFFERS.get((name, parameters.get("version"))) for name, parameters in _preferences(accept))
    return next(filter(None, offers), TEXT)


def accepts_gzip(accept_encoding: str) -> bool:
    return any(name == "gzip" for name, _ in _preferences(accept_encoding))


def run_collectors(collectors: Mapping[str, Collector], snapshot: Snapshot) -> list[Sample | LayerSamples]:
    samples: list[Sample | LayerSamples] = []
    for name, collect in collectors.items():
        started = time.perf_counter()
        try:
            samples += list(collect(snapshot))  # All of its samples or none: half a family would mislead.
            success = 1
        except Exception as error:
            _throttle.warning(name, "the %s collector failed: %r", name, error)
            success = 0
        labels = Labels(collector=name)
        samples.append(Sample(COLLECTOR_SUCCESS, NO_LABELS, labels, success))
        samples.append(Sample(COLLECTOR_DURATION, NO_LABELS, labels, time.perf_counter() - started))
    return samples


@cache
def own_version() -> str:
    return version("kvgauge")


def collect_process(_: Snapshot) -> Iterator[Sample]:
    from prometheus_client import PROCESS_COLLECTOR  # Not before the sidecar is ready.

    yield Sample(BUILD_INFO, NO_LABELS, Labels(version=own_version()), 1)
    for family in PROCESS_COLLECTOR.collect():
        for sample in family.samples:
            metric = Metric(sample.name, "counter" if family.type == "counter" else "gauge", family.documentation)
            yield Sample(metric, NO_LABELS, NO_LABELS, sample.value)
