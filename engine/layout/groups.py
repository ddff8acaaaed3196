"""How a model's layers are grouped into pages, which all have one size so that any page fits any slot."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from ..hashing import description_digest
from .kinds import Attention, ChunkedAttention, LayerSpec, RecurrentState

_FEW_GROUPS = 8


class LayerGroup(NamedTuple):
    """Layers whose blocks move together as one page. ``sizes`` has each layer's bytes in a full page."""

    kind: Attention | RecurrentState
    layers: tuple[int, ...]
    sizes: tuple[int, ...]


class Place(NamedTuple):
    """Where a layer's KV lies: the pages of ``group``, one level of them, and these numbers of each token there."""

    group: int
    level: int
    numbers: slice


@dataclass(frozen=True)
class Layout:
    """The shape of one model's cache.

    A page is ``[level, token, number]``. Tokens come before heads, so that one level of neighbouring pages forms one
    tensor. A level holds one block of the widest kind of layer, or the blocks of several narrower layers side by side.

    A checkpoint is the recurrent state of all layers as one run of bytes, cut into pages. Each of those pieces counts
    as a group of its own, after the groups of attention layers.
    """

    layers: tuple[LayerSpec, ...]
    dtype: torch.dtype
    block_tokens: int

    @cached_property
    def attention(self) -> dict[int, Attention]:
        return {layer: spec.attention for layer, spec in enumerate(self.layers) if spec.attention}

    @cached_property
    def states(self) -> dict[int, RecurrentState]:
        return {layer: spec.state for layer, spec in enumerate(self.layers) if spec.state}

    @cached_property
    def state_bytes(self) -> int:
        """The size of one checkpoint."""
        return sum(state.nbytes for state in self.states.values())

    @cached_property
    def _kinds(self) -> dict[Attention, list[int]]:
        """The layers of each kind of attention, with full attention first."""
        kinds: dict[Attention, list[int]] = {}
        for layer, kind in sorted(self.attention.items(), key=lambda item: item[1].window or 0):
            kinds.setdefault(kind, []).append(layer)
        return kinds

    @cached_property
    def block_shape(self) -> tuple[int, int]:
        """The shape of one level of a page. In a model without attention, a page holds a whole checkpoint."""
        if self.attention:
            return self.block_tokens, max(kind.shape.width for kind in self._kinds)
        return self.block_tokens, math.ceil(self.state_bytes / (self.depth * self.block_tokens * self.dtype.itemsize))

    def _per_level(self, kind: Attention) -> int:
        return self.block_shape[1] // kind.shape.width

    @cached_property
    def depth(self) -> int:
        """The number of levels in a page. It leaves as few levels empty as it can while the groups stay few.

        The first kind's pages are always full, because they are the ones that grow with the context.
        """
        if not self.attention:
            return len(self.states)
        levels = [math.ceil(len(layers) / self._per_level(kind)) for kind, layers in self._kinds.items()]

        def cost(depth: int) -> tuple[int, int, int]:
            groups = sum(math.ceil(count / depth) for count in levels)
            return max(groups, _FEW_GROUPS), groups * depth, groups

        return min((depth for depth in range(1, levels[0] + 1) if levels[0] % depth == 0), key=cost)

    @cached_property
    def groups(self) -> tuple[LayerGroup, ...]:
        groups = []
        for kind, layers in self._kinds.items():
            count, size = self.depth * self._per_level(kind), self.block_tokens * kind.shape.width * self.dtype.itemsize
            for start in range(0, len(layers), count):
                members = tuple(layers[start : start + count])
                groups.append(LayerGroup(kind, members, (size,) * len(members)))
        return (*groups, *map(self._piece, range(0, self.state_bytes, self.page_bytes)))

    def _piece(self, start: int) -> LayerGroup:
        """The piece of a checkpoint that begins at the byte ``start``."""
        ends = itertools.accumulate(state.nbytes for state in self.states.values())
        sizes = {
            layer: size
            for (layer, state), end in zip(self.states.items(), ends, strict=True)
            if (size := min(end, start + self.page_bytes) - max(end - state.nbytes, start)) > 0
        }
        return LayerGroup(self.states[min(sizes)], tuple(sizes), tuple(sizes.values()))

    @cached_property
    def paged(self) -> tuple[Attention, ...]:
        """The kind of each group of attention layers. A running sequence holds pages of these groups only."""
        return tuple(group.kind for group in self.groups if isinstance(group.kind, Attention))

    @cached_property
    def pieces(self) -> range:
        """The groups that make up a checkpoint."""
        return range(len(self.paged), len(self.groups))

    @cached_property
    def places(self) -> dict[int, Place]:
        places = {}
        for group, kind in enumerate(self.paged):
            for number, layer in enumerate(self.groups[group].layers):
                level, beside = divmod(number, self._per_level(kind))
                places[layer] = Place(group, level, slice(beside * kind.shape.width, (beside + 1) * kind.shape.width))
        return places

    @cached_property
    def reads(self) -> tuple[int, ...]:
        """For each attention call of a forward pass, the layer whose KV it reads."""
        sources = (layer if spec.attention else spec.borrows for layer, spec in enumerate(self.layers))
        return tuple(source for source in sources if source is not None)

    @cached_property
    def sliding(self) -> bool:
        """Whether any layer lets go of old tokens."""
        return any(kind.window for kind in self.paged)

    @cached_property
    def chunked(self) -> bool:
        return any(isinstance(kind, ChunkedAttention) for kind in self.paged)

    @cached_property
    def block_bytes(self) -> int:
        return math.prod(self.block_shape) * self.dtype.itemsize

    @cached_property
    def page_bytes(self) -> int:
        return self.depth * self.block_bytes

    def content_bytes(self, group: int, tokens: int) -> int:
        """The bytes that ``tokens`` tokens take in all layers of a group. Empty levels are not counted."""
        return sum(self.groups[group].sizes) * tokens // self.block_tokens

    def blocks_in_page(self, group: int) -> int:
        """How many blocks a report counts for one page of a group: one for each of its layers."""
        return len(self.groups[group].layers)

    def levels(self, group: int) -> int:
        """How many levels of a group's page are in use."""
        if group in self.pieces:
            return math.ceil(sum(self.groups[group].sizes) / self.block_bytes)
        return self.places[self.groups[group].layers[-1]].level + 1

    def block_of(self, layer: int, page: torch.Tensor) -> torch.Tensor:
        """A layer's block in a page of its group, as ``[token, head, size]``, without a copy."""
        place = self.places[layer]
        return page[place.level, :, place.numbers].view(self.block_tokens, self.attention[layer].shape.heads, -1)

    def blocks(self, tokens: int) -> int:
        """Blocks that ``tokens`` tokens take in one layer."""
        return -(-tokens // self.block_tokens)

    def span(self, start: int, stop: int) -> range:
        """The blocks that hold tokens ``start`` to ``stop``."""
        return range(start // self.block_tokens, self.blocks(stop)) if start < stop else range(0)

    def most_pages(self, tokens: int) -> int:
        """The most pages that a sequence holds at once. A sliding window can touch two blocks more than it fills."""
        return sum(self.blocks(min(tokens, (kind.window or tokens) + 2 * self.block_tokens)) for kind in self.paged)

    def needed(self, group: int, tokens: int) -> range:
        """The blocks of ``group`` that a sequence needs in order to go on from ``tokens`` tokens."""
        return self.groups[group].kind.needed(tokens, self.block_tokens)

    @cached_property
    def format_1_groups(self) -> list[tuple[int, ...]] | None:
        """The groups in which format 1 stored this model's layers, or ``None`` if it could not store them."""
        every_layer_alike = len(self.attention) == len(self.layers) and len({k.shape for k in self._kinds}) == 1
        if not every_layer_alike or self.states or self.chunked:
            return None
        depth = math.gcd(*map(len, self._kinds.values()))
        return [tuple(each[at : at + depth]) for each in self._kinds.values() for at in range(0, len(each), depth)]

    @cached_property
    def fits_format_1(self) -> bool:
        """Whether its pages are just those of format 1. They are then still stored in that format."""
        return self.format_1_groups == [group.layers for group in self.groups]

    @cached_property
    def format_1_tag(self) -> str:
        return description_digest(self.describe()).hex()[:16]

    @cached_property
    def tag(self) -> str:
        """A short hash of the layout, by which stored pages of the same shape are recognised."""
        if self.fits_format_1:
            return self.format_1_tag
        return description_digest(self.describe() | {"levels": str(self.depth)}).hex()[:16]

    def describe(self) -> dict[str, str]:
        """The layout as it is written into stored keys and manifests. A change here would orphan users' files."""
        shapes = [kind.shape.describe() for kind in self.attention.values()]
        description = {
            "block_tokens": str(self.block_tokens),
            "dtype": str(self.dtype).removeprefix("torch."),
            "kv_shape": ",".join(shapes[:1] if len(set(shapes)) == 1 else shapes),
            "layer_windows": ",".join(spec.attention.describe() if spec.attention else "none" for spec in self.layers),
        }
        if self.states:
            description["layer_states"] = ",".join(
                spec.state.describe() if spec.state else "none" for spec in self.layers
            )
        return description
