"""Senders and readers that misbehave, against a real sidecar that has the chart's memory limit."""

import contextlib
import functools
import gzip
import resource
import socket
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import pytest

from tests.support.processes import wait_for
from tests.support.reports import full_report
from tests.support.sidecar import SidecarProcess
from tests.support.tools import missing

MIB = 2**20
MSGPACK, GZIP = {"Content_Type": "application/msgpack"}, {"Content_Encoding": "gzip"}


def capped():
    resource.setrlimit(resource.RLIMIT_DATA, (256 * MIB, 256 * MIB))
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))


@contextlib.contextmanager
def watched_sidecar():
    """All the while another sender pushes and is scraped, and none of its requests may fail."""
    done = threading.Event()

    def bystander():
        number = 0
        while not number or not done.wait(0.05):
            number += 1
            assert served.push({"source": "bystander", "schedule": {"active_seqs": number}}).status == 204
            assert served.scrape().value("kvcache_sequences", source="bystander") == number

    with SidecarProcess(preexec_fn=capped) as served, ThreadPoolExecutor(1) as pool:
        standing_by = pool.submit(bystander)
        try:
            yield served
        finally:
            done.set()
        standing_by.result()
        assert served.memory("VmHWM") < 128 * MIB
        assert "level=ERROR" not in served.log()


@pytest.fixture
def sidecar():
    with watched_sidecar() as served:
        yield served


def connect(url):
    host, _, port = url.removeprefix("http://").partition(":")
    return socket.create_connection((host, int(port)), timeout=30)


def head(length):
    return f"POST /api/v1/reports HTTP/1.1\r\nHost: kvgauge\r\nContent-Length: {length}\r\n\r\n".encode()


def is_hung_up(connection):
    with contextlib.suppress(ConnectionError):
        while connection.recv(MIB):
            pass
    return True


def bomb():
    squeezer = zlib.compressobj(wbits=31)
    return b"".join([*(squeezer.compress(b" " * MIB) for _ in range(200)), squeezer.flush()])


def compact(report):
    return msgspec.json.encode(report)


def rows(count, **more):
    return {"source": "a", "residency": {"per_layer": [{"global_layer": layer, **more} for layer in range(count)]}}


@functools.cache
def million_rows():
    return msgspec.json.encode(rows(10**6))


def cards(count):
    return {"source": "a", "gpus": {f"{number:x}": {} for number in range(count)}}


REFUSED = {
    "oversized": (lambda: b" " * (5 * MIB), {}, 413, "over 4 MiB"),
    "oversized in chunks": (lambda: [b" " * MIB] * 5, {}, 413, "over 4 MiB"),
    "200 MiB in gzip": (bomb, GZIP, 413, "over 4 MiB"),
    "nested arrays": (lambda: b'{"source":"a","x":' + b"[" * (4 * MIB - 20), {}, 400, "nested too deeply"),
    "nested objects": (lambda: b'{"x":' * 800_000, {}, 400, "nested too deeply"),
    "nested MessagePack": (lambda: b"\x81\xa1x" * MIB, MSGPACK, 400, "nested too deeply"),
    "a claimed length": (
        lambda: b"\x81\xa9residency\x81\xa9per_layer\xdd\xff\xff\xff\xff",
        MSGPACK,
        400,
        "MessagePack",
    ),
    "a long source": (lambda: compact({"source": "s" * 3 * MIB}), {}, 400, "the limit is 256"),
    "a long card": (lambda: compact({"source": "a", "gpus": {"g" * 3 * MIB: {}}}), {}, 400, "the limit is 256"),
    "a million rows": (million_rows, {}, 413, "send fewer layer rows"),
    "a million rows in gzip": (lambda: gzip.compress(million_rows(), 1), GZIP, 413, "send fewer layer rows"),
    "as many rows as fit": (lambda: msgspec.msgpack.encode(rows(160_000, stats={})), MSGPACK, 413, "limit is 16384"),
    "a million empty rows": (lambda: compact({"residency": {"per_layer": [{}] * 10**6}}), {}, 400, "per_layer[0]"),
    "as many cards as fit": (lambda: msgspec.msgpack.encode(cards(500_000)), MSGPACK, 413, "gpus"),
    "too many cards": (lambda: compact(cards(129)), {}, 413, "the limit is 128"),
    "as many keys as fit": (lambda: compact(dict.fromkeys(map(hex, range(300_000)), 0)), {}, 413, "1024 keys"),
}


