"""Fuzzing targets for reports, upstreams' pages and their JSON, and a sidecar's own answers.

Whatever arrives, it is refused with the reader's own error, or the scrape and the status page still come out whole.
"""

import asyncio
import contextlib
import gzip
import io
import json
import sys
from functools import partial
from types import SimpleNamespace
from unittest import mock

import msgspec
from click import ClickException
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from kvgauge.cli.doctor import doctor
from kvgauge.collectors.adapters import ADAPTERS
from kvgauge.collectors.metrics.render import render
from kvgauge.collectors.metrics.samples import COLLECTORS
from kvgauge.collectors.page import PageError
from kvgauge.collectors.publishers import NoPublisherError
from kvgauge.collectors.snapshot import Snapshot, Source
from kvgauge.collectors.upstream import PageHistory, detect, parse
from kvgauge.exporter.sources.clock import UpstreamClock
from kvgauge.exporter.sources.extras import Extras
from kvgauge.exporter.status.history import FleetHistory
from kvgauge.exporter.status.page import StatusView
from kvgauge.reports import ReportError, decode
from kvgauge.reports.transport import RefusedError, Transport
from tests.support.fleet import event_sources
from tests.support.reports import full_report
from tests.support.upstream import CAPTURES, PAGES, capture

_NEXT_PAGE = b"\f"


def scrape_of(sources):
    samples = [sample for collect in COLLECTORS.values() for sample in collect(Snapshot(sources))]
    return b"".join(render(samples, openmetrics=True))


def show(sources):
    families = text_string_to_metric_families(scrape_of(sources).decode())
    parsed = [sample for family in families for sample in family.samples]
    assert len({(sample.name, *sample.labels.items()) for sample in parsed}) == len(parsed)
    assert all(0 <= sample.value <= (1 if sample.name.endswith("_ratio") else sys.float_info.max) for sample in parsed)
    history = FleetHistory(0)
    history.record(sources, 0)
    StatusView(Snapshot(sources), history, None, lambda *_: []).html("1", "/metrics")
    return True


def run_command(command, *arguments):
    """What it prints, or the ``ClickException`` with which it refuses."""
    with contextlib.redirect_stdout(io.TextIOWrapper(output := io.BytesIO(), "utf-8")) as text:
        try:
            command.main(list(map(str, arguments)), standalone_mode=False)
        except ClickException as error:
            return error
        text.flush()
        return output.getvalue().decode()


def small_report():
    fields = full_report(layers=1)
    return fields | {"tiers": {"device": fields["tiers"]["device"]}, "absent": {"gpu": "disabled"}}


@contextlib.contextmanager
def _reports(format, _folder):
    def read(data):
        """The second time, the decoder has learned the unknown keys and goes another way. The result is the same."""
        try:
            first = decode(data, format)
        except ReportError:
            return False
        assert decode(data, format).report == first.report
        return show([Source(first.report, 1.0)])

    residency = {"transfer_wait": {"secs": 2, "nanos": 5}, "imported_mapped_shards": 1, "unknown": [1]}
    rows = [{"global_layer": 0, "stats": {"transfer_wait": {"secs": 1, "nanos": 0}, "new": 1}}]
    from_rust = {"source": "rust", "residency": residency | {"per_layer": rows}}
    yield read, [getattr(msgspec, format).encode(each) for each in (small_report(), from_rust)]


@contextlib.contextmanager
def _pages(_folder):
    def read(data):
        history = PageHistory("main")
        try:
            pages = [detect(parse(each.decode(errors="replace"))) for each in data.split(_NEXT_PAGE)[:3]]
            return all(show(history.sources(page, {}, float(at))) for at, page in enumerate(pages))
        except PageError:
            return False

    captured = (sorted(folder.glob("metrics-[12]*.txt"))[:2] for folder in sorted(CAPTURES.glob("*/")))
    seeds = [_NEXT_PAGE.join(path.read_bytes() for path in pair) for pair in captured if pair]
    yield read, seeds + [path.read_bytes() for path in sorted(PAGES.glob("*.txt"))]


@contextlib.contextmanager
def _side_document(backend, name, documents, _folder):
    adapter = next(each for each in ADAPTERS if each.backend == backend)
    extra = adapter.extras[name] if name else adapter.publishers.extra
    # It holds tokens while no request runs, so the adapter has a use for both of its documents.
    idle = "sglang:max_total_num_tokens 100\nsglang:kv_used_tokens 9\nsglang:num_running_reqs 0\n"
    pages = [detect(parse(text)) for text in (idle, capture("sglang-1.0.1", "2-mid-load-a"))] if name else []

    async def fetch(data):
        body = SimpleNamespace(text=data.decode(errors="replace"))
        extras = Extras("main", mock.Mock(get=mock.AsyncMock(return_value=body)), 10, UpstreamClock())
        await extras.refresh(None, [extra], 10)
        await extras.answers[extra].asking
        return extras.answers[extra].value

    def read(data):
        if (value := runner.run(fetch(data))) is None:
            return False
        if extra is adapter.publishers.extra:
            with contextlib.suppress(NoPublisherError):
                for live, replay, _ in adapter.publishers.read(value).values():
                    assert all(0 < port < 65536 for port in (live, replay) if port is not None)
        return all(show(PageHistory("main").sources(page, {name: value}, 1.0)) for page in pages)

    with asyncio.Runner() as runner:
        yield read, [json.dumps(each).encode() for each in documents]


@contextlib.contextmanager
def _saved_pages(folder):
    def read(data):
        (folder / "page").write_bytes(data)
        printed = run_command(doctor, folder / "page")
        assert isinstance(printed, str) or str(folder) in printed.message
        return isinstance(printed, str)

    own = scrape_of([Source(decode(msgspec.json.encode(small_report())).report, 1.0)])
    yield read, [own, gzip.compress(capture("llamacpp-b9222", "1-after-sequential").encode(), mtime=0)]


@contextlib.contextmanager
def _push_answers(_folder):
    def read(data):
        with mock.patch.object(transport, "_exchange", return_value=(200, data)):
            try:
                warnings = transport.post(b"")
            except RefusedError:
                return False
        assert all(isinstance(each, str) for each in warnings)
        return True

    with contextlib.closing(Transport("http://127.0.0.1:1", None)) as transport:
        yield read, [b'{"warnings": ["schedule.cache_usage: out of range"], "error": "none"}']


_SERVER_INFO = json.loads((CAPTURES / "sglang-1.0.1/server_info.json").read_text()) | {
    "radix_eviction_policy": "lru",
    "kv_events": {"endpoint_host": "*", "endpoint_port_base": 5557, "replay_endpoint_port_base": 5657, "dp_size": 2},
}
_LOADS = json.loads((CAPTURES / "sglang-1.0.1/loads-2-mid-load-a.json").read_text())
_EVENT_SOURCES = json.loads(event_sources("tcp://*:5557", "ipc:///kv", replays=["tcp://*:5657", None]))

TARGETS = {
    "report-json": partial(_reports, "json"),
    "report-msgpack": partial(_reports, "msgpack"),
    "page": _pages,
    "server-info": partial(_side_document, "sglang", "info", [_SERVER_INFO]),
    "loads": partial(_side_document, "sglang", "loads", [_LOADS]),
    "event-sources": partial(_side_document, "vllm", None, [_EVENT_SOURCES]),
    "saved-page": _saved_pages,
    "push-answer": _push_answers,
}
