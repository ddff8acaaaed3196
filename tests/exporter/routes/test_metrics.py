"""The metrics page: its formats, and the golden scrape."""

import gzip
import re
from pathlib import Path
from urllib.parse import urlencode

import pytest
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from kvgauge.collectors.metrics.render import render
from kvgauge.collectors.metrics.samples import collect_cache, collect_sources
from kvgauge.collectors.metrics.table import METRICS
from kvgauge.collectors.snapshot import Snapshot, Source
from kvgauge.exporter.routes.metrics import run_collectors
from kvgauge.reports import Report, ScheduleMetrics
from tests.support.prometheus import lint
from tests.support.reports import full_report
from tests.support.sidecar import SidecarProcess
from tests.support.web import Scrape, request

PROMETHEUS_3 = (
    "application/openmetrics-text;version=1.0.0;escaping=allow-utf-8;q=0.6,"
    "application/openmetrics-text;version=0.0.1;q=0.5,text/plain;version=1.0.0;escaping=allow-utf-8;q=0.4,"
    "text/plain;version=0.0.4;q=0.3,*/*;q=0.2"
)


@pytest.fixture(scope="module")
def sidecar():
    with SidecarProcess("--push.ttl", "10m") as sidecar:
        sidecar.push(full_report())
        sidecar.push({"source": "idle", "schedule": {"active_seqs": 0}})
        yield sidecar


def cache_lines(page):
    """Without what depends on the machine: the time, and whether it has a GPU."""
    lines = re.sub(r"(timestamp_seconds\{.*\}) \S+", r"\1", page).splitlines()
    return [line for line in lines if "kvcache_" in line and not re.search(r'signal="gpu"|uuid="(?!GPU-1")', line)]


def test_the_golden_scrape(sidecar):
    golden = (Path(__file__).parents[1] / "golden.prom").read_text()
    assert cache_lines(sidecar.scrape().text) == cache_lines(golden)


def test_promtool_finds_nothing(sidecar):
    assert lint(sidecar.scrape().text) == (0, "")


def test_only_declared_metrics_and_no_label_of_service_discovery(sidecar):
    page = sidecar.scrape()
    names = set(re.findall(r"# TYPE (kv\S+)", page.text))
    assert names <= {metric.name for metric in METRICS}
    assert names >= {metric.name for metric in METRICS if metric.name.startswith("kvcache_")}
    assert not {"job", "instance", "pod", "namespace"} & {label for each in page.samples for label in each.labels}
    assert {sample.timestamp for sample in page.samples} == {None}
    assert set(page.by("collector", "kvgauge_scrape_collector_success").values()) == {1}
    assert page.value("kvgauge_reports_accepted_total") == 2


@pytest.mark.parametrize(
    ("accept", "content_type"),
    [
        ("", "text/plain; version=0.0.4"),
        ("text/html,*/*;q=0.8", "text/plain; version=0.0.4"),
        (PROMETHEUS_3, "application/openmetrics-text; version=1.0.0"),
        ("application/openmetrics-text", "application/openmetrics-text; version=1.0.0"),
        ("application/openmetrics-text;q=0.1, text/plain;version=1.0.0;q=0.9", "text/plain; version=1.0.0"),
        ("application/openmetrics-text;q=0", "text/plain; version=0.0.4"),
        ("application/openmetrics-text;version=2.0.0,application/vnd.google.protobuf;q=x", "text/plain; version=0.0.4"),
    ],
)
def test_negotiation(sidecar, accept, content_type):
    answer = sidecar.get("/metrics", Accept=accept)
    assert answer.headers["Content-Type"].startswith(content_type)
    assert answer.text.endswith("# EOF\n") == ("openmetrics" in content_type)


def test_openmetrics_is_strictly_valid_and_has_the_same_samples(sidecar):
    families = text_string_to_metric_families(sidecar.get("/metrics", Accept=PROMETHEUS_3).text)
    strict = [each[:3] for family in families for each in family.samples if each.name.startswith("kvcache_")]
    assert strict == [each[:3] for each in sidecar.scrape().samples if each.name.startswith("kvcache_")]


def test_gzip_only_when_accepted(sidecar):
    answer = sidecar.get("/metrics", Accept_Encoding="br, gzip")
    assert answer.headers["Content-Encoding"] == "gzip"
    assert cache_lines(gzip.decompress(answer.body).decode()) == cache_lines(sidecar.scrape().text)
    assert sidecar.get("/metrics", Accept_Encoding="gzip;q=0").headers["Content-Encoding"] is None


def test_probes_and_head(sidecar):
    assert [sidecar.get(path).status for path in ("/-/healthy", "/-/ready", "/nothing")] == [200, 200, 404]
    assert request("HEAD", f"{sidecar.web}/metrics").status == 200


def test_a_collector_that_fails_halfway_gives_nothing_and_the_others_go_on():
    def broken(snapshot):
        yield from collect_sources(snapshot)
        raise RuntimeError

    snapshot = Snapshot([Source(Report(source="w", schedule=ScheduleMetrics(cache_usage=0.5)))])
    page = Scrape(
        b"".join(render(run_collectors({"broken": broken, "cache": collect_cache}, snapshot), False)).decode()
    )
    assert page.by("collector", "kvgauge_scrape_collector_success") == {"broken": 0, "cache": 1}
    assert (page.value("kvcache_usage_ratio"), page.value("kvcache_source_up")) == (0.5, None)


@pytest.mark.parametrize("accept", ["text/plain", PROMETHEUS_3])
@pytest.mark.parametrize(
    ("asked", "names"),
    [
        (["kvcache_usage_ratio", "kvcache_layer_tier_bytes"], {"kvcache_usage_ratio", "kvcache_layer_tier_bytes"}),
        (["kvcache_queue_seconds"], {"kvcache_queue_seconds_count", "kvcache_queue_seconds_sum"}),
        (["kvcache_queue_seconds_sum", "kvgauge_build_info"], {"kvcache_queue_seconds_sum", "kvgauge_build_info"}),
        (["kvcache_usage", "no_such_metric"], set()),
    ],
)
def test_name_in_the_query_keeps_only_those_metrics_whole(sidecar, accept, asked, names):
    answer = sidecar.get("/metrics?" + urlencode([("name[]", name) for name in asked]), Accept=accept)
    assert Scrape(answer.text).samples == [each for each in sidecar.scrape().samples if each.name in names]
    assert {each.name for each in Scrape(answer.text).samples} == names
    assert answer.text.endswith("# EOF\n") == (accept == PROMETHEUS_3)
