"""Residency from KV events where they are late, partial or misleading."""

import itertools
import random

import pytest

from tests.collectors.events.support import BLOCKS, STORED, Follower, ScriptedEngine, forecast_of
from tests.collectors.support import CAPACITY, RESIDENT, warnings_of
from tests.support.events import CLEARED, batch, removed, stored, vllm_page
from tests.support.simulated_engine import SimulatedEngine, chats

OWN_HOST_TIER = 'vllm:kv_offload_cpu_cache_usage_perc{engine="0"} 0\n'
OTHER_CONNECTOR = 'vllm:external_prefix_cache_queries_total{engine="0"} 5\n'


def sglang_page(cached, running=0):
    figures = {"max_total_num_tokens": 100, "page_size": 1, "prompt_tokens_total": 500, "num_running_reqs": running}
    figures |= {"kv_used_tokens": 5 * running, "kv_evictable_tokens": cached - 5 * running}
    return "".join(f"sglang:{name} {value}\n" for name, value in figures.items())


@pytest.mark.parametrize("hot", [3, 40])
def test_after_a_late_start_one_turnover_brings_residency_back_whatever_stays_hot(hot):
    engine, prompts = SimulatedEngine(100), chats(random.Random(0), 50, 8, system_prompt=hot)
    for prompt in itertools.islice(prompts, 200):
        engine.serve(prompt)
    follower, until = Follower(engine.page()), engine.truth["removed_blocks"] + 100
    while engine.truth["removed_blocks"] < until:
        page = follower.read(engine.page())
        assert (page.reason("residency"), page.reason("forecast")) == ("incomplete", "incomplete")
        follower.take(engine.serve(next(prompts)))
    page = follower.read(engine.page())
    assert (page.value(BLOCKS), page.value(RESIDENT), page.reason("forecast")) == (100, 1, None)
    assert "an estimate" in warnings_of(page)


def test_removals_from_a_nearly_empty_cache_do_not_make_it_full():
    engine = ScriptedEngine()
    engine.sequence += 1
    for start in range(0, 500, 5):
        engine.send(removed(*range(start - 5, start)), stored(*range(start, start + 5)))
    assert engine.scrape().reason("residency") == "incomplete"


def test_a_sliding_window_is_not_taken_to_be_full_when_it_evicts():
    engine = ScriptedEngine()
    engine.sequence += 1
    for start in range(0, 280, 70):
        new = stored(*range(start, start + 70), kv_cache_spec_kind="sliding_window")
        engine.send(removed(*range(start - 70, start)), new)
    assert engine.blocks() == {"device": 70}


@pytest.mark.parametrize(("running", "blocks"), [(0, 40), (1, None)])
def test_an_idle_sglang_confirms_the_count_at_once(running, blocks):
    follower = Follower()
    follower.take(batch(7, stored(*range(40), size=1)))
    assert follower.read(sglang_page(40, running)).value(BLOCKS) == blocks


@pytest.mark.parametrize(
    ("page", "blocks"), [(sglang_page(9, running=1), 2), (vllm_page(), None)], ids=["sglang", "vllm"]
)
def test_only_sglangs_first_batch_may_be_missed_even_before_the_first_page(page, blocks):
    follower = Follower()
    follower.take(batch(1, stored(1, 2, size=1)))
    assert follower.read(page).value(BLOCKS) == blocks


def test_a_busy_sglang_gets_an_estimate_that_its_page_does_not_contradict():
    follower = Follower(sglang_page(95, running=2))
    for number in range(1, 5):
        gone, new = (range(start * 60, start * 60 + 60) for start in (number - 1, number))
        follower.take(batch(10 + number, removed(*gone), stored(*new, size=1)))
    page = follower.read(sglang_page(95, running=2).replace(" 500", " 740"))
    assert (page.value(BLOCKS), page.reason("forecast")) == (95, None)


def test_after_a_flush_sglangs_stale_gauges_are_not_shown_beside_no_blocks():
    follower = Follower()
    follower.take(batch(0, stored(*range(22), size=1)), batch(1, CLEARED))
    page = follower.read(sglang_page(22))
    assert (page.value(BLOCKS), page.value(RESIDENT)) == (0, 0)


def test_requests_that_fill_no_block_do_not_make_a_publisher_silent():
    engine = ScriptedEngine()
    engine.send(stored(1))
    engine.scrape()
    page = vllm_page(queries=10_000) + 'vllm:request_success_total{engine="0"} 900\n'
    assert engine.read(page).value(BLOCKS) == 1
    assert engine.read(vllm_page(queries=20_000)).reason("residency") == "incomplete"


