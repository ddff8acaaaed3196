"""The disk tier: restarts, damage, full disks, neighbours and kill -9."""

import errno
import os
import stat
import subprocess
from pathlib import Path

import pytest
import torch

from kvgauge.engine import CacheEngine, StorageError
from tests.engine.faults import FaultyDisk, block_files, failing_reads, flip, no_free_descriptors
from tests.engine.support import (
    assert_same,
    build,
    config_for,
    engine_for,
    feed,
    stock_logits,
    tiny,
    tokens,
    with_cache,
)
from tests.support.tools import ENGINE_PYTHON, ROOT

DAMAGE = {
    "missing": lambda path, other: path.unlink(),
    "cut short": lambda path, other: os.truncate(path, path.stat().st_size - 1),
    "changed": lambda path, other: flip(path, 700),
    "another version": lambda path, other: flip(path, 8),
    "another block's": lambda path, other: path.write_bytes(other.read_bytes()),
    "a pipe": lambda path, other: (path.unlink(), os.mkfifo(path)),
}

PASSING_FAULTS = {
    "no descriptors": no_free_descriptors,
    "no memory": lambda: failing_reads(errno.ENOMEM),
    "an I/O error": lambda: failing_reads(errno.EIO),
}


def folder_bytes(folder):
    return sum(path.stat().st_size for path in block_files(folder))


@pytest.mark.parametrize("family", ["llama", "gemma3", "mistral", "deepseek_v3"])
def test_a_clean_close_persists_what_is_in_memory(family, tmp_path):
    model = tiny(family)
    with engine_for(model, 4, 4, 40, tmp_path) as engine:
        feed(engine, model, tokens(50))
    with engine_for(model, 4, 4, 40, tmp_path) as engine:
        assert feed(engine, model, tokens(50)) == 48
        assert engine.report().prefix_cache.hit_tokens == {"device": 0, "host": 0, "disk": 48}


def test_files_are_private_and_versioned(tmp_path):
    with engine_for(tiny(), 4, 0, 10, tmp_path / "kv") as engine:
        feed(engine, tiny(), tokens(9))
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o600, 0o700}
    assert [path.read_bytes()[:12] for path in block_files(tmp_path / "kv")] == [b"KVGAUGE\0\1\0\0\0"] * 2


def test_the_budget_holds_across_restarts_and_other_files_stay(tmp_path):
    model, config = tiny(), config_for(tiny(), 4, 0, 6, tmp_path)
    (tmp_path / "blocks-v1-0").mkdir()
    others = [tmp_path / "notes.kv", tmp_path / "blocks-v1-0" / "notes.kv.part"]
    for path in others:
        path.touch()
    for seed in range(3):
        with CacheEngine(model, config) as engine:
            assert engine.report().residency.disk_blocks == (12 if seed else 0)
            feed(engine, model, tokens(33, seed))
            engine.flush()
            assert folder_bytes(tmp_path) <= config.disk_budget
        assert folder_bytes(tmp_path) == 6 * 1080
    with engine_for(model, 4, 0, 2, tmp_path) as engine:
        assert folder_bytes(tmp_path) == 2 * 1080
        assert feed(engine, model, tokens(33, seed=2)[:, :20]) == 8  # the chain kept its beginning
    assert all(path.exists() for path in others)


def test_another_models_files_count_and_go_first(tmp_path):
    other, config = build(num_hidden_layers=1), config_for(tiny(), 4, 0, 4, tmp_path)
    with CacheEngine(other, config) as engine:
        feed(engine, other, tokens(25))
    with CacheEngine(tiny(), config) as engine:
        assert engine.report().residency.per_layer_overflow.current_disk_bytes == folder_bytes(tmp_path) == 6 * 552
        feed(engine, tiny(), tokens(9))
    assert folder_bytes(tmp_path) == 2 * 1080 + 4 * 552 <= config.disk_budget
    with CacheEngine(other, config) as engine:
        assert feed(engine, other, tokens(25)) == 16


