"""Quantized models reuse where that is exact, and otherwise run as they would without the engine."""

import pytest
import torch
from torch.ao import quantization

from kvgauge.engine import CacheEngine, UnsupportedError
from tests.engine.hf.test_attach import SHORT, bypassed
from tests.engine.hf.test_logits import assert_same_generation, hits
from tests.engine.support import build, engine_for, tokens
from tests.support.tools import ROOT, missing

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*deprecated")


@pytest.fixture
def torchao(monkeypatch):
    if not (folder := ROOT / ".tools/torchao").is_dir():
        missing("torchao is not installed: run .ci/install-tools")
    monkeypatch.syspath_prepend(folder)
    import torchao.quantization

    return torchao.quantization


def assert_bypasses(model, folder, reason, caplog):
    caplog.clear()
    with engine_for(model, 20, 0, 40, folder / "disk", prefill_chunk_tokens=8) as engine:
        for _ in range(2):
            assert_same_generation(engine, model, tokens(30), **SHORT)
        assert (hits(engine), bypassed(engine)) == (0, 60)
        with pytest.raises(UnsupportedError, match=reason):
            engine.save_prompt_cache(folder / "saved", tokens(30))
    assert caplog.text.count(reason) == 1


def test_torchao_weights_are_fingerprinted(torchao, tmp_path):
    reused = []
    for seed in (0, 0, 1):
        model = build(seed=seed)
        torchao.quantize_(model, torchao.Int8WeightOnlyConfig())
        with engine_for(model, 20, 0, 40, tmp_path) as engine:
            assert_same_generation(engine, model, tokens(30), **SHORT)
            reused.append(hits(engine))
    assert reused == [0, 28, 0]


def test_one_scale_for_a_calls_activations_shares_nothing(torchao, tmp_path, caplog):
    model = build()
    torchao.quantize_(model, torchao.Int8DynamicActivationInt8WeightConfig(granularity=torchao.PerTensor()))
    assert_bypasses(model, tmp_path, "one scale for all tokens", caplog)


def test_a_scale_for_each_token_reuses(torchao):
    model = build()
    torchao.quantize_(model, torchao.Int8DynamicActivationInt8WeightConfig())
    with engine_for(model, 20) as engine:
        for _ in range(2):
            engine.generate(tokens(30), **SHORT)
        assert (hits(engine), bypassed(engine)) == (28, 0)


@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
def test_models_that_differ_only_in_packed_weights_share_nothing(dtype, tmp_path, caplog):
    for factor in (1, -1.5):
        model = build()
        model.model.layers[0].self_attn.v_proj.weight.data.mul_(factor)
        model = quantization.quantize_dynamic(model, {torch.nn.Linear}, dtype)
        assert_bypasses(model, tmp_path, "weights are packed", caplog)


@pytest.mark.parametrize(
    ("family", "layers"),
    [
        ("lfm2", {torch.nn.Linear}),
        ("qwen3_next", {torch.nn.Linear}),
        ("llama", {torch.nn.Embedding: quantization.float_qparams_weight_only_qconfig}),
        ("gpt2", {"transformer.wpe": quantization.float_qparams_weight_only_qconfig}),
    ],
)
def test_packed_hybrids_and_embeddings_run(family, layers, tmp_path, caplog):
    assert_bypasses(quantization.quantize_dynamic(build(family), layers), tmp_path, "weights are packed", caplog)


@pytest.mark.parametrize("training", [False, True])
def test_live_observers_are_refused_before_they_see_anything(training):
    model = build().train(training)
    settings = quantization.get_default_qat_qconfig() if training else quantization.get_default_qconfig()
    model.model.layers[0].mlp.up_proj.qconfig = settings
    model = (quantization.prepare_qat if training else quantization.prepare)(model).eval()
    before = {name: buffer.clone() for name, buffer in model.named_buffers()}
    with pytest.raises(UnsupportedError, match="quantization observers"):
        CacheEngine(model)
    assert all(torch.equal(buffer, before[name]) for name, buffer in model.named_buffers())
    if training:
        model(tokens(9))
        CacheEngine(model.apply(quantization.disable_observer)).close()
