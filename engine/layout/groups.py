"""The shape of a model's KV, and how its layers are grouped into pages."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from ..hashing import description_digest


class LayerGroup(NamedTuple):
    """Layers with the same attention window, whose blocks move together. ``None`` means the whole context."""

    layers: tuple[int, ...]
    window: int | None

    def first_visible(self, position: int) -> int:
        """The earliest token that a query at ``position`` attends to."""
        return 0 if self.window is None else max(0, position - self.window + 1)


@dataclass(frozen=True)
class Layout:
    """The shape of one model's KV. ``windows`` has each layer's sliding window.

    A block is ``[block_tokens, heads, key_size + value_size]``. Tokens come first, so that neighbouring blocks form one
    tensor. For a ``latent`` (MLA) model the key part is the compressed latent, and the value part is the
    rotary part of the key.
    """

    windows: tuple[int | None, ...]
    heads: int
    key_size: int
    value_size: int
    dtype: torch.dtype
    latent: bool
    block_tokens: int

    @cached_property
    def groups(self) -> tuple[LayerGroup, ...]:
        """The layer groups, full attention first. All have the same number of layers, so any page fits any slot."""
        kinds: dict[int | None, list[int]] = {window: [] for window in sorted(self.windows, key=lambda w: w or 0)}
        for layer, window in enumerate(self.windows):
            kinds[window].append(layer)
        depth = math.gcd(*map(len, kinds.values()))
        return tuple(
            LayerGroup(tuple(layers[start : start + depth]), window)
            for window, layers in kinds.items()
            for start in range(0, len(layers), depth)
        )

    @cached_property
    def places(self) -> dict[int, tuple[int, int]]:
        """For each layer, its group and its level in that group's pages."""
        return {layer: (g, level) for g, group in enumerate(self.groups) for level, layer in enumerate(group.layers)}

    @cached_property
    def depth(self) -> int:
        """The number of layers in a group, and so of blocks in a page."""
        return len(self.groups[0].layers)

    @cached_property
    def sliding(self) -> bool:
        return any(self.windows)

    @cached_property
    def block_shape(self) -> tuple[int, int, int]:
        return self.block_tokens, self.heads, self.key_size + self.value_size

    @cached_property
    def token_bytes(self) -> int:
        """The bytes that one token takes in one layer."""
        return self.heads * (self.key_size + self.value_size) * self.dtype.itemsize

    @cached_property
    def block_bytes(self) -> int:
        return self.block_tokens * self.token_bytes

    @cached_property
    def page_bytes(self) -> int:
        return self.depth * self.block_bytes

    def blocks(self, tokens: int) -> int:
        """Blocks that ``tokens`` tokens take in one layer."""
        return -(-tokens // self.block_tokens)

    def span(self, start: int, stop: int) -> range:
        """The blocks that hold tokens ``start`` to ``stop``."""
        return range(start // self.block_tokens, self.blocks(stop)) if start < stop else range(0)

    def needed(self, group: LayerGroup, tokens: int) -> range:
        """The blocks of ``group`` that a sequence needs in order to go on from ``tokens`` tokens."""
        start_of_tail = tokens - tokens % self.block_tokens
        return self.span(min(group.first_visible(tokens), start_of_tail), tokens)

    @cached_property
    def tag(self) -> str:
        """A short hash of the layout, by which stored pages of the same shape are recognised."""
        return description_digest(self.describe()).hex()[:16]

    def describe(self) -> dict[str, str]:
        """The layout as it is written into stored keys and manifests. A change here would orphan users' files."""
        return {
            "block_tokens": str(self.block_tokens),
            "dtype": str(self.dtype).removeprefix("torch."),
            "kv_shape": f"{self.heads}x({self.key_size}+{self.value_size}){' latent' if self.latent else ''}",
            "layer_windows": ",".join(str(window or "full") for window in self.windows),
        }
