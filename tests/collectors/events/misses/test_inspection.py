"""``--events.inspect-tokens``: finding prompts that change early, without false alarms and without keeping a token."""

import gc
import itertools
import random

import msgspec
import pytest

from kvgauge.collectors.events.misses import inspection
from kvgauge.forecast.changed_prefix import ChangeFinder, pack_tokens
from tests.collectors.events.misses.real_text import FOOTER, RealTraffic
from tests.collectors.events.misses.support import MISSES, POSITIONS, FollowedFleet, at_random, causes_of
from tests.collectors.support import warnings_of
from tests.support.simulated_fleet import conversations


def text(tokens, seed):
    return random.Random(seed).choices(range(100_000, 130_000), k=tokens)


def served(*prompts, edit=lambda event: event, inspect_tokens=True, **options):
    """The page of one replica after these prompts, whose events pass through ``edit``."""
    fleet = FollowedFleet(1, blocks=5000, inspect_tokens=inspect_tokens)
    [replica] = fleet.replicas
    for prompt in prompts:
        for topic, sequence, payload in replica.serve(prompt, **options):
            time, events, rank = msgspec.msgpack.decode(payload)
            fleet.followers[replica].take([topic, sequence, msgspec.msgpack.encode([time, [*map(edit, events)], rank])])
    return fleet.read(replica)


def stamped(position, stamp_tokens, length=4000):
    whole = text(length, "document")
    return whole[:position] + text(stamp_tokens, f"stamp {stamp_tokens}") + whole[position:]


def changed_share(page):
    return page.value(MISSES, cause="changed_prefix") / sum(page.by("cause", MISSES).values())


def causes_on(turns):
    fleet = FollowedFleet(3, blocks=3000, inspect_tokens=True)
    fleet.play(turns, 10**6, lambda chat: chat)
    return fleet.causes()


@pytest.mark.parametrize("chunk_blocks", [1000, 32])
@pytest.mark.parametrize(("position", "bucket"), [(0, "16.0"), (40, "64.0"), (700, "1024.0"), (2500, "4096.0")])
def test_the_text_behind_a_stamp_is_found_with_its_place(position, bucket, chunk_blocks):
    page = served(stamped(position, 5), stamped(position, 8), chunk_blocks=chunk_blocks)
    assert page.value(MISSES, cause="changed_prefix") == pytest.approx(4000 - position, abs=150)
    assert next(bound for bound, count in page.by("le", f"{POSITIONS}_bucket").items() if count) == bucket
    assert page.value(f"{POSITIONS}_count") == 1
    assert page.value(f"{POSITIONS}_sum") == pytest.approx(position, abs=16, rel=0.07)


def test_the_place_of_a_rare_change_outlasts_much_other_traffic():
    fleet = FollowedFleet(2, blocks=5000, inspect_tokens=True)
    quiet, busy = fleet.replicas
    fleet.serve(quiet, stamped(40, 5))
    fleet.serve(quiet, stamped(40, 6))
    for number in range(17):
        fleet.serve(busy, stamped(40, 5)[:16] + [number] * 70_000, chunk_blocks=5000)
    fleet.serve(quiet, stamped(40, 7))
    assert fleet.read(quiet).value(f"{POSITIONS}_count") == 2


def as_array(event):
    return [event[name] for name in ("type", "block_hashes", "parent_block_hash", "token_ids", "block_size", "lora_id")]


def in_pairs(event):
    return event | {"token_ids": [[token, 0] for token in event["token_ids"]]}


@pytest.mark.parametrize("edit", [as_array, in_pairs])
def test_every_form_of_the_tokens_is_read(edit):
    assert changed_share(served(stamped(40, 5), stamped(40, 8), edit=edit)) == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("token_ids", [[], None, "text", [1.5] * 16, [[1, 2, 3]] * 16, [1], [2**63] * 2048])
def test_events_without_usable_tokens_give_no_figure_and_say_so(token_ids):
    page = served(stamped(40, 5), stamped(40, 8), edit=lambda event: event | {"token_ids": token_ids})
    assert (page.find(MISSES, cause="changed_prefix"), page.find(f"{POSITIONS}_count")) == ([], [])
    assert page.value(MISSES, cause="first_seen") == 8013 - 32
    assert "without their token ids" in warnings_of(page)


