"""Three hours of samples for Prometheus: a fleet at work, a made-up report with every field, and nothing at all.

Real sidecars are scraped about once a second, and the samples are stored a minute apart.
"""

import contextlib
import json
import re
import time
from collections import defaultdict
from typing import NamedTuple

from prometheus_client.core import Metric
from prometheus_client.openmetrics.exposition import generate_latest

from kvgauge.cli.demo.recording import load_recording
from tests.dashboards.support import promtool
from tests.support.events import Publisher, recording
from tests.support.processes import Process
from tests.support.reports import full_report
from tests.support.sidecar import SidecarProcess
from tests.support.tools import KVGAUGE
from tests.support.upstream import CAPTURES, FakeUpstream
from tests.support.web import Scrape

SCRAPE_SECONDS, MINUTES = 60, range(61)
NAMESPACE = "inference"
FLEET_PODS = [f"vllm-chat-7d9f8b6c54-{suffix}" for suffix in ("2xkqp", "h8wzn", "t5mvr")]
VLLM_POD, SGLANG_POD, ENGINE_POD = "vllm-batch-6c8d7f5b49-w9ndc", "sglang-code-5b7c9d4f68-q4jls", "long-context-0"
SGLANG_CAPTURE = "sglang-1.0.1"
# The minutes in which the lone vLLM does not answer its sidecar, and those in which SGLang's sidecar is gone.
VLLM_OUTAGE, SIDECAR_OUTAGE = range(24, 32), range(48, 61)
SILENT_SOURCE = "warm-up"
FLAGS = ("--no-collector.nvml", "--upstream.timeout=30s", "--push.ttl=5m")


class Hour(NamedTuple):
    start: int
    end: int


EMPTY, MADE_UP, FLEET = (Hour(start, start + 3600) for start in range(1_767_247_380, 1_767_268_980, 7200))