@pytest.mark.parametrize("empty_batches", [False, True])
def test_a_publisher_that_falls_silent_between_two_pages_moves_no_forecast(empty_batches):
    engine = ScriptedEngine()
    for start in range(0, 1000, 100):
        engine.send(removed(*range(max(start - 100, 0), start)), stored(*range(start, start + 100)))
    before = forecast_of(engine.scrape(16_000))
    engine.send(removed(999), stored(1000))
    assert forecast_of(engine.scrape(24_000)) == before
    if empty_batches:
        engine.send()
    else:
        engine.replica.run.agreement.quiet = True
    page = engine.scrape(24_000 + empty_batches)
    assert (page.reason("residency"), page.reason("forecast")) == ("incomplete", "incomplete")


def test_events_that_arrive_after_their_page_are_still_counted():
    engine = SimulatedEngine(100)
    follower = Follower(engine.page())
    messages = [engine.serve(prompt) for prompt in itertools.islice(chats(random.Random(0), 50, 8), 300)]
    follower.read(engine.page())
    follower.take(*messages)
    forecast = forecast_of(follower.read(engine.page()))
    assert forecast == {name: engine.truth[name] for name in forecast} != {}


def test_a_replay_adds_to_the_counters_only_if_the_sidecar_saw_the_run_begin():
    history = [batch(0, stored(1, 2)), batch(1, removed(2))]
    for first_page, counted in ((vllm_page(queries=0), 2), (vllm_page(), 0), (None, 0)):
        follower = Follower(first_page)
        follower.take(*history, replayed=True)
        page = follower.read(vllm_page())
        assert (page.value(BLOCKS), page.value(STORED)) == (1, counted)


@pytest.mark.parametrize(
    ("lines", "few", "many"), [(OWN_HOST_TIER, 100, 2000), ("", 100, None), (OTHER_CONNECTOR, None, None)]
)
def test_a_host_tier_without_removals_is_believed_as_far_as_the_page_vouches_for_it(lines, few, many):
    engine = ScriptedEngine(more_lines=lines)
    engine.send(stored(1), stored(*range(100), medium="CPU"))
    assert engine.blocks().get("host") == few
    engine.send(stored(*range(100, 2000), medium="CPU"))
    assert engine.blocks() == {"device": 1} | ({"host": many} if many else {})
    assert len(engine.replica.run.tracker) == 1 + (many or 0)


def test_a_tier_that_was_not_believed_comes_back_once_it_has_turned_over():
    engine = ScriptedEngine()
    engine.send(stored(1), stored(*range(2000), medium="CPU"))
    for start in range(2000, 6500, 100):
        gone = removed(*range(start - 2000, start - 1900), medium="CPU")
        engine.send(gone, stored(*range(start, start + 100), medium="CPU"))
    assert engine.blocks() == {"device": 1, "host": 2000}


@pytest.mark.parametrize(
    ("size", "lines", "blocks"),
    [
        (64, "", 8),
        (0, 'vllm:kv_offload_config_info{cpu_num_chunks="10",cpu_kv_cache_size_tokens="640"} 1\n', 8),
        (0, "", None),
    ],
    ids=["from the events", "from the page", "unknown"],
)
def test_chunks_are_counted_in_the_devices_blocks_or_not_at_all(size, lines, blocks):
    engine = ScriptedEngine(more_lines=lines)
    engine.send(stored(1), stored(7, 8, medium="CPU", size=size))
    page = engine.scrape()
    assert (page.value(BLOCKS, tier="host"), page.value(STORED, tier="host")) == (blocks, blocks)
    assert ("how many tokens" in warnings_of(page)) == (blocks is None)


def test_a_host_tier_of_unstated_size_has_no_fill_until_it_has_turned_over():
    engine = ScriptedEngine(more_lines=OWN_HOST_TIER)
    engine.send(stored(1), stored(*range(200), medium="CPU"))
    page = engine.scrape()
    assert (page.find(CAPACITY, tier="host"), page.find(RESIDENT, tier="host")) == ([], [])
    assert "size and fill are absent" in warnings_of(page)
    engine.send(removed(*range(200), medium="CPU"), stored(*range(200, 350), medium="CPU"))
    page = engine.scrape()
    assert (page.value(CAPACITY, tier="host"), page.value(RESIDENT, tier="host")) == (3200, 0.75)


def test_a_host_tier_has_no_capacity_in_tokens_if_nothing_gives_the_length_of_a_block():
    page = vllm_page().partition("vllm:cache_config_info")[0] + OWN_HOST_TIER
    follower = Follower(page)
    follower.take(batch(0, stored(1, 2, medium="CPU", size=None)), batch(1, removed(1, 2, medium="CPU")))
    follower.take(batch(2, stored(3, medium="CPU", size=None)))
    page = follower.read(page)
    assert (page.value(CAPACITY, tier="host"), page.value(RESIDENT, tier="host")) == (None, 0.5)


def test_announced_hits_cannot_overfill_the_cache_between_two_pages():
    engine = ScriptedEngine()
    for _ in range(20):
        engine.send(stored(*range(10)))
    engine.send(removed(*range(5)))
    assert engine.blocks() == {"device": 5}