def test_the_same_text_under_another_adapter_is_new():
    adapters = iter([1, 2])
    page = served(
        stamped(0, 5), stamped(0, 8), edit=lambda event: event | {"lora_id": next(adapters)}, chunk_blocks=1000
    )
    assert changed_share(page) == 0


@pytest.mark.parametrize("repeated", [[7] * 4000, text(25, "a line of a log") * 160], ids=["an image", "a log"])
def test_text_that_only_repeats_itself_is_new(repeated):
    assert changed_share(served(text(100, "first") + repeated, chunk_blocks=1000)) == 0


def test_a_full_table_of_fingerprints_raises_no_alarm_and_finds_a_stamp():
    finder, hashes = ChangeFinder(2**18), itertools.count()

    def inspect(prompt):
        return finder.inspect(None, list(itertools.islice(hashes, len(prompt) // 16)), pack_tokens(prompt), 0, 0)

    assert [inspect(text(8000, number)) for number in range(400)] == [None] * 400
    for number in range(20):
        document = text(4000, f"document {number}")
        inspect(document)
        assert inspect(text(320, f"new {number}") + document).blocks.start == pytest.approx(20, abs=2)


def test_made_up_chats_raise_no_alarm():
    fleet = FollowedFleet(3, inspect_tokens=True)
    fleet.play(conversations(random.Random(1)), 500, at_random(1))
    assert fleet.causes() == fleet.engines.truth


@pytest.mark.parametrize(
    "traffic",
    [{}, {"footer": FOOTER}, {"turns_a_chat": 1}, {"turns_a_chat": 1, "footer": FOOTER}, {"paragraphs_a_message": 4}],
    ids=["chats", "chats with a footer", "questions", "questions with a footer", "documents"],
)
def test_real_text_with_its_templates_and_boilerplate_raises_no_alarm(traffic):
    found = causes_on(RealTraffic(1, **traffic).turns(300))
    print(f"{list(traffic)}: {100 * found['changed_prefix'] / found['queries']:.2f}")
    assert found["changed_prefix"] < 0.01 * found["queries"]


def test_a_timestamp_in_real_text_is_charged_with_the_hits_that_it_costs():
    def stamp(chat, request):
        return f" The time is {request // 60}:{request % 60:02}:{request * 7919 % 1000}. " * (chat < 4)

    found, without = (causes_on(RealTraffic(1).turns(300, *each)) for each in ([stamp], []))
    lost_hits = (without["hits"] - found["hits"]) / found["queries"]
    print(f"{100 * found['changed_prefix'] / found['queries']:.2f} against {100 * lost_hits:.2f}")
    assert lost_hits > 0.2
    assert found["changed_prefix"] / found["queries"] == pytest.approx(lost_hits, abs=0.02)


def test_without_the_flag_no_token_is_decoded(monkeypatch):
    for decoder in ("_as_map", "_as_array"):
        monkeypatch.setattr(inspection, decoder, lambda _: pytest.fail("a token was decoded"))
    page = served(stamped(40, 5), stamped(40, 8), inspect_tokens=False)
    assert (causes_of(page)["first_seen"], page.find(MISSES, cause="changed_prefix")) == (8013 - 32, [])


def reachable_from(root):
    """Every object that ``root`` keeps alive, without going through classes and modules."""
    seen, waiting = {}, [root]
    while waiting:
        if id(thing := waiting.pop()) not in seen and type(thing).__name__ not in ("type", "module", "function"):
            seen[id(thing)] = thing
            waiting += gc.get_referents(thing)
    return seen.values()


def test_no_token_outlives_its_batch():
    fleet, prompts = FollowedFleet(1, inspect_tokens=True), [stamped(40, 5, 1000), stamped(40, 8, 1000)]
    for prompt in prompts:
        fleet.serve(fleet.replicas[0], prompt)
    assert fleet.causes()["changed_prefix"] > 800
    kept, tokens = reachable_from(fleet.fleet), {*prompts[0], *prompts[1]}
    assert [thing for thing in kept if isinstance(thing, int) and thing in tokens] == []
    packed = msgspec.msgpack.encode(prompts[1][992:996])[1:]
    assert [thing for thing in kept if isinstance(thing, bytes | msgspec.Raw) and packed in bytes(thing)] == []
