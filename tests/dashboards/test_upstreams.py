"""What the dashboards and alerts make of other engines: captures, through the sidecar, into a real Prometheus.

Each step of a capture is scraped once and stored half a minute after the last, so that every run sees the same rates.
"""

import contextlib
import json
from collections import defaultdict

import pytest
from prometheus_client.core import Metric
from prometheus_client.openmetrics.exposition import generate_latest

from tests.dashboards.support import PANELS, RULES, promtool, queries
from tests.support.events import Publisher, recorded
from tests.support.processes import wait_for
from tests.support.prometheus import Prometheus
from tests.support.sidecar import SidecarProcess
from tests.support.upstream import CAPTURES, FakeUpstream

START, STEP = 1_700_000_000, 30
WITH_EVENTS = "vllm-0.32.0-sizing"

OF_ANY_SOURCE = {"Sources up", "Sources down", "Sidecars down", "Pods left out", "Sources", "Signals that are absent"}
SEQUENCES = {"Waiting", "Sequences"}
PINNED = {"Pinned", "Pinned by source", "Pinned beside resident"}
RESIDENT = {"Resident", "Fill of each tier", "Pinned beside resident"}
HITS = {"Hit ratio", "Hit ratio by tier", "Hit ratio by source", "Prompt tokens"}
TIMES = {"First token", "Queue", "Time to first token", "First token by source", "Cost of a miss"}
VLLM = SEQUENCES | PINNED | HITS | TIMES | {"Usage by source", "Preemptions"}
# Its counter of preemptions appears with the first one, and a rate needs two samples.
SGLANG = SEQUENCES | PINNED | RESIDENT | HITS | TIMES | {"Usage by source"}
REPORTED = {
    "vllm-0.32.0": VLLM,
    "vllm-0.35.0": VLLM,
    WITH_EVENTS: VLLM | RESIDENT,
    "sglang-1.0.1": SGLANG,
    "sglang-1.0.1-driven": SGLANG - {"Queue", "Cost of a miss"},  # Nothing fed its scheduler any times.
    "lmdeploy-0.18.0": SEQUENCES | HITS | TIMES | {"Usage by source"},
    "lmcache-0.5.7.post1": HITS,
    "llamacpp-b9222": SEQUENCES | {"Cost of a miss"},
}
STEPS = {name: list(json.loads((CAPTURES / name / "expected.json").read_text())["steps"]) for name in REPORTED}


def scrapes():
    """The sidecar's page at each step. An engine whose capture has ended stays at its last."""
    with contextlib.ExitStack() as stack:
        engines = {name: stack.enter_context(FakeUpstream()).show(name, STEPS[name][0]) for name in STEPS}
        publisher = stack.enter_context(Publisher())
        flags = [f"--upstream={name}={upstream.url}" for name, upstream in engines.items()]
        flags += [f"--events={WITH_EVENTS}={publisher.endpoint}", "--upstream.timeout=30s", "--no-collector.nvml"]
        for ours, theirs in {"dp_rank": "instance", "model": "model_name"}.items():
            page = "".join(
                f'vllm:kv_cache_usage_perc{{{theirs}="{name}"}} {n}\n' for name, n in [("a", 0.25), ("b", 0.75)]
            )
            flags.append(f"--upstream=by-{ours}={stack.enter_context(FakeUpstream(page)).url}")
        sidecar = stack.enter_context(SidecarProcess(*flags))
        publisher.wait_for_subscriber()
        for index in range(max(map(len, STEPS.values()))):
            if index == 1:
                publisher.send(*recorded(WITH_EVENTS))
                wait_for(lambda: sidecar.scrape().value("kvgauge_event_batches_total") == len(publisher.history))
            for name, upstream in engines.items():
                upstream.show(name, STEPS[name][min(index, len(STEPS[name]) - 1)])
            yield sidecar.scrape()


class PastSamples:
    """The scrapes as a collector of timed samples, with the labels and the ``up`` that Prometheus would add."""

    def collect(self):
        series = defaultdict(list)
        for index, page in enumerate(scrapes()):
            for name, labels, value, *_ in (*page.samples, ("up", {}, 1)):
                series[name].append((labels | {"job": "kvgauge", "instance": "host"}, value, START + index * STEP))
        for name, samples in series.items():
            family = Metric(name, "", "unknown")
            for sample in sorted(samples, key=lambda sample: sorted(sample[0].items())):
                family.add_sample(name, *sample)
            yield family


