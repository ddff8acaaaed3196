"""The metrics page. If one collector fails, the others still give their samples."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Container, Iterator, Mapping
from functools import cache
from importlib.metadata import version

from aiohttp import web

from ...collectors.metrics.render import render
from ...collectors.metrics.samples import Collector, LayerSamples, Sample
from ...collectors.metrics.table import BUILD_INFO, COLLECTOR_DURATION, COLLECTOR_SUCCESS
from ...collectors.rows import NO_LABELS, Labels, Metric
from ...collectors.snapshot import Snapshot
from ...common.log_throttle import LogThrottle
from ..http.negotiation import OPENMETRICS, accepts_gzip, choose_content_type
from ..http.streaming import ResponseStreamer

# Reads every source. Its argument is how many seconds the scraper will wait, if the scraper said so.
TakeSnapshot = Callable[[float | None], Awaitable[Snapshot]]

_throttle = LogThrottle(logging.getLogger("kvgauge.scrape"))


class MetricsRoute:
    """The handler of the metrics page."""

    def __init__(self, snapshot: TakeSnapshot, streamer: ResponseStreamer, collectors: Mapping[str, Collector]) -> None:
        self._snapshot, self._streamer, self._collectors = snapshot, streamer, collectors
        self._scrape_waiters: list[asyncio.Event] = []

    async def next_scrape(self) -> None:
        """Wait until a scrape that begins after now has been sent whole."""
        self._scrape_waiters.append(scraped := asyncio.Event())
        await scraped.wait()

    async def handle(self, request: web.Request) -> web.StreamResponse:
        content_type = choose_content_type(",".join(request.headers.getall("Accept", ())))
        response = web.StreamResponse(headers={"Content-Type": content_type, "Vary": "Accept, Accept-Encoding"})
        if accepts_gzip(request.headers.get("Accept-Encoding", "")):
            response.headers["Content-Encoding"] = "gzip"
        names = set(request.query.getall("name[]", ()))
        waiters = [] if names else list(self._scrape_waiters)  # A part of the page is not a job's last scrape.
        snapshot = await self._snapshot(_scrape_timeout(request))

        def body() -> Iterator[bytes]:
            samples = run_collectors(self._collectors, snapshot)
            if names:
                samples = [sample for sample in samples if _is_named(sample, names)]
            yield from render(samples, content_type == OPENMETRICS)

        if await self._streamer.send(request, response, body()):
            for waiter in waiters:
                waiter.set()
        return response


def _is_named(sample: Sample | LayerSamples, names: Container[str]) -> bool:
    """Whether ``names`` has the sample's own name, or that of its histogram or summary."""
    name = sample.metric.name
    return name in names or (isinstance(sample, Sample) and name + sample.suffix.decode() in names)


def _scrape_timeout(request: web.Request) -> float | None:
    try:
        seconds = float(request.headers["X-Prometheus-Scrape-Timeout-Seconds"])
    except (KeyError, ValueError):
        return None
    return seconds if seconds > 0 else None


def run_collectors(collectors: Mapping[str, Collector], snapshot: Snapshot) -> list[Sample | LayerSamples]:
    samples: list[Sample | LayerSamples] = []
    for name, collect in collectors.items():
        started = time.perf_counter()
        try:
            samples += list(collect(snapshot))  # Take all of its samples or none, since half would mislead.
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


@cache
def _process_metric(name: str, kind: str, help: str) -> Metric:
    return Metric(name, "counter" if kind == "counter" else "gauge", help)


def collect_process(_: Snapshot) -> Iterator[Sample]:
    from prometheus_client import PROCESS_COLLECTOR  # Imported at the first scrape, to keep start-up short.

    yield Sample(BUILD_INFO, NO_LABELS, Labels(version=own_version()), 1)
    for family in PROCESS_COLLECTOR.collect():
        for sample in family.samples:
            metric = _process_metric(sample.name, family.type, family.documentation)
            yield Sample(metric, NO_LABELS, NO_LABELS, sample.value)
