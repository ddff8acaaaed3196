"""The counters. A snapshot costs one pass over the layers, and never waits for inference."""

import threading
from collections import Counter
from typing import Any

from ...reports.types import MAX_LAYER_ROWS, CacheLayerResidencyReport, CacheLayerResidencyStats, CacheResidencyReport
from ..blocks.page import KVPage
from ..config import Tier
from ..layout.groups import Layout

_LAYER_FIELDS = CacheLayerResidencyStats.__struct_fields__
_PEAKS = {
    "peak_device_bytes": "current_device_bytes",
    "peak_host_bytes": "current_host_bytes",
    "peak_disk_bytes": "current_disk_bytes",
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
    """Figures for one layer of each group, since a group's layers fare alike, and figures that belong to no layer.

    ``lock`` is held only for arithmetic. Hold it across several calls to make them one event.
    """

    def __init__(self, layout: Layout, protected_prefix: int) -> None:
        self.lock = threading.RLock()
        self._layout = layout
        self._protected_prefix = protected_prefix
        self._groups: list[Counter[str]] = [Counter() for _ in layout.groups]
        self._waited = [0.0] * len(layout.groups)
        self._late: Counter[int] = Counter()  # by layer: the one thing in which a group's layers differ
        self._unowned: Counter[str] = Counter()
        self._host_slab_bytes = 0
        self.totals: Counter[str] = Counter()
        self.pages: Counter[str] = Counter()  # by tier, and by "held_" tier; "held" and "fixed" size prefill chunks

    def allocated_host_slab(self, size: int) -> None:
        """A pinned slab is all really allocated from the start; what no block uses is padding."""
        self._host_slab_bytes = self.totals["peak_host_bytes"] = size

    def released_host_slab(self) -> None:
        self._host_slab_bytes = 0

    @property
    def foreign_disk_bytes(self) -> int:
        """The files of other models, which share the folder's budget."""
        return self._unowned["current_disk_bytes"]

    def tally(self, page: KVPage, sign: int) -> None:
        """Add a page's present state to the gauges, or take it out."""
        layout, stats = self._layout, self._groups[page.group]
        size = sign * page.tokens * layout.token_bytes
        held = sign * (page.ref_count > 0)
        places = (
            ("device", page.device, size),
            ("host", page.host, sign * layout.block_bytes),
            ("disk", page.file, size),
        )
        for tier, place, charged in places:
            if place is not None:
                stats[f"{tier}_blocks"] += sign
                stats[f"current_{tier}_bytes"] += charged
                self.pages[tier] += sign
                self.pages[f"held_{tier}"] += held
        if page.moving_to:
            operation = "write" if page.moving_to == "disk" else "host_demotion"
            stats[f"in_flight_{operation}_blocks"] += sign
            stats[f"in_flight_{operation}_bytes"] += size
        if page.dropped:
            return
        stats["logical_cached_tokens"] += sign * page.tokens
        self.pages["held"] += held
        self.pages["fixed"] += sign * (page.protected or (page.device is not None and not page.sealed))
        if page.sealed:
            stats["compressed_latent_blocks" if layout.latent else "key_value_blocks"] += sign
            stats["protected_recent_blocks"] += sign * page.protected
            stats["protected_prefix_blocks"] += held * (page.index < self._protected_prefix)
        else:
            stats["mutable_tail_bytes"] += size

    def note_peaks(self) -> None:
        for peak, gauge in _PEAKS.items():
            now = sum(stats[gauge] for stats in self._groups) * self._layout.depth + self._unowned[gauge]
            self.totals[peak] = max(self.totals[peak], now)

    def count(self, group: int | None, **amounts: int) -> None:
        """Add to each layer of ``group``, or to the figures of no layer."""
        with self.lock:
            (self._unowned if group is None else self._groups[group]).update(amounts)

    def count_total(self, **amounts: int) -> None:
        """Add to figures that have no layer rows."""
        with self.lock:
            self.totals.update(amounts)

    def promoted(self, group: int, tier: Tier, blocks: int, tokens: int) -> None:
        """Demands that missed the device, and were met from ``tier``."""
        size = tokens * self._layout.token_bytes
        self.count(group, demand_misses=blocks, transfer_bytes=size, **{f"{tier}_promotions": blocks})

    def waited(self, group: int, seconds: float) -> None:
        with self.lock:
            self._waited[group] += seconds

    def prefetch_was_late(self, layer: int, blocks: int) -> None:
        with self.lock:
            self._late[layer] += blocks

    def at_least(self, group: int | None, name: str, value: int) -> None:
        with self.lock:
            figures = self.totals if group is None else self._groups[group]
            figures[name] = max(figures[name], value)

    def residency(self) -> CacheResidencyReport:
        layout = self._layout
        with self.lock:
            groups = [_row(stats, s / layout.depth) for stats, s in zip(self._groups, self._waited, strict=True)]
            unowned, totals, late = _row(self._unowned, 0.0), self.totals.copy(), self._late.copy()
            if self._host_slab_bytes:
                unowned["current_host_bytes"] += self._host_slab_bytes - self.pages["host"] * layout.page_bytes
        rows = [groups[layout.places[layer][0]] for layer in range(len(layout.windows))]
        for layer, blocks in late.items():
            rows[layer] = rows[layer] | {"in_flight_waits": rows[layer]["in_flight_waits"] + blocks}
        shown, folded = rows[:MAX_LAYER_ROWS], rows[MAX_LAYER_ROWS:]
        overflow = _total([*folded, unowned])
        figures = _total([*shown, overflow])
        # The overflow row sums its layers' tokens, as the sidecar does when it folds rows. The total is one layer's.
        figures["logical_cached_tokens"] = max(row["logical_cached_tokens"] for row in rows)
        figures |= {name: totals[name] for name in (*_PEAKS, *_EVENTS, *(_QUEUE if totals["queue_capacity"] else ()))}
        return CacheResidencyReport(
            **figures,
            per_layer=[CacheLayerResidencyReport(n, CacheLayerResidencyStats(**row)) for n, row in enumerate(shown)],
            per_layer_overflow_layers=len(folded),
            per_layer_overflow=CacheLayerResidencyStats(**overflow),
        )


def _row(stats: Counter[str], waited: float) -> dict[str, Any]:
    return {name: stats[name] for name in _LAYER_FIELDS} | {"transfer_wait": waited}


def _total(rows: list[dict[str, Any]]) -> dict[str, Any]:
    sums = {name: sum([row[name] for row in rows]) for name in _LAYER_FIELDS}
    return sums | {"attention_scratch_peak_bytes": max(row["attention_scratch_peak_bytes"] for row in rows)}