class RecordingPlayer:
    """Plays recorded pages and KV events to one sidecar, a minute's share at a time. A step is (replica, content)."""

    def __init__(self, stack, sources, steps):
        self.steps, self.sent, self.last_sender = steps, 0, None
        self.upstreams = [stack.enter_context(FakeUpstream()) for _ in sources]
        self.publishers = [stack.enter_context(Publisher()) for _ in sources]
        flags = ["--events.inspect-tokens", *FLAGS]
        for number, source in enumerate(sources):
            self.show(number, next(page for replica, page in steps if replica == number and isinstance(page, str)))
            flags += [f"--upstream={source}={self.upstreams[number].url}"]
            flags += [f"--events={source}={self.publishers[number].endpoint}"]
        self.sidecar = stack.enter_context(SidecarProcess(*flags))
        for publisher in self.publishers:
            publisher.wait_for_subscriber()

    def show(self, replica, page):
        self.upstreams[replica].routes = {"/metrics": page}

    def play(self, minute):
        # The hour ends a little before the recording does, while the engines are still busy.
        first, last = (len(self.steps) * each // (len(MINUTES) + 4) for each in (minute, minute + 1))
        for replica, content in self.steps[first:last]:
            if isinstance(content, str):
                self.show(replica, content)
                continue
            # Several sockets keep no common order, so each waits for the one before.
            if replica != self.last_sender:
                self.sidecar.wait_until(self._has_caught_up)
            self.publishers[replica].send(content)
            self.sent, self.last_sender = self.sent + 1, replica
        self.sidecar.wait_until(self._has_caught_up)

    @contextlib.contextmanager
    def unreachable(self):
        """Inside the block, the first replica serves no page."""
        routes, self.upstreams[0].routes = self.upstreams[0].routes, {}
        yield
        self.upstreams[0].routes = routes

    def _has_caught_up(self):
        counts = re.findall(r"^kvgauge_event_batches_total{.*} (\S+)$", self.sidecar.get("/metrics").text, re.MULTILINE)
        return sum(map(float, counts)) == self.sent


class StoredScrapes:
    """A collector of timed samples, with the labels and the ``up`` that the chart's monitors would add."""

    def __init__(self):
        self.series = defaultdict(list)
        self.instances = {}

    def add(self, at, pod, sidecar, **more):
        """Scrape a pod's sidecar. ``None`` is one that does not answer."""
        instance = self.instances.setdefault(pod, f"10.42.0.{11 + len(self.instances)}:19840")
        target = {"job": "kvgauge", "namespace": NAMESPACE, "pod": pod, "instance": instance, **more}
        self.series["up"].append((target, int(sidecar is not None), at))
        page = sidecar and sidecar.get("/metrics").text
        shift = at - time.time()
        for name, labels, value, *_ in Scrape(page).samples if page else ():
            if name.endswith("_timestamp_seconds"):
                value += shift
            # A collector names a source NAMESPACE/POD, and its series take that pod.
            _, _, engines_pod = labels.get("source", "").partition("/")
            self.series[name].append((labels | target | {"pod": engines_pod or pod}, value, at))

    def collect(self):
        for name, samples in self.series.items():
            family = Metric(name, "", "unknown")
            for sample in sorted(samples, key=lambda sample: (sorted(sample[0].items()), sample[2])):
                family.add_sample(name, *sample)
            yield family


def _scrape_fleet(scrapes):
    sglang_steps = list(json.loads((CAPTURES / SGLANG_CAPTURE / "expected.json").read_text())["steps"])
    with contextlib.ExitStack() as stack:
        beside_engine = stack.enter_context(SidecarProcess(*FLAGS, f"--push.expect={SILENT_SOURCE}"))
        command = [KVGAUGE, "demo", "--tiny", "--duration=0", f"--push={beside_engine.push_url}"]
        demo = stack.enter_context(Process(command))
        sources = [f"{NAMESPACE}/{pod}" for pod in FLEET_PODS]
        fleet = RecordingPlayer(stack, sources, [(step.replica, step.content) for step in load_recording()])
        vllm = RecordingPlayer(stack, ["engine"], [(0, each) for each in recording("vllm-0.32.0-long-replies")])
        sglang = stack.enter_context(FakeUpstream())
        beside_sglang = stack.enter_context(SidecarProcess(f"--upstream=engine={sglang.url}", *FLAGS))
        demo.wait_until(lambda: len(beside_engine.scrape().find("kvcache_prefix_query_tokens_total")) == 2, timeout=180)

        for minute in MINUTES:
            began, at = time.monotonic(), FLEET.start + minute * SCRAPE_SECONDS
            fleet.play(minute)
            vllm.play(minute)
            with vllm.unreachable() if minute in VLLM_OUTAGE else contextlib.nullcontext():
                scrapes.add(at, VLLM_POD, vllm.sidecar)
            sglang.show(SGLANG_CAPTURE, sglang_steps[minute * len(sglang_steps) // len(MINUTES)])
            scrapes.add(at, SGLANG_POD, None if minute in SIDECAR_OUTAGE else beside_sglang)
            scrapes.add(at, ENGINE_POD, beside_engine)
            scrapes.add(at, "kvgauge-collector-0", fleet.sidecar, via="collector")
            time.sleep(max(began + 1 - time.monotonic(), 0))  # The engine reports once a second.


def _scrape_made_up_report(scrapes):
    with SidecarProcess() as sidecar:
        for minute in MINUTES:
            assert sidecar.push(full_report(start=1 + minute)).status == 204
            scrapes.add(MADE_UP.start + minute * SCRAPE_SECONDS, "made-up-0", sidecar)


def store_history(folder):
    """Write the three hours where a Prometheus that is given ``folder`` finds them."""
    scrapes = StoredScrapes()
    _scrape_fleet(scrapes)
    _scrape_made_up_report(scrapes)
    (folder / "history").write_bytes(generate_latest(scrapes))
    promtool("tsdb", "create-blocks-from", "openmetrics", folder / "history", folder / "data")
