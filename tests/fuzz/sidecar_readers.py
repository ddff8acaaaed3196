"""Fuzzes all that the sidecar reads from others: reports, engines' pages and KV events.

    pip install --target /tmp/atheris atheris
    PYTHONPATH=/tmp/atheris python -m tests.fuzz.sidecar_readers json|msgpack|page|events -max_total_time=120

Whatever arrives, it is refused with the reader's own error, or the scrape and the status page still come out whole.
"""

import contextlib
import sys
import tempfile
from pathlib import Path

import msgspec

if __name__ == "__main__":
    import atheris

with atheris.instrument_imports(include=["kvgauge"]) if __name__ == "__main__" else contextlib.nullcontext():
    from kvgauge.collectors.events.fleet import Fleet
    from kvgauge.collectors.events.wire import MalformedError, decode_message
    from kvgauge.collectors.metrics.render import render
    from kvgauge.collectors.metrics.samples import COLLECTORS
    from kvgauge.collectors.page import PageError
    from kvgauge.collectors.snapshot import Snapshot, Source
    from kvgauge.collectors.upstream import PageHistory, detect, parse
    from kvgauge.exporter.routes.status import status_page
    from kvgauge.reports import ReportError, decode

from prometheus_client.openmetrics.parser import text_string_to_metric_families

from tests.support.events import CLEARED, batch, recorded, removed, stored, vllm_page
from tests.support.reports import full_report
from tests.support.upstream import CAPTURES

IDLE_VLLM = [detect(parse(vllm_page(blocks=8, queries=queries))) for queries in (0, 1000)]
PAGES = [max(folder.glob("metrics-[12]*.txt")) for folder in sorted(CAPTURES.glob("*/")) if "sizing" not in folder.name]


def show(sources):
    snapshot = Snapshot(sources)
    samples = [sample for collect in COLLECTORS.values() for sample in collect(snapshot)]
    scrape = b"".join(render(samples, openmetrics=True)).decode()
    parsed = [sample for family in text_string_to_metric_families(scrape) for sample in family.samples]
    assert len({(sample.name, *sample.labels.items()) for sample in parsed}) == len(parsed)
    assert all(0 <= sample.value <= (1 if sample.name.endswith("_ratio") else sys.float_info.max) for sample in parsed)
    status_page(snapshot, "/metrics")
    return True


def report(data, format):
    try:
        taken = decode(data, format).report
    except ReportError:
        return False
    return show([Source(taken, 1.0)])


def page(data):
    try:
        sources = PageHistory("main").sources(detect(parse(data.decode(errors="replace"))), {}, 1.0)
    except PageError:
        return False
    return show(sources)


def events(data):
    """The batch twice, so that it also meets what it stored and removed itself."""
    replica, history = Fleet(max_blocks=64, inspect_tokens=True).add("main"), PageHistory("main")
    replica.connected = True
    for sequence, idle in enumerate(IDLE_VLLM):
        history.sources(idle, {}, 1.0, replica.join)
        try:
            list(replica.run.apply(decode_message([b"", sequence.to_bytes(8), data])))
        except MalformedError:
            return False
    return show(history.sources(IDLE_VLLM[-1], {}, 1.0, replica.join))


def small_report():
    fields = full_report(layers=1)
    return fields | {"tiers": {"device": fields["tiers"]["device"]}, "absent": {"gpu": "disabled"}}


#: Each target says whether the input was taken, and comes with inputs that are.
TARGETS = {
    "json": (lambda data: report(data, "json"), [msgspec.json.encode(small_report())]),
    "msgpack": (lambda data: report(data, "msgpack"), [msgspec.msgpack.encode(small_report())]),
    "page": (page, [path.read_bytes() for path in PAGES]),
    "events": (
        events,
        [
            batch(0, stored(1, 2, 3), stored(2, medium="CPU"), removed(3, 2), stored(b"hash", parent=1), CLEARED)[2],
            batch(0, ["BlockStored", [-1, 2], None, [5, 6], 16, None, "GPU"], ["BlockRemoved", [2], "GPU"])[2],
            *(recorded(path.parent.name)[1][2] for path in sorted(CAPTURES.glob("*/kv-events.jsonl"))),
        ],
    ),
}

if __name__ == "__main__":
    target, seeds = TARGETS[sys.argv[1]]
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup([sys.argv[0], "-timeout=10", *sys.argv[2:], corpus], lambda data: target(data) and None)
        atheris.Fuzz()
