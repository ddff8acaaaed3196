"""The bytes of a token against the caches of small random models."""

import json

import pytest
import transformers

from kvgauge.forecast.model_size import token_bytes
from kvgauge.forecast.model_size.defaults import FAMILY_DEFAULTS, with_defaults
from tests.forecast.real_caches import computed, measured

SMALL = {"vocab_size": 32, "hidden_size": 48, "num_hidden_layers": 4, "num_attention_heads": 4, "pad_token_id": 0}
SMALL |= {"bos_token_id": 1, "eos_token_id": 2}
GROUPED = {"num_key_value_heads": 2, "intermediate_size": 16, "head_dim": 16}
EXPERTS = {"moe_intermediate_size": 8, "n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
LATENT = {"kv_lora_rank": 12, "q_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 6}
LATENT |= {"num_key_value_heads": 4, "intermediate_size": 16}
INDEXER = LATENT | EXPERTS | {"index_head_dim": 128, "index_n_heads": 2, "index_topk": 4}
MIXED = {"layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA_4 = GROUPED | MIXED | {"vocab_size_per_layer_input": 32, "hidden_size_per_layer_input": 4}
GEMMA_4 |= {"global_head_dim": 32, "num_global_key_value_heads": 1, "use_bidirectional_attention": "vision"}
FAMILIES = [
    ("llama", GROUPED),
    ("gpt2", {}),
    ("bloom", {}),
    ("gpt_bigcode", {}),
    ("falcon", {}),
    ("falcon", {"multi_query": False}),
    ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
    ("gemma3_text", MIXED | {"intermediate_size": 16}),
    ("gemma4_text", GEMMA_4),
    ("gemma4_text", GEMMA_4 | {"attention_k_eq_v": True}),
    ("gemma4_text", GEMMA_4 | {"num_kv_shared_layers": 2}),
    ("llama4_text", GROUPED | {"intermediate_size_mlp": 16, "num_local_experts": 2}),
    ("mimo_v2_flash", GROUPED | EXPERTS | MIXED | {"head_dim": 24, "v_head_dim": 8}),
    ("jetmoe", {"num_key_value_heads": 2, "kv_channels": 16, "intermediate_size": 16}),
    ("hunyuan_v1_dense", GROUPED),
    ("deepseek_v2", LATENT | EXPERTS),
    ("deepseek_v3", LATENT | EXPERTS),
    ("deepseek_v32", INDEXER),
    ("glm_moe_dsa", INDEXER | {"indexer_types": ["full", "shared", "shared", "full"]}),
    ("glm_moe_dsa", INDEXER | {"index_topk_freq": 3}),
]


@pytest.mark.parametrize(("family", "settings"), FAMILIES, ids=[family for family, _ in FAMILIES])
def test_the_figure_is_what_the_model_keeps(tmp_path, family, settings):
    config = transformers.AutoConfig.for_model(family, **SMALL | settings)
    real = measured(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"))
    # transformers keeps an indexer's keys unquantised. vLLM keeps 128 of them in 132 bytes.
    expected = real["kv"], real["indexer"] // 128 * 132
    config.save_pretrained(tmp_path)
    assert computed(tmp_path) == expected
    # Publishers' files often have fewer or older keys than transformers writes.
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family} | SMALL | settings))
    assert computed(tmp_path) == expected


@pytest.mark.parametrize("family", ["falcon_h1", "jamba", "qwen3_next", "deepseek_v4", "mllama", "hrm_text", "bert"])
def test_a_model_whose_cache_has_another_form_is_refused(tmp_path, family):
    transformers.AutoConfig.for_model(family).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="leave --model-config out"):
        token_bytes(tmp_path, "float16")


def test_the_defaults_are_those_of_transformers():
    families = {family for values in FAMILY_DEFAULTS.values() for names in values.values() for family in names.split()}
    for family in families:
        ours = with_defaults({"model_type": family})
        ours.pop("global_head_dim", None)  # It is an argument of the class, and not a field.
        assert ours == {key: getattr(transformers.CONFIG_MAPPING[family], key) for key in ours}
