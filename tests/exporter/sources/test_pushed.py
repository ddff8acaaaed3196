"""The store of pushed reports: order, expiry and limits."""

import time

import pytest

from kvgauge.exporter.sources.pushed import OutOfOrderError, PushedReports, StoreFullError
from kvgauge.reports import Report, ScheduleMetrics


class Clocked:
    def __init__(self, max_sources=256, expected=()):
        self.now = 0
        self.store = PushedReports(30, max_sources, expected, clock=lambda: self.now)

    def put(self, source, arrived=None, **fields):
        self.store.put(Report(source=source, schedule=ScheduleMetrics(cache_usage=0.95), **fields), arrived)

    def at(self, now):
        """Each rank's usage, or why it is down."""
        self.now = now
        return {
            each.report.source + (each.report.dp_rank or ""): each.down or each.report.schedule.cache_usage
            for each in self.store.sources()
        }


def test_a_report_is_served_then_stale_then_forgotten():
    clocked = Clocked()
    clocked.put("a", model="m")
    [live] = clocked.store.sources()
    assert (clocked.at(29.9), clocked.at(30)) == ({"a": 0.95}, {"a": "stale"})
    [stale] = clocked.store.sources()
    assert (stale.report, stale.reported_at) == (Report(source="a", model="m"), live.reported_at)
    assert (clocked.at(929), clocked.at(930)) == ({"a": "stale"}, {})


def test_a_report_that_waited_ages_from_when_it_arrived(caplog):
    clocked = Clocked()
    clocked.now = 56
    clocked.put("dead", arrived=0)
    clocked.put("done", arrived=0, final=True)
    clocked.put("recent", arrived=40)
    assert clocked.at(56) == {"dead": "stale", "recent": 0.95}
    assert [round(time.time() - each.reported_at) for each in clocked.store.sources()] == [56, 16]
    assert clocked.at(70) == {"dead": "stale", "recent": "stale"}
    [message] = caplog.messages
    assert "'dead' expired before it was read, after up to 56s" in message


def test_a_report_that_waited_replaces_a_newer_one_only_if_its_sequence_is_later():
    clocked = Clocked()
    clocked.now = 56
    clocked.put("a", run="x", sequence=1)
    for fields in ({}, {"run": "earlier", "sequence": 9}):
        with pytest.raises(OutOfOrderError):
            clocked.put("a", arrived=0, **fields)
    clocked.put("a", arrived=0, run="x", sequence=2)
    assert (clocked.at(85), clocked.store.sources()[0].report.sequence) == ({"a": 0.95}, 2)


def test_a_final_report_goes_without_reading_down():
    clocked = Clocked()
    clocked.put("a", final=True)
    assert (clocked.at(29), clocked.at(30)) == ({"a": 0.95}, {})


def test_while_waiting_for_a_last_scrape_final_reports_stay_and_others_still_expire():
    clocked = Clocked()
    clocked.put("done", final=True)
    clocked.put("killed")
    clocked.store.keep_finals()
    assert clocked.at(60) == {"done": 0.95, "killed": "stale"}


@pytest.mark.parametrize("final", [False, True])
def test_an_expected_source_reads_down_until_it_reports_and_is_never_forgotten(final):
    clocked = Clocked(expected=["a"])
    assert clocked.at(0) == {"a": "not_reported"}
    clocked.put("a", final=final)
    assert (clocked.at(1), clocked.at(31), clocked.at(10**6)) == ({"a": 0.95}, {"a": "stale"}, {"a": "stale"})
    assert clocked.store.forget("a")
    assert clocked.at(10**6) == {"a": "not_reported"}


def test_ranks_expire_apart_and_are_deleted_together():
    clocked = Clocked()
    clocked.put("a", dp_rank="0")
    clocked.now = 20
    clocked.put("a", dp_rank="1")
    assert clocked.at(40) == {"a0": "stale", "a1": 0.95}
    assert (clocked.store.forget("a"), clocked.at(40), clocked.store.forget("a")) == (True, {}, False)


def test_order_holds_only_within_one_run_of_one_rank():
    clocked = Clocked()
    clocked.put("a", run="x", sequence=5)
    clocked.put("a", run="x", sequence=5)
    clocked.now = 20
    with pytest.raises(OutOfOrderError):
        clocked.put("a", run="x", sequence=4)
    assert clocked.at(30) == {"a": "stale"}
    for fields in ({"run": "x", "dp_rank": "1"}, {"run": "y"}, {"run": None}):
        clocked.put("a", sequence=1, **fields)
    clocked.put("a", sequence=0)
    assert clocked.at(30) == {"a": 0.95, "a1": 0.95}


def test_two_senders_under_one_name_are_pointed_out_and_a_restart_is_not(caplog):
    clocked = Clocked()

    def warned(*runs):
        for run in runs:
            clocked.put("a", run=run)
        return bool(clocked.store.sources()[0].advice.warnings)

    assert (warned("x", "x", "y", "y", "z"), warned("y"), warned("y")) == (False, True, True)
    clocked.now = 31
    assert not warned("y")
    [message] = caplog.messages
    assert "Two senders" in message


def test_the_cap_counts_live_ranks_and_spares_known_and_expected_sources():
    clocked = Clocked(max_sources=2, expected=["must"])
    clocked.put("late")
    clocked.now = 30
    clocked.put("a", dp_rank="0")
    clocked.put("a", dp_rank="1")
    with pytest.raises(StoreFullError):
        clocked.put("a", dp_rank="2")
    for name in ("late", "must"):
        clocked.put(name)
    assert clocked.at(30) == dict.fromkeys(["late", "a0", "a1", "must"], 0.95)


def test_a_stream_of_new_names_cannot_pile_up_stale_ones():
    clocked = Clocked(max_sources=4)
    for number in range(100):
        clocked.now = number * 8
        clocked.put(f"w{number}")
    assert list(clocked.at(clocked.now)) == [f"w{number}" for number in range(92, 100)]
