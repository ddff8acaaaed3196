"""kvgauge serve beside Pushgateway and a plain prometheus-client exporter, on the same series, taking turns.

python -m benchmarks.sidecar [scrape] [status] [largest] [decoding] [start] [idle] [soak]
"""

import compileall
import contextlib
import functools
import gzip
import http.client
import itertools
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import get_args

import msgspec
from msgspec.structs import replace

from benchmarks.support import Prober, main, table
from kvgauge.collectors.metrics.render import render
from kvgauge.collectors.metrics.samples import COLLECTORS
from kvgauge.collectors.snapshot import Snapshot, Source
from kvgauge.exporter.status.track import POINTS
from kvgauge.reports import CacheLayerResidencyStats, Report, Reporter, decode, encode
from kvgauge.reports.types import MissCause
from tests.support.processes import Process, free_port, wait_for
from tests.support.prometheus import Prometheus, job
from tests.support.reports import full_report
from tests.support.sidecar import SidecarProcess
from tests.support.tools import KVGAUGE, ROOT, tool
from tests.support.upstream import FakeUpstream
from tests.system.soak import Soak

LAYERS = 80
ROUNDS = {8: 21, 80: 5}
chance = random.Random(0)


def fresh_report(source, layers=LAYERS):
    """Every field, with new values of the sizes that real ones have."""
    fields = full_report(source, layers)
    del fields["gpus"]
    for stats in (fields["residency"], *(row["stats"] for row in fields["residency"]["per_layer"])):
        for name in CacheLayerResidencyStats.__struct_fields__:
            stats[name] = chance.randrange(10**10 if "bytes" in name else 10**4)
        stats["transfer_wait"] = chance.random()
    return msgspec.convert(fields, Report)


def as_text(report):
    snapshot = Snapshot([Source(decode(encode(report)).report, time.time())])
    return b"".join(render([sample for collect in COLLECTORS.values() for sample in collect(snapshot)], False))


def timed(port, method, path, body=None, headers=None):
    """Milliseconds from connecting until the answer's last byte, and the answer."""
    began = time.perf_counter()
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request(method, path, body, headers or {})
        response = connection.getresponse()
        answer = response.read()
    assert response.status < 300, answer
    return 1000 * (time.perf_counter() - began), answer


def prometheus_headers():
    """What a real Prometheus asks for."""
    with tempfile.TemporaryDirectory() as folder, FakeUpstream("") as target:
        with Prometheus(Path(folder), job(target.base.removeprefix("http://"))):
            asked = wait_for(lambda: target.asked("/metrics"))[0]
    return {name: asked[name] for name in ("Accept", "Accept-Encoding")}


class Ours(SidecarProcess):
    """``kvgauge serve``, as one of the compared servers."""

    def __init__(self, *flags, **options):
        super().__init__("--push.ttl=10m", *flags, **options)
        self.port, self.push_port = (int(url.rpartition(":")[2]) for url in (self.web, self.push_url))

    def take(self, report, _):
        headers = {"Content-Type": "application/msgpack"}
        return timed(self.push_port, "POST", "/api/v1/reports", encode(report, "msgpack"), headers)[0]


class Pushgateway(Process):
    """Prometheus's Pushgateway, as one of the compared servers."""

    def __init__(self):
        self.port = free_port()
        flags = [
            f"--web.listen-address=127.0.0.1:{self.port}",
            "--persistence.file=",
            "--push.disable-consistency-check",
        ]
        super().__init__([tool("prometheus-pushgateway"), *flags])
        self.wait_until(lambda: "Listening on" in self.log())

    def take(self, report, text):
        return timed(self.port, "PUT", f"/metrics/job/bench/source/{report.source}", text)[0]


class Plain(Process):
    """A plain prometheus-client exporter, as one of the compared servers."""

    def __init__(self):
        self.port = free_port()
        super().__init__([sys.executable, "-m", "benchmarks.plain_exporter", self.port], stdin=subprocess.PIPE)
        self._taken = 0

    def take(self, _, text):
        self.process.stdin.write(text + b"\n")
        self.process.stdin.flush()
        self._taken += 1
        self.wait_until(lambda: self.log().count("\n") == self._taken, 300)


