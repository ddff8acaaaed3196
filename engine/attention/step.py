"""One forward pass over a batch: each layer stores its new KV, and reads the old."""

import logging
from collections import Counter, deque
from collections.abc import Callable, Sequence

import torch

from ...reports.tiers import Tier
from ..blocks.block_table import BlockTable
from ..blocks.store import PageStore
from ..errors import UnsupportedError
from ..layout.kinds import Attention
from .masks import Mask, make_mask, needs_mask
from .read_plan import Lane, Planner, RowReading
from .reader import SegmentReader
from .softmax import RunningSoftmax, Scoring
from .writer import TailWriter

logger = logging.getLogger(__name__)

_KEPT_MASK_BYTES = 32 << 20  # Masks serve every layer of their kind. Beyond this, each layer makes them again.

Expand = Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]


class Step:
    """The reads and writes of one forward pass. It is made and used while the store's lock is held.

    All that the layers have in common is worked out once, so that each of them dispatches only a few operations.
    """

    def __init__(
        self,
        store: PageStore,
        rows: Sequence[BlockTable],
        starts: Sequence[int],
        width: int,
        visible: torch.Tensor | None,
    ) -> None:
        """``rows`` have grown by ``width`` columns from the lengths ``starts``. ``visible`` is ``[row, column]``."""
        self._rows, self._starts, self._store, self._layout = rows, starts, store, store.layout
        self._width, self._visible = width, visible
        groups = range(len(self._layout.paged))
        self._writers = [TailWriter(store, group, rows, starts, width) for group in groups]
        self._lanes: list[list[Lane]] = []
        self._reader: SegmentReader | None = None
        self._masks: dict[tuple[Attention, int, range, range], Mask] = {}
        self._scratch, self._mask_bytes = [0] * len(groups), [0] * len(groups)
        self._reads = iter(self._layout.reads)
        self.unstored = deque(self._layout.attention)  # The layers that have yet to store their KV, in order.
        self._last_stored = -1

    def _plan(self, *, in_order: bool) -> SegmentReader:
        """Plan at the first read, which shows whether the model's own attention runs and so needs its keys in order."""
        if self._reader is None:
            for group in range(len(self._layout.paged)):
                rows = zip(self._rows, self._starts, strict=True)
                readings = [self._reading(row, start, group, in_order) for row, start in rows]
                self._lanes.append(Planner(self._store, group, self._width).lanes(readings, self._visible is not None))
            segments = [[segment for lane in lanes for segment in lane.segments] for lanes in self._lanes]
            self._reader = SegmentReader(self._store, segments)
        return self._reader

    def _reading(self, row: BlockTable, start: int, group: int, in_order: bool) -> RowReading:
        pages, kind, new = row.pages[group], self._layout.paged[group], range(start, row.length)
        # A lone new token on the device is read with the rest, which most often makes decoding a single call.
        with_new = len(new) == 1 and pages[-1] is not None and pages[-1].on_device
        seen = range(kind.first_visible(start), row.length if with_new else start)
        return RowReading(pages, seen, new, in_order or (bool(new) and needs_mask(new, seen, kind, self._visible)))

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
        new, shape = torch.cat((key, value), -1), layout.attention[layer].shape
        expected = (len(self._rows), shape.heads, self._width, shape.key_size + shape.value_size)
        if (new.shape, new.dtype, new.device) != (expected, layout.dtype, device):
            raise UnsupportedError(
                f"layer {layer} gave KV of shape {tuple(new.shape)}, {new.dtype}, on {new.device}, where the engine "
                f"expected {expected}, {layout.dtype}, on {device}. If the model was converted or moved, create a new "
                "engine. A model that adds tokens of its own to the input, such as for an image, is not supported"
            )
        self._last_stored = self.unstored.popleft()
        self._writers[layout.places[layer].group].write(layer, new)

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scoring: Scoring, expand: Expand | None
    ) -> torch.Tensor:
        """The next layer's attention, as ``[row, column, head, size]``. ``expand`` decompresses MLA.

        A layer that borrows its KV may have queries for the last few columns only.
        """
        reader, layer, columns = self._plan(in_order=False), next(self._reads), query.shape[2]
        group, outputs = self._layout.places[layer].group, []
        lanes = self._lanes[group]
        queries = query.split_with_sizes([len(lane.rows) for lane in lanes]) if len(lanes) > 1 else [query]
        for (rows, (_, seen, new, _), segments), own in zip(lanes, queries, strict=True):
            if not new:
                outputs.append(value.new_zeros(len(rows), columns, query.shape[1], value.shape[-1]))
                continue
            unasked, asking = new[:-columns], new[-columns:]
            padding, expanded = columns - len(asking), 0
            softmax = RunningSoftmax(own[:, :, padding:] if padding else own, scoring)
            for segment in segments:
                keys, values = reader.read(segment, layer)
                if expand:
                    keys, values = expand(keys, values)
                    expanded = max(expanded, keys.nbytes + values.nbytes)
                softmax.add(keys, values, self._mask(group, rows[0], asking, segment.tokens, seen))
            for tokens in filter(None, (unasked, asking) if seen.stop < new.stop else ()):
                first = self._width - (new.stop - tokens.start)
                place = (slice(rows.start, rows.stop), slice(None), slice(first, first + len(tokens)))
                mask = self._mask(group, rows[0], asking, tokens, tokens)
                softmax.add(key[place], value[place], mask, causal=tokens is asking)
            output = softmax.result()
            outputs.append(torch.nn.functional.pad(output, (0, 0, 0, 0, padding, 0)) if padding else output)
            self._scratch[group] = max(self._scratch[group], softmax.scratch_bytes + expanded)
            if softmax.fell_back:
                self._explain_fallback(scoring, key, value)
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0].contiguous()

    def _mask(self, group: int, row: int, queries: range, keys: range, among: range) -> Mask | None:
        """The mask for ``keys``, if it takes one. They are ``among`` keys that are in order only if those take one."""
        kind, visible = self._layout.paged[group], self._visible
        if not (needs_mask(queries, among, kind, visible) and needs_mask(queries, keys, kind, visible)):
            return None
        name = (kind, 0 if visible is None else row, queries, keys)
        if name in self._masks:
            return self._masks[name]
        shown = None if visible is None else visible[row, self._rows[row].padding :]
        mask = make_mask(queries, keys, kind, shown, self._store.tiers.device.data)
        if sum(self._mask_bytes) + mask.bias.nbytes <= _KEPT_MASK_BYTES:
            self._mask_bytes[group] += mask.bias.nbytes
            self._masks[name] = mask
        self._scratch[group] = max(self._scratch[group], mask.bias.nbytes)
        return mask

    def _explain_fallback(self, scoring: Scoring, key: torch.Tensor, value: torch.Tensor) -> None:
        tensors = f"keys of size {key.shape[-1]} and values of size {value.shape[-1]} in {key.dtype} on {key.device}"
        reason = "can cap the scores" if scoring.softcap else f"takes {tensors}"
        self._store.warn_once(logger, f"attention runs as plain operations, which is slower: no fused kernel {reason}")

    def gather(self, layer: int, key: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """All that a layer can see once it has stored its new KV, as the stock cache would return it."""
        reader = self._plan(in_order=True)
        group, window = self._layout.places[layer].group, self._layout.attention[layer].window
        columns = self._rows[0].padding + self._rows[0].length
        first = max(0, columns - self._width - window + 1) if window else 0
        keys, values = (new.new_zeros(*new.shape[:2], columns - first, new.shape[-1]) for new in (key, value))
        for rows, _, segments in self._lanes[group]:
            for segment in segments:
                start = self._rows[rows[0]].padding + segment.tokens.start - first
                place = (slice(rows.start, rows.stop), slice(None), slice(start, start + len(segment.tokens)))
                keys[place], values[place] = reader.read(segment, layer)
        keys[:, :, -self._width :], values[:, :, -self._width :] = key, value
        self._scratch[group] = max(self._scratch[group], keys.nbytes + values.nbytes)
        return keys, values

    def close(self) -> None:
        if self._reader:
            self._reader.close()
        self._store.tiers.copier.drain()

    def count(self, phase: str) -> None:
        """Add a finished step to the counters, once for each group."""
        layout, counters, reader = self._layout, self._store.counters, self._reader
        if reader is None:  # The model has no attention.
            return
        reader.count_waits()
        for number, kind in enumerate(layout.paged):
            blocks: Counter[Tier] = Counter()
            tokens: Counter[Tier] = Counter()
            for page in (page for lane in self._lanes[number] for segment in lane.segments for page in segment.pages):
                blocks[page.tier] += 1
                tokens[page.tier] += page.tokens
            with counters.lock:
                counters.count(number, demand_hits=blocks["device"])
                for tier in blocks.keys() - {"device"}:
                    counters.promoted(number, tier, blocks[tier], tokens[tier])
                scratch = self._scratch[number] + self._mask_bytes[number] + reader.buffer_bytes[number]
                counters.raise_peak(number, "attention_scratch_peak_bytes", scratch)
                if kind.window is None:
                    lengths = [row.length for row in self._rows]
                    size = layout.content_bytes(number, sum(lengths))
                    read = {"blocks": sum(map(layout.blocks, lengths)), "bytes": size}
                    counters.count(
                        number, **{f"{phase}_full_attention_{unit}": amount for unit, amount in read.items()}
                    )
