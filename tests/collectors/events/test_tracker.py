"""Decoding KV events, and the cache and forecast that follow from them. The sockets are tested with the exporter."""

import random
from collections import OrderedDict

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvgauge.collectors.events.replica import Replica
from kvgauge.collectors.events.tracker import Tracker
from kvgauge.collectors.events.wire import MalformedError, decode_message
from kvgauge.collectors.upstream import PageHistory
from tests.collectors.support import RESIDENT, scrape
from tests.support.events import CLEARED, batch, removed, stored, vllm_page

BLOCKS = "kvcache_tier_blocks"
FORECAST, FORECAST_QUERIES = "kvcache_forecast_hit_tokens_total", "kvcache_forecast_query_tokens_total"


class Engine:
    def __init__(self, blocks=100, max_blocks=10_000):
        self.replica, self._history, self._blocks, self.sequence = Replica(max_blocks), PageHistory("main"), blocks, 0
        self.replica.connected = True
        self.scrape(queries=0)

    def send(self, *events, time=None):
        list(self.replica.tracker.apply(decode_message(batch(self.sequence, *events, time=time))))
        self.sequence += 1

    def scrape(self, queries=1000, **figures):
        return scrape(vllm_page(self._blocks, queries, **figures), self._history, self.replica.join)

    def blocks(self):
        return self.scrape().by("tier", BLOCKS)


@pytest.mark.parametrize(
    ("store", "remove"),
    [
        (stored(1, 2, 3), removed(2)),
        (stored(-1, -2, -3), removed(2**64 - 2)),
        (stored(b"a" * 32, b"b" * 32, b"c" * 32), removed(b"b" * 32)),
        (stored(1, 2, 3, medium=None, new={"a": [1]}), removed(2, new=1)),
        (["BlockStored", [1, 2, 3], None, [9] * 48, 16, None], ["BlockRemoved", [2]]),
        (
            ["BlockStored", [1, 2, 3], None, [9] * 48, 16, None, "GPU", "lora", None, 0, "new"],
            ["BlockRemoved", [2], "GPU", 0, "new"],
        ),
    ],
    ids=["map", "signed", "bytes", "unknown fields", "old array", "new array"],
)
def test_every_encoding(store, remove):
    engine = Engine()
    engine.send(store, {"type": "FromTheFuture", "block_hashes": [1]}, ["FromTheFuture", 1])
    engine.send(remove)
    page = engine.scrape()
    counts = [page.value(f"kvcache_tier_{name}_blocks_total") for name in ("stored", "removed")]
    assert (page.value(BLOCKS), page.value(RESIDENT), counts, engine.replica.tracker.malformed) == (2, 0.02, [3, 1], 0)


@pytest.mark.parametrize(
    "frames",
    [
        [],
        [b"topic", b"1", msgspec.msgpack.encode([1.0, []])],
        [b"topic", bytes(8), b"\xc1secret"],
        [b"topic", bytes(8), msgspec.msgpack.encode(["secret", []])],
        [b"topic", bytes(8), msgspec.msgpack.encode([float("nan"), []])],
        [b"topic", bytes(8), b"\x92\x01" + b"\x91" * 100_000],
    ],
)
def test_a_malformed_message_is_refused_without_being_quoted(frames):
    with pytest.raises(MalformedError) as refusal:
        decode_message(frames)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("as_array", [False, True])
def test_token_ids_are_never_decoded(as_array):
    undecodable = msgspec.Raw(b"\x91\xa2\xff\xfe")  # A string that is not UTF-8.
    engine = Engine()
    engine.send(["BlockStored", [1], None, undecodable, 16] if as_array else stored(1, token_ids=undecodable))
    assert engine.blocks() == {"device": 1}


def test_tiers_and_lifetimes():
    engine = Engine()
    engine.send(stored(1, 2, 3), stored(1, 2, medium="CPU"), stored(1, medium="FS"), stored(1, medium="OBJ"), time=100)
    engine.send(removed(1), time=103)
    engine.send(removed(2), removed(1, medium="CPU"), time=200)
    page = engine.scrape()
    assert page.by("tier", BLOCKS) == {"device": 1, "host": 1, "disk": 1}
    assert page.by("tier", RESIDENT) == {"device": 0.01}
    assert page.by("tier", "kvcache_tier_stored_blocks_total") == {"device": 3, "host": 2, "disk": 1, "remote": 1}
    lifetime = "kvcache_tier_block_lifetime_seconds"
    buckets = page.by("le", f"{lifetime}_bucket", tier="device")
    assert [buckets[bound] for bound in ("1.0", "5.0", "60.0", "300.0", "+Inf")] == [0, 1, 1, 2, 2]
    assert page.value(f"{lifetime}_sum", tier="device") == 103


