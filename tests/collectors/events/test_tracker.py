"""Decoding KV events, and the blocks that follow from them. The sockets are tested with the exporter."""

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvgauge.collectors.events.wire import MalformedError, decode_message
from kvgauge.forecast.sampling import SLICE
from tests.collectors.events.support import BLOCKS, STORED, ScriptedEngine
from tests.collectors.support import RESIDENT
from tests.support.events import CLEARED, batch, removed, stored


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
    engine = ScriptedEngine()
    engine.send(store, {"type": "FromTheFuture", "block_hashes": [1]}, ["FromTheFuture", 1])
    engine.send(remove)
    page = engine.scrape()
    counts = [page.value(f"kvcache_tier_{name}_blocks_total") for name in ("stored", "removed")]
    assert (page.value(BLOCKS), page.value(RESIDENT), counts, engine.replica.faults.malformed) == (2, 0.02, [3, 1], 0)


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
    engine = ScriptedEngine()
    engine.send(["BlockStored", [1], None, undecodable, 16] if as_array else stored(1, token_ids=undecodable))
    assert engine.blocks() == {"device": 1}


def test_tiers_and_lifetimes():
    engine = ScriptedEngine()
    engine.send(stored(1, 2, 3), stored(1, 2, medium="CPU"), stored(1, medium="FS"), stored(1, medium="OBJ"), time=100)
    engine.send(removed(1), time=103)
    engine.send(removed(2), removed(1, medium="CPU"), time=200)
    page = engine.scrape()
    assert page.by("tier", BLOCKS) == {"device": 1, "host": 1, "disk": 1}
    assert page.by("tier", RESIDENT) == {"device": 0.01}
    assert page.by("tier", STORED) == {"device": 3, "host": 2, "disk": 1, "remote": 1}
    lifetime = "kvcache_tier_block_lifetime_seconds"
    buckets = page.by("le", f"{lifetime}_bucket", tier="device")
    assert [buckets[bound] for bound in ("1.0", "5.0", "60.0", "300.0", "+Inf")] == [0, 1, 1, 2, 2]
    assert page.value(f"{lifetime}_sum", tier="device") == 103


def test_a_block_that_two_requests_computed_is_there_until_both_copies_go():
    engine = ScriptedEngine()
    engine.send(stored(1), stored(1))
    engine.send(removed(1))
    assert engine.blocks() == {"device": 1}
    engine.send(removed(1))
    assert engine.blocks() == {"device": 0}


@pytest.mark.parametrize("loss", ["a late start", "a gap", "an unreadable event"])
@pytest.mark.parametrize("cure", ["a clear", "turnover"])
def test_residency_is_incomplete_after_a_loss_until_it_is_known_again(loss, cure):
    engine = ScriptedEngine()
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
    engine = ScriptedEngine()
    engine.send(stored(1, 2))
    assert engine.blocks() == {"device": 2}
    page = engine.scrape(queries=0)
    assert (page.find(BLOCKS), page.reason("residency")) == ([], "no_traffic")


@pytest.mark.parametrize("history", [False, True], ids=["live", "replayed"])
def test_after_a_restart_blocks_are_counted_again_and_the_disk_is_not_empty(history):
    engine = ScriptedEngine()
    engine.send(stored(1, 2), stored(1, 2, medium="FS"))
    assert engine.blocks() == {"device": 2, "disk": 2}
    engine.scrape(queries=0)
    engine.take(batch(0, stored(3), time=5000), replayed=history)
    page = engine.scrape()
    assert (page.by("tier", BLOCKS), page.value(STORED, tier="device")) == (
        {"device": 1},
        3,
    )


def test_an_event_longer_than_a_slice_is_taken_whole():
    engine = ScriptedEngine(blocks=3 * SLICE)
    engine.send(stored(*range(2 * SLICE + 5)), removed(*range(SLICE + 1)))
    assert engine.blocks() == {"device": SLICE + 4}


def test_a_hybrid_models_groups_are_counted_apart_and_its_copies_are_no_hits():
    engine = ScriptedEngine()
    engine.send(stored(1, group_idx=0), stored(1, group_idx=1), stored(1, group_idx=1))
    assert engine.scrape(hits=500).value(BLOCKS) == 3


HASHES, MEDIA = st.lists(st.integers(1, 6), min_size=1, max_size=3), st.sampled_from(["GPU", "GPU", "CPU"])
EVENTS = st.builds(
    lambda kind, hashes, medium: kind(*hashes, medium=medium), st.sampled_from([stored, removed]), HASHES, MEDIA
)


@settings(max_examples=150)
@given(st.lists(st.one_of(*[EVENTS] * 8, st.just(CLEARED)), max_size=25))
def test_events_in_one_batch_leave_what_they_would_in_a_batch_each(events):
    def state(batches):
        engine = ScriptedEngine()
        for members in batches:
            engine.send(*members, time=1.0)
        return [sample for sample in engine.scrape().samples if sample.name.startswith("kvcache_tier")]

    assert state([events]) == state([[], *([event] for event in events)])
