"""The causes of misses when events are lost, late or sampled: true figures, or none."""

import itertools
import random

import pytest

from kvgauge.collectors.events.fleet import Fleet
from tests.collectors.events.misses.support import DUPLICATES, MISSES, FollowedFleet, at_random, causes_of
from tests.collectors.support import warnings_of
from tests.support.simulated_fleet import conversations

CAUSES = ("other_replica", "evicted", "cleared", "first_seen")


def points_off(found, truth):
    shares = (found[cause] / found["queries"] - truth[cause] / truth["queries"] for cause in CAUSES)
    return 100 * max(map(abs, shares))


def play_until_all_count(fleet, turns):
    for round_number in range(100):
        fleet.play(turns, 20, at_random(round_number))
        if all(page.find(MISSES) and "stand still" not in warnings_of(page) for page in fleet.pages()):
            return
    raise AssertionError("the causes never came back")


def error_from_now_on(fleet, turns, count=600):
    found, truth = fleet.causes(), fleet.engines.truth.copy()
    fleet.play(turns, count, at_random(0))
    return points_off(fleet.causes() - found, fleet.engines.truth - truth)


def test_after_a_late_start_they_are_absent_and_then_true():
    fleet, turns = FollowedFleet(0), conversations(random.Random(1))
    replicas = [fleet.engines.add(200) for _ in range(3)]
    for replica, (_, prompt, reply) in zip(replicas * 100, turns, strict=False):
        replica.serve(prompt, reply)
    for replica in replicas:
        fleet.follow(replica)
    fleet.play(turns, 30, at_random(1))
    for page in fleet.pages():
        assert (page.find(MISSES), page.find(DUPLICATES), page.reason("miss_causes")) == ([], [], "incomplete")
    play_until_all_count(fleet, turns)
    assert error_from_now_on(fleet, turns) < 1


def test_a_gap_on_one_replica_holds_all_counters_still_and_names_it():
    fleet, turns = FollowedFleet(3), conversations(random.Random(1))
    fleet.play(turns, 100, at_random(1))
    before = fleet.causes()
    for replica, prompt in zip(fleet.replicas[2:] * 2, ([1] * 100, [2] * 100), strict=True):
        batches = replica.serve(prompt)
    fleet.followers[replica].take(*batches)
    fleet.play(turns, 50, at_random(2))
    pages = fleet.pages()
    assert (causes_of(*pages), pages[0].find(DUPLICATES)) == (before, [])
    assert "stand still until the cache of r2 has turned over" in warnings_of(pages[0])
    play_until_all_count(fleet, turns)
    assert error_from_now_on(fleet, turns) < 1


def test_a_replica_whose_events_never_arrive_keeps_its_blocks_from_reading_as_new():
    fleet = FollowedFleet(2)
    heard, unheard = fleet.replicas
    fleet.followers[unheard].replica.connected = False
    for _, prompt, reply in itertools.islice(conversations(random.Random(1)), 50):
        unheard.serve(prompt, reply)
        fleet.read(unheard)
        fleet.serve(heard, prompt, reply)
    pages = fleet.pages()
    assert [(page.find(MISSES), page.reason("miss_causes")) for page in pages] == [
        ([], "incomplete"),
        ([], "unreachable"),
    ]
    assert "r1" in pages[0].sources[0].advice.fixes["miss_causes"]


def test_they_begin_on_an_idle_replica_whose_backlog_outlasted_several_pages():
    fleet, backlog = FollowedFleet(0), []
    replica = fleet.engines.add(1000)
    backlog += replica.serve([0] * 100)
    fleet.follow(replica)
    follower = fleet.followers[replica]
    follower.replica.run.agreement.busy = True
    for number in range(1, 4):
        backlog += replica.serve([number] * 3200)
        fleet.read(replica)
    follower.take(*backlog)
    follower.replica.run.agreement.busy = False
    assert fleet.read(replica).reason("miss_causes") is None


