"""The ``Reporter``, which must never block or raise."""

import contextlib
import itertools
import logging
import os
import socket
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import pytest

from kvgauge.common.log_throttle import RecurringWarnings
from kvgauge.reports import Report, Reporter, ScheduleMetrics, encode
from kvgauge.reports.reporter import default_source
from kvgauge.reports.transport import Transport
from tests.support.processes import free_port, wait_for
from tests.support.sidecar import SidecarProcess


class Counting:
    """A report function whose active_seqs is the number of calls so far."""

    calls = 0

    def __call__(self):
        self.calls += 1
        return Report(schedule=ScheduleMetrics(active_seqs=self.calls))


@pytest.fixture
def sidecar():
    with SidecarProcess() as sidecar:
        yield sidecar


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def test_reports_arrive_in_sequence_and_the_last_is_final(sidecar):
    function = Counting()
    with Reporter(function, url=sidecar.push_url, source="w", interval=0.01):
        wait_for(lambda: function.calls > 3)
        [running] = sidecar.reports()
    [last] = wait_for(lambda: [report for report in sidecar.reports() if report.get("final")])
    assert "final" not in running
    assert (last["source"], last["run"], last["sequence"]) == ("w", running["run"], function.calls - 1)
    assert last["schedule"] == {"active_seqs": function.calls}


@pytest.mark.parametrize(
    ("ending", "final"),
    [
        (MemoryError(), None),
        (SystemExit(1), None),
        (SystemExit("no GPU"), None),
        (SystemExit(), True),
        (SystemExit(0), True),
        (KeyboardInterrupt(), True),
    ],
    ids=repr,
)
def test_a_crash_is_not_reported_as_a_clean_end(sidecar, ending, final):
    with pytest.raises(type(ending)), Reporter(Counting(), url=sidecar.push_url, interval=60):
        raise ending
    [last] = wait_for(lambda: [report for report in sidecar.reports() if report["sequence"] == 1])
    assert last.get("final") == final


def test_close_waits_for_the_final_report(sidecar, monkeypatch):
    monkeypatch.setattr("kvgauge.reports.reporter._CLOSE_WAIT", 30)
    reporter = Reporter(lambda: time.sleep(0.1) or Report(), url=sidecar.push_url)
    reporter.close()
    assert sidecar.reports()[0]["final"]


def test_a_refusal_is_logged_though_an_outage_came_first(caplog, tmp_path):
    address = f"127.0.0.1:{free_port()}"
    (tmp_path / "token").write_text("s3cret")
    with Reporter(Counting(), url=f"http://{address}", interval=0.005):
        wait_for(lambda: warnings(caplog))
        with SidecarProcess("--push.token-file", tmp_path / "token", push=address) as sidecar:
            wait_for(lambda: sidecar.scrape().value("kvgauge_reports_refused_total", reason="unauthorized") >= 2)
            _, refusal = warnings(caplog)
    assert "HTTP 401: send the token" in refusal


def test_a_trouble_is_logged_when_it_begins_and_once_a_minute_at_most(caplog, monkeypatch):
    troubles = RecurringWarnings(logging.getLogger("test"))
    for second, failing in [(0, True), (100, True), (101, False), (102, True), (103, False), (104, True), (170, True)]:
        monkeypatch.setattr(time, "monotonic", lambda second=second: second)
        troubles.warn("cause", "at %d", second) if failing else troubles.end()
    assert caplog.messages == ["at 0", "at 102", "at 170"]


def test_the_first_report_after_the_sidecar_restarts_is_not_lost():
    address = f"127.0.0.1:{free_port()}"
    with contextlib.closing(Transport(f"http://{address}", None)) as transport:
        for name in ("before", "after"):
            with SidecarProcess(push=address) as sidecar:
                assert transport.post(encode(Report(source=name), "msgpack")) == []
                assert sidecar.reports() == [{"source": name}]


def test_over_a_unix_socket_with_a_token(tmp_path):
    (token := tmp_path / "token").write_text("s3cret\n")
    with SidecarProcess("--push.token-file", token, push=f"unix:{tmp_path}/s") as sidecar:
        Reporter(Counting(), url=sidecar.push_url, token_file=token).close()
        wait_for(lambda: sidecar.scrape().value("kvcache_sequences", source="engine") == 2)


