"""What the manual says of a report with only ``residency``, checked by the alert's own query in a real Prometheus."""

import json

import yaml

from tests.support.docs import blocks
from tests.support.prometheus import Prometheus, job
from tests.support.sidecar import SidecarProcess
from tests.support.tools import ROOT


def test_each_of_the_manuals_fields_stops_the_alert(tmp_path):
    groups = yaml.safe_load((ROOT / "dashboards/prometheus/rules.yml").read_text())["groups"]
    [query] = [
        rule["expr"] for group in groups for rule in group["rules"] if rule.get("alert") == "KVCacheUsageUnreported"
    ]
    with_usage, unsupported = map(json.loads, blocks("docs/reports.md", "json"))
    with SidecarProcess("--push.ttl=10m") as sidecar:
        for report in (with_usage, unsupported, {"source": "alone", "residency": with_usage["residency"]}):
            assert sidecar.push(report).status == 204
        with Prometheus(tmp_path, job(sidecar.address)) as prometheus:
            alerting = prometheus.wait_until(lambda: prometheus.query(query))
    assert [labels["source"] for labels, _ in alerting] == ["alone"]
