"""The plan for reading a sequence's blocks, as segments of bounded size.

Blocks that lie side by side on the device are read in place. All others are staged through a small buffer.
"""

import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch

from ...reports.tiers import MEMORY_TIERS
from ..blocks.page import KVPage
from ..blocks.store import PageStore
from ..tiers.device_copy import Completion

STAGED_TOKENS = 1024
_MIN_TOKENS_IN_PLACE = 256  # Below this, one more softmax costs more than a copy.


@dataclass(eq=False)
class Segment:
    """A range of tokens that attention reads in one call. It serves every layer of its group."""

    tokens: range
    pages: Sequence[KVPage]
    in_place: torch.Tensor | None = None  # [level, token, number]
    # Where a staged segment's blocks come from. Each entry begins with its place in the buffer.
    from_device: list[tuple[slice, torch.Tensor]] = field(default_factory=list)
    from_host: list[tuple[slice, torch.Tensor]] = field(default_factory=list)
    from_storage: list[tuple[int, KVPage]] = field(default_factory=list)


def plan_segments(store: PageStore, pages: Sequence[KVPage | None], tokens: range, longest: int) -> list[Segment]:
    """Cut a row's ``tokens`` into segments. One that is read in place has at most ``longest`` tokens, or one block."""
    layout, size = store.layout, store.layout.block_tokens
    needed = [page for index in layout.span(tokens.start, tokens.stop) if (page := pages[index])]
    stretches = list(_stretches(needed))

    def can_read_in_place(stretch: list[KVPage]) -> bool:
        return stretch[0].on_device and (len(stretches) == 1 or len(stretch) * size >= _MIN_TOKENS_IN_PLACE)

    segments = []
    for in_place, neighbours in itertools.groupby(stretches, can_read_in_place):
        step = max(1, (longest if in_place else STAGED_TOKENS) // size)
        for stretch in neighbours if in_place else [list(itertools.chain(*neighbours))]:
            for part in (stretch[at : at + step] for at in range(0, len(stretch), step)):
                start = part[0].index * size
                segment = Segment(range(max(tokens.start, start), min(tokens.stop, start + len(part) * size)), part)
                if in_place:
                    segment.in_place = _cut(segment, _slots(store, part).flatten(1, 2), size, dim=1)
                else:
                    _find_sources(store, segment)
                segments.append(segment)
    return segments


def _stretches(pages: Sequence[KVPage]) -> Iterator[list[KVPage]]:
    """Split pages wherever the next is not in the next slot of the same tier."""

    def place(page: KVPage) -> tuple[str, int]:
        tier = page.tier
        return tier, page.addresses[tier] - page.index if tier in MEMORY_TIERS else 0

    return (list(stretch) for _, stretch in itertools.groupby(pages, place))


def _slots(store: PageStore, stretch: Sequence[KVPage]) -> torch.Tensor:
    first = stretch[0].address
    return store.tiers.memory[stretch[0].tier].data[:, first : first + len(stretch)]


def _cut(segment: Segment, whole_blocks: torch.Tensor, size: int, dim: int) -> torch.Tensor:
    return whole_blocks.narrow(dim, segment.tokens.start % size, len(segment.tokens))


def _find_sources(store: PageStore, segment: Segment) -> None:
    first = segment.pages[0].index

    def places(pages: list[KVPage]) -> slice:
        return slice(pages[0].index - first, pages[-1].index - first + 1)

    for tier, group in itertools.groupby(segment.pages, lambda page: page.tier):
        pages = list(group)
        if tier == "device":
            slots = torch.tensor([page.address for page in pages], device=store.tiers.device.data.device)
            segment.from_device.append((places(pages), slots))
        elif tier == "host":
            segment.from_host += [(places(stretch), _slots(store, stretch)) for stretch in _stretches(pages)]
        else:
            segment.from_storage += [(page.index - first, page) for page in pages]


class SegmentReader:
    """Reads one step's segments. Where copies can run beside the computation, it fetches one staged segment ahead.

    A segment's tensor is valid only until the next one is read.
    """

    def __init__(self, store: PageStore, segments: Sequence[Sequence[Segment]]) -> None:
        """``segments`` has each group's segments, in the order in which every one of its layers will ask for them."""
        self._store, self._copier, layout = store, store.tiers.copier, store.layout
        staged = [[segment for segment in group if segment.in_place is None] for group in segments]
        blocks = max((len(segment.pages) for group in staged for segment in group), default=0)
        count = (
            2 if self._copier.asynchronous and any(segment.from_host for group in staged for segment in group) else 1
        )
        self._buffers = list(store.tiers.device.data.new_empty(count, blocks, *layout.block_shape))
        self.buffer_bytes = [count * blocks * layout.block_bytes if group else 0 for group in staged]
        self._ahead = ((segment, layer) for layer in layout.reads for segment in staged[layout.places[layer].group])
        self._fetch: Completion | None = None
        self._fetching: tuple[Segment, int] | None = None
        self.waited = [0.0] * len(segments)
        if count == 2:
            self._prefetch()

    def read(self, segment: Segment, layer: int) -> torch.Tensor:
        """The level that has a layer's KV for a segment, on the device, as ``[token, number]``."""
        level = self._store.layout.places[layer].level
        if segment.in_place is not None:
            return segment.in_place[level]
        store, buffer, group = self._store, self._buffers[0], segment.pages[0].group
        # A layer that borrows KV reads nothing here when the model's own attention runs, so its fetch is passed over.
        while self._fetch and self._fetching != (segment, layer):
            self.close()
            self._prefetch()
        for places, slots in segment.from_device:
            torch.index_select(store.tiers.device.data[level], 0, slots, out=buffer[places])
        began = time.perf_counter()
        if self._fetch and not self._fetch.query():
            blocks = sum(source.shape[1] for _, source in segment.from_host)
            store.counters.prefetch_was_late(layer, blocks)
        self._fetch = self._fetch or self._copy_from_host(segment, layer)
        self.close()
        if len(self._buffers) == 2:
            self._buffers.reverse()
            self._prefetch()
        for place, page in segment.from_storage:
            with store.reading_live(page):
                store.tiers[page.tier].read(page.address, [(level, buffer[place])])
        if segment.from_host or segment.from_storage:
            self.waited[group] += time.perf_counter() - began
        return _cut(segment, buffer.flatten(0, 1), store.layout.block_tokens, dim=0)

    def _prefetch(self) -> None:
        self._fetching = next(self._ahead, None)
        if self._fetching:
            self._fetch = self._copy_from_host(*self._fetching)

    def _copy_from_host(self, segment: Segment, layer: int) -> Completion:
        level = self._store.layout.places[layer].level
        return self._copier.copy([(self._buffers[0][places], source[level]) for places, source in segment.from_host])

    def close(self) -> None:
        """Wait for the copy under way, which owns a buffer and its source until it ends."""
        if self._fetch:
            self._fetch.synchronize()
            self._fetch = None
