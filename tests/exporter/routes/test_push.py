"""The push API of a real sidecar."""

import gzip
import http.client
import json
import zlib
from urllib.parse import quote

import msgspec
import pytest

from tests.support.processes import wait_for
from tests.support.reports import AWKWARD_NAMES, full_report
from tests.support.sidecar import SidecarProcess
from tests.support.web import request


@pytest.fixture(scope="module")
def sidecar():
    with SidecarProcess("--push.ttl", "10m") as sidecar:
        yield sidecar
        assert "ERROR" not in sidecar.log()


def usage(source, value, **fields):
    return {"source": source, "schedule": {"cache_usage": value}, **fields}


def test_usage_then_none_then_silence_is_never_the_old_value_or_zero():
    with SidecarProcess("--push.ttl", "2s") as sidecar:
        assert sidecar.push(usage("w", 0.95)).status == 204
        page = sidecar.scrape()
        assert (page.value("kvcache_usage_ratio"), page.reason("usage")) == (0.95, None)
        sidecar.push({"source": "w", "schedule": {"active_seqs": 1}})
        page = sidecar.scrape()
        assert (page.value("kvcache_usage_ratio"), page.reason("usage")) == (None, "not_reported")
        reported = page.value("kvcache_source_last_report_timestamp_seconds")

        wait_for(lambda: sidecar.scrape().value("kvcache_source_up") == 0)
        page = sidecar.scrape()
        left = {"kvcache_source_up", "kvcache_source_last_report_timestamp_seconds", "kvcache_signal_absent"}
        assert {sample.name for sample in page.find(source="w")} == left
        assert (page.reason("usage"), page.value("kvcache_source_last_report_timestamp_seconds")) == ("stale", reported)
        assert sidecar.reports() == []


@pytest.mark.parametrize(
    ("dump", "headers"),
    [
        (msgspec.msgpack.encode, {"Content_Type": "application/msgpack"}),
        (json.dumps, {"Content_Type": "application/x-www-form-urlencoded"}),
        (lambda report: gzip.compress(msgspec.json.encode(report)), {"Content_Encoding": "gzip"}),
        (lambda report: zlib.compress(msgspec.json.encode(report) + b" " * 10**6), {"Content_Encoding": "deflate"}),
        (lambda report: iter([b" " * 10**6, msgspec.json.encode(report)]), {}),
    ],
)
def test_every_way_to_send_a_report_stores_the_same(sidecar, dump, headers):
    sidecar.push(full_report("same"))
    expected = sidecar.reports()
    assert request("DELETE", f"{sidecar.reports_url}/same").status == 204
    assert sidecar.push(dump(full_report("same")), **headers).status == 204
    assert sidecar.reports() == expected


def test_a_bad_value_gets_200_and_is_absent_as_invalid(sidecar):
    answer = sidecar.push({"source": "partial", "schedule": {"cache_usage": 1.7, "active_seqs": 3}, "extra": 1})
    assert (answer.status, [text.split(":")[0] for text in answer.json()["warnings"]]) == (
        200,
        ["schedule.cache_usage", "extra"],
    )
    page = sidecar.scrape()
    assert (page.find("kvcache_usage_ratio", source="partial"), page.reason("usage", source="partial")) == (
        [],
        "invalid",
    )
    assert page.value("kvcache_sequences", source="partial") == 3


@pytest.mark.parametrize(
    ("body", "headers", "status", "reason", "message"),
    [
        (usage("kept", "high"), {}, 400, "invalid", "schedule.cache_usage"),
        ('{"source": "kept",', {}, 400, "invalid", "not valid JSON"),
        ('{"source": "kept"}', {"Content_Encoding": "gzip"}, 400, "invalid", "not gzip"),
        (gzip.compress(b'{"source": "kept"}')[:-4], {"Content_Encoding": "gzip"}, 400, "invalid", "whole gzip"),
        ('{"source": "kept"}', {"Content_Encoding": "br"}, 415, "invalid", "gzip or deflate"),
        (b" " * (4 * 2**20 + 1), {}, 413, "too_large", "4 MiB"),
        (gzip.compress(b" " * (4 * 2**20 + 1)), {"Content_Encoding": "gzip"}, 413, "too_large", "4 MiB"),
    ],
    ids=range(7),
)
def test_a_refused_report_is_counted_and_the_previous_one_stays(sidecar, body, headers, status, reason, message):
    sidecar.push(usage("kept", 0.5))
    before = sidecar.scrape().by("reason", "kvgauge_reports_refused_total")
    answer = sidecar.push(body, **headers)
    assert answer.status == status
    assert message in answer.json()["error"]
    page = sidecar.scrape()
    assert page.value("kvcache_usage_ratio", source="kept") == 0.5
    assert page.by("reason", "kvgauge_reports_refused_total") == before | {reason: before[reason] + 1}


