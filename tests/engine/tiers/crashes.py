"""Kills a writing engine 50 times, and checks each next start. It forks, so that torch is imported only once."""

import itertools
import os
import signal
import sys
import time

import pytest

from kvgauge.engine import CacheEngine
from kvgauge.engine.tiers import disk_files
from tests.engine.faults import block_files
from tests.engine.support import config_for, feed, probe_each_model_once, tiny, tokens

PROMPTS = [tokens(41, seed) for seed in range(4)]


def write_until_killed(model, config, ready, fatal_block):
    """The parent kills it at a moment of the clock's choosing, unless it reaches ``fatal_block`` first."""
    blocks, tensor_bytes = itertools.count(), disk_files.tensor_bytes

    def dying(block):
        if sys._getframe(1).f_code.co_name == "parts" and next(blocks) == fatal_block:
            os.kill(os.getpid(), signal.SIGKILL)
        return tensor_bytes(block)

    disk_files.tensor_bytes = dying
    engine = CacheEngine(model, config)
    os.write(ready, b"!")
    for seed in itertools.count():
        engine.generate(PROMPTS[seed % 4], max_new_tokens=1, salt=str(seed // 4 or ""))


def main(folder, family):
    probe_each_model_once(pytest.MonkeyPatch())
    model = tiny(family)
    config = config_for(model, 4, 2, 25 if family == "llama" else 150, folder, prefill_chunk_tokens=16)
    kills = torn = reused = 0
    for round_ in range(50):
        listen, ready = os.pipe()
        if not (child := os.fork()):
            try:
                write_until_killed(model, config, ready, round_ if round_ % 3 else None)
            finally:
                os._exit(1)
        os.close(ready)
        os.read(listen, 1)
        os.close(listen)
        if not round_ % 3:
            time.sleep(0.002 * round_)
            os.kill(child, signal.SIGKILL)
        kills += os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        torn += any(path.suffix == ".part" for path in block_files(folder))
        with CacheEngine(model, config) as engine:
            assert all(path.suffix == ".kv" for path in block_files(folder))
            reused += sum(feed(engine, model, ids) for ids in PROMPTS)
            assert engine.report().residency.failures == 0
        assert sum(path.stat().st_size for path in block_files(folder)) <= config.disk_budget
    print(kills, torn, reused)
