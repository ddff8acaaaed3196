"""The forecast from KV events, against simulated LRU caches that really have each size."""

import itertools
import random

import pytest

from kvgauge.collectors.adapters._sglang_info import ServerInfo
from kvgauge.collectors.diagnosis import diagnose
from kvgauge.collectors.snapshot import Snapshot
from tests.collectors.events.support import FORECAST, Follower, ScriptedEngine, forecast_of
from tests.collectors.support import warnings_of
from tests.support.events import CLEARED, removed, stored, vllm_page
from tests.support.simulated_engine import SimulatedEngine, chats

SGLANG = "sglang:max_total_num_tokens 100\nsglang:page_size 1\nsglang:prompt_tokens_total 0\n"


def finding(page):
    return diagnose(Snapshot(page.sources), page.sources[0]).signals["forecast"]


def serve(engine, follower, prompts, requests):
    follower.take(*map(engine.serve, itertools.islice(prompts, requests)))
    return follower.read(engine.page())


def cycle(blocks):
    """Prompts of 10 blocks that go round that many blocks, which an LRU cache of fewer never hits."""
    return itertools.cycle([list(range(start, start + 10)) for start in range(0, blocks, 10)])


@pytest.mark.parametrize("host_blocks", [0, 100])
def test_the_forecast_equals_what_larger_caches_really_hit(host_blocks):
    engine = SimulatedEngine(64, host_blocks)
    forecast = forecast_of(serve(engine, Follower(engine.page()), chats(random.Random(0), 80, 24), 600))
    assert forecast["hits"] < forecast["device", 2] < forecast["device", 4] < forecast["device", 8]
    assert forecast == {name: engine.truth[name] for name in forecast}
    assert len(forecast) == 5 + 3 * bool(host_blocks)


def test_after_a_lost_batch_the_counters_stand_still_until_the_largest_scale_can_count():
    engine, prompts = SimulatedEngine(100), cycle(600)
    follower = Follower(engine.page())
    before = forecast_of(serve(engine, follower, prompts, 120))
    engine.serve(next(prompts))
    for _ in range(7):
        page = serve(engine, follower, prompts, 10)
        assert forecast_of(page) == before
    assert follower.replica.run.state == "known"
    after = forecast_of(serve(engine, follower, prompts, 10))
    assert [after[name] - before[name] for name in ("queries", ("device", 4), ("device", 8))] == [1600, 0, 1600]


def test_after_a_late_start_each_scale_joins_when_it_can_count_and_shares_the_others_lookups():
    engine, prompts = SimulatedEngine(100), cycle(600)
    for prompt in itertools.islice(prompts, 120):
        engine.serve(prompt)
    follower = Follower(engine.page())
    page = serve(engine, follower, prompts, 5)
    assert (forecast_of(page), page.reason("forecast")) == ({}, "incomplete")
    turnovers = [serve(engine, follower, prompts, 10) for _ in range(8)]
    assert [len(page.find(FORECAST)) for page in turnovers] == [1, 1, 1, 2, 2, 2, 2, 3]
    assert "would have served 0%, against 0% now (4 times: 0%, 8 times: 100%)" in finding(turnovers[-1]).text


def test_after_a_late_start_reloads_of_unseen_host_blocks_hide_no_gain():
    engine, prompts = SimulatedEngine(100, host_blocks=300), chats(random.Random(0), 150, 16)
    for prompt in itertools.islice(prompts, 500):
        engine.serve(prompt)
    follower = Follower(engine.page())
    follower.take(engine.clear())
    before, truth_before = forecast_of(follower.read(engine.page())), engine.truth.copy()
    after, truth = forecast_of(serve(engine, follower, prompts, 150)), engine.truth - truth_before
    assert (before["queries"], after["hits"]) == (0, truth["hits"])
    assert after["device", 8] == truth["device", 8] > 1.3 * truth["hits"]