def test_a_large_fleet_goes_on_counting_while_one_replica_is_unknown():
    fleet, turns = FollowedFleet(25), conversations(random.Random(1))
    fleet.play(turns, 100, at_random(1))
    fleet.replicas[-1].serve([1] * 100)
    fleet.serve(fleet.replicas[-1], [2] * 100)
    before = causes_of(fleet.read(first := fleet.replicas[0]))
    fleet.serve(first, [3] * 100)
    page = fleet.read(first)
    assert causes_of(page) - before == {"queries": 100, "first_seen": 100}
    assert "leave out what r24 may hold" in warnings_of(page)


def test_a_sample_is_absent_until_it_is_large_enough_and_then_close():
    fleet = FollowedFleet(4, blocks=1000, max_blocks=3000)
    turns = conversations(random.Random(1), 150)
    fleet.play(turns, 100, at_random(1))
    assert {page.reason("miss_causes") for page in fleet.pages()} == {"incomplete"}
    for round_number in range(10):
        fleet.play(turns, 200, at_random(round_number))
        pages = fleet.pages()
    trackers = [follower.replica.run.tracker for follower in fleet.followers.values()]
    assert ({tracker.sample.weight for tracker in trackers}, sum(map(len, trackers)) <= 3000) == ({16}, True)
    assert points_off(causes_of(*pages), fleet.engines.truth) < 2
    assert (pages[0].find(DUPLICATES), "too few blocks are sampled" in warnings_of(pages[0])) == ([], True)


def test_duplicates_are_estimated_from_a_sample():
    fleet = FollowedFleet(2, blocks=2000, max_blocks=8000)
    fleet.play(conversations(random.Random(1), 80), 1200, at_random(1))
    for page, replica in zip(fleet.pages(), fleet.replicas, strict=True):
        assert fleet.followers[replica].replica.run.tracker.sample.weight == 4
        assert page.value(DUPLICATES) == pytest.approx(fleet.engines.duplicates(replica), rel=0.15)


def test_the_budget_is_shared_by_size():
    fleet = FollowedFleet(0, max_blocks=10_000)
    for blocks in (100, 900):
        fleet.add(blocks)
    fleet.pages()
    assert [each.replica.run.tracker.max_blocks for each in fleet.followers.values()] == [1000, 9000]


@pytest.mark.parametrize(("replicas", "budget"), [(16, 1_000_000), (416, 600_000), (1000, 500_000)])
def test_a_large_fleet_pays_for_its_sockets_with_up_to_half_of_the_budget(replicas, budget):
    fleet = Fleet(1_000_000)
    added = [fleet.add(str(number)) for number in range(replicas)]
    list(fleet.upkeep())
    assert sum(replica.run.tracker.max_blocks for replica in added) == pytest.approx(budget, abs=replicas)


@pytest.mark.parametrize("seed", range(12))
def test_whatever_happens_no_counter_falls_and_none_passes_the_truth(seed):
    chance, fleet = random.Random(seed), FollowedFleet(3, blocks=100)
    turns, last, delayed = conversations(chance, 12), {}, {replica: [] for replica in fleet.replicas}
    looked_up = dict.fromkeys(fleet.replicas, 0)
    for _ in range(400):
        replica = chance.choice(fleet.replicas)
        follower, waiting = fleet.followers[replica], delayed[replica]
        [step] = chance.choices(["serve", "delay", "read", "lose", "reset", "restart"], [60, 10, 25, 0.5, 1, 1])
        if step in ("serve", "delay", "lose"):
            _, prompt, reply = next(turns)
            looked_up[replica] += len(prompt)
            waiting += replica.serve(prompt, reply)[step == "lose" :]
        elif step == "reset":
            waiting.append(replica.clear())
        elif step == "restart":
            waiting.clear()
            replica.restart()
        if step in ("serve", "reset"):
            follower.take(*waiting)
            waiting.clear()
        if step in ("read", "restart") and (page := fleet.read(replica)).find(MISSES):
            now, before = causes_of(page), last.get(replica, {})
            assert all(now[name] >= count for name, count in before.items() if name in page.by("cause", MISSES))
            assert before.get("queries", 0) <= now["queries"] <= looked_up[replica]
            assert now["hits"] >= 0
            last[replica] = now
    assert last
