"""Several threads on one engine, and copies that end late and out of order."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kvgauge.engine import CacheError
from tests.engine.faults import slow_copier
from tests.engine.hf.test_logits import assert_same_generation
from tests.engine.support import (
    assert_rows_add_up,
    assert_same,
    build,
    engine_for,
    feed,
    stock_logits,
    tiny,
    tokens,
    with_cache,
)
from tests.models.tiny import build_tiny
from tests.models.trial import run_trial


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_threads_share_blocks_and_reports_stay_consistent(family, tmp_path):
    model = tiny(family)
    prompts = [torch.cat([tokens(24), tokens(5 + n % 7, seed=n % 5 + 1)], 1) for n in range(24)]
    expected = [model.generate(ids, max_new_tokens=8).tolist() for ids in prompts]
    with engine_for(model, 8, 8, 40, tmp_path) as engine, ThreadPoolExecutor(6) as pool:
        answers = [pool.submit(engine.generate, ids, max_new_tokens=8) for ids in prompts]
        while not all(answer.done() for answer in answers):
            report = engine.report()
            assert_rows_add_up(report.residency)
            assert report.residency.demand_misses == report.residency.host_promotions + report.residency.disk_promotions
            assert report.schedule.cache_usage <= report.tiers["device"].resident_ratio <= 1
            time.sleep(0.005)
        assert [answer.result().tolist() for answer in answers] == expected
        assert sum(engine.report().prefix_cache.hit_tokens.values()) >= 12 * 24


def test_a_request_waits_until_there_is_room():
    model, ids = tiny(), tokens(30, seed=1)
    with engine_for(model, 10) as engine, ThreadPoolExecutor(1) as pool:
        with engine.cache_for(tokens(30)) as cache:
            model(tokens(30), **with_cache(model, cache))
            answer = pool.submit(engine.generate, ids, max_new_tokens=4)
            while not (engine.report().schedule.waiting_seqs or answer.done()):
                time.sleep(0.005)
            assert (engine.report().schedule.active_seqs, engine.report().schedule.waiting_seqs) == (1, 1)
        assert answer.result().tolist() == model.generate(ids, max_new_tokens=4).tolist()
        assert (engine.report().schedule.active_seqs, engine.report().schedule.waiting_seqs) == (0, 0)


def test_closing_the_engine_ends_running_and_waiting_requests():
    model, started = build(), threading.Event()
    with ThreadPoolExecutor(2) as pool, model.model.register_forward_hook(lambda *_: started.set()):
        with engine_for(model, 1000) as engine:
            answers = [pool.submit(engine.generate, tokens(9), max_new_tokens=3900) for _ in range(2)]
            assert started.wait(60)
        for answer in answers:
            with pytest.raises(CacheError, match="closed"):
                answer.result()
    assert (engine.report().schedule.active_seqs, engine.report().residency.device_blocks) == (0, 0)
    assert "forward" not in vars(model)


@pytest.mark.parametrize("chance", [0.0, 0.4])
@pytest.mark.parametrize("family", ["llama", "gemma3", "bloom"])
def test_late_copies_change_nothing(family, chance, monkeypatch, tmp_path):
    model, _ = tiny(family), slow_copier(monkeypatch, chance)
    # Each layer is read in several segments, so that both buffers turn over.
    monkeypatch.setattr("kvgauge.engine.attention.read_plan.STAGED_TOKENS", 12)
    with engine_for(model, 9, 17, 200, tmp_path) as engine:
        for seed, beams in [(0, 1), (1, 3), (0, 2), (2, 1), (1, 1)]:
            assert_same_generation(engine, model, tokens(70, seed), max_new_tokens=9, num_beams=beams)
        assert engine.report().residency.in_flight_waits > 0


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "gemma3", "deepseek_v3"])
def test_on_cuda(family, tmp_path):
    model, ids = build(family).cuda(), tokens(300).cuda()
    with engine_for(model, 9, 17, 400, tmp_path) as engine:
        assert engine._store.tiers.host.data.is_pinned()
        for beams in (1, 3):
            assert_same_generation(engine, model, ids, max_new_tokens=9, num_beams=beams)
        assert engine.report().residency.host_promotions > 0
    with engine_for(model, 9, 17, 400, tmp_path) as engine:
        assert feed(engine, model, ids) == 299


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", ["qwen3_next", "falcon_h1", "jamba", "gemma4_text", "llama4_text", "qwen3_vl"])
def test_the_trial_of_models_on_cuda(model_type, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # Convolutions would round to ten bits.
    task = "image-text" if model_type == "qwen3_vl" else "causal"
    assert run_trial(build_tiny(task, model_type).cuda()).refusal is None


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 0.02), (torch.bfloat16, 0.15)])
def test_half_precision_on_cuda(dtype, tolerance):
    model, ids = build(dtype=dtype).cuda(), tokens(50).cuda()
    with engine_for(model, 4, 50) as engine, engine.cache_for(ids) as cache:
        assert_same(model(ids, **with_cache(model, cache)).logits, stock_logits(model, ids), tolerance)
