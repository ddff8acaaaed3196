"""Every dashboard, drawn with Grafana's packages from a real Prometheus. The pictures go to build/dashboards."""

import copy

import pytest

from tests.dashboards.support import BOARDS, PANELS
from tests.grafana import history
from tests.grafana.browser import bundle, drawing
from tests.support.prometheus import Prometheus
from tests.support.tools import ROOT

PICTURES = ROOT / "build/dashboards"
# The fleet has no GPU and no remote tier, and its KV events give no forecast for a smaller cache.
NOT_IN_THE_FLEET = {
    "overview": {"GPU memory", "GPU utilization", "PCIe traffic"},
    "tiers": {"Remote traffic", "Remote failures", "Remote calls skipped"},
    "capacity": {"At a quarter", "At half"},
}

# The first test also waits for the history.
pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def draw(tmp_path_factory):
    page, storage = tmp_path_factory.mktemp("page"), tmp_path_factory.mktemp("prometheus")
    bundle(page)
    history.store_history(storage)
    with Prometheus(storage) as prometheus, drawing(page, prometheus.url) as function:
        yield function


def faults(shown):
    """Whatever the page threw, and each panel's errors and hidden text."""
    found = {title: panel["errors"] + panel["cut_off"] for title, panel in shown["panels"].items()}
    return {place: texts for place, texts in (found | {"the page": shown["thrown"]}).items() if texts}


def empty_panels(name, shown):
    """The panels that have no data. Each of them must say so, and each of the others must show its data."""
    assert {f"{name}/{title}" for title in shown["panels"]} == {key for key in PANELS if key.startswith(f"{name}/")}
    for title, panel in shown["panels"].items():
        saved = PANELS[f"{name}/{title}"]
        if not panel["measured"]:
            assert panel["text"] == saved["fieldConfig"]["defaults"]["noValue"], title
        elif saved["type"] == "stat":
            assert panel["text"][0].isdigit(), title
        else:
            assert panel["has_plot"] == (saved["type"] == "timeseries"), title
            assert "Value" not in panel["text"], title  # Grafana's name for a line or column that was given none.
            assert all(" ".join(each.split()) in " ".join(panel["text"].split()) for each in panel["measured"]), title
    return {title for title, panel in shown["panels"].items() if not panel["measured"]}


def only(name, *titles):
    """A copy of a dashboard with its first row's heading and these panels, and then each of them."""
    dashboard = copy.deepcopy(BOARDS[name])
    panels = {panel["title"]: panel for panel in dashboard["panels"] if panel["type"] != "row"}
    kept = [panels[title] for title in titles]
    return dashboard | {"panels": [dashboard["panels"][0], *kept]}, *kept


@pytest.mark.parametrize("name", BOARDS)
def test_a_dashboard_shows_the_fleet(draw, name):
    shown = draw(BOARDS[name], history.FLEET, PICTURES / f"{name}.png")
    assert faults(shown) == {}
    assert empty_panels(name, shown) == NOT_IN_THE_FLEET.get(name, set())
    assert {*history.FLEET_PODS, history.SGLANG_POD, history.ENGINE_POD} <= set(shown["variables"]["pod"])


@pytest.mark.parametrize("name", NOT_IN_THE_FLEET)
def test_a_made_up_report_fills_the_panels_that_the_fleet_leaves_empty(draw, name):
    shown = draw(BOARDS[name], history.MADE_UP, PICTURES / f"{name}-made-up.png")
    assert faults(shown) == {}
    assert empty_panels(name, shown) & NOT_IN_THE_FLEET[name] == set()


@pytest.mark.parametrize("name", BOARDS)
def test_without_samples_every_panel_says_that_nothing_is_reported(draw, name):
    shown = draw(BOARDS[name], history.EMPTY, PICTURES / f"{name}-empty.png")
    assert faults(shown) == {}
    assert empty_panels(name, shown) == set(shown["panels"])


def test_the_overview_counts_what_is_down_and_lists_it_first(draw):
    dashboard, *_ = only("overview", "Sources down", "Sidecars down", "Sources")
    texts = {title: panel["text"] for title, panel in draw(dashboard, history.FLEET)["panels"].items()}
    assert (texts["Sources down"], texts["Sidecars down"]) == ("1", "1")
    down, _, _ = texts["Sources"].partition("reporting")
    assert all(text in down for text in (history.SILENT_SOURCE, "not_reported", history.SGLANG_POD, "not scraped"))


def test_planted_faults_are_found(draw):
    titles = ("Sequences", "Waiting", "Resident", "Sources")
    dashboard, unparsable, several_values, long_title, narrow = only("overview", *titles)
    unparsable["targets"][0]["expr"] += ")"
    several_values["targets"][0]["expr"] = "kvcache_sequences"
    long_title["title"] = "A title that is far too long for so small a panel"
    narrow["gridPos"]["w"] = 8
    found = faults(draw(dashboard, history.FLEET))
    assert "parse error" in found["Sequences"][0]
    assert any("a single figure has" in text for text in found["the page"])
    assert long_title["title"] in found[long_title["title"]]
    assert "Sources" in found


@pytest.mark.parametrize(("default", "chosen"), [("Beta", "Beta"), ("Logs", "Alpha")])
def test_the_default_data_source_is_queried_if_it_is_a_prometheus_and_else_the_first(draw, default, chosen):
    known = {"Alpha": "prometheus", "Beta": "prometheus", "Gamma": "prometheus", "Logs": "loki"}
    dashboard, _ = only("overview", "Sources down")
    shown = draw(dashboard, history.FLEET, data_sources=known, default=default)
    assert shown["data_sources"] == [chosen]
    assert shown["panels"]["Sources down"]["text"] == "1"
