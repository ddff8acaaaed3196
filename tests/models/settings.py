"""The sizes that make a configuration tiny: one table by field name, and the exceptions by model type."""

VOCABULARY = 128
WIDTH = 64
HEADS = 4
HEAD_DIM = 16
WINDOW = 10
CHUNK = 12
POSITIONS = 1024


def _each(value, names):
    return dict.fromkeys(names.split(), value)


# A field of one of these names takes the value, wherever its default is a positive number.
SIZES = {
    **_each(VOCABULARY, "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size"),
    **_each(POSITIONS, "max_position_embeddings n_positions n_ctx max_seq_len max_target_positions context_length"),
    **_each(POSITIONS, "model_max_length original_max_position_embeddings"),
    # These are the widths of residual streams, and of whatever joins two of them.
    **_each(WIDTH, "hidden_size d_model n_embd emb_dim embed_dim embedding_dim embedding_size word_embed_proj_dim"),
    **_each(WIDTH, "input_embedding_size output_embedding_size out_hidden_size text_hidden_size output_dim"),
    **_each(WIDTH, "projection_dim projector_hidden_size projector_input_dim projector_output_dim vision_output_dim"),
    **_each(WIDTH, "encoder_hidden_size decoder_hidden_size vision_hidden_size image_text_hidden_size lru_width"),
    **_each(WIDTH, "hidden_size_global backbone_hidden_size adapter_in_dim adapter_out_dim projection_hidden_size"),
    **_each(WIDTH, "projection_hidden_dim patch_embed_hidden_size pooler_output_size output_channels moe_hidden_size"),
    **_each(WIDTH, "dim_model_base merged_hidden_size adapter_input_size downsample_hidden_size"),
    # These are the widths of feed-forward blocks and of low-rank projections.
    **_each(96, "intermediate_size intermediate_size_mlp ffn_dim ffn_hidden_size d_ff dff d_inner dim_ff mlp_dim"),
    **_each(96, "encoder_ffn_dim decoder_ffn_dim feed_forward_size dense_intermediate_size decoder_intermediate_size"),
    **_each(96, "first_dense_intermediate_size mlp_only_intermediate_size alignment_intermediate_size"),
    **_each(96, "projection_intermediate_size"),
    **_each(32, "moe_intermediate_size shared_expert_intermediate_size shared_experts_intermediate_size"),
    **_each(32, "shared_intermediate_size moe_shared_expert_intermediate_size expert_ffn_hidden_size share_expert_dim"),
    **_each(16, "hidden_size_per_layer_input laurel_rank adapter_rank router_hidden_size hc_lowrank loop_gate_rank"),
    **_each(16, "block_multiple_of prompt_mid_dim pronunciation_embed_dim shape_embed_dim"),
    **_each(VOCABULARY, "pronunciation_vocab_size shape_vocab_size encoder_hash_byte_group_vocab"),
    # These shape attention.
    **_each(HEADS, "num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads"),
    **_each(HEADS, "decoder_attention_heads num_encoder_attention_heads num_decoder_attention_heads num_kv_heads"),
    **_each(HEADS, "swa_num_attention_heads num_sliding_attention_heads resampler_n_heads resampler_heads"),
    **_each(2, "num_key_value_heads swa_num_key_value_heads"),
    **_each(HEAD_DIM, "head_dim d_head d_kv dim_head kv_channels attention_head_size swa_head_dim v_head_dim"),
    **_each(HEAD_DIM, "query_pre_attn_scalar qk_nope_head_dim resampler_head_dim resampler_dim_head"),
    **_each(8, "rotary_dim qk_rope_head_dim"),
    **_each(32, "kv_lora_rank q_lora_rank o_lora_rank"),
    **_each(WINDOW, "sliding_window sliding_window_size attention_window_size"),
    **_each(CHUNK, "attention_chunk_size floor_scale"),
    # These shape the indexers that choose which tokens a sparse layer attends to.
    **_each(HEAD_DIM, "index_head_dim indexer_head_dim index_topk indexer_budget"),
    **_each(4, "index_block_size index_topk_blocks index_kpool"),
    # With fewer heads many rectified scores are zero, and the choice among them is arbitrary.
    **_each(16, "index_n_heads indexer_n_heads"),
    # These shape mixtures of experts.
    **_each(4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    **_each(2, "num_experts_per_tok num_experts_per_token moe_k moe_topk zero_expert_num o_groups"),
    **_each(1, "n_group topk_group num_expert_group first_k_dense_replace num_dense_layers"),
    # These shape recurrent states.
    **_each(8, "mamba_chunk_size chunk_size mamba_d_state state_size ssm_state_size mamba_dt_rank time_step_rank"),
    **_each(8, "mamba_n_heads mamba_num_heads linear_key_head_dim"),
    **_each(16, "mamba_d_head mamba_head_dim linear_value_head_dim linear_head_dim"),
    **_each(2, "linear_num_key_heads n_groups"),
    **_each(4, "linear_num_value_heads linear_num_heads"),
    **_each(2 * WIDTH, "mamba_d_ssm"),
    # These shape the towers for images and sound, and their tokenizers.
    **_each(16, "image_size num_position_embeddings position_embedding_size num_patches mm_posemb_size"),
    **_each(32, "max_image_size max_img_size min_image_size subpatch_hidden_size patch_position_embedding_size"),
    **_each(WIDTH, "mm_embed_dim output_proj_dims"),
    **_each(4, "patch_size mm_tokens_per_image num_query_tokens resampler_n_latents"),
    **_each(32, "base_channels latent_channels codebook_size num_embeddings nemo_conv_channels ext_pw_out_channel"),
    **_each(32, "depthwise_separable_out_channel post_conv_mid_channels mel_vocab_size"),
    **_each(4, "num_filters"),
    **_each(WIDTH, "codebook_dim post_conv_in_channels post_conv_out_channels image_token_embed_dim"),
    **_each(1, "num_res_blocks resampler_depth num_global_layers conf_num_hidden_layers"),
    **_each(2, "encoder_layers decoder_layers num_encoder_layers num_decoder_layers"),
}

# A field of one of these names takes the value, whatever its default.
VALUES = {
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
    "is_decoder": True,
    "use_cache": True,
    "logit_scale": 0.5,
    "image_grid_pinpoints": [[16, 32], [32, 16], [32, 32]],
    "deepstack_visual_indexes": [0],
    "fullatt_block_indexes": [1],
    "global_attn_indexes": [1],
    "downsample_channels": [32, WIDTH],
    "channel_multiplier": [1, 1],
    "vocabulary_map": {"<image>": VOCABULARY - 1, "<|extra_200|>": 3},
}

# The fields that count the layers of a stack.
DEPTHS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "layers", "depth", "num_blocks")

