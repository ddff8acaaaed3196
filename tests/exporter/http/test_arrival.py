"""Reports that wait in the kernel while a real sidecar is stopped."""

import json
import socket
import time
from urllib.parse import urlsplit

import pytest

from tests.support.sidecar import SidecarProcess

TTL = 3
PAUSE = TTL + 0.5


def connect(sidecar):
    if sidecar.push_url.startswith("unix:"):
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(sidecar.push_url.removeprefix("unix:"))
        return connection
    return socket.create_connection(("127.0.0.1", urlsplit(sidecar.push_url).port))


def post(connection, source, padding=0):
    body = json.dumps({"source": source, "schedule": {"cache_usage": 0.5}}).encode() + b" " * padding
    connection.sendall(b"POST /api/v1/reports HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))


def scrape_after(sidecar, reports):
    def scrape():
        found = sidecar.scrape()
        counted = [*found.find("kvgauge_reports_accepted_total"), *found.find("kvgauge_reports_refused_total")]
        # The counters can be newer than the sources on the same page, so the page is fetched once more.
        return sum(each.value for each in counted) == reports and sidecar.scrape()

    return sidecar.wait_until(scrape)


@pytest.mark.parametrize("listener", ["tcp", "unix"])
def test_the_last_report_of_a_sender_that_died_during_a_pause_is_not_fresh(listener, tmp_path):
    push = f"unix:{tmp_path}/push" if listener == "unix" else "127.0.0.1:0"
    with SidecarProcess(f"--push.ttl={TTL}s", push=push) as sidecar, connect(sidecar) as known:
        post(known, "known")
        assert b" 204 " in known.recv(1000)
        with sidecar.frozen():
            sent = time.time()
            post(known, "known")
            known.close()
            with connect(sidecar) as new:
                post(new, "new")
            time.sleep(PAUSE)
        with connect(sidecar) as alive:
            post(alive, "alive")
            assert b" 204 " in alive.recv(1000)
        found = scrape_after(sidecar, 4)
        assert "expired before it was read" in sidecar.log()
    assert found.by("source", "kvcache_source_up") == {"known": 0, "new": 0, "alive": 1}
    assert found.by("source", "kvcache_usage_ratio") == {"alive": 0.5}
    times = found.by("source", "kvcache_source_last_report_timestamp_seconds")
    assert [times["known"], times["new"]] == pytest.approx([sent, sent], abs=1.5)


def test_over_tcp_each_report_has_its_own_age():
    with SidecarProcess(f"--push.ttl={TTL}s") as sidecar, connect(sidecar) as hung, connect(sidecar) as recent:
        with sidecar.frozen():
            post(hung, "hung")
            time.sleep(PAUSE - 0.5)
            post(recent, "recent")
            recent.close()
            time.sleep(0.5)
        assert scrape_after(sidecar, 2).by("source", "kvcache_source_up") == {"hung": 0, "recent": 1}


def test_a_report_whose_end_arrives_only_after_the_pause_is_not_fresh():
    with SidecarProcess(f"--push.ttl={TTL}s") as sidecar:
        with sidecar.frozen(), connect(sidecar) as large:
            large.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**20)
            post(large, "large", padding=200_000)
            large.close()
            time.sleep(PAUSE)
        assert scrape_after(sidecar, 1).by("source", "kvcache_source_up") == {"large": 0}


def test_without_a_pause_a_sender_need_not_wait_for_the_answer(tmp_path):
    with SidecarProcess("--push.ttl=10m", push=f"unix:{tmp_path}/push") as sidecar:
        time.sleep(2)  # An idle sidecar is not a paused one.
        sent = time.time()
        with connect(sidecar) as hasty:
            post(hasty, "hasty")
        assert scrape_after(sidecar, 1).value("kvcache_source_last_report_timestamp_seconds") >= sent - 0.5
