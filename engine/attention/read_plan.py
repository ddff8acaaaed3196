"""The plan for reading the rows' blocks in one step, as segments that attention takes in one call each.

Long stretches of blocks that lie side by side on the device are read in place. All others are staged in a buffer.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ...reports.tiers import MEMORY_TIERS, TIERS
from ..blocks.page import KVPage
from ..blocks.store import PageStore
from .masks import MAX_SCORES

STAGED_TOKENS = 1024  # What a buffer holds at least. On a CPU, that little stays in the processor's cache.
_MAX_NUMBERS = 1 << 30  # CUDA's efficient kernel counts a run's numbers in 32 bits.


class RowReading(NamedTuple):
    """What one row needs of one group: ``tokens`` of its ``pages``, for the queries at the positions ``new``."""

    pages: Sequence[KVPage | None]
    tokens: range
    new: range
    in_order: bool  # Without a mask, attention gives the same for keys in any order.


@dataclass(eq=False)
class Segment:
    """As many blocks of each of ``rows`` rows. It serves every layer of its group."""

    pages: Sequence[KVPage]  # Row by row.
    rows: int
    tokens: range  # These are the keys' positions only in a reading that is in order.
    in_place: bool
    # Where a staged segment's blocks come from: their places in the buffer, and their slots or their page.
    from_device: list[tuple[range, torch.Tensor]] = field(default_factory=list)
    from_host: list[tuple[range, int]] = field(default_factory=list)
    from_storage: list[tuple[int, KVPage]] = field(default_factory=list)


class Lane(NamedTuple):
    """Neighbouring rows that attention computes together. They have the same ``reading``, but for its pages."""

    rows: range
    reading: RowReading
    segments: list[Segment]


class Planner:
    """Plans one group of layers, for a step that adds ``width`` columns."""

    def __init__(self, store: PageStore, group: int, width: int) -> None:
        layout = store.layout
        self._store, self._layout, self._size = store, layout, layout.block_tokens
        self._staged = self._longest = self._longest_in_order = max(1, STAGED_TOKENS // self._size)  # In blocks.
        # Latent KV is decompressed a segment at a time, to many times its size.
        if not layout.paged[group].shape.latent:
            self._longest_in_order = max(self._staged, MAX_SCORES // width // self._size)
            self._staged = max(self._staged, store.tiers.copier.staging_bytes // layout.block_bytes)
            self._longest = max(1, _MAX_NUMBERS * layout.dtype.itemsize // layout.block_bytes)

    def lanes(self, readings: Sequence[RowReading], alone: bool) -> list[Lane]:
        """Rows share a lane if their blocks are on the device and would be staged anyway, unless they go ``alone``."""
        stretches = [self._stretches(reading) for reading in readings]

        def likeness(row: int) -> object:
            scattered = all(each[0].on_device and not self._is_long(each) for each in stretches[row])
            return readings[row][1:] if scattered and not alone else row

        lanes = []
        for _, alike in itertools.groupby(range(len(readings)), likeness):
            numbers = list(alike)
            reading, end = readings[numbers[0]], numbers[-1] + 1
            step = max(1, self._staged // (sum(map(len, stretches[numbers[0]])) or 1))
            for rows in (range(first, min(end, first + step)) for first in numbers[::step]):
                if len(rows) == 1:
                    segments = list(self._segments(reading, stretches[rows[0]]))
                else:
                    pages = [page for row in rows for stretch in stretches[row] for page in stretch]
                    segments = [self._staged_segment(pages, len(rows), reading.tokens)] if pages else []
                lanes.append(Lane(rows, reading, segments))
        return lanes

    def _is_long(self, stretch: list[KVPage]) -> bool:
        """Whether copying it would cost more than a call of its own."""
        return stretch[0].on_device and 4 * len(stretch) >= self._staged

    def _stretches(self, reading: RowReading) -> list[list[KVPage]]:
        """A row's pages, split wherever the next is not in the next slot. Whole blocks are sorted, if allowed."""
        tokens = reading.tokens
        pages = [page for index in self._layout.span(tokens.start, tokens.stop) if (page := reading.pages[index])]
        if not reading.in_order:
            whole = slice(1 if tokens.start % self._size else 0, -1 if tokens.stop % self._size else None)
            pages[whole] = sorted(pages[whole], key=_slowest_first)
        return list(_side_by_side(pages))

    def _segments(self, reading: RowReading, stretches: list[list[KVPage]]) -> Iterator[Segment]:
        def in_place(stretch: list[KVPage]) -> bool:
            return self._is_long(stretch) or (len(stretches) == 1 and stretch[0].on_device)

        ordered = stretches if reading.in_order else sorted(stretches, key=in_place)
        for stays, alike in itertools.groupby(ordered, in_place):
            step = self._longest if stays else self._staged
            if reading.in_order:  # It may take a mask, which must stay small.
                step = min(step, self._longest_in_order)
            for stretch in alike if stays else [list(itertools.chain(*alike))]:
                for part in (stretch[at : at + step] for at in range(0, len(stretch), step)):
                    tokens = self._tokens_of(part, reading.tokens)
                    yield Segment(part, 1, tokens, in_place=True) if stays else self._staged_segment(part, 1, tokens)

    def _tokens_of(self, pages: list[KVPage], wanted: range) -> range:
        """Only the first of the pages can begin before the wanted tokens, and only the last can end after them."""
        start, beyond = pages[0].index * self._size, max(0, (pages[-1].index + 1) * self._size - wanted.stop)
        return range(max(start, wanted.start), start + len(pages) * self._size - beyond)

    def _staged_segment(self, pages: list[KVPage], rows: int, tokens: range) -> Segment:
        segment, at = Segment(pages, rows, tokens, in_place=False), 0
        for tier, alike in itertools.groupby(pages, lambda page: page.tier):
            for run in _side_by_side(list(alike)) if tier == "host" else [list(alike)]:
                places, at = range(at, at + len(run)), at + len(run)
                if tier == "device":
                    slots = self._store.tiers.device.indices([page.address for page in run])
                    segment.from_device.append((places, slots))
                elif tier == "host":
                    segment.from_host.append((places, run[0].address))
                else:
                    segment.from_storage += zip(places, run, strict=True)
        return segment


def _slowest_first(page: KVPage) -> tuple[int, int]:
    """The device comes last, since a row's open tail is most often in the slot after its other blocks there."""
    tier = page.tier
    return -TIERS.index(tier), page.addresses[tier] if tier in MEMORY_TIERS else 0


def _side_by_side(pages: Sequence[KVPage]) -> Iterator[list[KVPage]]:
    def place(numbered: tuple[int, KVPage]) -> tuple[str, int]:
        number, page = numbered
        tier = page.tier
        return tier, page.addresses[tier] - number if tier in MEMORY_TIERS else 0

    return ([page for _, page in stretch] for _, stretch in itertools.groupby(enumerate(pages), place))
