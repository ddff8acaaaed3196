"""Tiny random models of every causal and image-text type of the installed transformers.

A type's default configuration is shrunk field by field, and keeps a layer of each kind. Token 0 pads, the other
special tokens lie outside 10..89, and no token ends generation.
"""

import copy
import dataclasses
import itertools
import re

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from tests.models.settings import DEPTHS, HEAD_DIM, HEADS, OVERRIDES, POSITIONS, SIZES, VALUES, VOCABULARY

TYPES: dict[str, list[str]] = {
    "causal": sorted(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "image-text": sorted(modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES),
}

_AUTO_CLASSES = {"causal": AutoModelForCausalLM, "image-text": AutoModelForImageTextToText}
_SPECIAL_TOKEN = re.compile(r".*_(token_id|token_index|start_id|end_id|newline_id|patch_id|res_id|loc_id|mask_id)")


def build_tiny(task, model_type, dtype=torch.float32):
    """Build the seeded model of a type in eval mode, and leave the global random state as it was."""
    config = tiny_config(model_type)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = _AUTO_CLASSES[task].from_config(config, dtype=dtype)
        _draw_weights(model)
    if model.can_generate():
        model.generation_config.update(pad_token_id=0, eos_token_id=None, forced_eos_token_id=None)
    return model.eval()


def tiny_config(model_type):
    """Return the configuration that build_tiny uses for a type."""
    config = _shrink(CONFIG_MAPPING[model_type], None, {}, {"image_token_id": VOCABULARY - 1})
    if model_type == "gemma3n":
        # The field's type admits only a tower from timm, so the stand-in goes straight into the attributes.
        needed = {name: getattr(config.vision_config, name) for name in ("vocab_offset", "vocab_size", "rms_norm_eps")}
        vars(config)["vision_config"] = _shrink(CONFIG_MAPPING["siglip_vision_model"], None, needed, {})
    return config


def _shrink(config_class, default, overrides, tokens):
    """Make a tiny configuration, given the full-size one if a parent made it, and the special tokens placed so far."""
    overrides = copy.deepcopy(OVERRIDES.get(config_class.model_type, {}) | overrides)
    declared = {field.name: field.default for field in dataclasses.fields(config_class)}
    plain = _default_values(config_class)
    values = declared | (vars(default) if default else plain)
    settings = {}
    for name in declared:
        value = values[name]
        if name in config_class.sub_configs:
            if value or name in overrides:
                nested = overrides.pop(name, {})
                if "model_type" in nested:
                    settings[name] = _shrink(CONFIG_MAPPING[nested.pop("model_type")], None, nested, tokens)
                else:
                    settings[name] = _shrink(
                        type(value) if value else config_class.sub_configs[name], value, nested, tokens
                    )
        elif name in VALUES:
            settings[name] = copy.deepcopy(VALUES[name])
        elif _SPECIAL_TOKEN.fullmatch(name):
            if value is not None or name.startswith(("image", "video", "audio")):
                settings[name] = tokens.setdefault(name.replace("_index", "_id"), VOCABULARY - 1 - len(tokens))
        elif name in SIZES and value is not None:
            # A field declared without a default is left to be derived from the others.
            if isinstance(value, int) and value > 0 and (declared[name] is not None or value != plain.get(name)):
                settings[name] = min(value, SIZES[name]) if name.endswith("heads") else SIZES[name]
        elif name == "rope_parameters" and value:
            settings[name] = _shrink_rope(value) | overrides.pop(name, {})
        elif default and isinstance(value, bool | str | None) and value != plain.get(name):
            # The parent chose this switch for its nested configuration.
            settings[name] = value
    if "kv_lora_rank" in declared:
        # Latent attention expands its keys for every head.
        settings["num_key_value_heads"] = HEADS
    depth_field = next((name for name in DEPTHS if name in declared and isinstance(values[name], int)), None)
    if depth_field and depth_field not in overrides:
        settings |= _shrink_layers(depth_field, {name: values[name] for name in declared})
    return config_class(**settings | overrides)


def _default_values(config_class):
    try:
        return vars(config_class())
    except Exception:
        # Some classes refuse their own defaults, or need nested configurations to be given.
        return {}


def _shrink_layers(depth_field, values):
    """Keep the first layer of each kind, and the layers that repeat the pattern until there are four."""
    depth = values[depth_field]
    columns = {name: value for name, value in values.items() if isinstance(value, list) and len(value) == depth > 2}
    # A list without repeats holds the indices of layers, and not something about each.
    columns = {name: column for name, column in columns.items() if len(set(map(str, column))) <= max(depth // 2, 4)}
    kinds = list(zip(*columns.values(), strict=True))
    kept = sorted({kinds.index(kind) for kind in kinds})
    if len(kept) < 2:
        kept = [0, 1]
    else:
        kept += itertools.islice(itertools.cycle(kept[-2:]), max(0, 4 - len(kept)))
    return {depth_field: len(kept)} | {name: [column[i] for i in kept] for name, column in columns.items()}


def _shrink_rope(rope):
    rope = {name: _shrink_rope(value) if isinstance(value, dict) else value for name, value in rope.items()}
    if "original_max_position_embeddings" in rope:
        rope["original_max_position_embeddings"] = max(1, int(POSITIONS / rope.get("factor", 1)))
    if "max_position_embeddings" in rope:
        rope["max_position_embeddings"] = POSITIONS
    if "mrope_section" in rope:
        pairs = int(HEAD_DIM * rope.get("partial_rotary_factor", 1)) // 2
        rope["mrope_section"] = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]
    return rope


@torch.no_grad()
def _draw_weights(model):
    """Redraw the weights so that every layer keeps the scale of its input, and none is gated shut."""
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if not weight.is_floating_point():
                continue
            noise = torch.randn(weight.shape)
            if name == "A_log":
                # A slow decay lets a recurrent state remember the start of a prompt.
                weight.copy_(noise * 0.5 - 3)
            elif name == "dt_bias":
                weight.copy_(noise * 0.5 - 1)
            elif weight.ndim > 1 and "Norm" not in type(module).__name__:
                is_convolution = isinstance(module, torch.nn.Conv1d | torch.nn.Conv2d | torch.nn.Conv3d)
                weight.copy_(noise * (weight[0].numel() if is_convolution else weight.shape[-1]) ** -0.5)
            elif not weight.any():
                weight.copy_(noise * 0.1 + (0.5 if "gate" in name or "alpha" in name else 0))
