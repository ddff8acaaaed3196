"""Where a model's KV stops depending on the tokens before it alone. A few tokens cannot show this, so it is listed."""

from typing import Any, NamedTuple

from .recurrent import StateFacts


class Limits(NamedTuple):
    """Each limit is ``None`` or false for a model that has none."""

    rope_position: int | None  # From this position on, RoPE depends on the length of the whole input.
    columns: int | None  # In a longer input, the keys that attention picks depend on the length of the whole.
    padded_columns: int | None  # From this column on, a padded row's KV differs from that of the same row unpadded.
    sees_padding: bool  # Whether the model attends to padding, which must then be stored like any other token.
    counts_positions_from_zero: bool  # Whether it does so in each call without position_ids, whatever is cached.


def limits_of(model: Any, config: Any, state: StateFacts | None) -> Limits:
    padded_columns = None
    if state and state.padding_leaves_state:
        padded_columns = 0
    elif getattr(config, "attn_temperature_tuning", False):
        padded_columns = int(config.floor_scale) - 1  # Llama 4 scales its queries by their column.
    # GIT shifts the mask by the length of an image once its cache has tokens, even when there is no image.
    sees_padding = model.config.model_type == "git"
    doge_keys = getattr(config, "keep_window_size", None)
    return Limits(_rope_limit(config), doge_keys, padded_columns, sees_padding, config.model_type == "bamba")


def _rope_limit(config: Any) -> int | None:
    parameters = getattr(config, "rope_parameters", None) or {}
    limits = []
    for rope in (parameters, *(value for value in parameters.values() if isinstance(value, dict))):
        if "dynamic" in str(rope.get("rope_type")):
            # At exactly the threshold, the model keeps the frequencies of its previous call, so stop one short.
            limits.append(config.max_position_embeddings - 1)
        elif rope.get("rope_type") == "longrope" or "long_mscale" in rope:
            limits.append(rope["original_max_position_embeddings"])
    return min(limits, default=None)
