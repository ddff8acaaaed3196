"""How many bytes of KV one token takes, worked out from a model's ``config.json``."""

from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from ..common.files import read_text

DTYPE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "fp8": 1}
# Each of these, in some family of models, says which layers have no KV of their own.
_HYBRID_KEYS = (
    *("attn_layer_period", "attn_layer_indices", "attn_type_list", "block_types", "full_attention_interval"),
    *("full_attn_idxs", "hybrid_override_pattern", "layers_block_type", "linear_attn_config", "num_kv_shared_layers"),
)

_Size = Annotated[int, Meta(gt=0, le=2**32)]


class _Config(Struct):
    """The fields of ``config.json`` that the size depends on, under the names that model families use."""

    num_hidden_layers: _Size | None = None
    num_attention_heads: _Size | None = None
    num_key_value_heads: _Size | None = None
    hidden_size: _Size | None = None
    head_dim: _Size | None = None
    n_layer: _Size | None = None
    n_head: _Size | None = None
    n_embd: _Size | None = None
    multi_query: bool | None = None
    num_kv_heads: _Size | None = None
    new_decoder_architecture: bool | None = None
    kv_lora_rank: _Size | None = None
    qk_rope_head_dim: Annotated[int, Meta(ge=0)] | None = None
    layer_types: list[str] | None = None
    dtype: str | None = None
    torch_dtype: str | None = None
    text_config: "_Config | None" = None


def token_bytes(path: Path, dtype: str | None) -> int:
    """The bytes of KV that one token takes over all layers, by a transformers ``config.json`` or the folder with it."""
    path = path / "config.json" if path.is_dir() else path
    try:
        keys = msgspec.json.decode(read_text(path), type=dict)
        outer = msgspec.convert(keys, _Config, strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"{path} is not a model's config.json: {error}") from None
    config = outer.text_config or outer
    if key := next(filter((keys.get("text_config") or keys).get, _HYBRID_KEYS), None):
        raise ValueError(f"{path} has {key}: not every layer keeps KV, so leave --model-config out")
    dtype = dtype or config.dtype or config.torch_dtype or outer.dtype or outer.torch_dtype
    if dtype not in DTYPE_BYTES:
        raise ValueError(f"{path} names no dtype that is known here: give --kv-dtype")

    layers, heads = config.num_hidden_layers or config.n_layer, config.num_attention_heads or config.n_head
    hidden = config.hidden_size or config.n_embd
    width = config.head_dim or (hidden // heads if hidden and heads else None)
    if not layers or not heads or not (width or config.kv_lora_rank):
        raise ValueError(f"{path} must have num_hidden_layers, num_attention_heads, and head_dim or hidden_size")
    if others := {kind for kind in config.layer_types or () if kind not in ("full_attention", "sliding_attention")}:
        raise ValueError(f"{path} has {min(others)} layers, which keep no KV, so leave --model-config out")
    if config.kv_lora_rank:
        return layers * (config.kv_lora_rank + (config.qk_rope_head_dim or 0)) * DTYPE_BYTES[dtype]
    if config.multi_query and not config.new_decoder_architecture:
        heads = 1
    else:
        heads = config.num_key_value_heads or config.num_kv_heads or heads
    return layers * 2 * heads * (width or 0) * DTYPE_BYTES[dtype]
