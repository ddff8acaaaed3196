"""The causes in recordings of real engines, against those worked out from their requests."""

import json

import pytest

from kvgauge.cli.demo.recording import load_recording
from kvgauge.collectors.events.fleet import Fleet
from tests.collectors.events.misses.support import DUPLICATES, POSITIONS, causes_of
from tests.collectors.events.support import Follower
from tests.collectors.events.test_recordings import TRUTH, play


def points_off(found, name):
    truth = TRUTH[name]
    assert found["queries"] == truth["prompt_tokens"]
    errors = {cause: 100 * (found[cause] - tokens) / found["queries"] for cause, tokens in truth["miss_tokens"].items()}
    print(name, json.dumps({cause: round(points, 2) for cause, points in errors.items()}))
    return errors


def play_fleet(inspect_tokens):
    steps, fleet = load_recording(), Fleet(1_000_000, inspect_tokens)
    followers = [Follower(step.content, fleet=fleet, name=str(step.replica)) for step in steps[:3]]
    for step in steps[3:-3]:
        if not isinstance(step.content, str):
            followers[step.replica].take(step.content)
    return [followers[step.replica].read(step.content) for step in steps[-3:]]


def test_three_replicas_are_exact_without_their_tokens():
    pages, truth = play_fleet(inspect_tokens=False), TRUTH["vllm-0.32.0-fleet"]
    expected = truth["miss_tokens"] | {"queries": truth["prompt_tokens"], "hits": truth["hit_tokens"], "cleared": 0}
    expected["first_seen"] += expected.pop("changed_prefix")
    assert dict(causes_of(*pages)) == expected
    assert [page.value(DUPLICATES) for page in pages] == truth["duplicate_blocks_at_end"]


def test_their_tokens_show_the_stamp_and_its_place():
    pages = play_fleet(inspect_tokens=True)
    errors = points_off(causes_of(*pages), "vllm-0.32.0-fleet")
    assert (errors["other_replica"], errors["evicted"]) == (0, 0)
    assert abs(errors["changed_prefix"]) < 3
    before, in_its_block, everywhere = (
        sum(page.value(f"{POSITIONS}_bucket", le=bound) for page in pages) for bound in ("32.0", "64.0", "+Inf")
    )
    assert (before, in_its_block > 0.9 * everywhere > 60) == (0, True)


@pytest.mark.parametrize("name", ["vllm-0.32.0-concurrent-a", "vllm-0.32.0-concurrent-c"])
def test_what_preempted_requests_compute_again_is_no_miss(name):
    assert max(map(abs, points_off(causes_of(play(name)), name).values())) < 0.5


@pytest.mark.parametrize("name", ["vllm-0.32.0-offload", "vllm-0.32.0-offload-chunks", "sglang-1.0.1-concurrent-a"])
def test_they_add_up_to_the_misses_that_the_responses_show(name):
    found, truth = causes_of(play(name)), TRUTH[name]
    assert (found["queries"], found["hits"]) == (truth["prompt_tokens"], truth["cached_tokens_by_scale"]["1"])


@pytest.mark.parametrize("name", ["vllm-0.32.0-offload", "vllm-0.32.0-offload-chunks"])
def test_a_block_that_is_reloaded_from_the_host_is_no_miss(name):
    """These have the requests of concurrent-a, and so the same tokens are new."""
    found, new = causes_of(play(name)), TRUTH["vllm-0.32.0-concurrent-a"]["miss_tokens"]["first_seen"]
    assert abs(found["first_seen"] - new) < 0.005 * found["queries"]


@pytest.mark.parametrize("name", ["vllm-0.32.0-sliding-window", "vllm-0.32.0-hybrid"])
def test_a_cache_whose_events_do_not_show_its_misses_has_none(name):
    assert play(name).reason("miss_causes") == "unsupported"
