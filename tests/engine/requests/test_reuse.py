"""What is shared between requests, and what must never be."""

import copy
import os
import subprocess

import peft
import pytest
import torch

from kvgauge.engine import CacheEngine, UnsupportedError
from kvgauge.engine.hf.cache import TieredCache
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


def lora(**options):
    return peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **options)


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma3"])
def test_a_prompt_that_is_all_cached_computes_one_token(family):
    model = tiny(family)
    with engine_for(model, 20) as engine:
        engine.generate(tokens(24), max_new_tokens=30)
        assert [feed(engine, model, tokens(24)) for _ in range(2)] == [23, 23]


def test_matching_is_by_token_ids():
    model, ids = tiny(), tokens(16)
    extended = torch.cat([ids, tokens(5, seed=1)], 1)
    extended[0, 15] += 1  # the word that the first prompt ended in has become another token
    with engine_for(model, 20) as engine:
        assert (feed(engine, model, ids), feed(engine, model, extended)) == (0, 12)


def test_other_tokens_than_announced_are_stored_under_their_own_keys():
    model, announced, fed = tiny(), tokens(17), tokens(17, seed=1)
    with engine_for(model, 20) as engine:
        with engine.cache_for(announced) as cache:
            model(fed, **with_cache(model, cache))
        assert (feed(engine, model, announced), feed(engine, model, fed)) == (0, 16)


@pytest.mark.parametrize(
    ("arguments", "shared"),
    [
        ({"position_ids": torch.arange(17)[None]}, 16),
        ({"attention_mask": torch.ones(1, 17)}, 16),
        ({"position_ids": torch.arange(17)[None] * 2}, 0),
        ({"position_ids": torch.tensor([[*range(9), *range(8)]])}, 8),
        ({"attention_mask": (torch.arange(17) != 6)[None]}, 4),
        ({"attention_mask": torch.ones(1, 1, 17, 17, dtype=torch.bool)}, 0),
        ({"token_type_ids": tokens(17, seed=3)}, 0),
        ({"inputs_embeds": torch.linspace(-1, 1, 17 * 32).view(1, 17, 32)}, 0),
    ],
)
def test_only_what_follows_from_token_ids_is_shared(arguments, shared):
    model, ids = tiny("gpt2"), tokens(17)
    given = None if "inputs_embeds" in arguments else ids
    with engine_for(model, 20) as engine:
        with engine.cache_for(ids) as cache:
            logits = model(given, **arguments, **with_cache(model, cache)).logits
            model(tokens(8), **with_cache(model, cache))
        assert_same(logits, stock_logits(model, given, **arguments))
        assert feed(engine, model, ids) == shared


def test_generating_from_embeddings():
    model = tiny()
    embeddings = model.get_input_embeddings()(tokens(30))
    with engine_for(model, 4, 10) as engine:
        output = engine.generate(inputs_embeds=embeddings, max_new_tokens=6)
        assert engine.report().residency.logical_cached_tokens == 0
    assert output.tolist() == model.generate(inputs_embeds=embeddings, max_new_tokens=6).tolist()


def test_salts_keep_tenants_apart():
    model = tiny()
    with engine_for(model, 20) as engine:
        assert [feed(engine, model, tokens(9), salt=salt) for salt in ("a", "b", "", "a")] == [0, 0, 0, 8]


def test_another_model_on_the_same_folder_misses(tmp_path):
    others = {
        "the same again": build(),
        "weights": build(seed=1),
        "dtype": build().double(),
        "rope": build(rope_parameters={"rope_type": "default", "rope_theta": 500.0}),
        "norm": build(rms_norm_eps=0.1),
        "activation": build(hidden_act="relu"),
        "rounded rope table": build(),
        "adapter": peft.get_peft_model(build(), lora()).eval(),
    }
    rotary = others["rounded rope table"].model.rotary_emb
    rotary.bfloat16().float()
    config = config_for(tiny(), 20, 0, 100, tmp_path)
    with CacheEngine(tiny(), config) as engine:
        feed(engine, tiny(), tokens(9))
    for name, model in others.items():
        with CacheEngine(model, config) as engine:
            assert feed(engine, model, tokens(9)) == (8 if name == "the same again" else 0), name


def test_weights_that_change_under_a_running_engine():
    model = build()
    weight = model.model.layers[0].self_attn.k_proj.weight
    with engine_for(model, 40) as engine, torch.no_grad():
        feed(engine, model, tokens(9))
        weight[3, 5] += 1
        assert feed(engine, model, tokens(9)) == 0
        weight.data.mul_(2)
        assert [feed(engine, model, tokens(9)) for _ in range(2)] == [0, 8]


