"""Real replicas behind one sidecar, which finds them in a file. The responses' own cached tokens are the truth."""

import contextlib
import os
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.collectors.events.misses.support import DUPLICATES, MISS_QUERIES, POSITIONS, causes_of
from tests.live.engines import Ports
from tests.live.test_engines import ENGINES
from tests.live.workloads import STAMP_POSITION, WORKLOADS, ChatWorkload
from tests.support.fleet import FileSidecar, scrape_when

pytestmark = pytest.mark.timeout(3600)

REPLICAS, TOKENS = 3, 5120
CHATS = ChatWorkload(240, 6, open_chats=30, system_prompts=(220, 180), question=(20, 90), reply=(10, 40))


class LiveFleet(contextlib.ExitStack):
    def __init__(self, name, folder):
        super().__init__()
        self.name, self._folder = name, folder

    def start(self):
        def start_one(number):
            (folder := self._folder / str(number)).mkdir()
            environment = os.environ[f"LIVE_{self.name.upper()}"]
            return self.enter_context(ENGINES[self.name](environment, folder, Ports(), TOKENS, 10_000, binds=True))

        with ThreadPoolExecutor() as pool:
            self.engines = list(pool.map(start_one, range(REPLICAS)))
        flags = "--events.inspect-tokens", "--discovery.interval=1s"
        self.sidecar = self.enter_context(FileSidecar(self._folder, flags=flags))
        self.follow(self.engines)

    def follow(self, engines):
        self.engines = engines
        self.sidecar.list({"targets": [f"127.0.0.1:{each.ports.web}" for each in engines]})
        scrape_when(self.sidecar, lambda page: len(page.find(MISS_QUERIES)) == len(engines))

    def run(self, title, workload, **options):
        """The turns, and each outcome's share of their prompt tokens, in points."""
        before = causes_of(self.sidecar.scrape())
        turns = workload.send(self.engines, **options)
        tokens = sum(len(each.stamped_prompt) for each in turns)
        time.sleep(2)  # For a page of each idle engine.
        self.page = scrape_when(self.sidecar, lambda page: causes_of(page)["queries"] - before["queries"] == tokens)
        moved = causes_of(self.page) - before
        assert moved["hits"] == sum(each.cached for each in turns)
        shares = Counter({name: 100 * count / tokens for name, count in moved.items() if name != "queries"})
        print(f"\n| {self.name} | {title} | {', '.join(f'{name} {share:.1f}' for name, share in shares.items())} |")
        return turns, shares


def never_computed(turns, block_tokens, with_stamps=True):
    """The share of prompt tokens, in points, that one cache without a limit would have missed.

    A request finds the prompts of those that were sent before it, and the replies of those that had ended.
    """
    moments = [(turn.sent, turn, False) for turn in turns] + [(turn.done, turn, True) for turn in turns]
    tree, missed = {}, 0
    for _, turn, has_ended in sorted(moments, key=lambda each: each[0]):
        prompt = turn.stamped_prompt if with_stamps else turn.prompt
        tokens, node, hits = prompt + turn.reply[:-1] * has_ended, tree, 0
        for end in range(block_tokens, len(tokens) + 1, block_tokens):
            hits += block_tokens * ((block := tuple(tokens[end - block_tokens : end])) in node)
            node = node.setdefault(block, {})
        missed += (len(prompt) - hits) * (not has_ended)
    return 100 * missed / sum(len(turn.stamped_prompt) for turn in turns)


@pytest.fixture(scope="module", params=ENGINES)
def fleet(request, tmp_path_factory):
    if not os.environ.get(f"LIVE_{request.param.upper()}"):
        pytest.skip(f"LIVE_{request.param.upper()} names no environment")
    with LiveFleet(request.param, tmp_path_factory.mktemp(request.param)) as live:
        live.start()
        yield live


def check_new_tokens(fleet, turns, shares, limit):
    error = shares["first_seen"] + shares["changed_prefix"] - never_computed(turns, fleet.engines[0].BLOCK_TOKENS)
    print(f"new tokens: {error:+.1f} points")
    assert abs(error) < limit


def test_sticky_routing_turns_the_misses_of_other_replicas_into_hits(fleet):
    turns, scattered = fleet.run("random routing", CHATS, seed=1, sticky=False)
    check_new_tokens(fleet, turns, scattered, 1)
    assert all(fleet.page.by("source", DUPLICATES).values())
    turns, sticky = fleet.run("sticky routing", CHATS, seed=2)
    check_new_tokens(fleet, turns, sticky, 1)
    assert (scattered["other_replica"] > 8, sticky["other_replica"] < 2) == (True, True)
    assert sticky["hits"] > scattered["hits"] + 5
    assert max(scattered["changed_prefix"], sticky["changed_prefix"]) < 1


@pytest.mark.parametrize("name", ["saturated", "long replies"])
def test_a_saturated_fleet(fleet, name):
    workload = WORKLOADS[name]._replace(at_once=40, open_chats=60, requests=250)
    turns, shares = fleet.run(name, workload, seed=name, sticky=False)
    check_new_tokens(fleet, turns, shares, 2)


def test_a_stamp_in_the_system_prompt_is_found_with_its_place(fleet):
    turns, shares = fleet.run("stamps", CHATS, seed=3, stamped_chats=8)
    block_tokens = fleet.engines[0].BLOCK_TOKENS
    cost = never_computed(turns, block_tokens) - never_computed(turns, block_tokens, with_stamps=False)
    print(f"changed_prefix: {shares['changed_prefix'] - cost:+.1f} points")
    assert shares["changed_prefix"] == pytest.approx(cost, abs=3)
    positions, count = (sum(fleet.page.by("source", f"{POSITIONS}_{part}").values()) for part in ("sum", "count"))
    assert positions / count == pytest.approx(STAMP_POSITION, abs=32)


def test_what_a_killed_replica_held_is_cleared(fleet):
    few = CHATS._replace(requests=24, open_chats=24)
    fleet.run("before the kill", few, seed=4)
    killed, *others = fleet.engines
    killed.kill()
    fleet.follow(others)
    _, shares = fleet.run("after the kill", few, seed=4)
    assert shares["cleared"] > 2
