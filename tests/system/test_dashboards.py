"""Every query of the dashboards and rules, on a real Prometheus that scrapes the real engine."""

import itertools
import math
import re
import time
from dataclasses import dataclass

import pytest

from tests.dashboards.support import BOARDS, PANELS, RULE_FILE, RULES, interpolate, metric_names, queries
from tests.support.fleet import FileSidecar
from tests.support.processes import Process, wait_for
from tests.support.prometheus import Prometheus, job
from tests.support.reports import full_report
from tests.support.sidecar import SidecarProcess
from tests.support.tools import KVGAUGE

# Our engine preempts nothing, sends no KV events, has no peers, and here no GPU or remote tier. A report with every
# field has these.
NOT_FROM_THE_ENGINE = re.compile(
    r"kvcache_(gpu_|remote_|preemptions|duplicate|changed|tier_(stored|removed|block_lifetime))"
)
WHY_ABSENT = "misses/Why causes are absent"  # It is empty until the engine is killed.
USAGE = {"kvcache_usage_ratio", "kvcache_tier_pinned_ratio"}
# On a loaded machine a scrape or a report can be late. The moments that the tests look at are not among those.
SCRAPED = "min(min_over_time(up[4s])) == 1"
DEAD = f'{SCRAPED} and count(ALERTS{{alertname="KVCacheSourceDown"}}) == 2 and count(kvcache_source_up == 0) == 2'
BUSY = f"""
{SCRAPED} and min(min_over_time(kvcache_source_up[4s])) == 1
and count(rate(kvcache_demand_hits_total[5m]) > 0) == 3
and count(rate(kvcache_forecast_query_tokens_total[5m]) > 0) == 3
and count(model:kvcache_prefix_hit_tokens:ratio_rate5m) == 2
and count(ALERTS{{alertname="KVCacheUsageUnreported"}})
"""


@dataclass
class ObservedEngines:
    """The demo is scraped as outside Kubernetes, and the full report as a pod. At ``busy`` all had served requests."""

    prometheus: Prometheus
    busy: float
    dead: float

    def show(self, expression, at=None):
        return self.prometheus.query(expression, time=at or self.busy)

    def draw(self, expression, start, end):
        return self.prometheus.api("query_range", query=expression, start=start, end=end, step=1)["result"]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    flags = ["--push.ttl=4s", "--no-collector.nvml"]
    with FileSidecar(tmp_path_factory.mktemp("discovery"), flags=flags) as beside_demo, SidecarProcess() as pod:
        in_pod = {"targets": [pod.address], "labels": {"namespace": "inference", "pod": "full-0"}}
        jobs = job(beside_demo.address, name="demo"), {"job_name": "kvgauge", "static_configs": [in_pod]}
        with (
            Process([KVGAUGE, "demo", "--tiny", "--duration=0", f"--push={beside_demo.push_url}"]) as demo,
            Prometheus(tmp_path_factory.mktemp("prometheus"), *jobs, rule_files=[str(RULE_FILE)]) as prometheus,
        ):
            numbers = itertools.count(1)

            def moment(condition):
                assert pod.push(full_report(start=next(numbers))).status == 204
                # A scrape is stored after the time that it bears, so the latest seconds may yet change.
                past = time.time() - 2
                return prometheus.query(condition, time=past) and past

            busy = demo.wait_until(lambda: moment(BUSY), timeout=180)
            demo.kill()
            dead = wait_for(lambda: moment(DEAD), timeout=60)
            yield ObservedEngines(prometheus, busy, dead)


def from_the_engine(expression):
    names = metric_names(expression)
    if re.search('cause="(other_replica|changed_prefix)"', expression):
        return False
    # A queue alone is enough for the panel that also looks at preemptions.
    return "kvcache_sequences" in names or not any(map(NOT_FROM_THE_ENGINE.match, names))