def test_adapters_keep_their_prefixes_apart():
    model, ids = peft.get_peft_model(build(), lora(), "first").eval(), tokens(9)
    with engine_for(model, 40) as engine:
        assert engine.report().prefix_cache.backend == "lora"
        feed(engine, model, ids)
        model.add_adapter("second", lora())
        model.eval()
        assert feed(engine, model, ids) == 8
        model.set_adapter("second")
        assert [feed(engine, model, ids) for _ in range(2)] == [0, 8]
        with model.disable_adapter():
            assert [feed(engine, model, ids) for _ in range(2)] == [0, 8]
        with peft.helpers.rescale_adapter_scale(model, 0.5):
            assert feed(engine, model, ids) == 0
        model.set_adapter("first")
        assert engine.generate(ids, max_new_tokens=5).tolist() == model.generate(ids, max_new_tokens=5).tolist()
        assert engine.report().prefix_cache.hit_tokens == {"device": 4 * 8}
        model.merge_adapter()
        assert feed(engine, model, ids) == 0


def test_adapters_picked_row_by_row_share_nothing():
    model, ids = peft.get_peft_model(build(), lora(), "first"), tokens(13).repeat(2, 1)
    model.add_adapter("second", lora())
    arguments = {"adapter_names": ["second", "__base__"], "max_new_tokens": 5}
    with engine_for(model.eval(), 40) as engine:
        feed(engine, model, ids[:1, :9])
        assert engine.generate(ids, **arguments).tolist() == model.generate(ids, **arguments).tolist()
        assert feed(engine, model, ids[:1]) == 8


def test_an_adapter_switched_in_mid_request():
    model, ids = peft.get_peft_model(build(), lora()).eval(), tokens(17)
    with engine_for(model, 40) as engine:
        with engine.cache_for(ids) as cache:
            model(ids[:, :8], **with_cache(model, cache))
            with model.disable_adapter():
                model(ids[:, 8:10], **with_cache(model, cache))
            model(ids[:, 10:], **with_cache(model, cache))
        assert feed(engine, model, ids) == 8
        with engine.cache_for(ids) as cache, model.disable_adapter(), pytest.raises(UnsupportedError, match="adapters"):
            model(ids[:, 16:], **with_cache(model, cache))


def test_dropout_shares_nothing():
    model = build("gpt2").train()
    with engine_for(model, 20) as engine:
        engine.generate(tokens(9), max_new_tokens=1)
        assert feed(engine, model.eval(), tokens(9)) == 0


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic", "factor": 4.0},
        {
            "rope_type": "longrope",
            "factor": 4.0,
            "short_factor": [1.0] * 4,
            "long_factor": [5.0] * 4,
            "original_max_position_embeddings": 20,
        },
    ],
    ids=["dynamic", "longrope"],
)
def test_rope_that_depends_on_the_length_is_exact_and_not_reused_across_its_threshold(rope):
    limit = 20 if rope["rope_type"] == "dynamic" else 80
    model = build(rope_parameters=rope | {"rope_theta": 10000.0}, max_position_embeddings=limit)
    ids, details = tokens(40), {"max_new_tokens": 12, "return_dict_in_generate": True, "output_logits": True}
    with engine_for(model, 4, 40) as engine:
        assert [feed(engine, model, ids[:, :n]) for n in (40, 13, 40, 13)] == [0, 0, 0, 12]
        actual, expected = (generate(ids[:, :14], **details) for generate in (engine.generate, model.generate))
        assert_same(torch.stack(actual.logits), torch.stack(expected.logits))
        assert feed(engine, model, actual.sequences) == 0
        with engine.cache_for(ids[:, :13]) as cache, pytest.raises(UnsupportedError, match="RoPE rescales"):
            model(ids[:, 12:], **with_cache(model, cache))


@pytest.mark.parametrize("length", [14, 30], ids=["crossed while decoding", "crossed by the prompt"])
def test_phi3_stays_in_the_engine_where_its_generate_drops_the_cache(length):
    rope = {"rope_type": "longrope", "factor": 4.0, "short_factor": [1.0] * 4, "long_factor": [5.0] * 4}
    model = build("phi3", rope_parameters=rope, original_max_position_embeddings=20, max_position_embeddings=80)
    details = {"max_new_tokens": 12, "return_dict_in_generate": True, "output_logits": True}
    with engine_for(model, 4, 40) as engine:
        actual, expected = (generate(tokens(length), **details) for generate in (engine.generate, model.generate))
        assert_same(torch.stack(actual.logits), torch.stack(expected.logits))
        assert isinstance(actual[min(with_cache(model, None))], TieredCache)
    assert "prepare_inputs_for_generation" not in vars(model)


