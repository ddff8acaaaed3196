"""The bytes of a token, by a model's config. test_real_caches.py holds them against real models."""

import json

import pytest

from kvgauge.forecast.model_size import token_bytes
from tests.support.tools import ROOT

LLAMA_8B = {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8, "hidden_size": 4096}
FOUR_LAYERS = {"num_hidden_layers": 4, "num_attention_heads": 8, "hidden_size": 80}
LATENT = FOUR_LAYERS | {"kv_lora_rank": 16, "qk_rope_head_dim": 4}
SLIDING_FIRST = ["sliding_attention", *["full_attention"] * 3]


def one_byte_values(tmp_path, config, note=lambda sentence: None):
    (tmp_path / "config.json").write_text(json.dumps(config))
    return token_bytes(tmp_path, "fp8", note)


@pytest.mark.parametrize(
    ("config", "kibibytes"),
    [
        (LLAMA_8B, 128),
        ({"text_config": LLAMA_8B | {"head_dim": 256}}, 256),
        ({"n_layer": 12, "n_head": 12, "n_embd": 768}, 36),
        ({"num_hidden_layers": 61, "num_attention_heads": 128, "kv_lora_rank": 512, "qk_rope_head_dim": 64}, 68.625),
    ],
    ids=["grouped heads", "multimodal", "GPT-2", "MLA"],
)
def test_the_bytes_of_a_token(tmp_path, config, kibibytes):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert token_bytes(tmp_path, "float16") == kibibytes * 1024
    with pytest.raises(ValueError, match="give --kv-dtype"):
        token_bytes(tmp_path, None)