def test_a_block_that_two_requests_computed_is_there_until_both_copies_go():
    engine = Engine()
    engine.send(stored(1), stored(1))
    engine.send(removed(1))
    assert engine.blocks() == {"device": 1}
    engine.send(removed(1))
    assert engine.blocks() == {"device": 0}


@pytest.mark.parametrize("loss", ["a late start", "a gap", "an unreadable event"])
@pytest.mark.parametrize("cure", ["a clear", "turnover"])
def test_residency_is_incomplete_after_a_loss_until_it_is_known_again(loss, cure):
    engine = Engine()
    if loss != "a late start":
        engine.send(stored(*range(1000, 1050)))
    if loss == "an unreadable event":
        engine.send({"type": "BlockRemoved", "block_hashes": "all"})
    else:
        engine.sequence += 1
    engine.send(stored(*range(90)))
    page = engine.scrape()
    assert (page.find(BLOCKS), page.find(RESIDENT), page.reason("residency")) == ([], [], "incomplete")

    engine.send(*([CLEARED, stored(*range(100))] if cure == "a clear" else [stored(*range(90, 100))]))
    assert (engine.scrape().value(RESIDENT), engine.scrape().reason("residency")) == (1, None)


def test_an_engine_that_comes_back_idle_shows_none_of_its_old_blocks():
    engine = Engine()
    engine.send(stored(1, 2))
    assert engine.blocks() == {"device": 2}
    page = engine.scrape(queries=0)
    assert (page.find(BLOCKS), page.reason("residency")) == ([], "no_traffic")


@pytest.mark.parametrize("history", [False, True], ids=["live", "replayed"])
def test_after_a_restart_blocks_are_counted_again_and_the_disk_is_not_empty(history):
    engine = Engine()
    engine.send(stored(1, 2), stored(1, 2, medium="FS"))
    assert engine.blocks() == {"device": 2, "disk": 2}
    engine.scrape(queries=0)
    list(engine.replica.tracker.apply(decode_message(batch(0, stored(3), time=5000)), history))
    page = engine.scrape()
    assert (page.by("tier", BLOCKS), page.value("kvcache_tier_stored_blocks_total", tier="device")) == (
        {"device": 1},
        3,
    )


def test_the_cap_holds_and_says_what_it_costs():
    engine = Engine(max_blocks=450)
    for start in range(0, 2000, 100):
        engine.send(removed(*range(start - 100, start)), stored(*range(start, start + 100)))
        assert len(engine.replica.tracker) <= 450
    assert set(engine.scrape().by("scale", FORECAST)) == {"2", "4"}

    engine.send(stored(*range(5000, 6000), medium="CPU"))
    page = engine.scrape()
    assert len(engine.replica.tracker) <= 450
    assert (page.reason("residency"), page.sources[0].advice.fixes["residency"]) == (
        "incomplete",
        "Raise --events.max-blocks: each rank needs 800, and its lower tiers' blocks.",
    )

    engine.send(CLEARED)
    engine.sequence += 1
    engine.send(stored(1))
    assert "max-blocks" not in engine.scrape().sources[0].advice.fixes["residency"]


def lru(requests, capacity):
    """Each request's hit blocks, and its events, in a real LRU cache."""
    cache = OrderedDict()
    for chain in requests:
        hits = next((position for position, block in enumerate(chain) if block not in cache), len(chain))
        for block in reversed(chain):
            cache[block] = cache.pop(block, None)
        gone = [cache.popitem(last=False)[0] for _ in range(len(cache) - capacity)]
        yield hits, [removed(*gone), stored(*chain[hits:], parent=chain[hits - 1] if hits else None)]


