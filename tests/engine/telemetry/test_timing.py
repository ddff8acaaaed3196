"""The engine's times, on a clock that moves only when a test moves it."""

import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from kvgauge.reports import Summary, TimingReport
from tests.engine.support import build, engine_for, tokens, with_cache

SECOND = 10**9


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr("kvgauge.engine.telemetry.timing.time", SimpleNamespace(perf_counter_ns=lambda: clock.now))
    return clock


@pytest.fixture
def model(clock):
    """Each of its forward passes takes a second."""
    model = build()
    model.model.register_forward_hook(lambda *_: setattr(clock, "now", clock.now + SECOND))
    return model


def timing(seconds, computed, requests, waited=0):
    return TimingReport(
        prefill_seconds=seconds,
        prefill_tokens=computed,
        first_token=Summary(count=requests, sum=seconds + waited),
        queue=Summary(count=requests, sum=waited),
    )


def test_prefill_is_the_chunks_that_missed_and_no_step_of_decoding(model):
    with engine_for(model, 1000, prefill_chunk_tokens=8) as engine:
        assert engine.report().timing == timing(0, 0, 0)
        engine.generate(tokens(22), max_new_tokens=5)
        assert engine.report().timing == timing(3, 22, 1)
        engine.generate(tokens(22), max_new_tokens=5)
        assert engine.report().timing == timing(4, 24, 2)


def test_each_sequence_of_a_batch_is_a_request_and_padding_is_no_token(model):
    mask = torch.ones(2, 10, dtype=torch.long)
    mask[0, :3] = 0
    with engine_for(model, 1000) as engine:
        engine.generate(tokens(10, rows=2), attention_mask=mask, max_new_tokens=3)
        assert engine.report().timing == timing(2, 17, 2)


def test_a_callers_own_chunks_count_and_its_pauses_do_not(model, clock):
    ids = tokens(21)
    with engine_for(model, 1000) as engine, engine.cache_for(ids[:, :20]) as cache:
        for start, stop in [(0, 10), (10, 20), (20, 21)]:
            clock.now += 100 * SECOND
            model(ids[:, start:stop], **with_cache(model, cache))
        assert engine.report().timing == timing(2, 20, 1)


def test_the_wait_for_room_is_part_of_the_time_to_the_first_token(model, clock):
    with engine_for(model, 10) as engine, ThreadPoolExecutor(1) as pool:
        with engine.cache_for(tokens(30)) as cache:
            model(tokens(30), **with_cache(model, cache))
            answer = pool.submit(engine.generate, tokens(30, seed=1), max_new_tokens=4)
            while not (engine.report().schedule.waiting_seqs or answer.done()):
                time.sleep(0.005)
            clock.now += 7 * SECOND
        answer.result()
        assert engine.report().timing == timing(2, 60, 2, waited=7)
