"""The causes of a simulated fleet's misses, against the true cause of each token."""

import random
import time
from collections import deque
from itertools import count, islice

import pytest

from tests.collectors.events.misses.support import DUPLICATES, MISSES, FollowedFleet, at_random, causes_of
from tests.collectors.support import warnings_of
from tests.support.simulated_fleet import conversations

PROMPT = list(range(170))  # Ten blocks, and ten tokens more.


def missed(page):
    return {cause: tokens for cause, tokens in page.by("cause", MISSES).items() if tokens}


@pytest.mark.parametrize(("replicas", "host_blocks"), [(1, 0), (3, 0), (8, 0), (1, 400), (3, 300)])
def test_they_are_exact_for_requests_sent_one_at_a_time(replicas, host_blocks):
    fleet, turns = FollowedFleet(replicas, host_blocks=host_blocks), conversations(random.Random(1), 30 * replicas)
    for round_number in range(10):
        fleet.play(turns, 30 * replicas, at_random(round_number))
        assert fleet.causes() == fleet.engines.truth
    assert fleet.engines.truth["evicted"]
    assert bool(fleet.engines.truth["other_replica"]) == (replicas > 1)


def test_sticky_routing_ends_the_misses_of_other_replicas():
    fleet = FollowedFleet(3, blocks=1000)
    fleet.play(conversations(random.Random(1)), 200, at_random(1))
    scattered = fleet.causes()
    fleet.play(conversations(random.Random(2)), 200, lambda chat: chat)
    sticky = fleet.causes() - scattered
    assert scattered["other_replica"] / scattered["queries"] > 0.2
    assert sticky["other_replica"] == 2 * 96  # Two replicas had to compute the system prompt again.


def test_duplicates_are_the_blocks_that_another_device_holds_too():
    fleet, turns = FollowedFleet(4, host_blocks=300), conversations(random.Random(1))
    for round_number in range(5):
        fleet.play(turns, 50, at_random(round_number))
        assert [page.value(DUPLICATES) for page in fleet.pages()] == [*map(fleet.engines.duplicates, fleet.replicas)]
    assert all(map(fleet.engines.duplicates, fleet.replicas))


def test_one_replica_has_no_figure_that_needs_a_second():
    fleet = FollowedFleet(1)
    fleet.serve(fleet.replicas[0], PROMPT)
    [page] = fleet.pages()
    assert page.by("cause", MISSES) == {"evicted": 0, "cleared": 0, "first_seen": 170}
    assert page.find(DUPLICATES) == []


def test_a_block_that_another_replica_evicted_is_evicted_here_too():
    fleet = FollowedFleet(2, blocks=12)
    first, second = fleet.replicas
    for replica, prompt in ((first, PROMPT), (first, [7] * 200), (second, PROMPT)):
        fleet.serve(replica, prompt)
    assert missed(fleet.read(second)) == {"evicted": 160, "first_seen": 10}


@pytest.mark.parametrize("loss", ["reset", "restart", "departure", "crash"])
def test_what_a_replica_loses_all_at_once_is_cleared(loss):
    fleet = FollowedFleet(2)
    loser, other = fleet.replicas
    fleet.serve(loser, PROMPT)
    fleet.pages()
    follower = fleet.followers[loser]
    if loss == "reset":
        follower.take(loser.clear())
    elif loss == "restart":
        loser.restart()
        fleet.read(loser)
    elif loss == "departure":
        fleet.fleet.remove(follower.replica)
    else:
        follower.replica.connected = False
        fleet.fleet.page_failed(follower.replica)
    fleet.serve(other, PROMPT)
    assert missed(fleet.read(other)) == {"cleared": 160, "first_seen": 10}


def test_a_replica_whose_page_fails_while_it_publishes_still_holds_its_blocks():
    fleet = FollowedFleet(2)
    holder, other = fleet.replicas
    fleet.serve(holder, PROMPT)
    fleet.fleet.page_failed(fleet.followers[holder].replica)
    fleet.serve(other, PROMPT)
    assert missed(fleet.read(other)) == {"other_replica": 160, "first_seen": 10}


def test_a_rollout_that_replaces_every_replica_is_counted_exactly():
    fleet, turns, departed = FollowedFleet(3, blocks=600), conversations(random.Random(1)), []
    for old in list(fleet.replicas):
        fleet.play(turns, 80, lambda chat: chat)
        departed.append(fleet.read(old))
        old.leave()
        fleet.fleet.remove(fleet.followers[old].replica)
        fleet.add(600)
    fleet.play(turns, 80, lambda chat: chat)
    assert causes_of(*departed, *fleet.pages()) == fleet.engines.truth
    assert fleet.engines.truth["cleared"] > 0.05 * fleet.engines.truth["queries"]


