"""Sorting a forward call's arguments by what they do to its KV."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from .patch import CACHE_ARGUMENTS
from .probe import ModelFacts

BY_COLUMN = ("input_ids", "inputs_embeds", "position_ids")
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids")
# The engine deals with each of these itself, or it has no bearing on KV.
_UNDERSTOOD = {
    *BY_COLUMN,
    *CACHE_ARGUMENTS,
    "assistant_tokenizer",
    "attention_mask",
    "labels",
    "logits_to_keep",
    "num_items_in_batch",
    "output_hidden_states",
    "output_router_logits",
    "processor",
    "return_dict",
    "shift_labels",
    "tokenizer",
    "use_cache",
}
_MEDIA = re.compile("mm_encoder_outputs|pixel|image|video|vision|patch|spatial_shapes|second_per_grid|interpolate_pos")
# These types put an image in place of its placeholder tokens and nowhere else, also when the cache has tokens already.
# On any other type, the whole of a prompt with an image stays private.
TEXT_BEFORE_AN_IMAGE_IS_PLAIN = {
    "aya_vision",
    "cohere2_vision",
    "cohere_compass",
    "cosmos3_edge",
    "cosmos3_omni",
    "deepseek_vl",
    "ernie4_5_vl_moe",
    "exaone4_5",
    "gemma3",
    "gemma4",
    "gemma4_unified",
    "glm46v",
    "glm4v",
    "glm4v_moe",
    "glm_ocr",
    "glmga",
    "hyperclovax_vision_v2",
    "idefics3",
    "internvl",
    "janus",
    "lfm2_vl",
    "lfm3_vl",
    "lighton_ocr",
    "llama4",
    "llava",
    "llava_next",
    "llava_next_video",
    "llava_onevision",
    "llava_onevision1_5",
    "mistral3",
    "qianfan_ocr",
    "qwen2_5_vl",
    "qwen2_vl",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_vl",
    "qwen3_vl_moe",
    "smolvlm",
    "vipllava",
}


def extra_arguments(arguments: Mapping[str, Any], facts: ModelFacts, columns: range) -> list[str]:
    """The names of the arguments that KV may depend on, beside token ids, their positions and their mask."""
    return [
        name
        for name, value in arguments.items()
        if name not in _UNDERSTOOD and not _changes_nothing(name, value, facts, columns)
    ]


def _changes_nothing(name: str, value: Any, facts: ModelFacts, columns: range) -> bool:
    if value is None or (isinstance(value, Mapping) and all(each is None for each in value.values())):
        return True
    if name == "is_causal":
        return bool(value)
    if name in TOKEN_TYPES:
        return (name != "token_type_ids" or facts.zero_types_are_text) and not value[..., -len(columns) :].any()
    if name == "cache_position":
        return bool(value.tolist() == list(columns))
    is_a_setting = all(isinstance(leaf, int | str | None) for leaf in tree_leaves(value))
    return value is False or (is_a_setting and _MEDIA.search(name) is not None)


def first_image_column(arguments: Mapping[str, Any], extra: list[str], facts: ModelFacts) -> int | None:
    """Where the first image in any row begins, if the call's ``extra`` arguments are just images."""
    ids, config = arguments.get("input_ids"), facts.model.config
    media = [name for name in extra if name not in TOKEN_TYPES]
    if ids is None or config.model_type not in TEXT_BEFORE_AN_IMAGE_IS_PLAIN:
        return None
    if not (media and all(map(_MEDIA.search, media))):
        return None
    placeholders = [getattr(config, f"{medium}_token_id", None) for medium in ("image", "video", "audio")]
    is_media = torch.isin(ids, ids.new_tensor([token for token in placeholders if token is not None]))
    if not is_media.any():
        return None
    for name in set(extra) & set(TOKEN_TYPES):
        is_media |= types_of_new_columns(arguments[name], ids.shape[1]).to(ids.device).bool()
    return int(is_media.any(0).int().argmax())


def types_of_new_columns(types: torch.Tensor, width: int) -> torch.Tensor:
    """Callers may give types for the cached columns too, and assisted decoding gives none for its guesses."""
    return torch.nn.functional.pad(types[:, -width:], (0, max(0, width - types.shape[1])))
