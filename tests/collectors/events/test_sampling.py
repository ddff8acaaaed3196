"""Tracking a sample of the blocks, when there are more than the limit."""

import itertools
import random

import pytest

from kvgauge.forecast.sampling import HashSample
from tests.collectors.events.support import BLOCKS, STORED, Follower, ScriptedEngine, forecast_of
from tests.collectors.support import warnings_of
from tests.support.events import batch, removed, stored, vllm_page
from tests.support.simulated_engine import SimulatedEngine, chats


@pytest.mark.parametrize(
    "hashes",
    [
        range(16_000),
        range(0, 16_000 << 20, 1 << 20),
        range(-16_000, 0),
        [number.to_bytes(32, "little") for number in range(16_000)],
    ],
    ids=["consecutive", "strided", "negative", "bytes"],
)
def test_a_sample_has_its_share_and_lies_within_any_thicker_one(hashes):
    thin, thick = HashSample(16).keys(hashes), HashSample(4).keys(hashes)
    assert len(set(thin)) == pytest.approx(1000, rel=0.1)
    assert set(thin) < set(thick)


def test_the_rule_is_the_same_in_every_process_and_release():
    assert [number for number in range(40) if HashSample(8).keys([number])] == [0, 5, 13, 18, 26, 34, 39]


def test_a_sample_keeps_every_tier_and_every_scale_close():
    engine = SimulatedEngine(8000, host_blocks=12_000)
    whole, sampled = Follower(engine.page()), Follower(engine.page(), max_blocks=40_000)
    for prompt in itertools.islice(chats(random.Random(0), 500, 200, system_prompt=20), 2000):
        sampled.take(frames := engine.serve(prompt))
        whole.take(frames)
        assert len(sampled.replica.run.tracker) <= 40_000
    assert (whole.replica.run.tracker.sample.weight, sampled.replica.run.tracker.sample.weight) == (1, 4)
    for follower, points in ((whole, 0.2), (sampled, 1.5)):
        page = follower.read(engine.page())
        forecast = forecast_of(page)
        assert (page.by("tier", BLOCKS), len(forecast), warnings_of(page)) == ({"device": 8000, "host": 12_000}, 8, "")
        truth = {name: engine.truth[name] for name in forecast}
        assert forecast == pytest.approx(truth, abs=points / 100 * truth["queries"])


def test_a_sample_counts_blocks_after_a_late_start_too():
    engine, prompts = SimulatedEngine(8000), chats(random.Random(0), 500, 200, system_prompt=400)
    for prompt in itertools.islice(prompts, 300):
        engine.serve(prompt)
    follower = Follower(engine.page(), max_blocks=7000)
    follower.take(*map(engine.serve, itertools.islice(prompts, 300)))
    page = follower.read(engine.page())
    assert page.value(BLOCKS) == 8000
    assert "Only 1 block in 16 is tracked" in warnings_of(page)


@pytest.mark.parametrize("medium", ["GPU", "CPU"])
def test_stores_of_blocks_that_are_there_do_not_inflate_a_sampled_count(medium):
    follower, chance = Follower(vllm_page(40_000, queries=0), max_blocks=100_000), random.Random(0)
    follower.replica.run.tracker.sample = HashSample(4)
    prompts = [[chance.getrandbits(64) for _ in range(chance.choice([2, 100]))] for _ in range(600)]
    for sequence, prompt in enumerate(prompts * 4):
        follower.take(batch(sequence, stored(*prompt, medium=medium)))
    page = follower.read(vllm_page(40_000, queries=10**6, hits=10**5))
    assert max(page.by("tier", BLOCKS).values()) == pytest.approx(sum(map(len, prompts)), rel=0.02)


@pytest.mark.parametrize(("repeats", "error"), [(1, 0.003), (3000, 0.05)], ids=["once", "all along"])
def test_announced_hits_hide_no_short_prompt_from_a_sampled_counter(repeats, error):
    follower, chance = Follower(vllm_page(40_000, queries=0)), random.Random(0)
    follower.replica.run.tracker.sample = HashSample(8)
    hot = [chance.getrandbits(64) for _ in range(30)]
    for sequence in range(3000):
        new = stored(*(chance.getrandbits(64) for _ in range(5)))
        follower.take(batch(sequence, new, *[stored(*hot)] * (sequence <= repeats)))
        if sequence % 1000 == 999:
            page = follower.read(vllm_page(40_000, queries=600 * sequence, hits=500 * sequence))
    assert (page.value(STORED), page.value(BLOCKS)) == pytest.approx((15_030, 15_030), rel=error)


def test_the_sample_is_whole_again_after_a_restart():
    engine = ScriptedEngine()
    engine.replica.run.tracker.max_blocks = 150
    engine.send(stored(*range(100)))
    engine.send(removed(*range(100)), stored(*range(100, 200)))
    assert (engine.blocks(), engine.replica.run.tracker.sample.weight) == ({"device": 100}, 8)
    engine.scrape(queries=0)
    assert engine.replica.run.tracker.sample.weight == 1
