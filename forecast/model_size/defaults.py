"""The values that transformers gives a family of models for keys that its ``config.json`` leaves out.

Gemma 3's files leave out ``head_dim``, for example, and it is not the hidden size over the number of heads.
"""

from typing import Any

_GEMMA_4 = "gemma4_text gemma4_unified_text"
_DEEPSEEK = "deepseek_v2 deepseek_v3 deepseek_v32"

#: For each key, its default values and the values of ``model_type`` that have them.
FAMILY_DEFAULTS: dict[str, dict[int, str]] = {
    "head_dim": {
        64: "gpt_oss muse_spark_text param2moe sarvam_moe",
        128: """afmoe beam cohere2_moe cosmos3_edge_text cwm ernie4_5 flint glm glm4 helium hy_v3 internlm3 iquestcoder
            kolibri1 laguna llama4_text mellum minicpm5_moe minimax_m2 minimax_m3_vl_text ministral3 molmo2_text
            molmo3_text muse_glimmer_text paddleocr_vl_text qwen3 qwen3_vl_text seed_oss solar_open step3p5""",
        192: "mimo_v2_flash",
        256: f"diffusion_gemma_text gemma gemma2 gemma3_text gemma3n_text {_GEMMA_4} vaultgemma",
    },
    "num_key_value_heads": {
        2: """ernie4_5 gemma3n_text glm glm4 glm4v_text internlm3 minicpm5_moe muse_glimmer_text paddleocr_vl_text
            starcoder2""",
        4: f"""diffusion_gemma_text ernie4_5_moe ernie4_5_vl_moe_text flint gemma2 gemma3_text {_GEMMA_4}
            granite_docling_text granite_swa kolibri1 mellum mimo_v2_flash minimax_m3_vl_text qwen2_5_omni_text
            qwen3_moe qwen3_omni_moe_text sarvam_moe smollm3 vaultgemma""",
        5: "bitnet",
        8: """beam cosmos3_edge_text cwm emu3_text_model ergo exaone glm4_moe glm4v_moe_text glm_ocr_text gpt_oss hy_v3
            iquestcoder laguna llama4_text minimax_m2 ministral ministral3 mistral mixtral molmo2_text molmo3_text
            param2moe phi4_multimodal phimoe qwen2_5_vl_text qwen2_vl_text seed_oss solar_open step3p5""",
        16: "gemma jetmoe muse_spark_text qwen2_moe qwen3_vl_moe_text",
        20: "helium",
        32: "chameleon dots1 exaone4 exaone_moe qwen2 qwen3 qwen3_vl_text stablelm",
    },
    "v_head_dim": {128: "mimo_v2_flash"},
    "kv_channels": {128: "jetmoe"},
    "kv_lora_rank": {512: _DEEPSEEK},
    "qk_rope_head_dim": {64: _DEEPSEEK},
    "index_head_dim": {128: "deepseek_v32 glm_moe_dsa"},
    "num_kv_shared_layers": {15: "gemma3n_text"},
    "multi_query": {True: "falcon gpt_bigcode"},
    "attention_k_eq_v": {False: _GEMMA_4},
}


def with_defaults(config: dict[str, Any]) -> dict[str, Any]:
    family = config.get("model_type")
    defaults = {
        key: value for key, values in FAMILY_DEFAULTS.items() for value in values if family in values[value].split()
    }
    if family in _GEMMA_4.split():
        defaults["global_head_dim"] = 512
    return defaults | config
