"""Many upstreams at once: threads, open files, and the sidecar's own slowness."""

import asyncio
import resource
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from yarl import URL

from kvgauge.exporter.sources import target
from kvgauge.exporter.sources.clock import UpstreamClock
from kvgauge.exporter.sources.fetch import UpstreamClient, open_session
from tests.support.events import Publisher, batch, stored, vllm_page
from tests.support.fleet import BindingVllm, FileSidecar, group, scrape_when, status_of
from tests.support.sidecar import SidecarProcess
from tests.support.tools import run
from tests.support.upstream import FakeUpstream

UP = "kvcache_source_up"


def open_files(soft, hard):
    return {"preexec_fn": partial(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))}


def test_400_upstreams_with_events_need_few_threads_and_more_than_the_usual_open_files():
    with FakeUpstream(vllm_page()) as upstream, Publisher() as publisher:
        names = [f"e{number}" for number in range(400)]
        flags = [f"--upstream={name}={upstream.url}" for name in names]
        flags += [f"--events={name}={publisher.endpoint}" for name in names]
        with SidecarProcess(*flags, "--upstream.timeout=60s", **open_files(1024, 4096)) as sidecar:
            for _ in names:
                publisher.wait_for_subscriber()
            publisher.send(batch(0, stored(1)))
            page = scrape_when(sidecar, lambda page: len(page.find("kvcache_tier_blocks")) == 400)
            threads = sidecar.threads()
    assert (page.by("source", UP), threads < 24) == (dict.fromkeys(names, 1), True)


def test_too_few_open_files_cost_only_the_events_of_the_last_engines_and_name_the_fix(tmp_path):
    with BindingVllm() as engine:
        groups = [group(engine.web, f"e{number}") for number in range(20)]
        with FileSidecar(tmp_path, *groups, **open_files(128, 128)) as sidecar:
            scrape_when(sidecar, lambda page: list(page.by("source", UP).values()) == [1] * 20)
            sidecar.wait_until(lambda: str(status_of(sidecar)).count("limit of 128 open files") == 4 * 3)
            page = sidecar.scrape()
            followed = page.by("source", "kvgauge_event_batches_total")
            sidecar.list(*[each for each in groups if each["labels"]["source"] not in followed])
            scrape_when(sidecar, lambda page: len(page.find("kvgauge_event_batches_total")) == 4)

        flags = [f"--upstream=e={engine.web.url}", *[f"--events=e={engine.publisher.endpoint}"] * 20]
        refusal = run("serve", "--web.listen-address=127.0.0.1:0", *flags, **open_files(128, 128)).stderr
    assert "enough for the KV events of only 16 ranks" in refusal


def test_upstreams_that_there_is_no_descriptor_for_are_not_down():
    with FakeUpstream(vllm_page()) as upstream:
        flags = [f"--upstream=e{number}={upstream.url}" for number in range(100)]
        with SidecarProcess(*flags, "--upstream.timeout=60s", **open_files(64, 64)) as sidecar:
            page = sidecar.scrape()
            assert "too many files open" in sidecar.log()
    assert set(page.by("source", UP).values()) == {1}
    assert len(page.find(UP)) + len(page.find("kvcache_signal_absent", signal="usage", reason="stale")) == 100


def test_a_pause_of_the_sidecar_is_not_the_upstreams_timeout():
    asked, release = threading.Event(), threading.Event()

    def held(request):
        asked.set()
        release.wait(60)
        request.answer(200, vllm_page())

    with FakeUpstream(held) as upstream, ThreadPoolExecutor() as pool:
        with SidecarProcess(f"--upstream=main={upstream.url}", "--upstream.timeout=2s") as sidecar:
            scrape = pool.submit(sidecar.scrape)
            assert asked.wait(30)
            with sidecar.frozen():
                release.wait(2.2)
            sidecar.get("/-/healthy")
            release.set()
            assert scrape.result().value(UP) == 1


def test_a_page_that_the_sidecar_cannot_parse_before_the_scrapes_deadline_is_absent_and_not_down(monkeypatch):
    parsed = threading.Event()
    monkeypatch.setattr(target, "detect", lambda page: parsed.wait(60))

    async def scrape():
        async with open_session() as session:
            client = UpstreamClient(URL(upstream.url), 2**20, None, None)
            return await target.Target("main", client, 60, UpstreamClock()).sources(session, wait=2)

    with FakeUpstream(vllm_page()) as upstream:
        [source] = asyncio.run(scrape())
    parsed.set()
    assert (source.unread, source.down) == (True, "stale")


def test_the_clock_stands_nearly_still_while_the_event_loop_is_busy():
    async def overloaded():
        async with UpstreamClock().timeout(0.2):
            for _ in range(4):
                time.sleep(0.1)
                await asyncio.sleep(0)
        return "in time"

    assert asyncio.run(overloaded()) == "in time"
