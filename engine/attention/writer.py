"""Writing a step's new KV into the rows' open pages."""

from collections.abc import Sequence

import torch

from ..blocks.block_table import BlockTable
from ..blocks.store import PageStore


class TailWriter:
    """Writes for the layers of one group. All rows' tokens go to the device in one operation."""

    def __init__(
        self, store: PageStore, group: int, rows: Sequence[BlockTable], starts: Sequence[int], width: int
    ) -> None:
        """``rows`` have grown by ``width`` columns from the lengths ``starts``."""
        self._layout, self._device = store.layout, store.tiers.device
        size = store.layout.block_tokens
        # A step's tokens are numbered row by row, and the device tier's slot by slot.
        sources: list[int] = []
        targets: list[int] = []
        self._to_host: list[tuple[torch.Tensor, slice]] = []
        for number, (row, start) in enumerate(zip(rows, starts, strict=True)):
            to_source = (number + 1) * width - row.length
            for page in filter(None, (row.pages[group][index] for index in store.layout.span(start, row.length))):
                base = page.index * size
                first, stop = max(start, base), min(row.length, base + size)
                if page.on_device:
                    sources += range(first + to_source, stop + to_source)
                    targets += range(page.address * size + first - base, page.address * size + stop - base)
                else:
                    place = store.tiers.view(page)[:, first - base : stop - base]
                    self._to_host.append((place, slice(first + to_source, stop + to_source)))
        self._targets = self._device.indices(targets)
        self._sources = None if len(sources) == len(rows) * width else self._device.indices(sources)

    def write(self, layer: int, new: torch.Tensor) -> None:
        """``new`` is ``[row, head, column, size]``, with each key and its value side by side."""
        _, level, numbers = self._layout.places[layer]
        tokens = new.transpose(1, 2).reshape(-1, numbers.stop - numbers.start)
        slots, size, width = (blocks := self._device.levels[level]).shape
        places = blocks.as_strided((slots * size, tokens.shape[1]), (width, 1), blocks.storage_offset() + numbers.start)
        places.index_copy_(0, self._targets, tokens if self._sources is None else tokens.index_select(0, self._sources))
        for page, part in self._to_host:
            target = page[level, :, numbers]
            target.copy_(tokens[part], non_blocking=tokens.is_cuda and target.is_contiguous())