def scrape():
    headers, rows = prometheus_headers(), []
    print(f"Prometheus asks for {headers}\n")
    for sources, rounds in ROUNDS.items():
        with Ours() as ours, Pushgateway() as pushgateway, Plain() as plain:
            peers = {"kvgauge": ours, "Pushgateway": pushgateway, "prometheus-client": plain}
            pushes, scrapes, series = {name: [] for name in peers}, {name: [] for name in peers}, set()
            for _ in range(rounds):
                reports = [(report := fresh_report(f"worker-{n}"), as_text(report)) for n in range(sources)]
                for name, peer in peers.items():
                    for report, text in reports:
                        pushes[name].append(peer.take(report, text))
                        time.sleep(0.005)
                    time.sleep(0.2)  # Pushgateway stores a push after it has answered.
                    took, page = timed(peer.port, "GET", "/metrics", headers=headers)
                    scrapes[name].append(took)
                    series.add(gzip.decompress(page).count(b"\nkvcache_layer_"))
            assert len(series) == 1, "the three do not serve the same series"
            total = gzip.decompress(page).count(b"\nkvcache_")
            rows.append(compared(f"Gzip scrape, {sources} sources ({total:,} series)", scrapes))
            rows.append(compared(f"One push, {sources} sources", pushes))
            memory = [f"{peer.memory('VmHWM') / 2**20:.0f} MiB" for peer in peers.values()]
            rows.append([f"Peak memory, {sources} sources", *memory, ""])
            rows.append([f"Slowest probe while scraped, {sources} sources", slowest_probe(ours, headers), "", "", ""])
    table(["", *peers, "Against Pushgateway"], rows)


def compared(name, timings):
    ours, theirs, plain = (None if None in each else statistics.median(each) for each in timings.values())
    return [name, f"{ours:.1f} ms", f"{theirs:,.1f} ms", f"{plain:,.0f} ms" if plain else "", f"{theirs / ours:.1f}x"]


def slowest_probe(ours, headers):
    with Prober(ours, pause=0.005) as prober:
        for _ in range(20):
            timed(ours.port, "GET", "/metrics", headers=headers)
    return prober.slowest


def status(sources=400, refreshes=30):
    """Refreshes of the status page, each after a new report from every source, once the history is full."""
    # Only the width of a graph's points is changed, so that the graphs fill in a minute and a half.
    start = "import kvgauge.exporter.status.track as t; t.POINT_SECONDS = 2; from kvgauge.cli import main; main()"
    with Ours(f"--push.max-sources={sources}", program=[sys.executable, "-c", start]) as ours:
        full_at, steps, costs, key = time.monotonic() + 2 * POINTS, itertools.count(), [], ""
        while len(costs) < refreshes:
            step = next(steps)
            for number in range(sources):
                ours.take(replica_report(number, step), None)
            used = ours.cpu_seconds()
            _, packed = timed(ours.port, "GET", f"/?refresh&open={key}", headers={"Accept-Encoding": "gzip"})
            if time.monotonic() > full_at:
                costs.append(ours.cpu_seconds() - used)
            key, *_, graph = json.loads(body := gzip.decompress(packed))["rows"][0]
    assert len(graph) == POINTS, "the graphs are not full"
    took = 1000 * statistics.mean(costs)
    print(
        f"A refresh of {sources} sources, with one row open: {took:.0f} ms of CPU, {len(body) / 1024:.0f} KiB, "
        f"and {len(packed) / 1024:.0f} KiB with gzip"
    )


