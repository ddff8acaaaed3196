"""``kvgauge verify``."""

import pytest
from click.testing import CliRunner

from kvgauge.cli import main
from kvgauge.engine.attention.softmax import RunningSoftmax
from tests.engine.support import build, save_with_tokenizer, tiny


def verify(model, folder, *arguments):
    return CliRunner().invoke(main, ["verify", save_with_tokenizer(model, folder), *arguments], catch_exceptions=False)


@pytest.mark.parametrize(("family", "dtype"), [("llama", "auto"), ("gemma3", "bfloat16"), ("bloom", "auto")])
def test_a_supported_model_passes(family, dtype, tmp_path):
    result = verify(tiny(family), tmp_path, "--dtype", dtype)
    assert result.exit_code == 0, result.output
    assert [line[:2] for line in result.stdout.splitlines()[1:]] == ["ok"] * 4
    assert "after a restart (240 tokens reused)" in result.stdout


def test_a_prompt_past_a_rope_threshold_passes_without_reuse(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 10000.0}
    result = verify(build(rope_parameters=rope, max_position_embeddings=40), tmp_path)
    assert result.exit_code == 0, result.output
    assert "after a restart (0 tokens reused)" in result.stdout


def test_a_wrong_engine_fails(monkeypatch, tmp_path):
    right = RunningSoftmax.result
    monkeypatch.setattr(RunningSoftmax, "result", lambda self: right(self) * 1.01)
    result = verify(tiny(), tmp_path)
    assert (result.exit_code, result.stdout.count("FAIL")) == (1, 4)
    assert "do not use it with this model" in result.stderr


def test_an_unsupported_model_is_named(tmp_path):
    result = verify(build("mamba"), tmp_path)
    assert result.exit_code == 1
    assert "MambaForCausalLM is not supported" in result.stderr


def test_more_tokens_than_the_model_takes(tmp_path):
    assert "the model takes 4096 at most" in verify(tiny(), tmp_path, "--tokens", "5000").stderr
