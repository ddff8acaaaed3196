"""The engine's counters and gauges. Reading them takes one pass over the layers, and never waits for inference."""

import threading
from collections import Counter
from typing import Any

from ...reports.layers import LAYER_FIELDS, RESIDENCY_TIERS
from ...reports.tiers import TIERS, Tier
from ...reports.types import MAX_LAYER_ROWS, CacheLayerResidencyReport, CacheLayerResidencyStats, CacheResidencyReport
from ..layout.groups import Layout

# What the engine measures for each layer. Any other field of a report stays absent: it must not read as 0.
_MEASURED = {
    *(f"{tier}_{figure}" for tier in TIERS for figure in ("blocks", "promotions", "demotions")),
    *(f"current_{tier}_bytes" for tier in TIERS),
    *(f"in_flight_{operation}_{unit}" for operation in ("write", "host_demotion") for unit in ("blocks", "bytes")),
    *(f"{phase}_full_attention_{unit}" for phase in ("prefill", "decode") for unit in ("blocks", "bytes")),
    "logical_cached_tokens",
    "key_value_blocks",
    "compressed_latent_blocks",
    "mutable_tail_bytes",
    "protected_recent_blocks",
    "protected_prefix_blocks",
    "transfer_bytes",
    "transfer_wait",
    "demand_hits",
    "demand_misses",
    "in_flight_waits",
    "failures",
    "attention_scratch_peak_bytes",
}
_LAYER_FIGURES = [name for name in LAYER_FIELDS if name in _MEASURED]
_SCRATCH = "attention_scratch_peak_bytes"
_BYTES = [name for name in _LAYER_FIGURES if name.endswith("_bytes") and name != _SCRATCH]
# Each peak, with the gauge that it follows.
_PEAKS = {
    **{f"peak_{tier}_bytes": f"current_{tier}_bytes" for tier in RESIDENCY_TIERS},
    "peak_in_flight_write_bytes": "in_flight_write_bytes",
    "peak_in_flight_host_demotion_bytes": "in_flight_host_demotion_bytes",
}
_EVENTS = (
    "evictions",
    "discarded_sliding_blocks",
    "block_seals",
    "tail_allocations",
    "cancellations",
    "prompt_cache_saves",
    "prompt_cache_loads",
    "prompt_cache_bytes",
    "imported_buffered_shards",
)
_QUEUE = ("queue_capacity", "queue_peak_occupancy", "queue_backpressure")


