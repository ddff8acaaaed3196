"""Models that have the same weights and yet give other KV must not share blocks."""

import peft
import pytest
import torch
import transformers

from tests.engine.support import build, engine_for, feed, tokens
from tests.models.tiny import build_tiny

EDITS = {
    "fewer experts": ("mixtral", lambda layer: setattr(layer.mlp.gate, "top_k", 1)),
    "another activation": ("llama", lambda layer: setattr(layer.mlp, "act_fn", torch.nn.ReLU())),
    "another scale": ("llama", lambda layer: setattr(layer.self_attn, "scaling", 1.0)),
    "another epsilon": ("llama", lambda layer: setattr(layer.input_layernorm, "variance_epsilon", 0.5)),
}


def reused_after_restarts(models, folder):
    reused = []
    for model in models:
        with engine_for(model, 20, 0, 80, folder) as engine:
            reused.append(feed(engine, model, tokens(30)))
    return reused


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_model_has_blocks_of_its_own(edit, tmp_path):
    family, change = EDITS[edit]
    stock, edited, twin = (build_tiny("causal", family) for _ in range(3))
    with engine_for(edited, 20, 0, 80, tmp_path) as engine:
        feed(engine, edited, tokens(30))
        change(edited.model.layers[0])
        assert [feed(engine, edited, tokens(30)) for _ in range(2)] == [0, 28]
    change(twin.model.layers[0])
    assert reused_after_restarts([stock, twin], tmp_path) == [28, 28]
    assert reused_after_restarts([stock, twin], tmp_path / "other") == [0, 0]


def test_a_setting_that_came_too_late_for_the_modules_is_not_taken_at_its_word(tmp_path):
    late = build()
    late.config.rms_norm_eps = 0.5
    assert reused_after_restarts([late, build(rms_norm_eps=0.5)], tmp_path) == [0, 0]


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_everyday_changes_are_not_edits(tmp_path, caplog):
    model = build(rope_parameters={"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4})
    model.resize_token_embeddings(model.config.vocab_size + 8, mean_resizing=False)
    model.config.pad_token_id = 5
    model.gradient_checkpointing_enable()
    model(tokens(model.config.max_position_embeddings + 1))
    model.config.max_position_embeddings *= 2
    model.set_attn_implementation("eager")
    model.save_pretrained(tmp_path)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", modules_to_save=["lm_head"]))
    state = torch.get_rng_state()
    with engine_for(model.eval(), 20) as engine, engine.cache_for(tokens(9)) as cache:
        assert torch.equal(torch.get_rng_state(), state)
        assert "edited_modules" not in cache.fingerprint.parts
    assert "edited" not in caplog.text


def test_a_model_that_cannot_be_built_again_is_compared_with_how_it_came(caplog):
    model = build()
    model.config.hidden_act = "our own"
    with engine_for(model, 20) as engine:
        assert [feed(engine, model, tokens(30)) for _ in range(2)] == [0, 28]
        model.model.layers[0].self_attn.scaling = 1.0
        assert feed(engine, model, tokens(30)) == 0
    assert caplog.text.count("cannot tell whether the modules of this LlamaForCausalLM were edited") == 1


@pytest.mark.filterwarnings("ignore:Specified to not save")
def test_projections_that_an_adapter_draws_from_a_seed(tmp_path):
    def with_vera(seed):
        config = peft.VeraConfig(r=8, target_modules=["v_proj"], projection_prng_key=seed, save_projection=False)
        model = peft.get_peft_model(build(), config).eval()
        for name, weight in model.named_parameters():
            if "vera_lambda" in name:
                weight.data.fill_(1)
        return model

    assert reused_after_restarts(map(with_vera, (0, 1, 0)), tmp_path) == [0, 0, 28]


def test_xglms_padding_id_shapes_its_positions(tmp_path):
    def with_padding_id(number):
        torch.manual_seed(0)
        config = transformers.XGLMConfig(
            vocab_size=128, d_model=32, ffn_dim=32, num_layers=2, attention_heads=2, pad_token_id=number
        )
        return transformers.XGLMForCausalLM(config).eval()

    first, second = map(with_padding_id, (1, 3))
    second.load_state_dict(first.state_dict())
    assert reused_after_restarts([first, second, first], tmp_path) == [0, 0, 28]