@pytest.mark.parametrize("seed", range(3))
def test_the_forecast_equals_what_larger_caches_really_hit(seed):
    chance, chats, requests = random.Random(seed), [[] for _ in range(60)], []
    for number in range(600):
        chat = chats[int(chance.paretovariate(0.3)) % 60]
        del chat[: len(chat) * (len(chat) > 30)]
        chat += range(number * 10, number * 10 + chance.randint(1, 4))
        requests.append(list(chat))

    engine, queries, hits = Engine(blocks=64), 0, 0
    for number, (chain, (hit, events)) in enumerate(zip(requests, lru(requests, 64), strict=True)):
        engine.send(*events)
        queries, hits = queries + 16 * len(chain), hits + 16 * hit
        if number % 50 == 49:
            page = engine.scrape(queries, hits=hits)
    truth = {str(scale): 16 * sum(hit for hit, _ in lru(requests, 64 * scale)) for scale in (2, 4, 8)}
    assert hits < truth["2"] < truth["4"] < truth["8"]
    assert (page.value(FORECAST_QUERIES), page.by("scale", FORECAST)) == (queries, truth)


@pytest.mark.parametrize(
    ("lower_tier", "figures", "hit_tokens"),
    [
        ([], {}, 32),
        ([stored(1, 2, medium="CPU")], {"external": 32}, 32),
        ([], {"external": 32}, 32),
        ([], {"preemptions": 1}, 0),
    ],
    ids=["recomputed", "reloaded", "reloaded without events", "preempted"],
)
def test_a_returning_block_counts_once_and_not_after_a_preemption(lower_tier, figures, hit_tokens):
    engine = Engine()
    engine.send(stored(1, 2), *lower_tier)
    engine.send(removed(2, 1))
    engine.send(stored(1, 2))
    assert engine.scrape(**figures).value(FORECAST, scale="2") == hit_tokens


def test_a_preemption_does_not_hide_a_new_prompt_that_missed():
    engine = Engine()
    engine.send(stored(1, 2))
    engine.send(removed(2, 1))
    engine.send(stored(1, 2, 3))
    assert engine.scrape(preemptions=1).value(FORECAST, scale="2") == 32


def test_both_forecast_counters_pause_during_a_gap():
    engine = Engine()

    def counters(queries):
        page = engine.scrape(queries, hits=queries // 2)
        return page.value(FORECAST_QUERIES), page.value(FORECAST, scale="2")

    engine.send(stored(1))
    assert counters(100) == (100, 50)
    engine.sequence += 1
    engine.send(stored(2))
    assert counters(200) == (100, 50)
    engine.send(CLEARED)
    assert counters(300) == (100, 50)
    assert counters(400) == (200, 100)


def test_a_hybrid_model_has_residency_and_no_forecast():
    engine = Engine()
    engine.send(stored(1, group_idx=0), stored(1, group_idx=1))
    assert (engine.blocks(), engine.scrape().reason("forecast")) == ({"device": 2}, "unsupported")


@pytest.mark.parametrize(("pool", "reason"), [(0, None), (64, "unsupported")])
def test_so_has_a_hybrid_model_in_sglang(pool, reason):
    replica = Replica(10_000)
    replica.connected = True
    page = f"""
        sglang:max_total_num_tokens 100
        sglang:page_size 1
        sglang:prompt_tokens_total 10
        sglang:mamba_available_tokens {pool}
    """
    assert scrape(page, join=replica.join).reason("forecast") == reason


HASHES, MEDIA = st.lists(st.integers(1, 6), min_size=1, max_size=3), st.sampled_from(["GPU", "GPU", "CPU"])
EVENTS = st.builds(
    lambda kind, hashes, medium: kind(*hashes, medium=medium), st.sampled_from([stored, removed]), HASHES, MEDIA
)


@settings(max_examples=300)
@given(st.lists(st.one_of(*[EVENTS] * 8, st.just(CLEARED)), max_size=25))
def test_events_that_are_merged_leave_what_they_would_one_by_one(events):
    def state(batches):
        tracker = Tracker(100)
        for number, members in enumerate(batches):
            list(tracker.apply(decode_message(batch(number, *members, time=1.0))))
        return (
            [(set(pool.blocks), len(pool)) for pool in (tracker.device, *tracker.other_media.values())],
            [tracker.evicted.stack.depths([key]) for key in range(1, 7)],
            {tier: (each.stored, each.removed, each.lifetimes()) for tier, each in tracker.tier_counters.items()},
        )

    assert state([events]) == state([event] for event in events)
