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
    **_each(HEADS, "index_n_heads index_num_heads indexer_n_heads index_block_size index_topk_blocks index_kpool"),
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
    **_each(16, "image_size num_position_embeddings position_embedding_size"),
    **_each(4, "patch_size"),
    **_each(32, "base_channels latent_channels codebook_dim codebook_size num_embeddings"),
    **_each(1, "num_res_blocks resampler_depth num_global_layers conf_num_hidden_layers"),
    **_each(2, "encoder_layers decoder_layers num_encoder_layers num_decoder_layers"),
}

# The fields that count the layers of a stack.
DEPTHS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "layers", "depth", "num_blocks")

_SLIDING, _FULL, _LINEAR = "sliding_attention", "full_attention", "linear_attention"
_SHARED_KV = {"num_hidden_layers": 6, "layer_types": [_SLIDING, _FULL] * 3, "num_kv_shared_layers": 2}
_PINPOINTS = {"image_grid_pinpoints": [[16, 32], [32, 16], [32, 32]]}

# What the rules above cannot work out. A key is the type of a configuration, whether it stands alone or is nested in
# another. A dictionary given for a nested configuration adds to that one's settings.
OVERRIDES = {
    "bamba": {"num_hidden_layers": 4, "attn_layer_indices": [1, 3]},
    "gemma3": {"mm_tokens_per_image": 4},
    "gemma3n_text": _SHARED_KV | {"intermediate_size": 96, "activation_sparsity_pattern": [0.95] * 2 + [0.0] * 4},
    "gemma4": {"vision_config": {}},
    "gemma4_text": _SHARED_KV | {"global_head_dim": 32},
    "gemma4_unified_text": _SHARED_KV | {"global_head_dim": 32},
    "gpt_neo": {"num_layers": 2, "attention_types": [[["global", "local"], 1]], "window_size": WINDOW},
    "granitemoehybrid": {"num_hidden_layers": 4, "layer_types": [_LINEAR, _FULL] * 2},
    "jamba": {"num_hidden_layers": 4, "attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"num_hidden_layers": 4, "layer_types": ["conv", _FULL] * 2},
    "lfm2_moe": {"num_hidden_layers": 4, "layer_types": ["conv", _FULL] * 2},
    "llama4_text": {"interleave_moe_layer_step": 2},
    "llava_next": _PINPOINTS,
    "llava_next_video": _PINPOINTS,
    "llava_onevision": _PINPOINTS,
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"head_dim": 24},
    "modernbert-decoder": {"local_attention": 2 * WINDOW},
    "recurrent_gemma": {"num_hidden_layers": 3},
}

# The types that build_tiny cannot build, each with its cause.
UNBUILDABLE = {}