@pytest.mark.parametrize(
    "hybrid",
    [
        {"layer_types": ["mamba"]},
        {"attn_layer_period": 8},
        {"hybrid_override_pattern": "M-M*"},
        {"text_config": LLAMA_8B | {"full_attention_interval": 4}},
    ],
)
def test_a_model_with_layers_that_keep_no_kv_gets_no_guess(tmp_path, hybrid):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B | hybrid))
    with pytest.raises(ValueError, match="leave --model-config out"):
        token_bytes(tmp_path, "float16")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("bytes-block-configs", 36_864),
        ("bytes-indexer", 9264),
        ("bytes-global-heads", 43_008),
        ("bytes-window-heads", 26_880),
        ("all-attention-list", 24_576),
    ],
)
def test_layers_that_differ(name, expected):
    assert token_bytes(ROOT / f"tests/fixtures/configs/{name}.json", None) == expected


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"num_key_value_heads": [1, 2, 4, 8]}, 15 * 20),
        ({"num_key_value_heads_per_layer": [1, 1, 2, 2], "num_key_value_heads": 8}, 6 * 20),
        ({"multi_query_attention": True, "multi_query_group_num": 2, "kv_channels": 16}, 4 * 2 * 32),
        ({"multi_query_attention": False, "multi_query_group_num": 2}, 4 * 8 * 20),
        ({"attn_config": {"attn_type": "grouped_query_attention", "kv_n_heads": 2}}, 4 * 2 * 20),
        ({"attn_config": {"attn_type": "multiquery_attention"}}, 4 * 20),
        ({"use_mla": False, "kv_lora_rank": 16, "use_cla": False, "cla_share_factor": 2}, 4 * 8 * 20),
        ({"model_type": "gemma3_text"}, 4 * 4 * 512),
        (
            {
                "num_attention_groups": 2,
                "layer_types": [*SLIDING_FIRST, "sliding_attention"],
                "attention_other_setting": {"attention_type": "sliding_attention", "num_attention_groups": 4},
            },
            (4 + 3 * 2) * 20,
        ),
        (LATENT | {"index_head_dim": 128, "index_topk_pattern": "FSSF"}, 4 * 20 + 2 * 132),
        (LATENT | {"index_head_dim": 128, "index_topk_freq": 4, "index_skip_topk_offset": 3}, 4 * 20 + 3 * 132),
        (LATENT | {"layer_types": SLIDING_FIRST, "swa_kv_lora_rank": 32, "index_head_dim": 256}, 36 + 3 * (20 + 264)),
        ({"attention_dropout": 0.1, "moe_layers": [1], "vision_feature_layer": 2, "limit": float("inf")}, 4 * 8 * 20),
        ({"full_attn_mod": 1, "attn_temperature_tuning": 4, "use_flash_attn": "auto", "attn_scale": 1}, 4 * 8 * 20),
    ],
    ids=[
        *("OpenELM", "DeciLM", "ChatGLM", "ChatGLM without groups", "DBRX", "MPT", "Hunyuan", "Gemma 3's defaults"),
        *("Step", "indexer by pattern", "indexer by period", "wider sliding latent", "harmless keys"),
        "Phi-4, Llama 4 and Qwen",
    ],
)
def test_the_keys_of_other_families(tmp_path, keys, expected):
    assert one_byte_values(tmp_path, FOUR_LAYERS | keys) == expected
    assert one_byte_values(tmp_path, {"thinker_config": {"text_config": FOUR_LAYERS | keys}}) == expected


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"compress_ratios": [4, 128, 4, 128]}, "compress_ratios"),
        ({"sparse_attention_config": {"sparse_index_dim": 128}}, "sparse_attention_config"),
        ({"index_head_dim": 128}, "index_head_dim"),
        (LATENT | {"index_head_dim": 128, "index_kpool": 4}, "index_kpool"),
        (LATENT | {"index_head_dim": 128, "indexer_types": ["pooled"] * 4}, "'pooled' in indexer_types"),
        ({"use_cla": True, "cla_share_factor": 2}, "use_cla"),
        ({"total_ut_steps": 4}, "total_ut_steps"),
        ({"num_key_value_heads": [0, 2, 0, 2]}, "layer 0 in num_key_value_heads"),
        ({"num_key_value_heads": 2, "num_key_value_heads_per_layer": [2, 0, 2, 0]}, "num_key_value_heads_per_layer"),
        ({"use_mla": False, "attention_head_dim": 128, "v_head_dim": 256}, "v_head_dim"),
        ({"gated_linear_attn_layers": [0, 1]}, "gated_linear_attn_layers"),
        ({"kv_compression_scale": 4}, "kv_compression_scale"),
        ({"cross_attention_layers": [1]}, "cross_attention_layers"),
        ({"attn_type_list": [0, 0, 0, 1]}, "attn_type_list"),
        ({"hybrid_layer_pattern": [0, 1, 1, 0]}, "hybrid_layer_pattern"),
        ({"global_head_dim": 512}, "global_head_dim"),
        ({"swa_head_dim": 512}, "swa_head_dim"),
        ({"layer_types": SLIDING_FIRST, "swa_kv_stride": 2}, "swa_kv_stride"),
        ({"per_layer_config": {"1": {"skip": ["attention"]}}}, "per_layer_config.skip"),
        ({"block_configs": [{"attention": {"mamba": {"state_dim": 8}}}] * 4}, "block_configs.attention.mamba"),
        ({"block_configs": [{"block_type": "moe"}] * 4}, "block_configs.attention"),
        ({"is_encoder_decoder": True}, "is_encoder_decoder"),
        ({"type_vocab_size": 2}, "as an encoder does"),
        ({"num_key_value_heads": 2, "num_kv_heads": 4}, "num_key_value_heads and num_kv_heads, which disagree"),
        ({"num_key_value_heads": [2, 2]}, "an entry for each layer in num_key_value_heads"),
        ({"head_dim": "wide"}, "a whole number for head_dim"),
        ({"kv_lora_rank": 16}, "must have qk_rope_head_dim"),
        ({"num_hidden_layers": None}, "must have num_hidden_layers"),
        *(({invented: 2}, invented) for invented in ("kv_fold", "value_rank", "attention_stride", "layer_repeats")),
    ],
)
def test_what_is_not_understood_is_refused_by_name(tmp_path, keys, named):
    with pytest.raises(ValueError, match=f"{named}.*leave --model-config out"):
        one_byte_values(tmp_path, FOUR_LAYERS | keys)


def test_a_compressed_cache_is_refused():
    with pytest.raises(ValueError, match="compress_ratios"):
        token_bytes(ROOT / "tests/fixtures/configs/bytes-compressed.json", None)


def test_a_figure_that_depends_on_the_engine_comes_with_a_note(tmp_path):
    notes = []
    quantised = {"dtype": "bfloat16", "quantization_config": {"kv_cache_scheme": {"num_bits": 8}}}
    one_byte_values(tmp_path, FOUR_LAYERS | quantised, notes.append)
    assert notes == []
    assert token_bytes(tmp_path, None, notes.append) == 2 * 4 * 8 * 20
    one_byte_values(tmp_path, LATENT | {"index_head_dim": 128}, notes.append)
    assert ["--kv-dtype" in notes[0], "sparse attention" in notes[1]] == [True, True]