@pytest.fixture(scope="module")
def show(tmp_path_factory):
    """A query's results for one capture, by ``label``, as of a step: by default the capture's last."""
    folder = tmp_path_factory.mktemp("prometheus")
    (folder / "history").write_bytes(generate_latest(PastSamples()))
    promtool("tsdb", "create-blocks-from", "openmetrics", folder / "history", folder / "data")
    with Prometheus(folder) as prometheus:

        def results(expression, upstream, step=None, label=""):
            at = START + STEP * STEPS[upstream].index(step or STEPS[upstream][-1])
            # A stored history has no marks where a series ends; a short look back does the same.
            found = prometheus.query(expression, time=at, lookback_delta=STEP // 2)
            return {labels.get(label, ""): value for labels, value in found}

        yield results


@pytest.mark.parametrize("upstream", REPORTED)
def test_the_overview_shows_what_an_upstream_reports_and_nothing_else(show, upstream):
    shown = {
        panel.removeprefix("overview/")
        for panel in PANELS
        if panel.startswith("overview/")
        and any(
            show(query, upstream, step)
            for query in queries(panel, source=upstream).values()
            for step in STEPS[upstream]
        )
    }
    assert shown == REPORTED[upstream] | OF_ANY_SOURCE | {"Age of the last report"}


@pytest.mark.parametrize(
    ("upstream", "step", "pinned", "resident", "hit_ratio"),
    [
        ("vllm-0.32.0", "0-fresh", 0, None, None),
        ("vllm-0.32.0", "1-after-sequential", 0, None, 1792 / 4866),
        ("vllm-0.32.0", "5-after-pressure", 0, None, 3552 / 9075),
        ("vllm-0.35.0", "0-fresh", 0, None, None),
        ("sglang-1.0.1", "0-fresh", None, None, None),
        ("sglang-1.0.1", "1-after-sequential", 0, 1991 / 2048, 1760 / 4866),
        ("sglang-1.0.1", "5-after-pressure", 0, 1686 / 2048, 3360 / 9075),
        ("lmdeploy-0.18.0", "2-later", None, None, 3520 / 6000),
        ("lmcache-0.5.7.post1", "3-idle", None, None, 3328 / 6144),
        ("llamacpp-b9222", "4-mid-pressure-b", None, None, None),
    ],
)
def test_the_headline_figures_are_the_true_ones(show, upstream, step, pinned, resident, hit_ratio):
    titles = ("Pinned", "Resident", "Hit ratio")
    shown = [show(queries(f"overview/{title}", source=upstream)["A"], upstream, step).get("") for title in titles]
    assert shown == pytest.approx([pinned, resident, hit_ratio])


def test_data_parallel_ranks_are_averaged_in_the_stat_and_apart_in_the_graph(show):
    upstream = "vllm-0.35.0"
    [each] = queries("overview/Pinned by source", source=upstream).values()
    assert show(each, upstream, "1-loaded", "dp_rank") == {"0": 0.375, "1": 0.125}
    assert show(queries("overview/Pinned", source=upstream)["A"], upstream, "1-loaded") == {"": 0.25}
    assert show(queries("overview/Sources up", source=upstream)["A"], upstream) == {"": 1}


def test_a_first_tokens_time_is_split_into_queue_and_prefill(show):
    lines = queries("overview/Time to first token", source="vllm-0.32.0")
    shown = {name: show(query, "vllm-0.32.0", "5-after-pressure")[""] for name, query in lines.items()}
    assert shown == pytest.approx({"first token": 109.26 / 40, "queue": 33.25 / 40, "prefill": 65.17 / 40}, rel=0.01)
    [cost] = queries("overview/Cost of a miss", source="vllm-0.32.0").values()
    assert show(cost, "vllm-0.32.0", "5-after-pressure")[""] == pytest.approx(65.17 / 5.523, rel=0.01)


@pytest.mark.parametrize("label", ["dp_rank", "model"])
def test_the_engines_of_one_page_are_apart_in_every_graph_by_source(show, label):
    for title in ("Usage by source", "Pinned by source"):
        [each] = queries(f"overview/{title}", source=f"by-{label}").values()
        assert show(each, "vllm-0.32.0", label=label) == {"a": 0.25, "b": 0.75}


def test_kv_events_fill_the_capacity_dashboard(show):
    """The same requests really hit 19,616 of 29,583 tokens at twice the size, and 21,952 at four times."""
    true = {
        "At half": None,
        "At the present size": 13088 / 29583,
        "At twice": 19616 / 29583,
        "At 4 times": 21952 / 29583,
    }
    shown = {title: show(queries(f"capacity/{title}", source=WITH_EVENTS)["A"], WITH_EVENTS).get("") for title in true}
    assert shown == pytest.approx(true, abs=0.01)


@pytest.mark.parametrize("rule", [rule for rule in RULES if "alert" in rule], ids=lambda rule: rule["alert"])
def test_no_healthy_engine_meets_an_alerts_condition(show, rule):
    longest = max(STEPS, key=lambda upstream: len(STEPS[upstream]))
    assert [found for step in STEPS[longest] if (found := show(rule["expr"], longest, step, "source"))] == []
