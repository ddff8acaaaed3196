"""The code that a GPU runs, on stand-ins for CUDA's kernels and runtime."""

import pytest
import torch

from benchmarks import operations
from kvgauge.engine import CacheEngine
from kvgauge.engine.attention.softmax import RunningSoftmax
from kvgauge.engine.tiers.device_copy import CudaCopier
from tests.engine.cuda_stand_in import FakeCuda
from tests.engine.hf.test_logits import assert_same_generation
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


@pytest.mark.parametrize(("case", "most"), list(zip(operations.CASES, (60, 100, 100, 150), strict=True)))
def test_a_layer_dispatches_few_operations_and_never_waits(case, most):
    ours, stock = operations.count(*operations.CASES[case])
    assert stock["operations"] <= ours["operations"] <= most
    assert ours["waits"] == 0


@pytest.mark.parametrize("staged", [None, 12])
@pytest.mark.parametrize("family", ["llama", "gemma3", "gemma2", "gpt_oss", "llama4_text", "gemma4_text", "bloom"])
def test_it_generates_as_the_stock_cache_does(family, staged, monkeypatch, tmp_path):
    model, cuda = tiny(family), FakeCuda(monkeypatch)
    if staged:
        monkeypatch.setattr("kvgauge.engine.attention.read_plan.STAGED_TOKENS", staged)
        monkeypatch.setattr(CudaCopier, "staging_bytes", 0)
    mask = (torch.arange(50) >= torch.tensor([[0], [0], [13]])).long()
    with engine_for(model, 14, 17, 400, tmp_path) as engine:
        assert_same_generation(engine, model, tokens(70), max_new_tokens=6, num_beams=3)
        assert_same_generation(engine, model, tokens(50, rows=3), attention_mask=mask, max_new_tokens=6)
        assert engine.report().residency.host_promotions > 0
        assert len(cuda.pinned) == 1
    assert (cuda.cards, cuda.pinned) == ({1}, set())


@pytest.mark.parametrize("rows", [1, 3])
def test_a_context_on_the_device_takes_one_call_a_layer_in_any_slots(rows, monkeypatch):
    model, ids, calls, add = tiny(), tokens(41, seed=9, rows=rows), [], RunningSoftmax.add
    FakeCuda(monkeypatch)
    with engine_for(model, 40) as engine:
        for seed in range(6):  # The cache is then full, and frees its slots out of order.
            feed(engine, model, tokens(20 + 3 * seed, seed))
        with engine.cache_for(ids) as cache:
            model(ids[:, :40], **with_cache(model, cache))
            monkeypatch.setattr(RunningSoftmax, "add", lambda *arguments: calls.append(add(*arguments)))
            assert_same(model(ids[:, 40:], **with_cache(model, cache)).logits, stock_logits(model, ids)[:, 40:])
    assert len(calls) == 2


def test_the_flash_kernel_in_half_precision(monkeypatch):
    model, ids, _ = build(dtype=torch.float16), tokens(50, rows=2), FakeCuda(monkeypatch)
    with engine_for(model, 8, 50) as engine, engine.cache_for(ids) as cache:
        logits = [model(part, **with_cache(model, cache)).logits for part in ids.split([47, 1, 1, 1], 1)]
    assert_same(torch.cat(logits, 1), stock_logits(model, ids), 0.02)


def test_a_wait_for_a_copy_is_timed_on_the_device(monkeypatch):
    model, cuda = tiny(), FakeCuda(monkeypatch)
    with engine_for(model, 4, 20) as engine, engine.cache_for(tokens(21)) as cache:
        model(tokens(21), **with_cache(model, cache))
        before = engine.report().residency
        cuda.milliseconds = iter(range(0, -1000, -3))  # Each copy ends 3 ms after the computation has asked for it.
        model(tokens(1), **with_cache(model, cache))
        after = engine.report().residency
    assert after.transfer_wait - before.transfer_wait == pytest.approx(2 * 0.003)
    assert after.in_flight_waits - before.in_flight_waits == after.host_promotions - before.host_promotions > 0


def test_memory_that_cannot_be_pinned_is_used_as_it_is(monkeypatch, caplog):
    model, cuda, launches, ones = tiny(), FakeCuda(monkeypatch, pin_error=2), [], torch.ones

    def launch_with_the_error_still_set(*arguments, **options):
        launches.append(arguments)
        monkeypatch.setattr(torch, "ones", ones)
        raise RuntimeError("CUDA error: out of memory")

    config = config_for(model, 4, 20)
    register = cuda.runtime.cudaHostRegister
    cuda.runtime.cudaHostRegister = lambda *arguments: (
        monkeypatch.setattr(torch, "ones", launch_with_the_error_still_set) or register(*arguments)
    )
    with CacheEngine(model, config) as engine:
        assert len(launches) == 1
        assert engine.report().residency.current_host_bytes == 0
        assert [feed(engine, model, tokens(41)) for _ in range(2)] == [0, 40]
    assert "cannot pin 20 KiB of RAM (out of memory)" in caplog.text


def test_a_model_without_a_fused_kernel_is_named_once(caplog):
    model = tiny("gemma2")
    with engine_for(model, 20) as engine:
        engine.generate(tokens(9), max_new_tokens=3)
    assert caplog.text.count("no fused kernel can cap the scores") == 1


def test_another_default_device_changes_nothing(tmp_path):
    """Any tensor that the engine leaves to the default device has no data here, as one on a GPU has none for a file."""
    model, ids = tiny(), tokens(41)
    expected, config = stock_logits(model, ids)[:, -1], config_for(model, 12, 4, 60, tmp_path / "kv")
    with torch.device("meta"):
        with CacheEngine(model, config) as engine:
            assert engine.save_prompt_cache(tmp_path / "saved", ids) == 40
        for salt in ("", "from the prompt cache"):
            with CacheEngine(model, config) as engine:
                engine.load_prompt_cache(tmp_path / "saved", salt=salt)
                with engine.cache_for(ids, salt=salt) as cache:
                    assert cache.get_seq_length() == 40
                    assert_same(model(ids[:, 40:], **with_cache(model, cache)).logits[:, -1], expected)
