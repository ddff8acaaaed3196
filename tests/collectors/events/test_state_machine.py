"""A replica beside a simulated LRU engine, under late starts, lost batches, restarts, clears and silence.

Every exported figure is true, or absent with a reason. With steady traffic, every figure comes back.
"""

import random
from collections import Counter

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from tests.collectors.events.support import BLOCKS, STORED, Follower, forecast_of
from tests.collectors.support import RESIDENT
from tests.support.simulated_engine import BLOCK_TOKENS, SCALES, SimulatedEngine, chats

SIZES = st.sampled_from([60, 100])


class EventsMachine(RuleBasedStateMachine):
    @initialize(seed=st.integers(0, 1000), blocks=SIZES, host=st.booleans(), hot=st.sampled_from([0, 3, 20]))
    def start(self, seed, blocks, host, hot):
        self.prompts = chats(random.Random(seed), open_chats=80, longest=16, system_prompt=hot)
        self.host_blocks = 150 * host
        self.engine, self.sent = SimulatedEngine(blocks, self.host_blocks), []
        self.restart_sidecar(replay="none")

    def _serve(self, requests, delivered=True):
        messages = [self.engine.serve(next(self.prompts)) for _ in range(requests)]
        self.sent += messages
        if delivered:
            self.follower.take(*messages)

    @rule(requests=st.sampled_from([1, 5, 30, 120]))
    def serve(self, requests):
        self._serve(requests)

    @rule(lost=st.sampled_from([1, 20]), then=st.sampled_from([1, 30]))
    def lose_batches(self, lost, then):
        self._serve(lost, delivered=False)
        self._serve(then)

    @rule()
    def clear(self):
        self.sent.append(self.engine.clear())
        self.follower.take(self.sent[-1])

    @rule(replay=st.sampled_from(["none", "the end", "all"]))
    def restart_sidecar(self, replay):
        self.follower, self.last, self.last_truth = Follower(self.engine.page()), {}, Counter(self.engine.truth)
        self.stored_before = self.engine.truth["stored_blocks"]
        self.follower.take(*{"none": [], "the end": self.sent[-10:], "all": self.sent}[replay], replayed=True)

    @rule(blocks=SIZES, page_first=st.booleans())
    def restart_engine(self, blocks, page_first):
        old = self.engine
        self.engine, self.sent = SimulatedEngine(blocks, self.host_blocks, clock=old.clock + 100), []
        self.stored_before -= old.truth["stored_blocks"]
        self.last_truth = Counter()
        if blocks != old.device.capacity:
            self.last = {name: count for name, count in self.last.items() if name == STORED}
        if page_first or self.follower.replica.run.next_sequence is None:
            self.follower.read(self.engine.page())
        else:
            self.follower.replica.restart()
            self._serve(3)

    @rule(connected=st.booleans(), resumes=st.booleans())
    def fall_silent(self, connected, resumes):
        self.follower.replica.connected = connected
        truth, first = self.engine.truth, len(self.sent)
        until = truth["stored_blocks"] + 5 * self.engine.device.capacity
        while truth["stored_blocks"] < until:
            self._serve(1, delivered=False)
        page = self.follower.read(self.engine.page())
        assert (page.find(BLOCKS), forecast_of(page)) == ([], {})
        assert page.reason("residency") == page.reason("forecast") == ("incomplete" if connected else "unreachable")
        self.follower.replica.connected = True
        if resumes:
            self.follower.take(*self.sent[first:])
        self._serve(1)

    @invariant()
    def every_figure_is_true_or_absent_with_a_reason(self):
        engine, page = self.engine, self.follower.read(self.engine.page())
        for tier, cache in (("device", engine.device), ("host", engine.host)):
            if (blocks := page.value(BLOCKS, tier=tier)) is not None:
                assert blocks == pytest.approx(len(cache), abs=0.02 * cache.capacity), tier
                assert page.value(RESIDENT, tier=tier) == blocks / cache.capacity
        assert bool(page.find(BLOCKS)) != bool(page.reason("residency"))

        now = forecast_of(page)
        assert bool(now) != bool(page.reason("forecast"))
        if now:
            self._check_forecast(now)
        if (stored := page.value(STORED, tier="device")) is not None:
            assert self.last.get(STORED, 0) <= stored <= engine.truth["stored_blocks"] - self.stored_before
            now[STORED] = stored
        self.last = {STORED: self.last.get(STORED, 0)} | now
        self.last_truth = Counter(engine.truth)
        self.page, self.within_reach = page, self._scales_that_reach_past_a_gap()

    def _scales_that_reach_past_a_gap(self):
        """Those that would still hold blocks whose eviction was missed, and so may read low."""
        media = (each for each in self.follower.replica.run.tracker.media if not each.contents.from_empty)
        return {
            (each.tier, scale) for each in media for scale in SCALES if len(each.contents.evicted) < scale * each.size
        }

    def _check_forecast(self, now):
        """Since the last page, the counters have either stood still or moved as the real caches' did."""
        moved = {name: count - self.last[name] for name, count in now.items() if name in self.last}
        truth = {name: self.engine.truth[name] - self.last_truth[name] for name in moved}
        if any(moved.values()):
            assert (moved["queries"], moved["hits"]) == (truth["queries"], truth["hits"])
            for name in moved:
                slack = 0.2 * truth["queries"] * (name in self.within_reach)
                # After a gap, a hot prefix can be reloaded from the host without ever having been seen there.
                if isinstance(name, tuple) and not self.follower.replica.run.tracker.unbroken:
                    slack += 40 * BLOCK_TOKENS
                assert truth[name] - slack <= moved[name] <= truth[name], name
        assert all(now["hits"] <= now[name] <= now["queries"] for name in now)

    def teardown(self):
        if not hasattr(self, "page"):
            return
        truth = self.engine.truth
        until = truth["removed_blocks"] + 12 * max(self.engine.device.capacity, 2 * self.host_blocks)
        while truth["removed_blocks"] < until:
            self._serve(25)
            before = self.last
            self.every_figure_is_true_or_absent_with_a_reason()
        tiers = ["device", "host"][: 1 + bool(self.host_blocks)]
        assert list(self.page.by("tier", BLOCKS)) == tiers
        assert {(tier, scale) for tier in tiers for scale in SCALES} < set(self.last)
        assert self.last["queries"] > before["queries"]
        assert self.follower.replica.run.state == "known"


TestEventsMachine = EventsMachine.TestCase
TestEventsMachine.settings = settings(max_examples=30, stateful_step_count=15, phases=[Phase.generate])