STEERING = {
    "output": lambda layer: layer.register_forward_hook(lambda module, given, output: output * 2),
    "in place": lambda layer: layer.register_forward_hook(lambda module, given, output: [output.mul_(2), None][1]),
    "input": lambda layer: layer.register_forward_pre_hook(lambda module, given: (given[0] * 2,)),
}


@pytest.mark.parametrize("steer", STEERING)
def test_a_hook_that_steers_shares_nothing(steer):
    model, ids = build(), tokens(21)
    with engine_for(model, 20) as engine, torch.inference_mode():
        with STEERING[steer](model.model.layers[0].mlp):
            assert [feed(engine, model, ids) for _ in range(2)] == [0, 0]
        assert [feed(engine, model, ids) for _ in range(2)] == [0, 20]
        with STEERING[steer](model.model.layers[0].mlp):
            with pytest.raises(UnsupportedError, match=r"a hook changes .* a salt of their own"):
                engine.generate(ids, max_new_tokens=1)
            assert feed(engine, model, ids, salt="steered") == 0


def test_hooks_that_only_look_or_come_after_the_kv_change_nothing():
    model, widths = build(), []
    with (
        engine_for(model, 20) as engine,
        model.model.embed_tokens.register_forward_pre_hook(lambda module, given: widths.append(given[0].shape[1])),
        model.model.register_forward_hook(lambda module, given, output: output),
        STEERING["output"](model.lm_head),
    ):
        widths.clear()
        for _ in range(2):
            engine.generate(tokens(21), max_new_tokens=1)
        assert (widths, len(model.model._forward_hooks)) == ([21, 1], 1)


def test_a_mixed_model_learns_where_prompts_part():
    model, system = tiny("gemma3"), tokens(20)
    prompts = [torch.cat([system, tokens(30, seed)], 1) for seed in (1, 2, 3)]
    with engine_for(model, 100) as engine:
        assert [feed(engine, model, ids) for ids in prompts] == [0, 0, 20]


def test_protected_prefix_blocks_keep_a_system_prompt_past_the_window():
    model, system = tiny("mistral"), tokens(20)
    prompts = [torch.cat([system, tokens(30, seed)], 1) for seed in (1, 2)]
    with engine_for(model, 100, protected_prefix_blocks=5) as engine:
        assert [feed(engine, model, ids) for ids in prompts] == [0, 20]


def test_a_reused_prefix_refuses_a_call_that_would_have_computed_another():
    model, ids = tiny(), tokens(13)
    padded, mask = torch.nn.functional.pad(ids, (3, 0)), (torch.arange(16) >= 3)[None]
    with engine_for(model, 20) as engine:
        feed(engine, model, ids)
        with engine.cache_for(ids) as cache, pytest.raises(UnsupportedError, match="same attention_mask"):
            model(ids[:, 12:], attention_mask=mask[:, :13], **with_cache(model, cache))
        with engine.cache_for(padded, mask) as cache:
            with pytest.raises(UnsupportedError, match="position_ids"):
                model(padded[:, 15:], attention_mask=mask, **with_cache(model, cache))
            with pytest.raises(UnsupportedError, match="were padding before"):
                model(padded[:, 15:], **with_cache(model, cache))
            output = model(padded[:, 15:], mask, torch.tensor([[12]]), **with_cache(model, cache))
    assert_same(output.logits, stock_logits(model, ids)[:, 12:])


def test_keys_are_the_same_under_another_hash_seed(tmp_path):
    script = (
        "import sys; from tests.engine.support import *\n"
        "with engine_for(tiny('gemma3'), 20, 0, 20, sys.argv[1]) as engine: feed(engine, tiny('gemma3'), tokens(9))"
    )
    environment = os.environ | {"PYTHONHASHSEED": "12345"}
    subprocess.run([*ENGINE_PYTHON, script, tmp_path], cwd=ROOT, env=environment, check=True)
    model = copy.deepcopy(tiny("gemma3"))
    with engine_for(model, 20, 0, 20, tmp_path) as engine:
        assert feed(engine, model, tokens(9)) == 8
