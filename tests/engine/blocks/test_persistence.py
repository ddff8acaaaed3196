"""Blocks reach the disk while the engine runs, and no request waits for that."""

import shutil
import signal
import threading

import pytest

from kvgauge.engine import ConfigError, StorageError
from kvgauge.engine.blocks import persistence
from tests.engine.faults import FaultyDisk, block_files
from tests.engine.support import engine_for, feed, tiny, tokens
from tests.support.processes import Process
from tests.support.tools import ENGINE_PYTHON, ROOT


@pytest.fixture
def idle_at_once(monkeypatch):
    monkeypatch.setattr(persistence, "IDLE_SECONDS", 0.05)


def wait_until_copied():
    for thread in threading.enumerate():
        if thread.name == "kvgauge-idle":
            thread.join(60)
            assert not thread.is_alive()


def reused_after_a_crash(model, folder, ids):
    """What another engine finds in a copy of the folder as it is now."""
    copy = shutil.copytree(folder, folder.with_name(f"{folder.name}-copy"))
    with engine_for(model, 400, 0, 400, copy) as engine:
        reused = feed(engine, model, ids)
    shutil.rmtree(copy)
    return reused


@pytest.mark.parametrize("family", ["llama", "gemma3", "falcon_h1"])
def test_an_idle_engine_copies_its_blocks_and_keeps_them_in_memory(family, idle_at_once, tmp_path):
    model = tiny(family)
    with engine_for(model, 400, 0, 400, tmp_path) as engine:
        feed(engine, model, tokens(30))
        wait_until_copied()
        assert reused_after_a_crash(model, tmp_path, tokens(30)) == 28
        feed(engine, model, tokens(30))
        assert engine.report().prefix_cache.hit_tokens == {"device": 28, "disk": 0}


def test_a_program_that_is_killed_after_a_pause_leaves_its_blocks(tmp_path):
    script = """
import signal
from tests.engine.support import engine_for, tiny, tokens
engine_for(tiny(), 40, 0, 40, sys.argv[1]).generate(tokens(30), max_new_tokens=1)
signal.pause()
"""
    with Process([*ENGINE_PYTHON, script, tmp_path], cwd=ROOT) as program:
        program.wait_until(lambda: [path.suffix for path in block_files(tmp_path)] == [".kv"] * 7, timeout=120)
        assert program.stop() == -signal.SIGTERM
    assert reused_after_a_crash(tiny(), tmp_path, tokens(30)) == 28


def test_idle_copies_take_only_spare_space_and_the_start_of_a_prompt_first(idle_at_once, tmp_path):
    with engine_for(tiny("qwen3"), 40, 0, 40, tmp_path, block=2) as other_model:
        feed(other_model, tiny("qwen3"), tokens(9))
    foreign = set(block_files(tmp_path))
    with engine_for(tiny(), 40, 0, 6, tmp_path) as engine:
        feed(engine, tiny(), tokens(30))
        wait_until_copied()
        assert foreign < set(block_files(tmp_path))
        assert (reused_after_a_crash(tiny(), tmp_path, tokens(30)), engine.report().residency.evictions) == (12, 0)


def test_requests_go_on_while_a_copy_hangs(idle_at_once, monkeypatch, tmp_path):
    model, disk = tiny(), FaultyDisk(monkeypatch)
    disk.gate.clear()
    with engine_for(model, 400, 0, 400, tmp_path) as engine:
        feed(engine, model, tokens(30))
        assert disk.begun.wait(60)
        (persisting := threading.Thread(target=engine.persist)).start()
        assert [feed(engine, model, ids) for ids in (tokens(40), tokens(30, seed=1))] == [28, 0]
        residency = engine.report().residency
        assert (residency.in_flight_waits, residency.transfer_wait, block_files(tmp_path)) == (0, 0, [])
        disk.gate.set()
        persisting.join()


@pytest.mark.parametrize("hung", ["before its snapshot", "in its write"])
def test_a_page_that_leaves_memory_during_its_copy_is_stored_once_and_right(hung, monkeypatch, tmp_path):
    model, disk = tiny(), FaultyDisk(monkeypatch)
    with engine_for(model, 4, 4, 40, tmp_path, protected_recent_blocks=0) as engine:
        feed(engine, model, tokens(9))
        store = engine._store
        disk.gate.clear()
        disk.open_when_awaited(monkeypatch)
        if hung == "before its snapshot":
            store.transfers._writer.submit(disk.gate.wait)
        with store.locked():
            for page in list(store.catalog.pages):
                store.transfers.copy_to_storage(page, "disk")
        feed(engine, model, tokens(60, seed=1))
        engine.persist()
        assert len(block_files(tmp_path)) == 17 == store.tiers["disk"].slots - store.tiers["disk"].free
        assert reused_after_a_crash(model, tmp_path, tokens(9)) == 8


def test_persist_stores_running_requests_too_in_place_of_older_blocks(tmp_path, caplog):
    model, ids = tiny(), tokens(30, seed=1)
    with engine_for(model, 40, 0, 8, tmp_path) as engine:
        feed(engine, model, tokens(30))
        engine.persist()
        assert (reused_after_a_crash(model, tmp_path, tokens(30)), caplog.text) == (28, "")
        feed(engine, model, ids)
        with engine.cache_for(ids):
            feed(engine, model, tokens(9, seed=2))
            engine.persist()
        assert reused_after_a_crash(model, tmp_path, ids) == 28
        assert feed(engine, model, tokens(30)) == 28
    assert "no room for all reusable blocks" in caplog.text


def test_persist_says_why_it_cannot(monkeypatch, tmp_path):
    with engine_for(tiny(), 40) as engine, pytest.raises(ConfigError, match="give disk_budget and disk_path"):
        engine.persist()
    FaultyDisk(monkeypatch).full = True
    with engine_for(tiny(), 40, 0, 40, tmp_path) as engine:
        feed(engine, tiny(), tokens(30))
        with pytest.raises(StorageError, match="No space left"):
            engine.persist()
        assert feed(engine, tiny(), tokens(30)) == 28


@pytest.mark.parametrize("taken", [False, True], ids=["alone", "another engine takes its number"])
def test_a_deleted_folder_is_made_again(taken, tmp_path, caplog):
    model, folder = tiny(), tmp_path / "kv"
    with engine_for(model, 40, 0, 40, folder) as engine:
        feed(engine, model, tokens(30))
        engine.persist()
        shutil.rmtree(folder)
        with engine_for(model, 40, 0, 40, folder if taken else tmp_path / "elsewhere"):
            engine.persist()
        assert {path.parent.name for path in block_files(folder)} == {f"blocks-v1-{int(taken)}"}
        assert (len(block_files(folder)), folder.stat().st_mode & 0o777) == (7, 0o700)
    assert caplog.text.count("made again") == 1
