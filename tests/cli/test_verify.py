"""``kvgauge verify``."""

import pytest
from click.testing import CliRunner

from kvgauge.cli import main
from kvgauge.engine.attention.softmax import RunningSoftmax
from kvgauge.engine.hf.call import ForwardCall
from tests.engine.support import build, save_with_tokenizer, tiny
from tests.models.tiny import build_tiny


def verify(model, folder, *flags):
    return CliRunner().invoke(main, ["verify", save_with_tokenizer(model, folder), *flags], catch_exceptions=False)


def assert_passes(result):
    assert result.exit_code == 0, result.output
    assert [line[:2] for line in result.stdout.splitlines()[1:]] == ["ok"] * 8
    assert "cache_for, after a restart (240 tokens reused)" in result.stdout
    assert "generate, after a restart (240 tokens reused)" in result.stdout


@pytest.mark.parametrize(("family", "dtype"), [("llama", "auto"), ("gemma3", "bfloat16"), ("bloom", "auto")])
def test_a_supported_model_passes(family, dtype, tmp_path):
    assert_passes(verify(tiny(family), tmp_path, "--dtype", dtype))


@pytest.mark.parametrize("name", ["causal jamba", "causal mamba2", "causal gemma4_text", "image-text qwen2_5_vl"])
def test_hybrids_and_multimodal_checkpoints_pass(name, tmp_path):
    assert_passes(verify(build_tiny(*name.split()), tmp_path))


def test_a_prompt_that_is_not_reused_fails(tmp_path, caplog):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 10000.0}
    result = verify(build(rope_parameters=rope, max_position_embeddings=40), tmp_path)
    assert (result.exit_code, result.stdout.count("FAIL"), result.stdout.count("0 tokens reused, not 240")) == (1, 4, 4)
    assert "the logits are right, but the engine did not reuse" in result.stderr
    assert "RoPE rescales" in caplog.text


def test_a_bypass_in_generate_alone_fails(monkeypatch, tmp_path):
    monkeypatch.setattr(ForwardCall, "skippable", lambda call: 0)
    result = verify(tiny(), tmp_path)
    assert (result.exit_code, result.stdout.count("FAIL"), result.stdout.count("FAIL generate")) == (1, 2, 2)


def test_a_wrong_engine_fails(monkeypatch, tmp_path):
    right = RunningSoftmax.result
    monkeypatch.setattr(RunningSoftmax, "result", lambda self: right(self) * 1.01)
    result = verify(tiny(), tmp_path)
    assert (result.exit_code, result.stdout.count("FAIL")) == (1, 8)
    assert "do not use it with this model" in result.stderr


def test_an_unsupported_model_is_named(tmp_path):
    result = verify(build("bert"), tmp_path)
    assert result.exit_code == 1
    assert "BertLMHeadModel is not supported" in result.stderr


def test_more_tokens_than_the_model_takes(tmp_path):
    assert "the model takes 4096 at most" in verify(tiny(), tmp_path, "--tokens", "5000").stderr
