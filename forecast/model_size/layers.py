"""What each layer of a model keeps for one token."""

from typing import NamedTuple

from .keys import ConfigKeys, UnsizedError

_LAYERS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "num_transformer_layers")
_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads", "num_query_heads")
_KV_HEADS = (
    *("num_key_value_heads", "num_kv_heads", "n_kv_heads", "kv_n_heads", "n_head_kv"),
    *("num_attention_groups", "num_query_groups"),
)
_HEAD_DIM = ("head_dim", "kv_channels", "attention_head_dim", "hidden_size_per_head")
_HIDDEN = ("hidden_size", "n_embd", "n_embed", "d_model")
_LATENT = ("kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "qk_head_dim", "mla_use_nope")
_WINDOW_KEYS = ("sliding_window", "sliding_window_size", "swa_head_dim", "swa_num_key_value_heads")
_MAX_LAYERS = 10_000

_SLIDING = "sliding_attention"
_INDEXED = ("indexed_attention", "deepseek_sparse_attention")
_FULL = ("full_attention", "attention", "chunked_attention")


class LayerCache(NamedTuple):
    """The number of values that a layer keeps in the cache's dtype, and the width of its indexer's key."""

    values: int
    indexer_width: int | None = None


def cached_per_token(model: ConfigKeys) -> list[LayerCache]:
    """One entry for each layer that has a cache of its own. Raises ``UnsizedError`` rather than guess."""
    if model.get("type_vocab_size") and not model.get("is_decoder"):
        raise UnsizedError("has type_vocab_size without is_decoder, as an encoder does, so it keeps no cache")
    keys = ConfigKeys(attention, model, "attn_config.") if (attention := model.get("attn_config")) else model
    try:
        layers = _layers(keys)
    except _MissingKeyError as missing:
        # Keys that are not understood may explain why one is missing, as in a model without attention.
        keys.ignore(*_HEADS, *_KV_HEADS, *_HEAD_DIM, *_LATENT, "v_head_dim", "layer_types")
        unknown = model.not_understood() if model.get(*_LAYERS) else []
        raise UnsizedError(f"{missing}, and {_describe(unknown)}" if unknown else str(missing)) from None
    if unknown := model.not_understood():
        raise UnsizedError(_describe(unknown))
    if not any(layer.values for layer in layers):
        raise UnsizedError("has no layer that keeps KV")
    return layers


class _MissingKeyError(UnsizedError):
    """The config lacks a key that the size depends on."""


def _describe(unknown: list[str]) -> str:
    names = ", ".join(unknown[:10]) + " and more" * (len(unknown) > 10)
    return f"has {names}, whose effect on the cache kvgauge does not know"


def _layers(model: ConfigKeys) -> list[LayerCache]:
    count = _count(model)
    kinds = _kinds(model, count)
    shared = model.size("num_kv_shared_layers") or 0  # The last layers read the KV of earlier ones.
    if model.is_off("use_cla"):
        model.ignore("cla_share_factor")
    layers, names_indexed = [], any(kind in _INDEXED for kind in kinds)
    for layer, kind in enumerate(kinds):
        if (keys := _keys_of_layer(model, layer, kind)) is None:
            continue
        if not keys.is_off("use_mla") and keys.get("kv_lora_rank"):
            indexed = kind in _INDEXED or (kind != _SLIDING and not names_indexed)
            cache = LayerCache(_latent_values(keys, layer), _indexer_width(keys, layer, indexed))
        elif kind in _INDEXED:
            raise UnsizedError(f"has {kind} layers without kv_lora_rank, whose indexer kvgauge does not know")
        else:
            cache = LayerCache(_head_values(keys, layer, kind))
        if layer < count - shared:
            layers.append(cache)
    return layers


def _count(model: ConfigKeys) -> int:
    """The number of attention layers. LongCat has two in each of its ``num_layers``."""
    if "longcat" in f"{model.get('model_type')}{model.get('architectures')}".lower() and model.get("num_layers"):
        model.ignore(*_LAYERS)
        count = 2 * _required(model.size("num_layers"), "num_layers")
    else:
        count = _required(model.size(*_LAYERS), "num_hidden_layers")
    if count > _MAX_LAYERS:
        raise UnsizedError(f"has {count:,} layers, which cannot be right")
    return count


def _kinds(model: ConfigKeys, count: int) -> list[str | None]:
    """Each layer's kind of attention, where the config says."""
    if not isinstance(named := model.get("layer_types") or [], list):
        raise UnsizedError("must have a list for layer_types")
    for kind in named:
        if kind not in (*_FULL, _SLIDING, *_INDEXED):
            raise UnsizedError(f"has {kind} in layer_types, and such a layer does not keep plain KV for each token")
    if any(model.of_layer(layer, "attn_type_list") not in (None, 1) for layer in range(count)):
        raise UnsizedError("has linear attention in attn_type_list, and such a layer keeps no KV for each token")
    kinds = []
    for layer in range(count):
        kind, windowed = model.of_layer(layer, "layer_types"), model.of_layer(layer, "hybrid_layer_pattern")
        if windowed not in (None, 0, 1) or (windowed and not any(model.get(name) for name in _WINDOW_KEYS)):
            raise UnsizedError("has a hybrid_layer_pattern that does not tell sliding layers from full ones")
        kinds.append(kind or (None if windowed is None else _SLIDING if windowed else _FULL[0]))
    return kinds


def _keys_of_layer(model: ConfigKeys, layer: int, kind: str | None) -> ConfigKeys | None:
    """The model's keys with the layer's own in front, or ``None`` if the layer has no attention."""
    keys = model
    if kind == _SLIDING and (own := [name for name in model.values if name.startswith("swa_")]):
        model.ignore(*own)
        keys = ConfigKeys({name.removeprefix("swa_"): model.values[name] for name in own}, keys, "swa_")
    if isinstance(other := model.values.get("attention_other_setting"), dict) and kind == other.get("attention_type"):
        keys = ConfigKeys(model.get("attention_other_setting"), keys, "attention_other_setting.")
        keys.ignore("true_head_dim")
    if by_layer := model.get("per_layer_config"):
        model.ignore("global_head_dim", "num_global_key_value_heads", "attention_k_eq_v")
        if not isinstance(by_layer, dict) or not all(map(str.isdecimal, by_layer)):
            raise UnsizedError("must have an object with the layers' numbers for per_layer_config")
        own_keys: object = next(
            (each for number, each in by_layer.items() if number.lstrip("0") == str(layer or "")), {}
        )
        keys = ConfigKeys(own_keys, keys, "per_layer_config.")
    elif kind in _FULL:
        # Gemma 4 stores both keys and values even where attention_k_eq_v makes them from one projection.
        heads = model.get("num_global_key_value_heads")
        model.ignore("attention_k_eq_v")
        heads = None if model.is_off("attention_k_eq_v") else heads
        keys = ConfigKeys({"head_dim": model.get("global_head_dim"), "num_key_value_heads": heads}, keys, "global_")
    if model.get("block_configs"):
        block = ConfigKeys(model.of_layer(layer, "block_configs"), keys, "block_configs.")
        keys = ConfigKeys(block.get("attention"), block, "block_configs.attention.")
        if keys.get("no_op") or keys.get("replace_with_linear"):
            keys.ignore("n_heads_in_group", "replace_with_linear", *_KV_HEADS)
            return None
    return keys


def _head_values(keys: ConfigKeys, layer: int, kind: str | None) -> int:
    """A key and a value for each KV head. The two may differ in width."""
    if keys.is_off("use_mla"):
        keys.ignore(*_LATENT)
        if keys.get("v_head_dim") not in (None, keys.get(*_HEAD_DIM)):
            raise UnsizedError("has use_mla off and a v_head_dim of its own, which may or may not apply")
    heads = keys.size("num_attention_heads_per_layer", layer=layer) or keys.size(*_HEADS, layer=layer)
    keys.ignore(*_HEADS)
    if width := keys.size(*_HEAD_DIM, layer=layer):
        keys.ignore("num_sliding_attention_heads")
    else:
        hidden = _required(keys.size(*_HIDDEN), "head_dim or hidden_size")
        width = _required(hidden // _required(heads, "num_attention_heads"), "head_dim")
    return _kv_heads(keys, layer, kind, heads) * (width + (keys.size("v_head_dim", layer=layer) or width))


def _kv_heads(keys: ConfigKeys, layer: int, kind: str | None, heads: int | None) -> int:
    keys.ignore(*_KV_HEADS)
    groups = keys.size("multi_query_group_num")
    style = keys.get("attn_type", "attention_type")
    if style not in (None, kind, "multihead_attention", "multiquery_attention", "grouped_query_attention"):
        raise UnsizedError(f"has the attention type {style!r:.40}, which kvgauge does not know")
    # Falcon's later models keep multi_query, but no longer mean it.
    if (keys.get("multi_query") and not keys.get("new_decoder_architecture")) or style == "multiquery_attention":
        return 1
    if keys.get("multi_query_attention"):
        return _required(groups, "multi_query_group_num")
    if own := keys.size("num_key_value_heads_per_layer", layer=layer):
        return own
    if in_group := keys.size("n_heads_in_group"):
        return _required(_required(heads, "num_attention_heads") // in_group, "a usable n_heads_in_group")
    stated = keys.size(*_KV_HEADS, layer=layer)
    # transformers' MiMo states the heads of its full layers only, and gives the others twice as many.
    if kind == _SLIDING and keys.get("model_type") == "mimo_v2_flash" and not keys.get("swa_num_key_value_heads"):
        return 2 * _required(stated, "num_key_value_heads")
    return stated or _required(heads, "num_attention_heads")


def _latent_values(keys: ConfigKeys, layer: int) -> int:
    """Latent attention keeps one compressed vector and one positional key for all heads."""
    keys.ignore(*_LATENT, *_HEADS, *_KV_HEADS, *_HEAD_DIM, "v_head_dim", "use_mla", "attention_method")
    positional = keys.size("qk_rope_head_dim", layer=layer)
    if positional is None and not keys.is_off("qk_rope_head_dim"):
        raise _MissingKeyError("must have qk_rope_head_dim beside kv_lora_rank")
    return _required(keys.size("kv_lora_rank", layer=layer), "kv_lora_rank") + (positional or 0)


def _indexer_width(keys: ConfigKeys, layer: int, indexed: bool) -> int | None:
    """Sparse attention's indexer keeps one key for each token, unless the layer reuses an earlier layer's choice."""
    if not indexed or not (width := keys.size("index_head_dim")):
        return None
    keys.ignore("index_n_heads", "index_topk", "indexer_rope_interleave")
    every, offset = keys.size("index_topk_freq") or 1, keys.size("index_skip_topk_offset")
    offset = offset or (0 if keys.is_off("index_skip_topk_offset") else 2)
    stated = [keys.of_layer(layer, name) for name in ("indexer_types", "index_topk_pattern")]
    match stated[0] or stated[1]:
        case None:
            return None if max(layer - offset + 1, 0) % every else width
        case "full" | "F":
            return width
        case "shared" | "S":
            return None
        case other:
            raise UnsizedError(f"has {other!r:.40} in indexer_types or index_topk_pattern, which kvgauge does not know")


def _required(value: int | None, name: str) -> int:
    if not value:
        raise _MissingKeyError(f"must have {name}")
    return value