class TestHostileBodies:
    """One sidecar takes them all, so the limit on its memory also covers what earlier ones leave behind."""

    @pytest.fixture(scope="class")
    @classmethod
    def sidecar(cls):
        with watched_sidecar() as served:
            yield served

    @pytest.mark.parametrize("case", REFUSED)
    def test_each_is_refused_with_its_cause_even_six_at_once(self, sidecar, case):
        def refused():
            return sum(sidecar.scrape().by("reason", "kvgauge_reports_refused_total").values())

        make, headers, status, cause = REFUSED[case]
        body, before = make(), refused()
        with ThreadPoolExecutor(6) as pool:
            answers = list(pool.map(lambda _: sidecar.push(body, **headers), range(6)))
        for answer in answers:
            assert (answer.status, cause in answer.json()["error"]) == (status, True), answer.body
            assert len(answer.body) < 1000
        assert (refused() - before, sidecar.scrape().find(source="a")) == (6, [])


def test_a_long_number_or_unknown_key_is_not_echoed(sidecar):
    answer = sidecar.push(b'{"source":"a","%s":1,"schedule":{"active_seqs":%s}}' % (b"k" * MIB, b"9" * MIB))
    assert (answer.status, len(answer.json()["warnings"])) == (200, 2)
    assert len(answer.body) < 1000


def test_slow_and_silent_peers_are_cut_off_and_leave_nothing_behind(sidecar):
    before = sidecar.descriptors()
    with contextlib.ExitStack() as stack:
        silent, headless, small, large, gone = (
            [stack.enter_context(connect(sidecar.push_url)) for _ in range(30)] for _ in range(5)
        )
        for each in headless:
            each.sendall(head(10)[:30])
        for each in small + gone:
            each.sendall(head(1000) + b'{"source":')
        for each in large:
            each.sendall(head(4 * MIB) + b" " * 300_000)
        for each in gone:
            each.close()
        # One that keeps sending gets no more time than one that stops.
        with contextlib.suppress(OSError):
            for _ in range(9):
                small[0].sendall(b" ")
                time.sleep(1)
        assert all(each.recv(100).startswith(b"HTTP/1.1 408") for each in small + large)
        assert all(map(is_hung_up, silent + headless))
    wait_for(lambda: sidecar.descriptors() <= before + 2)
    assert sidecar.scrape().value("kvgauge_reports_refused_total", reason="timeout") == 60
    assert sidecar.push(full_report(layers=1000)).status == 204


def test_readers_that_stop_reading_are_cut_off_and_hold_little_memory():
    with SidecarProcess("--push.ttl=5m", preexec_fn=capped) as sidecar, contextlib.ExitStack() as stack:
        for number in range(40):
            assert sidecar.push(full_report(f"worker-{number}", layers=128)).status == 204
        before = sidecar.descriptors()
        for url, path in [(sidecar.web, b"/metrics"), (sidecar.push_url, b"/api/v1/reports")] * 30:
            stack.enter_context(connect(url)).sendall(b"GET %s HTTP/1.1\r\nHost: kvgauge\r\n\r\n" % path)
        assert sidecar.get("/-/healthy").status == 200
        assert sidecar.get("/metrics").text.count("\nkvcache_source_up{") == 40
        wait_for(lambda: sidecar.descriptors() <= before, timeout=90)
        assert sidecar.memory("VmHWM") < 128 * MIB


def test_hundreds_of_idle_connections_lock_nobody_out(sidecar):
    with contextlib.ExitStack() as stack:
        for url in (sidecar.web, sidecar.push_url):
            for _ in range(400):
                stack.enter_context(connect(url))
                time.sleep(0.001)
        assert sidecar.get("/-/healthy").status == 200
        assert sidecar.push({"source": "new"}).status == 204
        assert sidecar.descriptors() < 2 * 256 + 30
    assert sidecar.log().count("too many connections") == 1


def test_a_stepped_wall_clock_neither_expires_a_report_nor_keeps_one(tmp_path):
    libraries = list(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"))
    if not libraries:
        missing("libfaketime is not installed: .ci/install-tools installs it")
    offset = tmp_path / "offset"
    faked = {"LD_PRELOAD": str(libraries[0]), "FAKETIME_TIMESTAMP_FILE": str(offset)}
    faked |= {"FAKETIME_NO_CACHE": "1", "FAKETIME_DONT_FAKE_MONOTONIC": "1"}

    def step(days):
        (tmp_path / "next").write_text(f"{days:+}d")
        (tmp_path / "next").replace(offset)

    step(0)
    with SidecarProcess("--push.ttl=5s", env=faked) as sidecar:
        sidecar.push({"source": "before"})
        step(+1)
        sidecar.push({"source": "after"})
        page = sidecar.scrape()
        times = page.by("source", "kvcache_source_last_report_timestamp_seconds")
        assert times["after"] - times["before"] == pytest.approx(86400, abs=60)
        assert page.by("source", "kvcache_source_up") == {"before": 1, "after": 1}
        step(-1)
        wait_for(lambda: sidecar.scrape().by("source", "kvcache_source_up") == {"before": 0, "after": 0})