def replica_report(number, step):
    """What a busy vLLM with KV events gives, in the parts that a row shows."""
    queries = 10**6 * step
    hits = queries * 7 // 10 + chance.randrange(10**5) * bool(step)
    fields = {
        "source": f"inference/llama-70b-decode-5d8f7c9b6-{number:05}",
        "model": "meta-llama/Llama-3.3-70B-Instruct",
        "schedule": {"cache_usage": chance.random(), "waiting_seqs": chance.randrange(9), "preemptions": 0},
        "prefix_cache": {"query_tokens": queries, "hit_tokens": {"device": hits}},
        "misses": {"query_tokens": queries, "tokens": dict.fromkeys(get_args(MissCause)[1:], queries // 25)},
    }
    return msgspec.convert(fields, Report)


def largest(sources=256, layers=128, seconds=30):
    """The most that the default limits admit, with the longest model name, under two scrapers and the status page."""
    with Ours() as ours, ThreadPoolExecutor() as pool:
        reports = [replace(fresh_report(f"worker-{n}", layers), model="m" * 256) for n in range(sources)]
        for report in reports:
            ours.take(report, None)
        deadline = time.monotonic() + seconds

        def repeat(path, headers):
            while time.monotonic() < deadline:
                timed(ours.port, "GET", path, headers=headers)

        clients = [("/metrics", {"Accept-Encoding": "gzip"}), ("/metrics", {}), ("/", {})]
        running = [pool.submit(repeat, *each) for each in clients]
        while time.monotonic() < deadline:
            ours.take(chance.choice(reports), None)
        for each in running:
            each.result()
        print(f"{sources} sources of {layers} layers: a peak of {ours.memory('VmHWM') / 2**20:.0f} MiB")


def decoding():
    """Reports with each harmless difference, beside a clean one. They take turns, and the best time of each counts."""
    duration = {"secs": 1, "nanos": 500_000_000}
    # What changes in the report's totals, in every layer, and in the last layer.
    changes = {
        "Clean": ({}, {}, {}),
        "An unknown field in every layer": ({}, {"new_figure": 7}, {}),
        "An unknown field in the last layer only": ({}, {}, {"new_figure": 7}),
        "Rust's `Duration` in every layer": ({"transfer_wait": duration}, {"transfer_wait": duration}, {}),
        "Both, in every layer": ({"transfer_wait": duration}, {"transfer_wait": duration, "new_figure": 7}, {}),
        "A value out of range in every layer": ({}, {"failures": -1}, {}),
    }
    decoders = {}
    for name, (totals, every, last) in changes.items():
        fields = msgspec.to_builtins(fresh_report("worker"))
        fields["residency"] |= totals
        for row in fields["residency"]["per_layer"]:
            row["stats"] |= every
        fields["residency"]["per_layer"][-1]["stats"] |= last
        for format in ("json", "msgpack"):
            decoders[name, format] = functools.partial(decode, getattr(msgspec, format).encode(fields), format)
    rounds = [{case: timeit.timeit(call, number=3) / 3 for case, call in decoders.items()} for _ in range(200)]
    best = {case: min(each[case] for each in rounds) for case in decoders}

    def cell(name, format):
        return f"{1000 * best[name, format]:.2f} ms ({best[name, format] / best['Clean', format]:.1f}x)"

    table(["Report", "JSON", "MessagePack"], [[name, cell(name, "json"), cell(name, "msgpack")] for name in changes])


def start():
    for package in ("cli", "collectors", "common", "exporter", "forecast", "reports"):
        compileall.compile_dir(ROOT / package, quiet=1)  # As pip does when it installs.

    def until_ready():
        port, began = free_port(), time.perf_counter()
        with Process([KVGAUGE, "serve", f"--web.listen-address=127.0.0.1:{port}", "--push.listen-address=127.0.0.1:0"]):
            while True:
                with contextlib.suppress(ConnectionError):
                    timed(port, "GET", "/-/ready")
                    return time.perf_counter() - began
                time.sleep(0.005)

    print(f"Ready after {statistics.median(until_ready() for _ in range(9)):.2f} s")


def idle(seconds=30):
    headers = prometheus_headers()
    with Ours() as ours, contextlib.ExitStack() as reporters:
        for number in range(8):
            reporters.enter_context(Reporter(lambda: fresh_report("worker"), ours.push_url, f"worker-{number}"))
            time.sleep(1 / 8)
        timed(ours.port, "GET", "/metrics", headers=headers)
        began, used = time.monotonic(), ours.cpu_seconds()
        for _ in range(seconds // 5):
            time.sleep(5)
            timed(ours.port, "GET", "/metrics", headers=headers)
        share = (ours.cpu_seconds() - used) / (time.monotonic() - began)
    print(f"8 sources pushing once a second, and a scrape every 5 s: {share:.2%} of a core")


def soak():
    run = Soak().run(30 * 60)
    growth, churn = run.growth(), run.churn
    memory, descriptors, threads = map(max, zip(*run.readings, strict=True))
    print(
        f"{run.pushes + run.visits:,} pushes, {run.visits:,} passing sources, {sum(run.scrapes):,} scrapes, "
        f"{run.status_pages:,} status pages, {run.batches:,} event batches and {run.outages} upstream outages: "
        "none missed or mixed.\n"
        f"Discovered engines: {churn['joins']:,} joined, {churn['departures']:,} left, {churn['restarts']:,} restarted "
        f"and {churn['failures']:,} failed. After each of {churn['rounds']:,} rounds, every block count was exact.\n"
        f"From the second quarter to the last: {growth.memory / 2**20:+.1f} MiB, {growth.descriptors:+} descriptors, "
        f"{growth.threads:+} threads. Peaks: {memory / 2**20:.0f} MiB, {descriptors} descriptors, {threads} threads."
    )


if __name__ == "__main__":
    main(scrape, status, largest, decoding, start, idle, soak)