def test_a_sidecar_that_is_down_costs_one_log_line_and_gets_only_the_latest_report(caplog):
    address, function = f"127.0.0.1:{free_port()}", Counting()
    with Reporter(function, url=f"http://{address}", interval=0.005):
        wait_for(lambda: function.calls >= 4)
        with SidecarProcess(push=address) as sidecar:
            [report] = wait_for(sidecar.reports)
            assert report["schedule"]["active_seqs"] >= 4
            [warning] = warnings(caplog)
    assert address in warning


def test_failures_back_off_and_a_success_ends_that(monkeypatch):
    outcomes, waits = [False] * 5 + [True, True], []
    monkeypatch.setattr(Reporter, "_push", lambda self, final: outcomes.pop(0))
    monkeypatch.setattr(threading.Thread, "start", lambda self: None)
    reporter = Reporter(Counting(), interval=0.5)
    monkeypatch.setattr("time.monotonic", lambda: 0)
    reporter._closing.wait = lambda seconds: waits.append(seconds) or len(outcomes) == 1
    reporter._loop()
    assert waits == [1, 2, 4, 5, 5, 0.5]


def test_close_returns_while_the_sidecar_or_the_function_hangs():
    released = threading.Event()
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        for function in (Counting(), released.wait):
            reporter = Reporter(function, url=f"http://127.0.0.1:{deaf.getsockname()[1]}")
            reporter.close()
            assert reporter._thread.is_alive() and reporter._thread.daemon
        released.set()
    reporter._thread.join()


@pytest.mark.parametrize("fault", [lambda: 1 / 0, sys.exit, dict, lambda: Report(model=object())])
def test_a_function_that_fails_is_logged_once_and_tried_again(sidecar, caplog, fault):
    calls = itertools.count()
    with Reporter(lambda: fault() if next(calls) < 3 else Report(), url=sidecar.push_url, interval=0.005):
        wait_for(sidecar.reports)
    [warning] = warnings(caplog)
    assert "report function failed" in warning


def test_the_sidecars_warnings_reach_the_log_once(sidecar, caplog):
    Reporter(lambda: Report(schedule=ScheduleMetrics(cache_usage=42.0)), url=sidecar.push_url).close()
    wait_for(lambda: sidecar.scrape().value("kvgauge_reports_partial_total") == 2)
    [warning] = warnings(caplog)
    assert "schedule.cache_usage: 42.0 is out of range" in warning


def test_a_forked_child_neither_reports_nor_ends_the_parents_run(sidecar):
    script = f"""
import os, sys
from kvgauge.reports import Report, Reporter
with Reporter(lambda: Report(version=str(os.getpid())), url={sidecar.push_url!r}, interval=0.001):
    for _ in range(20):
        if os.fork() == 0:
            sys.exit()
        assert os.wait()[1] == 0
    print(flush=True)
    sys.stdin.read()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"\n"
        [report] = wait_for(sidecar.reports)
        assert (report["version"], report.get("final")) == (str(parent.pid), None)
    assert parent.returncode == 0
    assert sidecar.scrape().value("kvgauge_reports_accepted_total") == sidecar.reports()[0]["sequence"] + 1


@pytest.mark.parametrize(
    ("variables", "source"),
    [({}, "engine"), ({"RANK": "0"}, "engine"), ({"RANK": "3", "KVGAUGE_SOURCE": "main"}, "main-rank-3")],
)
def test_the_default_source(monkeypatch, variables, source):
    monkeypatch.setattr(os, "environ", variables)
    assert default_source() == source


def test_the_rank_of_a_process_group_wins_over_the_variable(monkeypatch):
    group = SimpleNamespace(is_available=lambda: True, is_initialized=lambda: True, get_rank=lambda: 2)
    monkeypatch.setitem(sys.modules, "torch.distributed", group)
    monkeypatch.setattr(os, "environ", {"RANK": "3"})
    assert default_source() == "engine-rank-2"


@pytest.mark.parametrize("url", ["127.0.0.1:19841", "ftp://127.0.0.1", "http://127.0.0.1:port", "unix:"])
def test_a_malformed_address_is_refused_at_once(url):
    with pytest.raises(ValueError, match="must read like"):
        Reporter(Counting(), url=url)


def test_a_malformed_variable_does_not_stop_the_engine(monkeypatch, caplog):
    monkeypatch.setenv("KVGAUGE_PUSH_URL", "127.0.0.1")
    with Reporter(function := Counting()):
        [warning] = warnings(caplog)
    assert ("KVGAUGE_PUSH_URL" in warning, function.calls) == (True, 0)
