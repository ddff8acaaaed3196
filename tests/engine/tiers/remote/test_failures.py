"""A store that is down, slow, full or damaged costs only recomputation. ``feed`` checks each result."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from kvgauge.engine.blocks import uploads
from kvgauge.engine.tiers import remote
from kvgauge.engine.tiers.device_copy import DeviceCopier
from kvgauge.engine.tiers.remote import link
from kvgauge.engine.tiers.remote.valkey import ValkeyStore
from tests.engine.support import engine_for, feed, layout_of, tiny, tokens, with_cache
from tests.support.processes import free_port, wait_for
from tests.support.valkey import Valkey


def fill(valkey, model, ids, **options):
    with engine_for(model, 400, remote_url=valkey.url, **options) as engine:
        feed(engine, model, ids)


def test_a_store_that_is_down_is_asked_once(monkeypatch, caplog):
    monkeypatch.setattr(link, "FIRST_PAUSE", 3600)
    model, port = tiny(), free_port()
    with engine_for(model, 30, remote_url=f"redis://127.0.0.1:{port}") as engine:
        assert [feed(engine, model, tokens(21, seed)) for seed in (0, 1, 2, 0)] == [0, 0, 0, 20]
    report = engine.report()
    assert (report.remote.failed_reads, report.remote.skipped_reads, report.remote.failed_writes) == (1, 2, 1)
    assert (report.residency.failures, report.remote.skipped_writes >= 14) == (2, True)
    assert [
        caplog.text.count(f"cannot {what} the remote tier at 127.0.0.1:{port}") for what in ("read from", "write to")
    ] == [1, 1]


def test_a_store_that_comes_back_is_used_again(quick_recovery, caplog):
    model, port = tiny(), free_port()
    with engine_for(model, 30, remote_url=f"redis://127.0.0.1:{port}") as engine:
        feed(engine, model, tokens(21))
        engine.flush()
        for seed in (1, 2):  # The second server finds the engine with connections to the first.
            with Valkey(port=port) as valkey:
                fill(valkey, model, tokens(21, seed))
                wait_for(lambda: engine._store.tiers.remote.reads.usable and engine._store.tiers.remote.writes.usable)
                assert [feed(engine, model, tokens(21, each)) for each in (seed, 0)] == [20, 20]
                engine.flush()
                assert len(valkey.values()) == 10
    assert "the engine can read from the remote tier" in caplog.text


def test_a_frozen_store_costs_one_deadline(valkey, caplog):
    model = tiny()
    fill(valkey, model, tokens(21))
    with valkey.frozen(), engine_for(model, 30, remote_url=valkey.url, remote_timeout=0.2) as engine:
        assert [feed(engine, model, tokens(21, seed)) for seed in (0, 1)] == [0, 0]
    assert (engine.report().remote.failed_reads, engine.report().remote.skipped_reads) == (1, 1)
    assert engine.report().residency.transfer_wait > 0


def test_a_trickle_of_bytes_does_not_outlast_the_deadline(caplog):
    def trickle(listener, stop):
        with suppress(OSError), listener.accept()[0] as connection:
            connection.sendall(b"$100000\r\n")
            while not stop.wait(0.02):
                connection.sendall(b"x")

    stop = threading.Event()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=trickle, args=(listener, stop), daemon=True).start()
        url = f"redis://127.0.0.1:{listener.getsockname()[1]}"
        with engine_for(tiny(), 30, remote_url=url, remote_timeout=0.3) as engine:
            assert feed(engine, tiny(), tokens(21)) == 0
            stop.set()
    assert "it took longer than remote_timeout" in caplog.text


def test_other_requests_run_while_one_waits_and_what_has_arrived_is_used(valkey, monkeypatch):
    model, waiting, give_up, get, calls = tiny(), threading.Event(), threading.Event(), ValkeyStore.get, []
    fill(valkey, model, tokens(41))

    def fourth_batch_hangs(store, sizes):
        calls.append(sizes)
        if len(calls) == 4:
            waiting.set()
            assert give_up.wait(60)
            raise TimeoutError
        return get(store, sizes)

    monkeypatch.setattr(remote, "_BATCH_BYTES", 0)
    monkeypatch.setattr(ValkeyStore, "get", fourth_batch_hangs)
    with engine_for(model, 30, remote_url=valkey.url, remote_timeout=60) as engine, ThreadPoolExecutor(1) as pool:
        slow = pool.submit(feed, engine, model, tokens(41))
        assert waiting.wait(60)
        assert (feed(engine, model, tokens(9, seed=1)), slow.done()) == (0, False)
        give_up.set()
        assert slow.result() == 12
        assert engine.report().misses.tokens["cleared"] == 28


def test_a_slow_fetch_of_a_checkpoint_takes_no_room_from_a_running_request(valkey, monkeypatch):
    model, waiting, go_on, get, calls = tiny("qwen3_next"), threading.Event(), threading.Event(), ValkeyStore.get, []
    fill(valkey, model, tokens(25))
    pieces = len(layout_of(model).pieces)

    def last_piece_is_late(store, sizes):
        calls.append(sizes)
        if len(calls) == 6 + pieces:
            waiting.set()
            assert go_on.wait(60)
        return get(store, sizes)

    monkeypatch.setattr(remote, "_BATCH_BYTES", 0)
    monkeypatch.setattr(ValkeyStore, "get", last_piece_is_late)
    with (
        engine_for(model, 7 + pieces, remote_url=valkey.url, remote_timeout=60) as engine,
        ThreadPoolExecutor(1) as pool,
    ):
        slow = pool.submit(feed, engine, model, tokens(25))
        assert waiting.wait(60)
        try:
            assert feed(engine, model, tokens(4 * pieces - 1, seed=1)) == 0  # It needs all that is not reserved.
        finally:
            go_on.set()
        assert slow.result() == 0


def test_a_slot_that_changes_hands_during_an_upload_is_not_stored(valkey, monkeypatch):
    model, copying, go_on, copy = tiny(), threading.Event(), threading.Event(), DeviceCopier.copy_aside

    def late(copier, pairs):
        copying.set()
        assert go_on.wait(60)
        copy(copier, pairs)

    monkeypatch.setattr(DeviceCopier, "copy_aside", late)
    with engine_for(model, 4, 20, remote_url=valkey.url) as engine:
        feed(engine, model, tokens(9))
        assert copying.wait(60)
        feed(engine, model, tokens(15, seed=1))  # The first prompt's blocks go to the host, and keep their keys.
        go_on.set()
    with engine_for(model, 30, remote_url=valkey.url) as engine:
        assert feed(engine, model, tokens(9)) == 8


def test_the_queue_of_writes_is_bounded_and_no_request_waits_for_it(valkey, monkeypatch):
    model, gate, find = tiny(), threading.Event(), ValkeyStore.find
    monkeypatch.setattr(uploads, "QUEUE_PAGES", 3)
    with engine_for(model, 30, remote_url=valkey.url, remote_timeout=60) as engine:
        with engine.cache_for(tokens(41)) as cache:
            monkeypatch.setattr(ValkeyStore, "find", lambda *arguments: gate.wait(60) and find(*arguments))
            model(tokens(41), **with_cache(model, cache))
        assert (valkey.values(), engine.report().remote.skipped_writes) == ({}, 2 * 7)
        gate.set()
    with engine_for(model, 30, remote_url=valkey.url) as engine:
        assert feed(engine, model, tokens(41)) == 12


def test_a_full_store_is_still_read(valkey, caplog):
    model = tiny()
    fill(valkey, model, tokens(21))
    valkey.client.config_set("maxmemory", 1)
    with engine_for(model, 30, remote_url=valkey.url) as engine:
        feed(engine, model, tokens(21, seed=1))
        engine.flush()
        assert feed(engine, model, tokens(21)) == 20
        assert (engine.report().remote.failed_writes > 0, engine.report().remote.failed_reads) == (True, 0)
    assert "set the server's maxmemory-policy to allkeys-lru" in caplog.text


def test_the_server_evicts_by_its_own_policy(valkey):
    model = tiny()
    valkey.client.config_set("maxmemory-policy", "allkeys-lru")
    valkey.client.config_set("maxmemory", valkey.client.info()["used_memory"] + 400_000)
    for _ in range(2):
        with engine_for(model, 30, block=64, remote_url=valkey.url) as engine:
            for seed in range(6):
                feed(engine, model, tokens(321, seed))
                engine.flush()
    assert valkey.client.info()["evicted_keys"] > 0
    assert engine.report().remote.written_bytes > 0


DAMAGE = {
    "a flipped bit": lambda value, other: value[:100] + bytes([value[100] ^ 1]) + value[101:],
    "cut short": lambda value, other: value[:-1],
    "longer": lambda value, other: value + b"\0",
    "empty": lambda value, other: b"",
    "another format": lambda value, other: value[:8] + b"\x09" + value[9:],
    "another key's value": lambda value, other: other,
    "not a string": None,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_values_are_never_served_and_are_replaced(damage, valkey, caplog):
    model, ids = tiny(), tokens(41)
    fill(valkey, model, ids[:, :13])
    sound = valkey.values()
    fill(valkey, model, ids)
    whole = valkey.values()
    for name in whole.keys() - sound.keys():
        valkey.client.delete(name)
        if DAMAGE[damage]:
            valkey.client.set(name, DAMAGE[damage](whole[name], sound[min(sound)]))
        else:
            valkey.client.lpush(name, "a list")
    with engine_for(model, 30, remote_url=valkey.url) as engine:
        assert feed(engine, model, ids) == 12
    report = engine.report()
    assert (report.remote.failed_reads, report.residency.failures, report.misses.tokens["cleared"]) == (1, 1, 28)
    assert "is damaged, or has just been evicted" in caplog.text
    with engine_for(model, 30, remote_url=valkey.url) as engine:
        assert feed(engine, model, ids) == 40


def test_a_damaged_checkpoint_leads_to_the_one_before(valkey):
    model, ids, options = tiny("qwen3_next"), tokens(41), {"prefill_chunk_tokens": 16}
    fill(valkey, model, ids[:, :33], **options)
    sound = valkey.values()
    fill(valkey, model, ids, **options)
    for name in valkey.values().keys() - sound.keys():
        if name.split(b"-")[1] != b"0":
            valkey.client.set(name, b"rubbish")
    for reused in (32, 40):
        with engine_for(model, 400, remote_url=valkey.url, **options) as engine:
            assert feed(engine, model, ids) == reused
