"""Recordings of busy engines, against the figures of real runs at each size."""

import json

import pytest

from kvgauge.collectors.diagnosis import diagnose
from kvgauge.collectors.snapshot import Snapshot
from tests.collectors.events.support import BLOCKS, STORED, TIER_FORECAST, Follower, forecast_of
from tests.collectors.support import CAPACITY, RESIDENT, warnings_of
from tests.support.events import RECORDINGS, recording

TRUTH = json.loads((RECORDINGS / "truth.json").read_text())


def play(name, every=1):
    """The scrape after a recording, of whose pages between the first and the last only one in ``every`` is read."""
    first, *entries, last = recording(name)
    follower, pages = Follower(first), 0
    for entry in entries:
        if not isinstance(entry, str):
            follower.take(entry)
        elif (pages := pages + 1) % every == 0:
            follower.read(entry)
    return follower.read(last)


def points_off(page, name, tier="device"):
    truth, forecast = TRUTH[name], forecast_of(page)
    assert forecast["queries"] == truth["prompt_tokens"]
    real = truth["cached_tokens_by_scale" if tier == "device" else "cached_tokens_by_host_scale"]
    return {
        int(scale): 100 * (forecast[tier, int(scale)] - hits) / forecast["queries"]
        for scale, hits in real.items()
        if scale != "1"
    }


def forecast_finding(page):
    return diagnose(Snapshot(page.sources), page.sources[0]).signals["forecast"]


@pytest.mark.parametrize("name", [name for name in TRUTH if "resident_blocks_at_end" in TRUTH[name]])
def test_the_resident_blocks_are_exact(name):
    assert play(name).value(BLOCKS, tier="device") == TRUTH[name]["resident_blocks_at_end"]


@pytest.mark.parametrize(
    ("name", "limits"),
    [
        ("vllm-0.32.0-concurrent-a", {2: 1.5, 4: 1}),
        ("sglang-1.0.1-concurrent-a", {2: 1, 4: 1}),
        ("vllm-0.32.0-concurrent-c", {2: 6, 4: 1}),
        ("vllm-0.32.0-long-replies", {2: 1.5, 4: 1}),
        ("vllm-0.32.0-offload", {2: 1}),
        ("vllm-0.32.0-offload-chunks", {2: 1}),
    ],
)
def test_the_forecast_is_close_to_the_real_runs(name, limits):
    errors = points_off(play(name), name)
    print(f"{name}: {errors}")
    assert all(abs(errors[scale]) <= limit for scale, limit in limits.items()), errors


def test_twice_the_host_is_forecast_beside_twice_the_device():
    page = play("vllm-0.32.0-offload")
    print(errors := points_off(page, "vllm-0.32.0-offload", "host"))
    assert abs(errors[2]) <= 1
    assert "One tier alone: twice the device 68.1%, twice the host 70.7%." in forecast_finding(page).text


def test_the_forecast_does_not_depend_on_how_often_it_is_scraped():
    often, seldom, once = (forecast_of(play("vllm-0.32.0-long-replies", every)) for every in (1, 7, 1000))
    assert often == seldom == once


def test_preemptions_make_the_forecast_likely_low():
    assert "likely low" in forecast_finding(play("vllm-0.32.0-concurrent-c")).text
    assert "likely low" not in forecast_finding(play("reannounced-hits")).text


@pytest.mark.parametrize(("name", "cause"), [("sliding-window", "sliding_window"), ("hybrid", "cache groups")])
def test_a_cache_that_is_not_one_lru_list_has_no_forecast(name, cause):
    finding = forecast_finding(play(f"vllm-0.32.0-{name}"))
    assert finding.reason == "unsupported"
    assert cause in finding.fix


@pytest.mark.parametrize("name", ["vllm-0.32.0-offload", "vllm-0.32.0-offload-chunks"])
def test_the_same_host_memory_reads_the_same_in_any_chunks(name):
    page = play(name)
    assert [page.value(metric, tier="host") for metric in (BLOCKS, CAPACITY, RESIDENT)] == [192, 192 * 32, 1]
    assert page.value(STORED, tier="host") - page.value("kvcache_tier_removed_blocks_total", tier="host") == 192


def test_a_tier_that_never_announces_a_removal_has_no_residency():
    page = play("store-only-events")
    assert (page.by("tier", BLOCKS), page.find(TIER_FORECAST)) == ({"device": 64}, [])
    assert "host tier's blocks are absent: it has announced stores but no removal" in warnings_of(page)


def test_hits_that_are_announced_as_stores_are_no_copies():
    page = play("reannounced-hits")
    assert (page.value(BLOCKS), page.value(RESIDENT), page.value(STORED)) == (10, 0.05, 10)
