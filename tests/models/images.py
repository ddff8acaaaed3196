"""Prompts with one random image for the tiny models, laid out as each type's processor would lay them out."""

import inspect

import torch

from tests.models.tiny import TYPES


def image_prompt(model, before, after, seed):
    """Return the arguments of generate() for the ids `before`, an image drawn from the seed, and the ids `after`.

    Both runs of ids have the shape [1, n], and either may be empty. GIT has no placeholders, and always puts its image
    in front of the text.
    """
    config = model.config
    generator = torch.Generator().manual_seed(seed)

    def draw(*shape):
        return torch.rand(shape, generator=generator).to(model.dtype)

    image, count = _LAYOUTS[config.model_type](config, draw)
    image = {name: value.to(model.device) for name, value in image.items()}
    image_token = getattr(config, "image_token_id", -1)
    opening, closing = _markers(config)
    placeholders = before.new_tensor([opening + [image_token] * count + closing])
    input_ids = torch.cat([before, placeholders, after], dim=1).to(model.device)
    prompt = {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids), **image}
    accepted = inspect.signature(model.forward).parameters
    for name in ("token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids"):
        if name in accepted:
            prompt[name] = (input_ids == image_token).long()
    if config.model_type == "paligemma":
        # PaliGemma marks the answer instead, and the whole prompt attends in both directions.
        prompt["token_type_ids"] = torch.zeros_like(input_ids)
    return prompt


def _markers(config):
    """Return the tokens that open and close an image, where the configuration names them."""
    for names in (("boi", "eoi"), ("vision_start", "vision_end"), ("image_start", "image_end")):
        opening, closing = (
            getattr(config, f"{name}_token_id", None) or getattr(config, f"{name}_token_index", None) for name in names
        )
        if opening and closing:
            return [opening], [closing]
    return [], []


# Each layout returns the image's arguments and its number of placeholders. The tiny towers take 16 by 16 pixels in
# patches of 4 by 4.


def _square(count, tiles=()):
    return lambda config, draw: ({"pixel_values": draw(1, *tiles, 3, 16, 16)}, count)


def _any_resolution(config, draw):
    # An overview is followed by two tiles side by side, whose four rows each end in a newline.
    return {"pixel_values": draw(1, 3, 3, 16, 16), "image_sizes": torch.tensor([[16, 32]])}, 16 + 4 * (8 + 1)


def _sized(config, draw):
    return {"pixel_values": draw(1, 3, 16, 16), "image_sizes": torch.tensor([[16, 16]])}, 4


def _masked_tiles(count):
    def layout(config, draw):
        mask = torch.ones(1, 1, 16, 16, dtype=torch.bool)
        return {"pixel_values": draw(1, 1, 3, 16, 16), "pixel_attention_mask": mask}, count

    return layout


def _grid(config, draw):
    # The grid is not square, so that its height and width move the positions differently.
    vision = config.vision_config
    frames = getattr(vision, "temporal_patch_size", None) or getattr(vision, "patch_temporal", 1)
    return {"pixel_values": draw(4 * 6, 3 * frames * 4 * 4), "image_grid_thw": torch.tensor([[1, 4, 6]])}, 6


def _positioned_patches(config, draw):
    # Gemma 4 pools 3 by 3 patches into a token. Its unified variant takes them already joined.
    side, pixels = (2, 12) if config.model_type == "gemma4_unified" else (6, 4)
    positions = torch.cartesian_prod(torch.arange(side), torch.arange(side)).flip(-1)
    return {"pixel_values": draw(1, side * side, 3 * pixels * pixels), "image_position_ids": positions[None]}, 4


def _shaped_patches(config, draw):
    mask = torch.ones(1, 4 * 6, dtype=torch.int32)
    shapes = torch.tensor([[4, 6]])
    return {"pixel_values": draw(1, 4 * 6, 3 * 4 * 4), "pixel_attention_mask": mask, "spatial_shapes": shapes}, 6


_LAYOUTS = {
    model_type: layout
    for layout, model_types in [
        (_square(0), "git"),
        (_square(4), "aya_vision cohere2_vision gemma3 internvl llama4 qianfan_ocr"),
        (_square(16), "deepseek_vl janus llava paligemma vipllava"),
        (_any_resolution, "llava_next llava_next_video llava_onevision"),
        (_sized, "lighton_ocr mistral3 mistral_large4"),
        (_masked_tiles(4), "idefics3 smolvlm"),
        (_grid, "cohere_compass cosmos3_edge cosmos3_omni ernie4_5_vl_moe exaone4_5 hyperclovax_vision_v2"),
        (_grid, "glm46v glm4v glm4v_moe glm5_next glm_ocr glmga llava_onevision1_5 minimax_m3_vl"),
        (_grid, "dots3_note lfm3_vl"),
        (_grid, "qwen2_vl qwen2_5_vl qwen3_vl qwen3_vl_moe qwen3_5 qwen3_5_moe qwen4 qwen4_exp qwen4_moe"),
        (_positioned_patches, "gemma4 gemma4_unified"),
        (_shaped_patches, "lfm2_vl"),
    ]
    for model_type in model_types.split()
}

IMAGE_TYPES = [model_type for model_type in TYPES["image-text"] if model_type in _LAYOUTS]