def test_a_scale_that_joins_after_a_change_in_traffic_carries_no_surplus():
    engine = SimulatedEngine(100)
    engine.serve([-1])
    follower, looping = Follower(engine.page()), cycle(600)
    serve(engine, follower, looping, 25)
    serve(engine, follower, itertools.repeat(list(range(-10, 0))), 500)
    for _ in range(12):
        before = forecast_of(serve(engine, follower, looping, 10))
    after = forecast_of(serve(engine, follower, ([block] for block in itertools.count(10**6)), 200))
    assert (after["queries"] - before["queries"], after["device", 8] - before["device", 8]) == (3200, 0)


def test_no_first_window_begins_while_batches_are_waiting():
    engine, prompts = SimulatedEngine(100), cycle(600)
    engine.serve([-1])
    follower = Follower(engine.page())
    follower.replica.run.agreement.busy = True
    assert serve(engine, follower, prompts, 30).reason("forecast") == "incomplete"
    follower.replica.run.agreement.busy = False
    assert follower.read(engine.page()).reason("forecast") is None


def test_no_window_begins_or_ends_at_a_page_that_is_older_than_the_events():
    engine = SimulatedEngine(100)
    follower, old_page = Follower(engine.page()), engine.page()
    follower.take(*map(engine.serve, itertools.islice(cycle(600), 500)))
    follower.read(old_page)
    assert forecast_of(follower.read(engine.page()))["device", 8] == engine.truth["device", 8] > 0


def test_a_window_begins_once_the_events_have_caught_up_with_their_page():
    engine = SimulatedEngine(100)
    engine.serve([-1])
    follower = Follower(engine.page())
    messages = list(map(engine.serve, itertools.islice(cycle(600), 30)))
    follower.take(*messages[:15])
    assert follower.read(engine.page()).reason("forecast") == "incomplete"
    follower.take(*messages[15:])
    assert follower.read(engine.page()).reason("forecast") is None


def test_a_page_is_wanted_as_soon_as_the_forecast_can_begin():
    engine, prompts = SimulatedEngine(100), cycle(600)
    for prompt in itertools.islice(prompts, 120):
        engine.serve(prompt)
    follower, wanted = Follower(engine.page()), []
    for _ in range(2):
        follower.take(*map(engine.serve, itertools.islice(prompts, 6)))
        wanted.append(follower.replica.needs_page)
    follower.read(engine.page())
    assert [*wanted, follower.replica.needs_page] == [False, True, False]


@pytest.mark.parametrize(("blocks", "kept"), [(100, True), (200, False)])
def test_the_counters_outlive_a_restart_only_at_the_same_size(blocks, kept):
    first, second = SimulatedEngine(100), SimulatedEngine(blocks, clock=5000)
    follower = Follower(first.page())
    serve(first, follower, cycle(300), 60)
    follower.read(second.page())
    forecast = forecast_of(serve(second, follower, cycle(300), 90))
    assert forecast == {name: second.truth[name] + kept * first.truth[name] for name in forecast}


@pytest.mark.parametrize(
    ("lower_tier", "figures", "hit_tokens"),
    [
        ([], {}, 32),
        ([stored(1, 2, medium="CPU")], {}, 32),
        ([stored(1, 2, medium="CPU")], {"external": 32}, 32),
        ([], {"external": 32}, 32),
    ],
    ids=["recomputed", "recomputed though a tier claims it", "reloaded", "reloaded without events"],
)
def test_a_returning_block_counts_once(lower_tier, figures, hit_tokens):
    engine = ScriptedEngine()
    engine.send(stored(1, 2), *lower_tier)
    engine.send(removed(2, 1))
    engine.send(stored(1, 2))
    assert engine.scrape(64, **figures).value(FORECAST, scale="2") == hit_tokens


@pytest.mark.parametrize(("queries", "hit_tokens"), [(32, 0), (64, 32)], ids=["resumed", "looked up again"])
def test_after_a_preemption_only_the_stores_that_were_looked_up_count(queries, hit_tokens):
    engine = ScriptedEngine()
    engine.send(stored(1, 2))
    engine.send(removed(2, 1))
    engine.send(stored(1, 2))
    assert engine.scrape(queries, preemptions=1).value(FORECAST, scale="2") == hit_tokens


