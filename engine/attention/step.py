"""One forward pass over a batch: each layer stores its new KV, and reads the old."""

from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from ...reports.tiers import Tier
from ..blocks.block_table import BlockTable
from ..blocks.store import PageStore
from ..errors import UnsupportedError
from .read_plan import STAGED_TOKENS, Segment, SegmentReader, plan_segments
from .softmax import MAX_SCORES, RunningSoftmax, Scoring, score_mask

Expand = Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]


@dataclass
class _RowWork:
    """What one row does in each layer of one group."""

    new: range  # The positions of the new tokens in the row.
    writes: list[tuple[torch.Tensor, slice]]  # Each place in the pages, and the step's columns that go there.
    segments: list[Segment]
    new_apart: bool  # If so, the segments end before the new tokens, which come from the layer's own tensors.


class Step:
    """The reads and writes of one forward pass. It is made and used while the store's lock is held."""

    def __init__(
        self,
        store: PageStore,
        rows: Sequence[BlockTable],
        starts: Sequence[int],
        width: int,
        visible: torch.Tensor | None,
    ) -> None:
        """``rows`` have grown by ``width`` columns from the lengths ``starts``. ``visible`` is ``[row, column]``."""
        self._rows, self._store, self._layout = rows, store, store.layout
        self._width, self._visible = width, visible
        self._work = [
            [self._prepare(row, start, group) for row, start in zip(rows, starts, strict=True)]
            for group in range(len(self._layout.paged))
        ]
        self._reader = SegmentReader(
            self._store, [[segment for work in rows for segment in work.segments] for rows in self._work]
        )
        self._scratch = [0] * len(self._work)
        self._reads = iter(self._layout.reads)
        self.unstored = deque(self._layout.attention)  # The layers that have yet to store their KV, in order.
        self._last_stored = -1

    def _prepare(self, row: BlockTable, start: int, group: int) -> _RowWork:
        size, pages, kind = self._layout.block_tokens, row.pages[group], self._layout.paged[group]
        writes, to_column = [], self._width - row.length
        tails = [page for index in self._layout.span(start, row.length) if (page := pages[index])]
        for page in tails:
            base = page.index * size
            first, stop = max(start, base), min(row.length, base + size)
            target = self._store.tiers.view(page)[:, first - base : stop - base]
            writes.append((target, slice(first + to_column, stop + to_column)))
        # A lone new token on the device is read with the rest, which most often makes decoding a single segment.
        apart = row.length - start != 1 or not tails[0].on_device
        seen = range(kind.first_visible(start), start if apart else row.length)
        longest = STAGED_TOKENS if kind.shape.latent else max(STAGED_TOKENS, MAX_SCORES // self._width)
        return _RowWork(range(start, row.length), writes, plan_segments(self._store, pages, seen, longest), apart)

    def is_behind(self, layer: int) -> bool:
        """Whether this pass has yet to store KV as far as ``layer``."""
        return layer > self._last_stored

    def store(self, layer: int, key: torch.Tensor, value: torch.Tensor) -> None:
        """Write a layer's new KV, ``[row, head, column, size]``."""
        layout, device = self._layout, self._store.tiers.device.data.device
        if not self.unstored or layer != self.unstored[0]:
            raise UnsupportedError(
                f"layer {layer} stored KV out of turn. If the model was changed, create a new engine"
            )
        new, shape = torch.cat((key.transpose(1, 2), value.transpose(1, 2)), -1), layout.attention[layer].shape
        expected = (len(self._rows), self._width, shape.heads, shape.key_size + shape.value_size)
        if (new.shape, new.dtype, new.device) != (expected, layout.dtype, device):
            raise UnsupportedError(
                f"layer {layer} gave KV of shape {tuple(new.shape)}, {new.dtype}, on {new.device}, where the engine "
                f"expected {expected}, {layout.dtype}, on {device}. If the model was converted or moved, create a new "
                "engine. A model that adds tokens of its own to the input, such as for an image, is not supported"
            )
        self._last_stored = self.unstored.popleft()
        group, level, numbers = layout.places[layer]
        new = new.flatten(2)
        for row, work in enumerate(self._work[group]):
            for target, columns in work.writes:
                target[level, :, numbers].copy_(new[row, columns])

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scoring: Scoring, expand: Expand | None
    ) -> torch.Tensor:
        """The next layer's attention, as ``[row, column, head, size]``. ``expand`` decompresses MLA.

        A layer that borrows its KV may have queries for the last few columns only.
        """
        layer, columns = next(self._reads), query.shape[2]
        group, kind, outputs = self._layout.places[layer].group, self._layout.attention[layer], []
        for n, (row, work) in enumerate(zip(self._rows, self._work[group], strict=True)):
            if not work.new:
                outputs.append(value.new_zeros(columns, query.shape[1], value.shape[-1]))
                continue
            unasked, asking = work.new[:-columns], work.new[-columns:]
            visible = None if self._visible is None else self._visible[n, row.padding :]
            softmax, expanded = RunningSoftmax(query[n, :, -len(asking) :], scoring), 0
            for segment in work.segments:
                keys, values = self._read(segment, layer)
                if expand:
                    keys, values = (tensor[0] for tensor in expand(keys[None], values[None]))
                    expanded = max(expanded, keys.nbytes + values.nbytes)
                softmax.add(keys, values, score_mask(asking, segment.tokens, kind, visible, query))
            for tokens in filter(None, (unasked, asking) if work.new_apart else ()):
                place = slice(tokens.start + self._width - row.length, tokens.stop + self._width - row.length)
                mask = score_mask(asking, tokens, kind, visible, query)
                softmax.add(key[n, :, place], value[n, :, place], mask, causal=tokens is asking)
            output, padding = softmax.result().transpose(0, 1), columns - len(asking)
            outputs.append(torch.nn.functional.pad(output, (0, 0, 0, 0, padding, 0)) if padding else output)
            self._scratch[group] = max(self._scratch[group], softmax.scratch_bytes + expanded)
        return torch.stack(outputs)

    def gather(self, layer: int, key: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """All that a layer can see once it has stored its new KV, as the stock cache would return it."""
        group, window = self._layout.places[layer].group, self._layout.attention[layer].window
        columns = self._rows[0].padding + self._rows[0].length
        first = max(0, columns - self._width - window + 1) if window else 0
        keys, values = (new.new_zeros(*new.shape[:2], columns - first, new.shape[-1]) for new in (key, value))
        for n, (row, work) in enumerate(zip(self._rows, self._work[group], strict=True)):
            for segment in work.segments:
                place = slice(row.padding + segment.tokens.start - first, row.padding + segment.tokens.stop - first)
                keys[n, :, place], values[n, :, place] = self._read(segment, layer)
        keys[:, :, -self._width :], values[:, :, -self._width :] = key, value
        self._scratch[group] = max(self._scratch[group], keys.nbytes + values.nbytes)
        return keys, values

    def _read(self, segment: Segment, layer: int) -> Sequence[torch.Tensor]:
        """A layer's keys and values for a segment, as ``[head, token, size]``."""
        level, (heads, key_size, value_size, _) = self._reader.read(segment, layer), self._layout.attention[layer].shape
        size, offset = key_size + value_size, level.storage_offset() + self._layout.places[layer].numbers.start
        blocks = level.as_strided((heads, len(level), size), (size, level.stride(0), 1), offset)
        return blocks.split_with_sizes((key_size, value_size), -1)

    def close(self) -> None:
        self._reader.close()
        self._store.tiers.copier.drain()

    def count(self, phase: str) -> None:
        """Add a finished step to the counters, once for each group."""
        layout, counters, reader = self._layout, self._store.counters, self._reader
        for number, kind in enumerate(layout.paged):
            blocks: Counter[Tier] = Counter()
            tokens: Counter[Tier] = Counter()
            for page in (page for work in self._work[number] for segment in work.segments for page in segment.pages):
                blocks[page.tier] += 1
                tokens[page.tier] += page.tokens
            with counters.lock:
                counters.count(number, demand_hits=blocks["device"])
                for tier in blocks.keys() - {"device"}:
                    counters.promoted(number, tier, blocks[tier], tokens[tier])
                counters.waited(number, reader.waited[number])
                counters.raise_peak(
                    number, "attention_scratch_peak_bytes", self._scratch[number] + reader.buffer_bytes[number]
                )
                if kind.window is None:
                    lengths = [row.length for row in self._rows]
                    size = layout.content_bytes(number, sum(lengths))
                    read = {"blocks": sum(map(layout.blocks, lengths)), "bytes": size}
                    counters.count(
                        number, **{f"{phase}_full_attention_{unit}": amount for unit, amount in read.items()}
                    )
