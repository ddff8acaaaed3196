"""The sentences and warnings of a diagnosis."""

import msgspec
import pytest

from kvgauge.collectors.diagnosis import diagnose
from kvgauge.collectors.snapshot import Snapshot, Source
from kvgauge.reports import Report


def diagnosis(**fields):
    source = Source(msgspec.convert({"source": "a", **fields}, Report))
    return diagnose(Snapshot([source]), source)


def test_a_usage_without_a_pinned_share_says_what_that_costs():
    schedule, tiers = {"cache_usage": 0.5}, {"device": {"pinned_ratio": 0.5}}
    assert "no pinned_ratio" in diagnosis(schedule=schedule).signals["usage"].text
    assert "no pinned_ratio" not in diagnosis(schedule=schedule, tiers=tiers).signals["usage"].text


@pytest.mark.parametrize(
    ("fields", "warning"),
    [
        ({"prefix_cache": {"query_tokens": 10, "hit_tokens": {"device": 6, "host": 5}}}, "more hits than"),
        ({"tiers": {"host": {"block_lifetimes": {"buckets": {"1": 5, "5": 2}, "count": 7, "sum": 9}}}}, "host tier's"),
        ({"tiers": {"host": {"block_lifetimes": {"count": 7}}}}, "need count, sum"),
    ],
)
def test_values_that_contradict_each_other_are_pointed_out(fields, warning):
    [found] = diagnosis(**fields).warnings
    assert warning in found


def test_an_empty_tier_is_shown_and_one_that_does_not_exist_is_not():
    residency = {"current_device_bytes": 0, "current_disk_bytes": 0}
    assert diagnosis(residency=residency).signals["residency"].text == "device 0 B, disk 0 B"
    tiers = {"device": {"capacity_bytes": 1024}}
    assert diagnosis(residency=residency, tiers=tiers).signals["residency"].text == "device 0 B"


@pytest.mark.parametrize(("queries", "ending"), [(100, "60%, against 40% now."), (500, "60%.")])
def test_the_forecast_is_set_against_the_real_hits_only_of_the_same_tokens(queries, ending):
    found = diagnosis(
        prefix_cache={"query_tokens": queries, "hit_tokens": {"device": 40}},
        forecast={"query_tokens": 100, "hit_tokens": {"2": 60}},
    )
    assert found.signals["forecast"].text.endswith(f"would have served {ending}")
