"""Benchmarks of one sidecar that follows a fleet through --discovery.file, with the default flags.

python -m benchmarks.fleet [sizes] [traffic] [upstreams]

They read a whole captured page from KVGAUGE_TEST_DATA.
"""

import asyncio
import contextlib
import gzip
import re
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.fleet_load import PROMPT_BLOCKS, LoadedFleet
from benchmarks.support import main, table
from tests.support.fleet import FileSidecar
from tests.support.processes import Process
from tests.support.prometheus import Prometheus
from tests.support.sidecar import SidecarProcess
from tests.support.web import request

BLOCKS = 12_000  # 192,000 tokens
SECONDS = 30
SCRAPE_INTERVAL = 5
_PROMETHEUS_HEADERS = {"Accept": "application/openmetrics-text;version=1.0.0", "Accept-Encoding": "gzip"}


async def scrape(sidecar):
    """The page, and the seconds that it took."""

    def timed():
        began = time.monotonic()
        body = request("GET", f"{sidecar.web}/metrics", headers=_PROMETHEUS_HEADERS, timeout=120).body
        return time.monotonic() - began, body

    seconds, body = await asyncio.to_thread(timed)
    return gzip.decompress(body).decode(), seconds


def values(page, name):
    return [float(value) for value in re.findall(rf"\n{name}\S* (\S+)", page)]


async def until(sidecar, condition):
    async with asyncio.timeout(600):
        while not condition(page := (await scrape(sidecar))[0]):
            await asyncio.sleep(1)
    return page


async def caught_up(sidecar, fleet):
    page = await until(sidecar, lambda page: sum(values(page, "kvgauge_event_batches_total")) == fleet.sent)
    assert not any(values(page, "kvgauge_event_gaps_total"))
    return page


@contextlib.asynccontextmanager
async def warm_fleet(size, *flags):
    """A fleet and its sidecar, once every cache is full and has evicted all that the largest forecast keeps."""
    async with LoadedFleet(size, BLOCKS) as fleet:
        with tempfile.TemporaryDirectory() as folder:
            with await asyncio.to_thread(FileSidecar, Path(folder), *fleet.groups, flags=flags) as sidecar:
                await until(sidecar, lambda page: len(values(page, "kvgauge_event_batches_total")) == size)
                await asyncio.sleep(SCRAPE_INTERVAL)
                for _ in range(11):  # A quarter of the evicted blocks return, so eight cache-fuls are not enough.
                    for _ in range(4):
                        for replica in fleet.replicas:
                            replica.compute(BLOCKS // 4, PROMPT_BLOCKS, PROMPT_BLOCKS, tokens=False)
                            await asyncio.sleep(0)
                    await caught_up(sidecar, fleet)
                await asyncio.sleep(SCRAPE_INTERVAL)
                yield fleet, sidecar


async def under_load(fleet, sidecar, peer, *load):
    """The share of a core that the sidecar and its peer each take for this traffic, the scrapes' times, and a page."""
    before, times = [each.cpu_seconds() for each in (sidecar, peer)], []
    traffic = asyncio.create_task(fleet.run(SECONDS, *load))
    for _ in range(SECONDS // SCRAPE_INTERVAL - 1):
        (page, seconds), _ = await asyncio.gather(scrape(sidecar), asyncio.sleep(SCRAPE_INTERVAL))
        assert 0 not in values(page, "kvcache_source_up")
        times.append(seconds)
    await traffic
    page = await caught_up(sidecar, fleet)
    for name in ("kvcache_source_up", "kvcache_forecast_query_tokens_total", "kvcache_miss_query_tokens_total"):
        assert len(values(page, name)) == len(fleet.replicas), f"some replicas lack {name}"
    cores = [(each.cpu_seconds() - start) / SECONDS for each, start in zip((sidecar, peer), before, strict=True)]
    return *cores, times, page


def peak(process):
    return f"{process.memory('VmHWM') / 2**20:.0f} MiB"


def sizes():
    """Each engine computes 1,000 tokens a second, in two batches. The peer is a Prometheus on the same pages."""

    async def measure(size):
        async with warm_fleet(size) as (fleet, sidecar):
            with tempfile.TemporaryDirectory() as folder:
                job = {"job_name": "vllm", "scrape_interval": "5s", "static_configs": fleet.groups}
                with await asyncio.to_thread(Prometheus, Path(folder), job) as prometheus:
                    await asyncio.sleep(3 * SCRAPE_INTERVAL)  # Its first scrape of a page costs far more.
                    cores, theirs, times, page = await under_load(fleet, sidecar, prometheus, 1000, 2, PROMPT_BLOCKS)
                    peer = [f"{theirs:.2f}", peak(prometheus)]
            tracked = sum(values(page, "kvgauge_event_tracked_blocks"))
            row = [str(size), f"{cores:.2f}", peak(sidecar), str(sidecar.threads()), str(sidecar.descriptors())]
            row += [f"1 in {1 / min(values(page, 'kvgauge_event_sample_ratio')):.0f}", f"{tracked:,.0f}"]
            row += [
                f"{len(re.findall(r'(?m)^[a-z]', page)):,}",
                f"{statistics.median(times):.2f} s",
                f"{max(times):.2f} s",
            ]
            return row + peer

    head = ["Engines", "Cores", "Peak memory", "Threads", "Open files", "Sample", "Tracked blocks", "Series"]
    head += ["Scrape", "Slowest", "Prometheus: cores", "Its peak memory"]
    table(head, [asyncio.run(measure(size)) for size in (40, 100, 400)])


def traffic():
    """100 replicas compute 10,000 tokens a second each. The peer only receives and decodes the same events."""

    async def measure(*flags):
        rows = []
        async with warm_fleet(100, *flags) as (fleet, sidecar):
            with Process([sys.executable, "-m", "benchmarks.plain_subscriber", *fleet.endpoints]) as peer:
                await asyncio.sleep(2)
                for batches, per_store, name in (
                    (10, PROMPT_BLOCKS, "Whole"),
                    (20, PROMPT_BLOCKS, "Whole"),
                    (10, 1, "One block"),
                    (50, 1, "One block"),
                ):
                    cores, theirs, times, _ = await under_load(fleet, sidecar, peer, 10_000, batches, per_store)
                    row = [" ".join(flags) or "Default", name, str(batches), f"{cores:.2f}", f"{theirs:.2f}"]
                    rows.append([*row, f"{max(times):.2f} s", peak(sidecar)])
        return rows

    head = ["Flags", "Stores", "Batches a second", "Cores", "Decoding only", "Slowest scrape", "Peak memory"]
    table(head, asyncio.run(measure()) + asyncio.run(measure("--events.inspect-tokens")))


def upstreams():
    """Plain --upstream flags, whose pages are all read during the scrape. The timeout is far shorter than that."""

    async def measure(size):
        async with LoadedFleet(size, BLOCKS) as fleet:
            flags = [f"--upstream={at}=http://{fleet.address}/{at}/metrics" for at in range(size)]
            with SidecarProcess(*flags, "--upstream.timeout=500ms") as sidecar:
                pages, times = zip(*[await scrape(sidecar) for _ in range(5)], strict=True)
                down = max(size - values(page, "kvcache_source_up").count(1) for page in pages)
                return [
                    str(size),
                    f"{statistics.median(times):.2f} s",
                    str(down),
                    str(sidecar.threads()),
                    peak(sidecar),
                ]

    table(["Upstreams", "Scrape", "Not up", "Threads", "Peak memory"], [asyncio.run(measure(n)) for n in (250, 1000)])


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    main(sizes, traffic, upstreams)