class Counters:
    """The figures of one engine. The layers of a group move together, so one set of figures serves for all of them.

    A group's bytes are those of all its layers together. Its other figures hold for each of its layers.

    ``lock`` is held only for arithmetic. Hold it across several calls if a report must show all of them or none.
    """

    def __init__(self, layout: Layout) -> None:
        self.lock = threading.RLock()
        self._layout = layout
        self.by_group: list[Counter[str]] = [Counter() for _ in layout.groups]
        self.bytes_now: Counter[str] = Counter()  # The sum over all groups of each gauge that has a peak.
        self._waited = [0.0] * len(layout.groups)
        self._late_prefetches: Counter[int] = Counter()  # By layer, since a group's layers differ in this.
        self._no_layer: Counter[str] = Counter()  # Layer figures that belong to no layer. They go in the overflow row.
        self._pinned_host_bytes = 0
        self.totals: Counter[str] = Counter()  # Figures that have no layer rows.
        # Numbers of pages: in each tier, "held" by requests, "held_" in each tier, and "fixed_on_device".
        self.pages: Counter[str] = Counter()

    def set_pinned_host_bytes(self, size: int) -> None:
        """Pinned host memory is all in use from the start, so the part that holds no block is reported too."""
        self._pinned_host_bytes = size
        self.raise_peak(None, "peak_host_bytes", size)

    def set_foreign_bytes(self, tier: Tier, size: int) -> None:
        """Record how much of a tier's budget the data of other models takes."""
        with self.lock:
            grew = size > self.foreign_bytes(tier)
            self._no_layer[f"current_{tier}_bytes"] = size
            if grew:
                self.note_peaks()

    def foreign_bytes(self, tier: Tier) -> int:
        return self._no_layer[f"current_{tier}_bytes"]

    def note_peaks(self) -> None:
        for peak, gauge in _PEAKS.items():
            now = self.bytes_now[gauge] + self._no_layer[gauge]
            self.totals[peak] = max(self.totals[peak], now)

    def count(self, group: int | None, **amounts: int) -> None:
        """Add to the figures of ``group``, or with ``None`` to the overflow row."""
        with self.lock:
            (self._no_layer if group is None else self.by_group[group]).update(amounts)

    def count_total(self, **amounts: int) -> None:
        with self.lock:
            self.totals.update(amounts)

    def promoted(self, group: int, source: Tier, blocks: int, tokens: int) -> None:
        """Count blocks that were needed on the device and had to come from ``source``."""
        size = self._layout.content_bytes(group, tokens)
        self.count(group, demand_misses=blocks, transfer_bytes=size, **{f"{source}_promotions": blocks})

    def waited(self, group: int, seconds: float) -> None:
        with self.lock:
            self._waited[group] += seconds

    def prefetch_was_late(self, layer: int, blocks: int) -> None:
        with self.lock:
            self._late_prefetches[layer] += blocks

    def raise_peak(self, group: int | None, name: str, value: int) -> None:
        """Raise a figure of ``group``, or with ``None`` one of the totals, to at least ``value``."""
        with self.lock:
            figures = self.totals if group is None else self.by_group[group]
            figures[name] = max(figures[name], value)

    def residency(self) -> CacheResidencyReport:
        with self.lock:
            groups = [_row(stats, waited) for stats, waited in zip(self.by_group, self._waited, strict=True)]
            no_layer, totals, late = _row(self._no_layer, 0.0), self.totals.copy(), self._late_prefetches.copy()
        if self._pinned_host_bytes:
            no_layer["current_host_bytes"] += self._pinned_host_bytes - sum(g["current_host_bytes"] for g in groups)
        rows = self._layer_rows(groups)
        for layer, blocks in late.items():
            rows[layer] = rows[layer] | {"in_flight_waits": rows[layer]["in_flight_waits"] + blocks}
        shown, folded = sorted(rows)[:MAX_LAYER_ROWS], sorted(rows)[MAX_LAYER_ROWS:]
        overflow = _total([*(rows[layer] for layer in folded), no_layer])
        figures = _total([*(rows[layer] for layer in shown), overflow])
        # The overflow row sums its layers' tokens, as the sidecar does when it folds rows. The total is one layer's.
        tokens = (rows[layer]["logical_cached_tokens"] for layer in self._layout.attention)
        figures["logical_cached_tokens"] = max(tokens, default=None)
        for layer in rows.keys() - self._layout.attention.keys():  # A checkpoint is not made of tokens.
            rows[layer] = rows[layer] | {"logical_cached_tokens": None}
        queue = _QUEUE if totals["queue_capacity"] else ()
        figures |= {name: totals[name] for name in (*_PEAKS, *_EVENTS, *queue)}
        return CacheResidencyReport(
            **figures,
            per_layer=[CacheLayerResidencyReport(layer, CacheLayerResidencyStats(**rows[layer])) for layer in shown],
            per_layer_overflow_layers=len(folded),
            per_layer_overflow=CacheLayerResidencyStats(**overflow),
        )

    def _layer_rows(self, groups: list[dict[str, Any]]) -> dict[int, dict[str, Any]]:
        """Each layer's share of its groups' figures. A layer that stores nothing has no row."""
        rows: dict[int, dict[str, Any]] = {}
        for group, figures in zip(self._layout.groups, groups, strict=True):
            whole, wait = sum(group.sizes), figures["transfer_wait"] / len(group.layers)
            shares = {
                size: figures | {name: figures[name] * size // whole for name in _BYTES} | {"transfer_wait": wait}
                for size in set(group.sizes)
            }
            for layer, size in zip(group.layers, group.sizes, strict=True):
                rows[layer] = _total([rows[layer], shares[size]]) if layer in rows else shares[size]
        return rows


def _row(stats: Counter[str], waited: float) -> dict[str, Any]:
    return {name: stats[name] for name in _LAYER_FIGURES} | {"transfer_wait": waited}


def _total(rows: list[dict[str, Any]]) -> dict[str, Any]:
    sums = {name: sum([row[name] for row in rows]) for name in _LAYER_FIGURES}
    return sums | {_SCRATCH: max(row[_SCRATCH] for row in rows)}