@pytest.mark.parametrize("device", [2, 10], ids=["streamed", "promoted"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_prefix_is_recomputed(damage, device, tmp_path):
    model = tiny()
    with engine_for(model, 10, 0, 20, tmp_path) as engine:
        feed(engine, model, tokens(21))
    chain = sorted(block_files(tmp_path), key=lambda path: -path.stat().st_mtime_ns)
    with engine_for(model, device, 0, 20, tmp_path) as engine:
        DAMAGE[damage](chain[3], chain[1])
        assert [feed(engine, model, tokens(21)) for _ in range(2)] == [12, 20]
        assert (engine.report().residency.failures, sum(engine.report().prefix_cache.hit_tokens.values())) == (2, 32)
    with engine_for(model, device, 0, 20, tmp_path) as engine:
        assert feed(engine, model, tokens(21)) == 20


@pytest.mark.parametrize("running", [False, True], ids=["between two engines", "under a running one"])
@pytest.mark.parametrize("damage", ["missing", "changed"])
def test_damage_to_every_file_costs_one_recomputation(damage, running, tmp_path):
    model, ids = tiny(), tokens(81)
    with engine_for(model, 4, 2, 60, tmp_path) as engine:
        feed(engine, model, ids)
    with engine_for(model, 4, 2, 60, tmp_path) as engine:
        if running:
            assert feed(engine, model, ids) == 80
            engine.flush()
        for path in block_files(tmp_path):
            DAMAGE[damage](path, None)
        assert feed(engine, model, ids) < 80
        assert feed(engine, model, ids) == 80


@pytest.mark.parametrize("family", ["llama", "gemma3"])
@pytest.mark.parametrize("fault", PASSING_FAULTS)
def test_a_passing_fault_costs_a_recomputation_and_no_file(fault, family, tmp_path):
    model, ids = tiny(family), tokens(41)
    with engine_for(model, 8, 4, 30, tmp_path) as engine:
        feed(engine, model, ids)
    files = block_files(tmp_path)
    with engine_for(model, 8, 4, 30, tmp_path) as engine:
        with PASSING_FAULTS[fault]():
            assert feed(engine, model, ids) == 0
            feed(engine, model, tokens(45, seed=1))  # This pushes the recomputed blocks out of memory.
            engine.flush()
        assert set(files) <= set(block_files(tmp_path))
        assert engine.report().residency.failures > 0
        assert feed(engine, model, ids) == 40


def test_closing_without_descriptors_keeps_the_files(tmp_path):
    model, ids = tiny(), tokens(401)
    with engine_for(model, 110, 0, 110, tmp_path) as engine:
        feed(engine, model, ids)
    with engine_for(model, 110, 0, 110, tmp_path) as engine, no_free_descriptors():
        assert feed(engine, model, ids) == 0
        engine.close()
    assert len(block_files(tmp_path)) == 100
    with engine_for(model, 110, 0, 110, tmp_path) as engine:
        assert feed(engine, model, ids) == 400


def test_closing_without_descriptors_does_not_clear_a_full_disk_for_blocks_that_it_cannot_write(tmp_path):
    with engine_for(tiny(), 30, 0, 20, tmp_path) as engine:
        feed(engine, tiny(), tokens(81))
    with engine_for(tiny(), 30, 0, 20, tmp_path) as engine:
        feed(engine, tiny(), tokens(81, seed=1))
        with no_free_descriptors():
            engine.close()
    with engine_for(tiny(), 30, 0, 20, tmp_path) as engine:
        assert feed(engine, tiny(), tokens(81)) == 76  # One slot was freed, to try a write.


def test_a_request_that_needs_the_disk_during_a_fault_fails_clearly_and_can_go_on(tmp_path):
    model, ids = tiny(), tokens(41)
    with engine_for(model, 4, 0, 20, tmp_path) as engine:
        feed(engine, model, ids)
    files = block_files(tmp_path)
    with engine_for(model, 4, 0, 20, tmp_path) as engine:
        with no_free_descriptors(), pytest.raises(StorageError, match=r"Too many open files.*ulimit -n"):
            feed(engine, model, ids)
        with engine.cache_for(ids) as cache:
            with no_free_descriptors(), pytest.raises(StorageError, match="Too many open files"):
                model(ids[:, 40:], **with_cache(model, cache))
            assert_same(model(ids[:, 40:], **with_cache(model, cache)).logits, stock_logits(model, ids)[:, 40:])
    assert block_files(tmp_path) == files


def test_a_file_that_stays_unreadable_is_written_again(tmp_path):
    with engine_for(tiny(), 10, 0, 20, tmp_path) as engine:
        feed(engine, tiny(), tokens(21))
    inodes = {path: path.stat().st_ino for path in block_files(tmp_path)}
    with engine_for(tiny(), 10, 0, 20, tmp_path) as engine, failing_reads(errno.EIO):
        feed(engine, tiny(), tokens(21))
    assert [path.stat().st_ino != inode for path, inode in inodes.items()] == [True] * 5


def test_a_bad_file_is_not_trusted_with_live_kv_that_is_still_in_memory(tmp_path):
    model, ids = tiny(), tokens(41)
    with engine_for(model, 6, 0, 60, tmp_path) as engine:
        feed(engine, model, ids[:, :13])
    with engine_for(model, 6, 0, 60, tmp_path) as engine, engine.cache_for(ids) as cache:
        for path in block_files(tmp_path):
            path.unlink()
        batch = tokens(28, seed=1, rows=3)
        cache.batch_repeat_interleave(3)  # Their tails and recent blocks push the prefix off the device.
        logits = model(batch, **with_cache(model, cache)).logits
        assert_same(logits, stock_logits(model, torch.cat([ids[:, :12].repeat(3, 1), batch], 1))[:, 12:])
        assert engine.report().residency.failures == 3 * 2


def test_a_forked_worker_does_not_keep_the_folder(tmp_path):
    with engine_for(tiny(), 4, 0, 20, tmp_path) as engine:
        feed(engine, tiny(), tokens(21))
        inherited = os.dup(engine._store.tiers["disk"]._folder._lock.fileno())
    with os.fdopen(inherited, "wb"), engine_for(tiny(), 4, 0, 20, tmp_path) as engine:
        assert feed(engine, tiny(), tokens(21)) == 20


@pytest.mark.parametrize("damage", DAMAGE)
def test_losing_the_only_copy_of_live_kv_is_a_clear_error(damage, tmp_path):
    model = tiny()
    with engine_for(model, 4, 0, 20, tmp_path) as engine:
        with engine.cache_for(tokens(30)) as cache:
            model(tokens(30), **with_cache(model, cache))
            DAMAGE[damage](*(files := block_files(tmp_path))[:2])
            with pytest.raises(StorageError, match=f"{files[0]}.*only copy"):
                model(tokens(1), **with_cache(model, cache))
        assert feed(engine, model, tokens(30)) < 28


@pytest.mark.parametrize("offset", [100, 700], ids=["the caller's share", "another thread's"])
def test_a_page_that_several_threads_read_is_checked_whole(offset, monkeypatch, tmp_path):
    monkeypatch.setattr("kvgauge.engine.tiers.base._MIN_BYTES_PER_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    with engine_for(tiny(), 10, 0, 20, tmp_path) as engine:
        feed(engine, tiny(), tokens(21))
    flip(min(block_files(tmp_path), key=lambda path: path.stat().st_mtime_ns), offset)
    with engine_for(tiny(), 10, 0, 20, tmp_path) as engine:
        assert feed(engine, tiny(), tokens(21)) == 16


def test_storing_and_dropping_1000_times_leaves_nothing(tmp_path):
    model = tiny()
    with engine_for(model, 4, 0, 50, tmp_path, block=1, disable_radix_cache=True) as engine:
        for seed in range(20):
            engine.generate(tokens(54, seed), max_new_tokens=1)
        residency = engine.report().residency
        assert (residency.disk_demotions, residency.current_disk_bytes, residency.device_blocks) == (2000, 0, 0)
        assert block_files(tmp_path) == []


def test_a_full_disk(monkeypatch, tmp_path, caplog):
    model, disk = tiny(), FaultyDisk(monkeypatch)
    disk.full = True
    with engine_for(model, 4, 0, 6, tmp_path) as engine:
        for seed in range(10):
            assert feed(engine, model, tokens(13, seed)) == 0  # idle blocks are dropped instead
        assert engine.report().residency.failures == 9 * 2
        with pytest.raises(StorageError, match=f"cannot write to {tmp_path}.*No space left on device"):
            engine.generate(tokens(30), max_new_tokens=1)
        assert (block_files(tmp_path), engine.report().residency.peak_disk_bytes) == ([], 0)
        assert caplog.text.count("No space left") == 1
        disk.full = False
        feed(engine, model, tokens(40))  # takes the whole budget, so every failed write was refunded


def test_a_folder_that_cannot_be_used(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StorageError, match=f"disk_path {tmp_path}/file/kv: Not a directory"):
        engine_for(tiny(), 4, 0, 4, tmp_path / "file" / "kv")

    def read_only(*_, **__):  # permissions would not stop root
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(Path, "mkdir", read_only)
    with pytest.raises(StorageError, match=f"disk_path {tmp_path}: Read-only file system"):
        engine_for(tiny(), 4, 0, 4, tmp_path)


def test_eight_engines_on_one_path_each_get_a_folder(tmp_path):
    model = tiny()
    for reused in (0, 28):
        engines = [engine_for(model, 4, 0, 10, tmp_path) for _ in range(8)]
        assert [feed(engine, model, tokens(30, rank)) for rank, engine in enumerate(engines)] == [reused] * 8
        for engine in engines:
            engine.close()
    assert len(list(tmp_path.iterdir())) == 8


@pytest.mark.parametrize("family", ["llama", "falcon_h1"])
def test_kill_9_in_the_middle_of_writes(family, tmp_path):
    result = subprocess.run(
        [*ENGINE_PYTHON, "from tests.engine.tiers.crashes import main; main(*sys.argv[1:])", tmp_path, family],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    kills, torn, reused = map(int, result.stdout.split())
    assert kills == 50
    assert torn >= 25
    assert reused > 0
