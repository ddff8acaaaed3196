"""Recent figures, graphs and states, on a clock that the test moves."""

import json
import tracemalloc

import msgspec
import pytest

from kvgauge.collectors.signals import decode_report
from kvgauge.collectors.snapshot import Advice, Snapshot, Source
from kvgauge.exporter.status.history import FleetHistory
from kvgauge.exporter.status.page import StatusView
from kvgauge.reports import Report


def source(name="w", queries=0, hits=0, usage=0.5, waiting=0, preemptions=0, **more):
    fields = {
        "source": name,
        "schedule": {"cache_usage": usage, "waiting_seqs": waiting, "preemptions": preemptions},
        "prefix_cache": {"query_tokens": queries, "hit_tokens": {"device": hits}},
    }
    report, warnings = decode_report(json.dumps(fields | more).encode())
    return Source(report, 1.0, advice=Advice(left_out=tuple(warnings)))


def down(name="w"):
    return Source(Report(source=name), 1.0, "unreachable")


class Watched:
    """Sources that are recorded every 5 s."""

    def __init__(self):
        self.now, self.history = -5, FleetHistory(0)

    def see(self, *sources):
        self.now += 5
        self.sources = sources
        self.history.record(sources, self.now)
        return self

    def page(self, opened=()):
        return StatusView(Snapshot(self.sources), self.history, opened, lambda *_: []).refresh()

    @property
    def row(self):
        return self.page().rows[0]


def test_the_last_minute_holds_nothing_of_the_hours_before_it():
    watched = Watched()
    for step in range(2000):
        watched.see(source(queries=1000 * step, hits=800 * step))
    assert (watched.row.state, watched.row.cells[3:], watched.row.hit_graph) == ("up", ["80%", "80%"], "p" * 45)
    for step in range(1, 13):
        watched.see(source(queries=1_999_000 + 1000 * step, hits=1_599_200 + 50 * step))
    assert (watched.row.state, watched.row.cells[3:]) == ("hits fell", ["5%", "79.6%"])
    assert watched.row.hit_graph == "p" * 42 + "DDD"


@pytest.mark.parametrize(
    ("later", "recent"),
    [
        ([], "measuring"),
        ([source(queries=100, hits=80)], "no lookups"),
        ([source(queries=200, hits=80)], "0%"),
        ([source(queries=110, hits=100)], "unreliable"),
        ([source(queries=10, hits=1)], "measuring"),
        ([source(queries=10, hits=1), source(queries=20, hits=4)], "30%"),
        ([source(queries=900, hits=90, run="another")], "measuring"),
        ([down(), source(queries=900, hits=90)], "measuring"),
        ([source(prefix_cache=None, absent={"prefix_hits": "disabled"})], "disabled"),
    ],
)
def test_a_recent_ratio_is_never_made_up(later, recent):
    watched = Watched().see(source(queries=100, hits=80))
    for each in later:
        watched.see(each)
    assert watched.row.cells[3] == recent


@pytest.mark.parametrize(
    "after",
    [[source("w", 15_000, 12_000, run="b")], [source("w", 100, 80)], [source("w", 15_000, 12_000, dp_rank="1")]],
)
def test_nothing_of_an_earlier_run_or_of_a_rank_that_left_counts_as_recent(after):
    watched = Watched()
    for step in range(2):
        other = [source("w", 15_000, 12_000, dp_rank="1")] if after[0].report.dp_rank else []
        watched.see(source(queries=11_000 * step, preemptions=step), *other)
    recent = ["0", "no lookups"] if other else ["measuring"] * 2
    assert (watched.see(*after).row.state, watched.row.cells[2:]) == ("up", [*recent, "80%"])


def test_a_source_whose_counters_cannot_be_true_is_flagged_and_left_out_of_the_whole():
    watched = Watched()
    for step in (1, 2):
        misses = {"query_tokens": step, "tokens": {"evicted": 99 * step}}
        watched.see(source("a", 1000 * step, 50 * step), source("b", 10 * step, 900 * step, misses=misses))
    assert (watched.row.name, watched.row.state, watched.row.cells[3:]) == ("b", "check", ["unreliable"] * 2)
    assert "(5% since start)" in watched.page().summary
    assert "No source measures why" in watched.page().summary


def test_one_reading_is_not_drawn_as_a_line():
    watched, only = Watched(), source(usage=1)
    for _ in range(12):
        watched.see(only)
    assert watched.row.usage_graph == "z  "


