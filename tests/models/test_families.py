"""The trial of make test-models, on the families that people pick today."""

import pytest
import torch
import transformers

from kvgauge.engine.hf.arguments import TEXT_BEFORE_AN_IMAGE_IS_PLAIN
from tests.engine.support import assert_same, engine_for
from tests.models.images import IMAGE_TYPES, image_prompt
from tests.models.table import PAGE
from tests.models.tiny import build_tiny
from tests.models.trial import GREEDY, run_trial, text

# Each with a kind of layer that its tiny model must have.
CAUSAL = {
    "recurrent": "qwen3_5_text qwen3_next nemotron_h falcon_h1 olmo_hybrid lfm2 granitemoehybrid bamba",
    "shared KV": "gemma3n_text gemma4_text",
    "mixed shapes": "mimo_v2_flash",
    "chunked": "llama4_text",
    "sliding": "gemma3_text gpt_oss",
    "full": "whisper git",
}
WITH_IMAGES = ["gemma3", "gemma4", "llama4", "llava", "mistral3", "qwen2_5_vl", "qwen3_vl", "qwen3_5"]
OLDEST = transformers.__version__.startswith("5.20.")


def assert_documented(task, model_type, outcome):
    row = f"| `{model_type}` | {task} | {', '.join(outcome.layers)} | {'; '.join(outcome.notes)} |"
    assert OLDEST or row in PAGE.read_text(), "run make test-models"


@pytest.mark.parametrize(("kind", "model_type"), [(kind, t) for kind, types in CAUSAL.items() for t in types.split()])
def test_a_causal_family_is_exact_with_reuse(kind, model_type):
    outcome = run_trial(build_tiny("causal", model_type))
    assert (outcome.refusal, kind in outcome.layers) == (None, True)
    assert_documented("causal", model_type, outcome)


@pytest.mark.parametrize("model_type", WITH_IMAGES)
def test_an_image_text_family_reuses_text_also_before_an_image(model_type):
    outcome = run_trial(build_tiny("image-text", model_type))
    assert "text before an image is reused" in outcome.notes
    assert_documented("image-text", model_type, outcome)


@pytest.mark.parametrize("model_type", ["gemma4", "qwen3_vl"])
@pytest.mark.parametrize("after", [1, 12])
def test_an_image_with_prompt_lookup(model_type, after):
    model, before = build_tiny("image-text", model_type), text(12, 0).repeat(1, 3)
    prompt = image_prompt(model, before, before[:, :after], 0) | GREEDY | {"prompt_lookup_num_tokens": 4}
    expected = torch.stack(model.generate(**prompt).logits)
    with engine_for(model, 100) as engine:
        for _ in range(2):
            assert_same(torch.stack(engine.generate(**prompt).logits), expected)
        assert engine.report().prefix_cache.hit_tokens["device"] == 36


def test_jamba_goes_on_from_its_state_where_transformers_lets_it():
    outcome = run_trial(build_tiny("causal", "jamba"))
    assert "forget their state" in outcome.refusal if OLDEST else outcome == (None, ("full", "recurrent"), ())


@pytest.mark.parametrize("model_type", ["deepseek_v32", "deepseek_v4", "qwen4_exp_text"])
def test_indexed_and_compressed_attention_are_refused_by_name(model_type):
    assert "attention layers" in run_trial(build_tiny("causal", model_type)).refusal


def test_prompts_are_split_at_an_image_only_for_types_that_the_trial_gives_one():
    assert OLDEST or set(IMAGE_TYPES) >= TEXT_BEFORE_AN_IMAGE_IS_PLAIN
    assert PAGE.read_text().count("text before an image is reused") >= len(TEXT_BEFORE_AN_IMAGE_IS_PLAIN)