_SLIDING, _FULL, _LINEAR, _INDEXED = "sliding_attention", "full_attention", "linear_attention", "indexed_attention"


def _layers(*kinds):
    return {"num_hidden_layers": len(kinds), "layer_types": list(kinds)}


def _mrope(*sections, **others):
    return {"rope_parameters": {"mrope_section": list(sections), **others}}


_SHARED_KV = _layers(*[_SLIDING, _FULL] * 3) | {"num_kv_shared_layers": 2}
_EXPERTS = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
_ASSISTANT = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "num_kv_shared_layers": 6}
_SLIDING_LATENT = {"num_attention_heads": 2, "num_key_value_heads": 2, "q_lora_rank": 32, "kv_lora_rank": 48}
_SLIDING_LATENT |= {"head_dim": 32, "qk_nope_head_dim": 24, "v_head_dim": HEAD_DIM}
_QWEN4_INDEXER = {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": HEAD_DIM, "indexer_budget": 16}
_STAND_IN = {"model_type": "siglip_vision_model", "model_args": {"embed_dim": WIDTH}}

# What the rules above cannot work out. A key names types of configuration, whether they stand alone or are nested in
# another. A dictionary given for a nested configuration, or for rope_parameters, adds to what the rules made.
_OVERRIDES = {
    # These defaults leave out a kind of layer that the type's checkpoints have, or place it by index.
    "bamba": {"num_hidden_layers": 4, "attn_layer_indices": [1, 3]},
    "cohere_compass_text": _layers(_SLIDING, _FULL, _SLIDING, _FULL)
    | {
        "rope_parameters": {
            _SLIDING: {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]},
            _FULL: None,
        }
    },
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"]},
    "dory": _layers(_SLIDING, _SLIDING, _FULL, _FULL) | {"n_input_layers": 1, "n_output_layers": 1},
    "gemma3n_text": _SHARED_KV | {"intermediate_size": 96, "activation_sparsity_pattern": [0.95] * 2 + [0.0] * 4},
    "gemma4_text gemma4_unified_text": _SHARED_KV | {"global_head_dim": 32},
    "gpt_neo": {"num_layers": 2, "attention_types": [[["global", "local"], 1]], "window_size": WINDOW},
    "granitemoehybrid": _layers(_LINEAR, _FULL, _LINEAR, _FULL),
    "inkling2_loop_text": {"n_layers_per_attn_res_block": 1, "loop_layer_index_start": 1, "loop_layer_index_end": 3},
    "jamba": {"num_hidden_layers": 4, "attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": _layers(_SLIDING, _INDEXED, _SLIDING, _INDEXED, _INDEXED)
    | {"index_layers": [1, 4], "kv_source_layers": [0, 1, 2, 1, 4], "index_num_heads": 2, "index_pool_size": 32}
    | {"index_compression": 4, "index_num_local_tokens": 4, "index_num_sink_tokens": 2},
    "lfm2 lfm2_moe": _layers("conv", _FULL, "conv", _FULL),
    "llama4_text": {"interleave_moe_layer_step": 2},
    "minimax_m3_vl_text": _layers(_FULL, _INDEXED) | {"mlp_layer_types": ["dense", "sparse"], "index_n_heads": 2},
    "mllama_text_model": {"num_hidden_layers": 3, "cross_attention_layers": [1]},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "step3p5": _layers(_FULL, _SLIDING, _SLIDING, _FULL) | {"sliding_window": WINDOW},
    # These defaults are incomplete.
    "blt": {"num_hidden_layers": 2},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2_text deepseek_v2 dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "diffusion_gemma_text": _EXPERTS | {"global_head_dim": 32},
    "gemma4_assistant": {"text_config": {"model_type": "gemma4_text"} | _ASSISTANT},
    "hunyuan_v1_dense hunyuan_v1_moe hunyuan_vl_text ministral": {"head_dim": HEAD_DIM},
    "nemotron": {"num_key_value_heads": 2},
    "qwen2_5_omni_thinker qwen3_omni_moe_thinker": {"vision_start_token_id": 3},
    "qwen4_exp_text": _QWEN4_INDEXER | {"indexer_compress_ratio": 4},
    "xmod": {"default_language": "en_XX"},
    # These sizes depend on one another, or go by names that mean something else in other types.
    "deepseek_v4": {
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
        "index_topk": 4,
    },
    "dots3_note_text": {"head_dim": 24, "sliding_window": WINDOW}
    | {f"swa_{name}": size for name, size in _SLIDING_LATENT.items()},
    "ernie4_5_vl_moe_text": _mrope(3, 3, 2) | {"moe_intermediate_size": [32, 16]},
    "glm4v_text glm4v_moe_text": _mrope(2, 1, 1, partial_rotary_factor=0.5),
    "glm_ocr_text hunyuan_vl_text paddleocr_vl_text qwen2_vl_text qwen2_5_vl_text qwen2_5_omni_text": _mrope(2, 3, 3),
    "qwen3_vl_text qwen3_vl_moe_text qwen3_omni_moe_text": _mrope(4, 2, 2),
    "qwen3_5_text qwen3_5_moe_text": _mrope(2, 1, 1, partial_rotary_factor=0.5),
    "hy_v4_vl_text": _mrope(2, 1, 1),
    "hrm_text": {"embedding_scale": 8.0},
    "inkling_text": {"logits_mup_width_multiplier": 2.0},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"head_dim": 24},
    "mistral4 mistral_large4_text": {"qk_nope_head_dim": 8},
    "modernbert-decoder": {"local_attention": 2 * WINDOW},
    # Moshi's window spans all its positions, and its mask does not apply a shorter one.
    "moshi": {"sliding_window": POSITIONS},
    "reformer": {
        "axial_pos_embds_dim": [16, 48],
        "axial_pos_shape": [32, 32],
        "attn_layers": ["local", "lsh"],
        "hash_seed": 0,
    },
    "xlstm": {"hidden_size": 128},
    "zaya": {"num_experts_per_tok": 1},
    # These fit a tower for images or sound to its language model.
    "apertus1p5": {"image_token_offset": 128, "audio_token_offset": 160, "text_config": {"vocab_size": 192}},
    "florence_vision": {"embed_dim": [16] * 4, "num_heads": [2] * 4, "num_groups": [2] * 4, "depths": [1] * 4},
    "gemma4 gemma4_unified": {"vision_config": {}, "text_config": {"use_bidirectional_attention": "vision"}},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "spatial_target_layers": [1], "downsample_rate": "1/2"},
    "inkling_vision": {"num_hidden_layers": 4},
    "internvl_vision qianfan_ocr_vision": {"image_size": [16, 16], "patch_size": [4, 4]},
    "llama4_vision_model": {"intermediate_size": 4 * WIDTH},
    "mllama_vision_model": {"intermediate_layers_indices": [0], "vision_output_dim": 2 * WIDTH},
    "molmo2_adapter molmo3_adapter": {"vision_feature_layer": [1, 0]},
    "muse_spark_audio": {"num_hidden_layers": 4, "hidden_sizes": [16] * 4, "depths": [1] * 4},
    "vipllava": {"vision_feature_layer": [-2, -1], "vision_feature_layers": [-2, -1]},
    "radio": {"video_temporal_patch_size": 2},
    # These towers come from timm, which the tests do without. A stand-in lets the types run on text, and
    # tiny_config gives one to Gemma 3n too.
    "fast_vlm perception_lm": {"vision_config": _STAND_IN},
}

OVERRIDES = {}
for _names, _settings in _OVERRIDES.items():
    for _name in _names.split():
        OVERRIDES[_name] = OVERRIDES.get(_name, {}) | _settings

# The types that build_tiny cannot build, each with its cause.
UNBUILDABLE = {
    "evolla": "The auto class lists the type, but does not recognize its configuration.",
    "musicgen": "The auto class passes the composite configuration to a model that takes only the decoder's.",
    "musicgen_melody": "The auto class passes the composite configuration to a model that takes only the decoder's.",
}