def test_a_body_of_exactly_the_limit_is_taken(sidecar):
    assert sidecar.push(b'{"source": "edge"}'.ljust(4 * 2**20)).status == 204


def test_a_late_report_is_ignored_and_a_new_run_is_a_plain_reset(sidecar):
    def push(run, sequence, evictions):
        status = sidecar.push(
            {"source": "o", "run": run, "sequence": sequence, "residency": {"evictions": evictions}}
        ).status
        return status, sidecar.scrape().value("kvcache_evicted_blocks_total", source="o")

    assert [push("x", 41, 1000), push("x", 40, 990), push("y", 0, 3)] == [(204, 1000), (200, 1000), (204, 3)]


@pytest.mark.parametrize("name", AWKWARD_NAMES)
def test_any_name_is_exported_listed_and_deleted_as_it_is(sidecar, name):
    for rank in "01":
        sidecar.push(usage(name, 0.5, model=name, dp_rank=rank))
    page = sidecar.scrape()
    assert page.by("dp_rank", "kvcache_usage_ratio", source=name, model=name) == {"0": 0.5, "1": 0.5}
    assert [sample.labels for sample in page.find("kvcache_source_up", source=name)] == [{"source": name}]
    assert [report["source"] for report in sidecar.reports()].count(name) == 2
    url = f"{sidecar.reports_url}/{quote(name, safe='')}"
    assert [request("DELETE", url).status, request("DELETE", url).status] == [204, 404]
    assert sidecar.scrape().find(source=name) == []


def test_ten_thousand_names_meet_the_cap_and_known_sources_go_on():
    with SidecarProcess("--push.ttl", "10m") as sidecar:
        connection = http.client.HTTPConnection(sidecar.push_url.removeprefix("http://"))
        statuses = []
        for number in range(10_000):
            connection.request("POST", "/api/v1/reports", b'{"source": "w%d"}' % number)
            answer = connection.getresponse()
            statuses.append(answer.status)
            answer.read()
        assert statuses == [204] * 256 + [429] * 9744
        assert sidecar.push(usage("w0", 0.5)).status == 204
        page = sidecar.scrape()
        assert len(page.find("kvcache_source_up")) == 256
        assert page.value("kvgauge_reports_refused_total", reason="too_many_sources") == 9744
        assert sidecar.log().count("refused a report") == 1


def test_each_listener_points_to_the_other(sidecar):
    answer = request("POST", f"{sidecar.web}/api/v1/reports", '{"source": "lost"}')
    assert (answer.status, "--push.listen-address" in answer.text) == (404, True)
    assert request("POST", f"{sidecar.web}/metrics", "").status == 405
    answer = request("GET", f"{sidecar.push_url}/metrics")
    assert (answer.status, "web listener" in answer.json()["error"]) == (404, True)
    assert sidecar.scrape().find(source="lost") == []


@pytest.mark.parametrize(
    ("fields", "explains_usage"),
    [
        ({"schedule": {"cache_useage": 0.5}}, True),
        ({"shedule": {"cache_usage": 0.5}}, True),
        ({"schedule": {"cache_usage": 98}}, True),
        ({"schedule": {"a_newer_figure": 1}}, False),
        ({"tiers": {"device": {"pinned_ratio": 98}}}, False),
    ],
)
def test_the_status_has_the_warning_that_the_sender_got_until_it_is_mended(sidecar, fields, explains_usage):
    def status():
        return next(each for each in sidecar.get("/api/v1/status").json()["sources"] if each["source"] == "warned")

    [warning] = sidecar.push({"source": "warned"} | fields).json()["warnings"]
    assert (status()["warnings"], warning in status()["signals"]["usage"]["text"]) == ([warning], explains_usage)
    assert warning in sidecar.detail("warned")
    sidecar.push({"source": "warned"})
    assert status()["warnings"] == []
