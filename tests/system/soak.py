"""Pushes, scrapes, upstreams, discovery and KV events together against one sidecar, while sources come and go."""

import contextlib
import itertools
import json
import random
import re
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from kvgauge.reports import CacheLayerResidencyStats
from tests.support.events import Publisher, batch, removed, stored, vllm_page
from tests.support.fleet import FileSidecar
from tests.support.upstream import FakeUpstream
from tests.support.web import request
from tests.system.churn import Churn

WORKERS, LAYERS, CAPACITY = 8, 80, 4096
_SAMPLE = re.compile(r'\nkvcache_(?:layer_)?(?:tier_bytes|demand_hits_total)\{source="(worker-\d)"[^}]*\} (\S+)')
_TAKEN = re.compile(r'\nkvgauge_event_batches_total\{source="main"\} (\d+)')


def report(source, number):
    """Every figure is the report's number, so a scrape that mixes two reports shows two."""
    stats = dict.fromkeys(CacheLayerResidencyStats.__struct_fields__, number)
    rows = [{"global_layer": layer, "stats": stats} for layer in range(LAYERS)]
    return {"source": source, "run": "soak", "sequence": number, "residency": stats | {"per_layer": rows}}


class Resources(NamedTuple):
    """What the sidecar holds. Its memory is resident bytes."""

    memory: int
    descriptors: int
    threads: int


@dataclass
class Soak:
    """Its counts, and the sidecar's resources once a second."""

    pushes: int = 0
    visits: int = 0
    scrapes: list[int] = field(default_factory=lambda: [0, 0])
    batches: int = 0
    outages: int = 0
    status_pages: int = 0
    churn: Counter[str] = field(default_factory=Counter)
    readings: list[Resources] = field(default_factory=list)

    def run(self, seconds):
        self._done, self._accepted = threading.Event(), {}
        with contextlib.ExitStack() as stack:
            self._upstream = stack.enter_context(FakeUpstream(vllm_page(CAPACITY, queries=0)))
            self._flaky = stack.enter_context(FakeUpstream())
            self._publisher = stack.enter_context(Publisher())
            flags = [f"--upstream=main={self._upstream.url}", f"--upstream=flaky={self._flaky.url}"]
            flags += [f"--events=main={self._publisher.endpoint}", "--push.ttl=5s", "--push.max-sources=32"]
            flags += ["--discovery.interval=500ms", "--upstream.timeout=2s"]
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            self._sidecar = sidecar = stack.enter_context(FileSidecar(folder, flags=flags))
            churn = stack.enter_context(Churn(sidecar))
            self.churn = churn.changes
            self._publisher.wait_for_subscriber()
            self._sidecar.scrape()
            jobs = [self._push(), self._visit(), self._scrape(0), self._scrape(1), self._publish(), self._flap()]
            jobs += [churn.rounds(), self._view()]
            with ThreadPoolExecutor(len(jobs)) as pool:
                running = [pool.submit(self._repeat, job) for job in jobs]
                deadline = time.monotonic() + seconds
                while time.monotonic() < deadline and not self._done.wait(1):
                    self.readings.append(Resources(sidecar.memory(), sidecar.descriptors(), sidecar.threads()))
                self._done.set()
                for each in running:
                    each.result()
            self._check_totals()
        return self

    def growth(self):
        """From the second quarter to the last: of the most memory and threads, and of the fewest descriptors."""
        quarter = len(self.readings) // 4
        early, late = (
            zip(*part, strict=True) for part in (self.readings[quarter : 2 * quarter], self.readings[-quarter:])
        )
        return Resources(*(pick(b) - pick(a) for pick, a, b in zip((max, min, max), early, late, strict=True)))

    def _repeat(self, job):
        """A job yields how long to rest."""
        try:
            while not self._done.wait(next(job)):
                pass
        finally:
            self._done.set()

    def _push(self):
        for number in itertools.count(1):
            name = f"worker-{number % WORKERS}"
            assert self._sidecar.push(report(name, number)).status == 204
            self._accepted[name] = number
            self.pushes += 1
            yield 0.03

    def _visit(self):
        """Each visitor has a new name. It leaves with a final report, by being deleted, or without a word."""
        for number in itertools.count():
            name = f"visitor-{number}"
            assert self._sidecar.push(report(name, 1) | {"final": number % 3 == 0}).status == 204
            self.visits += 1
            if number % 3 == 1:
                assert request("DELETE", f"{self._sidecar.reports_url}/{name}").status == 204
            yield 0.25

    def _scrape(self, scraper):
        while True:
            accepted, seen = dict(self._accepted), {}
            for name, value in _SAMPLE.findall(self._sidecar.get("/metrics").text):
                seen.setdefault(name, []).append(int(value))
            for name, number in accepted.items():
                assert len(seen[name]) == 4 * (LAYERS + 1)
                assert len(set(seen[name])) == 1, f"a scrape mixes two reports of {name}"
                assert seen[name][0] >= number, f"a scrape misses an accepted report of {name}"
            assert json.loads(self._sidecar.get("/api/v1/status").body)["sources"]
            self.scrapes[scraper] += 1
            yield 0.3

    def _view(self):
        while True:
            page = self._sidecar.get("/")
            assert page.status == 200
            assert "flaky" in page.text
            assert page.text.rstrip().endswith("</html>")
            self.status_pages += 1
            yield 1

    def _publish(self):
        chance, cached = random.Random(0), []
        while True:
            chain = [chance.getrandbits(64) for _ in range(256)]
            gone, cached = (cached[:256], cached[256:]) if len(cached) == CAPACITY else ([], cached)
            cached += chain
            self._publisher.send(batch(self.batches, removed(*gone), stored(*chain)))
            self._publisher.history.clear()
            self.batches += 1
            self._upstream.routes["/metrics"] = vllm_page(CAPACITY, queries=self.batches * 256 * 16)
            yield 0.02

    def _flap(self):
        while True:
            self._flaky.show("sglang-1.0.1", "2-mid-load-a")
            yield 1
            self._flaky.routes = {"/metrics": lambda handler: handler.answer(200, "sglang:", Content_Length=99)}
            self.outages += 1
            yield 1

    def _check_totals(self):
        def taken():
            return int(_TAKEN.search(self._sidecar.get("/metrics").text)[1])

        # On a busy machine the sidecar falls behind. It may take its time over the backlog, but must not stand still.
        while (before := taken()) < self.batches:
            time.sleep(1)
            self._sidecar.wait_until(lambda: taken() > before)
        page = self._sidecar.scrape()
        assert page.value("kvgauge_event_batches_total", source="main") == self.batches
        assert page.value("kvgauge_reports_accepted_total") == self.pushes + self.visits
        assert page.value("kvgauge_event_gaps_total", source="main") == 0
        assert page.value("kvcache_tier_stored_blocks_total", source="main") == 256 * self.batches
        assert page.value("kvcache_tier_resident_ratio", source="main") == 1
        assert "level=ERROR" not in self._sidecar.log()