def test_growth_between_two_reports_that_are_far_apart_is_not_recent():
    late = Source(source(queries=900, hits=90).report, reported_at=300.0)
    assert Watched().see(source(queries=100, hits=80)).see(late).row.cells[3] == "measuring"


def test_each_graph_has_its_own_points_and_an_outage_or_a_pause_leaves_a_gap():
    watched = Watched()
    for usage in [0] * 4 + [0.001] * 5 + [None] + [1] * 6:
        watched.see(down() if usage is None else source(usage=usage))
    assert (watched.row.usage_graph, watched.row.hit_graph) == ("AB z", "")
    watched.now += 60
    assert watched.see(source(usage=1)).row.usage_graph == "AB z   z"
    watched.now += 86400
    assert watched.see(source(usage=1)).row.usage_graph == "z"


def test_an_upstreams_ranks_keep_their_graphs_through_an_outage():
    watched = Watched()
    for is_up in [True] * 4 + [False] * 4 + [True]:
        watched.see(*([source(usage=usage, dp_rank=str(usage)) for usage in (0, 1)] if is_up else [down()]))
    rows = watched.page([watched.row.key]).ranks[watched.row.key]
    assert [each.usage_graph for each in (watched.row, *rows)] == ["z z", "A A", "z z"]


def test_a_rank_that_is_down_leaves_a_gap_in_its_sources_graph_and_not_relief():
    watched, gone = Watched(), source(dp_rank="0").gone_down("stale")
    for first in [None] * 4 + [gone] * 4 + [None]:
        watched.see(first or source(usage=1, dp_rank="0"), source(usage=0.1, dp_rank="1"))
    assert watched.row.usage_graph == "z z"


def test_a_source_has_the_sums_of_its_ranks_and_the_state_of_the_worst():
    watched = Watched().see(source(dp_rank="0"), source(dp_rank="1"))
    watched.see(source(dp_rank="0", queries=300, hits=300, waiting=1), source("w", 100, 0, 0.95, 7, 2, dp_rank="1"))
    assert (watched.row.state, watched.row.note) == ("saturated", "rank 1: 7 waiting, 2 preempted")
    assert (watched.row.ranks, watched.row.cells) == (2, ["95%", "8", "2", "75%", "75%"])


@pytest.mark.parametrize(
    ("fields", "state"),
    [
        ({"usage": 1}, "up"),
        ({"usage": 0.5, "waiting": 50}, "up"),
        ({"usage": 1, "waiting": 50, "tiers": {"device": {"pinned_ratio": 0.2}}}, "up"),
        ({"usage": 0.95, "waiting": 1}, "saturated"),
        ({"usage": 0.95, "preemptions": 4}, "saturated"),
        ({"preemptions": 4}, "preempting"),
        ({"absent": {"forecast": "disabled", "gpu": "unreachable", "usage": "invalid"}}, "up"),
        ({"absent": {"forecast": "unreachable"}}, "check"),
        ({"tiers": {"device": {"pinned_ratio": 98}}}, "check"),
        ({"final": True}, "finished"),
    ],
)
def test_only_trouble_gets_a_state_of_trouble(fields, state):
    assert Watched().see(source(preemptions=3)).see(source(**{"preemptions": 3} | fields)).row.state == state


def test_memory_does_not_grow_with_time_or_with_names_that_have_gone():
    watched, used = Watched(), []
    tracemalloc.start()
    try:
        for step in range(600):
            passing = [source(f"gone-{step}"), source("a", dp_rank=str(step)), source("a", dp_rank="stays")]
            watched.see(source(queries=10**6 + step), *passing, down("b") if step % 2 else source("b", model=str(step)))
            if step % 200 == 199:
                used.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert used[2] - used[1] < 20_000


def test_a_refresh_of_400_busy_sources_is_under_100_kib():
    watched = Watched()
    for step in range(46):
        watched.now += 15
        figures = {"queries": 10**7 * step, "hits": 7_654_321 * step, "usage": 0.876, "waiting": 12}
        watched.see(
            *(source(f"inference/llama-70b-decode-5d8f7c9b6-{n:05}", model="a" * 40, **figures) for n in range(400))
        )
    page = watched.page([watched.row.key])
    assert (len(page.rows), len(page.rows[-1].hit_graph), len(page.details)) == (400, 45, 1)
    assert len(msgspec.json.encode(page)) < 100 * 1024
