"""Carrying out the read plan: bringing each segment's blocks to the device, one layer at a time."""

import time
from collections.abc import Callable, Sequence

import torch

from ..blocks.store import PageStore
from ..tiers.device_copy import Completion
from .read_plan import Segment


class SegmentReader:
    """Reads one step's segments. Where copies can run beside the computation, it fetches one staged segment ahead.

    The computation then waits for each copy on the device, and the host goes on. A segment's tensors are valid only
    for what is computed before the next one is read.
    """

    def __init__(self, store: PageStore, segments: Sequence[Sequence[Segment]]) -> None:
        """``segments`` has each group's segments, in the order in which every one of its layers will ask for them."""
        self._store, self._copier, self._layout = store, store.tiers.copier, store.layout
        layout = store.layout
        staged = [[segment for segment in group if not segment.in_place] for group in segments]
        blocks = max((len(segment.pages) for group in staged for segment in group), default=0)
        fetches_ahead = self._copier.asynchronous and any(segment.from_host for group in staged for segment in group)
        count = 2 if fetches_ahead else 1
        self._buffers = [_Buffer(store.tiers.device.data.new_empty(blocks, *layout.block_shape)) for _ in range(count)]
        self.buffer_bytes = [count * blocks * layout.block_bytes if group else 0 for group in staged]
        self._ahead = ((segment, layer) for layer in layout.reads for segment in staged[layout.places[layer].group])
        self._fetch: Completion | None = None
        self._fetching: tuple[Segment, int] | None = None
        self._waits: list[tuple[Segment, int, Callable[[], float]]] = []
        self._waited = [0.0] * len(segments)
        if fetches_ahead:
            self._fetch_next()

    def read(self, segment: Segment, layer: int) -> tuple[torch.Tensor, torch.Tensor]:
        """A layer's keys and values for a segment, on the device, as ``[row, head, token, size]``."""
        layout = self._layout
        (_, level, numbers), (heads, key_size, value_size, _) = layout.places[layer], layout.attention[layer].shape
        size, width = layout.block_shape
        if segment.in_place:
            blocks, first = self._store.tiers.device.levels[level], segment.pages[0].address
        else:
            blocks, first = self._stage(segment, layer), 0
        offset = int(blocks.storage_offset()) + (first * size + segment.tokens.start % size) * width + numbers.start
        shape = (segment.rows, heads, len(segment.tokens))
        strides = (len(segment.pages) // segment.rows * size * width, key_size + value_size, width, 1)
        keys = blocks.as_strided((*shape, key_size), strides, offset)
        return keys, blocks.as_strided((*shape, value_size), strides, offset + key_size)

    def _stage(self, segment: Segment, layer: int) -> torch.Tensor:
        store, buffer = self._store, self._buffers[0]
        group, level, _ = self._layout.places[layer]
        # A layer that borrows KV reads nothing here when the model's own attention runs, so its fetch is passed over.
        while self._fetching not in (None, (segment, layer)):
            if self._fetch:
                self._copier.compute_after(self._fetch)
            self._fetch_next()
        for places, slots in segment.from_device:
            torch.index_select(store.tiers.device.levels[level], 0, slots, out=buffer[places])
        if self._fetching:
            if self._fetch:
                self._waits.append((segment, layer, self._copier.compute_after(self._fetch)))
            self._buffers.reverse()
            self._fetch_next()
        copies_now = segment.from_host and not self._copier.asynchronous
        began = time.perf_counter()
        if copies_now:
            self._copy_from_host(segment, layer)
        for place, page in segment.from_storage:
            with store.reading_live(page):
                store.tiers[page.tier].read(page.address, [(level, buffer[range(place, place + 1)])])
        if copies_now or segment.from_storage:
            self._waited[group] += time.perf_counter() - began
        return buffer.blocks

    def _fetch_next(self) -> None:
        self._fetching = ahead = next(self._ahead, None)
        self._fetch = self._copy_from_host(*ahead) if ahead and ahead[0].from_host else None

    def _copy_from_host(self, segment: Segment, layer: int) -> Completion:
        buffer, source = self._buffers[0], self._store.tiers.host.levels[self._layout.places[layer].level]
        return self._copier.copy([(buffer[at], source[slot : slot + len(at)]) for at, slot in segment.from_host])

    def close(self) -> None:
        """Wait for a copy that nothing came to read. It owns a buffer and its source until it ends."""
        if self._fetch:
            self._fetch.synchronize()

    def count_waits(self) -> None:
        """Count how long the step waited for its blocks. The device must have finished the step."""
        counters = self._store.counters
        for segment, layer, wait in self._waits:
            if seconds := wait():
                self._waited[segment.pages[0].group] += seconds
                counters.prefetch_was_late(layer, sum(len(places) for places, _ in segment.from_host))
        for group, seconds in enumerate(self._waited):
            counters.waited(group, seconds)


class _Buffer:
    """Room for one level of a segment. It keeps the views that it gives out, since every layer asks for the same."""

    def __init__(self, blocks: torch.Tensor) -> None:
        self.blocks = blocks
        self._views: dict[range, torch.Tensor] = {}

    def __getitem__(self, places: range) -> torch.Tensor:
        if places not in self._views:
            self._views[places] = self.blocks[places.start : places.stop]
        return self._views[places]
