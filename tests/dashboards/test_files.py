"""What must hold of every dashboard, panel and rule."""

import hashlib
import itertools
import re

import pytest
import yaml

from kvgauge.collectors.metrics.table import METRICS, REPORT_METRICS
from kvgauge.dashboards.__main__ import FOLDERS, files
from kvgauge.dashboards.promql import Scope
from tests.dashboards.support import ALERTS, BOARDS, PANELS, RULE_FILE, RULES, metric_names, promtool
from tests.support.tools import ROOT

CASES = ROOT / "tests/dashboards/alerts.test.yml"
PANEL_QUERIES = [target["expr"] for panel in PANELS.values() for target in panel["targets"]]
QUERIES = PANEL_QUERIES + [rule["expr"] for rule in RULES]


def families(expressions):
    return {re.sub("_(bucket|count|sum)$", "", name) for expression in expressions for name in metric_names(expression)}


def test_the_committed_files_are_current():
    found = [
        path for top in FOLDERS for folder in ("grafana", "prometheus") for path in (ROOT / top / folder).iterdir()
    ]
    committed = {str(path.relative_to(ROOT)): path.read_text(encoding="utf-8") for path in found}
    made = files()
    assert [name for name in committed | made if committed.get(name) != made.get(name)] == [], "run: make generate"


def test_the_dashboards_have_been_drawn_since_they_last_changed():
    recorded = dict(line.split()[::-1] for line in (ROOT / "tests/grafana/checked.sha256").read_text().splitlines())
    paths = [f"dashboards/grafana/{name}.json" for name in BOARDS]
    digests = {path: hashlib.sha256((ROOT / path).read_bytes()).hexdigest() for path in paths}
    assert digests == recorded, "run: make test-dashboards, and look at the pictures in build/dashboards"


def test_the_names_that_users_depend_on_stay():
    assert [board["uid"] for board in BOARDS.values()] == [
        "kvgauge-capacity",
        "kvgauge-layers",
        "kvgauge-misses",
        "kvgauge-overview",
        "kvgauge-tiers",
    ]
    assert [rule.get("record") or rule["alert"] for rule in RULES] == [
        "model:kvcache_prefix_query_tokens:rate5m",
        "model:kvcache_prefix_hit_tokens:rate5m",
        "model:kvcache_prefix_hit_tokens:ratio_rate5m",
        "model_tier:kvcache_tier_pinned_ratio:avg",
        "model_tier:kvcache_tier_resident_ratio:avg",
        "KVCacheSourceDown",
        "KVCacheSourceNeverReported",
        "KVCacheUsageUnreported",
        "KVGaugeExporterDown",
        "KVGaugeExporterAbsent",
        "KVGaugeCollectorFailing",
        "KVGaugeDiscoveryFailing",
        "KVGaugeDiscoverySkipsEngines",
        "KVCacheSaturated",
        "KVCacheHitRatioCollapsed",
        "KVCacheTierThrashing",
        "KVCacheDiskQueueBackpressure",
        "KVCacheTransferFailures",
    ]


def test_queries_and_the_manuals_name_only_real_metrics():
    variables = [each["query"] for board in BOARDS.values() for each in board["templating"]["list"]]
    pages = [(ROOT / f"docs/{page}.md").read_text() for page in ("runbook", "dashboards", "kubernetes")]
    assert families(QUERIES + variables + pages) <= {metric.name for metric in METRICS}


def test_the_generator_refuses_a_metric_that_does_not_exist():
    with pytest.raises(ValueError, match="kvcache_usage is not a metric"):
        Scope().series("kvcache_usage")


def test_every_metric_of_a_report_is_on_some_panel():
    assert {metric.name for metric in REPORT_METRICS} - families(PANEL_QUERIES) == set()


def test_no_query_makes_up_a_value():
    assert [query for query in QUERIES if re.search(r"vector\(|\b0 \*|\* 0(?![.\d])", query)] == []


def test_usage_as_the_backend_defines_it_is_in_no_rule_and_no_average():
    assert "kvcache_usage_ratio" not in families(rule["expr"] for rule in RULES)
    [query] = [query for query in PANEL_QUERIES if "kvcache_usage_ratio" in query]
    assert not re.search(r"\b(avg|sum)\b", query)


@pytest.mark.parametrize("name", PANELS)
def test_a_panel_explains_itself_and_shows_missing_data_as_missing(name):
    panel = PANELS[name]
    defaults = panel["fieldConfig"]["defaults"]
    assert panel["description"]
    assert "not reported" in defaults["noValue"]
    assert panel["type"] == "table" or defaults["unit"]
    assert {each["datasource"]["uid"] for each in (panel, *panel["targets"])} == {"${datasource}"}
    if panel["type"] == "timeseries":
        assert defaults["custom"]["spanNulls"] is False
        assert "stacking" not in defaults["custom"]
    else:
        assert {(target["instant"], target["range"]) for target in panel["targets"]} == {(True, False)}


def test_every_selector_follows_the_variables():
    for query in PANEL_QUERIES:
        for name, matchers in re.findall(r"\b(kv(?:cache|gauge)_\w+|up)\b(\{[^}]*\})?", query):
            variables = {"namespace", "pod", "instance"}
            if name.startswith("kvcache_") and not name.startswith("kvcache_gpu_"):
                variables.add("source")
            assert variables <= set(re.findall(r'(\w+)=~"\$\1"', matchers)), query


@pytest.mark.parametrize("name", BOARDS)
def test_a_dashboard_finds_its_data_source_and_its_panels_do_not_overlap(name):
    board = BOARDS[name]
    source, *others = board["templating"]["list"]
    assert (source["name"], source["type"], source["query"]) == ("datasource", "datasource", "prometheus")
    assert source["current"] == {"text": "default", "value": "default"}
    assert {"namespace", "pod", "model", "source"} <= {variable["name"] for variable in others}
    assert {(each["datasource"]["uid"], each["allValue"]) for each in others} == {("${datasource}", ".*")}

    panels = board["panels"]
    assert len({panel["id"] for panel in panels}) == len(panels)
    titles = [panel["title"] for panel in panels if panel["type"] != "row"]
    assert len(set(titles)) == len(titles)
    cells = [
        cell
        for at in (panel["gridPos"] for panel in panels)
        for cell in itertools.product(range(at["x"], at["x"] + at["w"]), range(at["y"], at["y"] + at["h"]))
    ]
    assert sorted(cells) == list(itertools.product(range(24), range(len(cells) // 24)))


def test_the_rules_pass_promtool():
    promtool("check", "rules", "--lint=all", "--lint-fatal", RULE_FILE)
    promtool("test", "rules", CASES)


def test_every_alert_has_a_case_that_fires_and_one_that_does_not():
    checks = [check for case in yaml.safe_load(CASES.read_text())["tests"] for check in case.get("alert_rule_test", ())]
    covered = {(check["alertname"], bool(check["exp_alerts"])) for check in checks}
    assert covered == set(itertools.product(ALERTS, (True, False)))


def test_every_alert_has_a_runbook_entry():
    assert re.findall(r"^## (KV\w+)$", (ROOT / "docs/runbook.md").read_text(), re.MULTILINE) == ALERTS


def test_the_manual_lists_every_rule():
    manual = (ROOT / "docs/dashboards.md").read_text()
    alerts = re.findall(r"^\| `(KV\w+)` \|.*\| (\w+) \|$", manual, re.MULTILINE)
    assert alerts == [(rule["alert"], rule["for"]) for rule in RULES if "alert" in rule]
    assert re.findall(r"`(model\w*:[\w:]+)`", manual) == [rule["record"] for rule in RULES if "record" in rule]