@pytest.mark.parametrize("panel", [panel for panel in PANELS if panel != WHY_ABSENT])
def test_a_panel_shows_data(fleet, panel):
    for expression in queries(panel, model="tiny-random", source="demo", instance=instance(fleet, "demo")).values():
        values = [value for _, value in fleet.show(expression)]
        assert bool(values) == from_the_engine(expression), expression
        assert all(map(math.isfinite, values)), expression
    for legend, expression in queries(panel).items():
        drawn = fleet.draw(expression, fleet.busy - 10, fleet.busy)
        assert drawn, expression
        for label in set(re.findall(r"{{(\w+)}}", legend)) - {"rank"}:
            assert all(label in series["metric"] for series in drawn), legend


def instance(fleet, job_name):
    [(labels, _)] = fleet.show(f'up{{job="{job_name}"}}')
    return labels["instance"]


def test_the_usage_panels_show_nothing_for_a_source_that_leaves_usage_out(fleet):
    chosen = {"source": "demo-without-usage", "instance": instance(fleet, "demo")}
    shown = {
        (panel, legend): [value for _, value in fleet.show(expression)]
        for panel in PANELS
        for legend, expression in queries(panel, **chosen).items()
        if metric_names(expression) & USAGE
    }
    assert shown == {
        ("overview/Pinned", "A"): [],
        ("overview/Pinned beside resident", "pinned"): [],
        ("overview/Usage by source", "{{where}} {{source}} {{model}} {{rank}}"): [],
        ("overview/Pinned by source", "{{where}} {{source}} {{model}} {{rank}}"): [],
        ("capacity/Resident beside pinned", "{{tier}} pinned"): [],
        ("overview/Pods left out", "A"): [1],
    }
    absent = fleet.show(queries("overview/Signals that are absent", **chosen)["A"])
    assert ("usage", "not_reported") in {(labels["signal"], labels["reason"]) for labels, _ in absent}


def test_once_the_engine_is_killed_no_panel_shows_its_cache(fleet):
    chosen = {"instance": instance(fleet, "demo")}
    shown = {
        panel: [value for _, value in series]
        for panel in PANELS
        if panel != "overview/Age of the last report"
        for expression in queries(panel, **chosen).values()
        if (series := fleet.show(expression, fleet.dead))
    }
    counts = {"Sources up": [0], "Sources down": [2], "Sidecars down": [0], "Pods left out": [1], "Sources": [0, 0]}
    assert shown == {f"overview/{title}": values for title, values in counts.items()} | {WHY_ABSENT: [1, 1]}


@pytest.mark.parametrize("name", BOARDS)
def test_the_variables_offer_what_is_there(fleet, name):
    offered = {}
    for variable in BOARDS[name]["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        offered[label] = set(fleet.prometheus.api(f"label/{label}/values", **{"match[]": interpolate(name, series)}))
    assert {"0", "1"} <= offered.pop("layer") if name == "layers" else "layer" not in offered
    assert offered == {
        "namespace": {"inference"},
        "pod": {"full-0"},
        "instance": {instance(fleet, "demo"), instance(fleet, "kvgauge")},
        "source": {"demo", "demo-without-usage", "worker-0"},
        "model": {"tiny-random", "smollm2"},
    }


def test_every_rule_runs_and_reads_series_that_exist(fleet):
    loaded = [rule for group in fleet.prometheus.api("rules")["groups"] for rule in group["rules"]]
    assert [rule["health"] for rule in loaded] == ["ok"] * len(RULES)
    for rule in RULES:
        selectors = re.findall(r"\b(?:model\w*:[\w:]+|kv(?:cache|gauge)_\w+)(?:\{[^}]*\})?", rule["expr"])
        assert selectors
        for selector in (*selectors, *filter(None, [rule.get("record")])):
            ours = [labels for labels, _ in fleet.show(selector) if "namespace" not in labels]
            assert ours or (not from_the_engine(selector) and fleet.show(selector)), selector


def test_only_the_source_without_usage_is_reported_as_such(fleet):
    pending = fleet.show('ALERTS{alertname=~"KVGauge.*Down|KVGaugeCollector.*|KVCacheSource.*|KVCacheUsage.*"}')
    assert [(labels["alertname"], labels["source"]) for labels, _ in pending] == [
        ("KVCacheUsageUnreported", "demo-without-usage")
    ]
