"""The settings that vLLM writes as the labels of its info series."""

from typing import NamedTuple

from ..page import Page

CONFIG = "vllm_cache_config_info"
_HASH_ALGORITHM = "prefix_caching_hash_algo"
_SIZES = (
    *("block_size", "num_gpu_blocks", "num_cpu_blocks", "kv_cache_size_tokens", "sliding_window"),
    *("mamba_block_size", "cache_hit_alignment_tokens", "prefix_match_unit", "mamba_page_size_padded"),
)


class CacheSettings(NamedTuple):
    """What ``cache_config_info`` says. A size that it leaves out, or gives as 0 or ``None``, is ``None``."""

    block_size: int | None
    blocks: int | None
    swap_blocks: int | None
    stated_tokens: int | None
    can_state_tokens: bool
    hit_unit: int | None  # Hits are multiples of this many tokens.
    is_v1: bool
    is_hybrid: bool
    sliding_window: bool
    hash_algorithm: str | None


def settings_of(page: Page) -> CacheSettings:
    labels = page.info(CONFIG, *_SIZES, "engine", _HASH_ALGORITHM)
    block, blocks, swap_blocks, stated, window, recurrent_block, alignment, match, state_bytes = (
        size_in(labels, name) for name in _SIZES
    )
    return CacheSettings(
        block_size=block,
        blocks=blocks,
        swap_blocks=swap_blocks,
        stated_tokens=stated,
        can_state_tokens="kv_cache_size_tokens" in labels,
        hit_unit=alignment or match or max(filter(None, (block, recurrent_block)), default=None),
        is_v1="engine" in labels,
        is_hybrid=bool(recurrent_block or state_bytes),
        sliding_window=window is not None,
        hash_algorithm=labels.get(_HASH_ALGORITHM, "")[:64] or None,
    )


def caches_prefixes(page: Page) -> bool:
    """This is read by itself, so that a dispute over the sizes does not cost the hits."""
    return page.info(CONFIG, "enable_prefix_caching").get("enable_prefix_caching") != "False"


def size_in(labels: dict[str, str], name: str) -> int | None:
    """The size in a label, or ``None`` if the label is missing, 0 or not a number."""
    text = labels.get(name, "")
    is_size = text.isdecimal() and len(text) < 20
    return (int(text) or None) if is_size else None