def test_evictions_that_make_room_for_the_next_batch_do_not_deepen_its_blocks():
    engine = ScriptedEngine(blocks=4)
    engine.send(stored(1, 2, 3, 4))
    engine.send(removed(4, 3, 2, 1), stored(5, 6, 7, 8))
    engine.send(removed(8, 7, 6, 5))
    engine.send(stored(1, 2, 3, 4))
    assert engine.scrape(192).value(FORECAST, scale="2") == 64


@pytest.mark.parametrize(
    ("events", "has_forecast"),
    [([], False), ([stored(7, 8, medium="CPU"), removed(7, medium="CPU")], False), ([stored(1, medium="CPU")], True)],
    ids=["no events", "other hashes", "the device's hashes"],
)
def test_a_host_tier_has_a_forecast_only_if_its_blocks_can_be_followed(events, has_forecast):
    engine = ScriptedEngine(more_lines='vllm:kv_offload_config_info{cpu_kv_cache_size_tokens="6400"} 1\n')
    engine.send(stored(1), *events)
    assert (("host", 2) in forecast_of(engine.scrape(16))) == has_forecast


def test_a_queue_is_remembered_after_it_has_drained():
    engine = ScriptedEngine()
    engine.send(stored(1))
    page = engine.read(vllm_page(queries=16).replace('waiting{engine="0"} 0', 'waiting{engine="0"} 3'))
    assert ("likely low" in finding(page).text, warnings_of(page)) == (True, "")
    assert "likely low" in warnings_of(engine.scrape(16))


def test_a_paused_forecast_says_so():
    engine = ScriptedEngine()
    engine.send(stored(1))
    engine.scrape(100)
    engine.sequence += 1
    engine.send(stored(2))
    assert "The forecast stands still" in warnings_of(engine.scrape(200))
    engine.send(CLEARED)
    assert "The forecast stands still" not in warnings_of(engine.scrape(300))


@pytest.mark.parametrize(
    "event",
    [
        stored(1, group_idx=1),
        stored(1, kv_cache_spec_kind="sliding_window"),
        ["BlockStored", [1], None, [], 16, None, "GPU", None, None, 0, "mamba"],
    ],
    ids=["groups", "window", "array"],
)
def test_a_model_that_has_no_forecast_is_forgotten_at_a_restart(event):
    engine = ScriptedEngine()
    engine.send(event)
    assert engine.scrape().reason("forecast") == "unsupported"
    engine.scrape(queries=0)
    engine.sequence = 0
    engine.send(stored(1, group_idx=0, kv_cache_spec_kind="full_attention"))
    assert forecast_of(engine.scrape(16))["queries"] == 16


@pytest.mark.parametrize(("kind", "reason"), [(None, "unsupported"), ("full_attention", None)])
def test_a_window_on_the_page_counts_unless_the_events_say_that_all_is_cached(kind, reason):
    page = vllm_page().replace('block_size="16"', 'block_size="16",sliding_window="128"')
    engine = ScriptedEngine()
    engine.send(stored(1, kv_cache_spec_kind=kind))
    assert engine.read(page).reason("forecast") == reason


@pytest.mark.parametrize(
    ("lines", "policy", "cause"),
    [("", "lru", None), ("", "lfu", "policy is lfu"), ("sglang:mamba_available_tokens 64", "lru", "hybrid")],
)
def test_sglang_has_a_forecast_only_for_one_lru_pool(lines, policy, cause):
    found = finding(Follower().read(SGLANG + lines, info=ServerInfo(radix_eviction_policy=policy)))
    assert found.reason == ("unsupported" if cause else None)
    assert cause is None or cause in found.fix


def test_an_eviction_policy_that_could_not_be_read_is_pointed_out():
    assert "assumes LRU" in warnings_of(Follower().read(SGLANG))
    assert warnings_of(Follower().read(SGLANG, info=ServerInfo(radix_eviction_policy="lru"))) == ""