def test_another_model_is_not_compared():
    fleet = FollowedFleet(2)
    stranger = fleet.add(model="another")
    for replica in fleet.replicas:
        fleet.serve(replica, PROMPT)
    page = fleet.read(stranger)
    assert (missed(page), page.find(DUPLICATES), warnings_of(page)) == ({"first_seen": 170}, [], "")


def test_replicas_with_different_seeds_have_absence_and_the_fix():
    fleet = FollowedFleet(0)
    for seed in (b"one", b"two"):
        fleet.add(seed=seed)
    fleet.play(conversations(random.Random(1)), 100, at_random(1))
    for page in fleet.pages():
        assert (page.find(MISSES, cause="other_replica"), page.find(DUPLICATES)) == ([], [])
        assert page.value(MISSES, cause="evicted")
        assert "PYTHONHASHSEED" in warnings_of(page)


def test_one_replica_with_another_seed_does_not_stop_the_others_from_being_compared():
    fleet = FollowedFleet(2)
    fleet.add(seed=b"another")
    fleet.play(conversations(random.Random(1)), 100, at_random(1))
    first, _, odd = fleet.pages()
    assert (first.value(MISSES, cause="other_replica") > 0, odd.find(MISSES, cause="other_replica")) == (True, [])
    assert "leave out r2" in warnings_of(first)


@pytest.mark.parametrize(
    ("old", "new", "fix"),
    [
        ('block_size="16"', 'block_size="32"', "--block-size"),
        ('block_size="16"', 'block_size="16",prefix_caching_hash_algo="xxhash"', "--prefix-caching-hash-algo"),
    ],
)
def test_replicas_whose_pages_show_that_they_hash_differently_have_absence_and_the_fix(old, new, fix):
    fleet = FollowedFleet(2)
    usual, odd = fleet.replicas
    fleet.followers[odd].read(odd.page().replace(old, new))
    fleet.serve(usual, PROMPT)
    page = fleet.read(usual)
    assert (page.find(MISSES, cause="other_replica"), page.find(DUPLICATES)) == ([], [])
    assert fix in warnings_of(page)


def test_a_page_that_is_ahead_of_its_events_books_nothing_as_new():
    fleet = FollowedFleet(2)
    first, second = fleet.replicas
    fleet.serve(first, prompt := list(range(1600)))
    batches = second.serve(prompt)
    assert missed(fleet.read(second)) == {}
    fleet.followers[second].take(*batches)
    assert missed(fleet.read(second)) == {"other_replica": 1600}


def test_events_that_trail_by_many_pages_move_no_share():
    fleet, late, route = FollowedFleet(2, blocks=400), deque(), at_random(1)
    for _, prompt, reply in islice(conversations(random.Random(1)), 400):
        replica = fleet.replicas[route(0) % 2]
        late.append((replica, replica.serve(prompt, reply), fleet.engines.truth.copy()))
        if len(late) > 60:
            sender, batches, truth = late.popleft()
            fleet.followers[sender].take(*batches)
        fleet.read(replica)
    found = causes_of(*(fleet.read(replica) for replica in fleet.replicas))
    for name in ("hits", "first_seen", "evicted", "other_replica"):
        assert found[name] / found["queries"] == pytest.approx(truth[name] / truth["queries"], abs=0.02)
    for sender, batches, _ in late:
        fleet.followers[sender].take(*batches)
    assert fleet.causes() == fleet.engines.truth


def test_misses_whose_stores_never_come_are_booked_once_the_events_have_moved_on():
    fleet = FollowedFleet(1)
    [replica] = fleet.replicas
    fleet.engines.clock = count(time.time(), 4)
    replica.counts["queries"] += 5000  # As if these had been aborted.
    booked = []
    for number in range(80):
        fleet.serve(replica, [number] * 160)
        booked.append(fleet.causes()["first_seen"])
    assert (booked[0], booked[-1]) == (0, 5000 + 80 * 160)


def test_a_cause_that_has_counted_keeps_its_series_when_a_peer_restarts_with_other_prompts():
    fleet = FollowedFleet(2)
    first, second = fleet.replicas
    for replica in (first, second):
        fleet.serve(replica, PROMPT)
    first.restart()
    fleet.read(first)
    fleet.serve(first, [7] * 64)
    assert missed(fleet.read(second)) == {"other_replica": 160, "first_seen": 10}


def test_a_model_with_a_sliding_window_has_none():
    fleet = FollowedFleet(1)
    [replica] = fleet.replicas
    page = fleet.followers[replica].read(replica.page().replace("block_size=", 'sliding_window="128",block_size='))
    assert (page.find(MISSES), page.reason("miss_causes")) == ([], "unsupported")
