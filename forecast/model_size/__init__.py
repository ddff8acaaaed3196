"""How many bytes of KV one token takes, worked out from a model's ``config.json``."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...common.files import read_text
from .defaults import with_defaults
from .keys import ConfigKeys, UnsizedError
from .layers import cached_per_token

DTYPE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "fp8": 1}
# Where multimodal models keep the config of their language model.
_NESTED = ("text_config", "llm_config", "language_config", "thinker_config")
# An indexer's keys are FP8 whatever the cache's dtype is, with one float32 scale for this many of them.
_INDEXER_GROUP = 128


def token_bytes(path: Path, dtype: str | None, note: Callable[[str], None] = lambda sentence: None) -> int:
    """The bytes of KV that one token takes over all layers, by a transformers ``config.json`` or the folder with it.

    Raises ``ValueError``, naming the key, for a config that cannot be sized. ``note`` is told what the figure assumes.
    """
    path, configs = _read(path)
    try:
        if any(config.get("is_encoder_decoder") for config in configs):
            raise UnsizedError("has is_encoder_decoder, so its cache does not grow by prefixes of the prompt")
        layers = cached_per_token(ConfigKeys(with_defaults(configs[0])))
    except UnsizedError as error:
        raise ValueError(f"{path} {error}; leave --model-config out to see the sizes in tokens") from None

    if not dtype:
        dtype = next(
            (str(named) for config in configs for key in ("dtype", "torch_dtype") if (named := config.get(key))), None
        )
        if any(_quantises_kv(config.get("quantization_config")) for config in configs):
            note(f"Bytes are for {dtype}, but the checkpoint has settings for a quantised cache: see --kv-dtype")
    if dtype not in DTYPE_BYTES:
        raise ValueError(f"{path} names no dtype that is known here: give --kv-dtype")
    indexers = [layer.indexer_width for layer in layers if layer.indexer_width]
    if indexers and dtype == "fp8":
        note("Some FP8 kernels for sparse attention keep scales and 16-bit positions too, which bytes here leave out")
    indexer_bytes = sum(width + 4 * -(-width // _INDEXER_GROUP) for width in indexers)
    return sum(layer.values for layer in layers) * DTYPE_BYTES[dtype] + indexer_bytes


def _read(path: Path) -> tuple[Path, list[dict[str, Any]]]:
    """The file, and the language model's config followed by those around it."""
    try:
        path = path / "config.json" if path.is_dir() else path
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    text = read_text(path)
    try:
        configs = [json.loads(text)]  # Python's own parser, since transformers writes Infinity.
    except (ValueError, RecursionError) as error:
        cause = error if isinstance(error, json.JSONDecodeError) else "a number is too long, or the nesting too deep"
        raise ValueError(f"{path} is not a model's config.json: {cause}") from None
    if not isinstance(configs[0], dict):
        raise ValueError(f"{path} is not a model's config.json: it must be one JSON object")
    while inner := next((each for name in _NESTED if isinstance(each := configs[0].get(name), dict) and each), None):
        configs.insert(0, inner)
    return path, configs


def _quantises_kv(settings: object) -> bool:
    return isinstance(settings, dict) and any(
        (name.startswith("kv_cache") and value) or (name == "quantization" and _quantises_kv(value))
        for name, value in settings.items()
    )
