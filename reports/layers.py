"""Keeping a report's layer rows sorted and bounded."""

from operator import attrgetter

from msgspec.structs import astuple

from .tiers import TIERS
from .types import MAX_LAYER_ROWS, CacheLayerResidencyStats, CacheResidencyReport

LAYER_FIELDS = CacheLayerResidencyStats.__struct_fields__
# The tiers that a residency report has fields for.
RESIDENCY_TIERS = tuple(tier for tier in TIERS if f"{tier}_blocks" in LAYER_FIELDS)
NO_STATS = CacheLayerResidencyStats()


def fold_layers(residency: CacheResidencyReport) -> None:
    """Sort the rows, and fold those past the lowest 128 into the overflow row."""
    if not residency.per_layer:
        return
    residency.per_layer.sort(key=attrgetter("global_layer"))
    folded = [row.stats or NO_STATS for row in residency.per_layer[MAX_LAYER_ROWS:]]
    if not folded:
        return
    del residency.per_layer[MAX_LAYER_ROWS:]

    overflow, layers = residency.per_layer_overflow, residency.per_layer_overflow_layers
    if layers is not None:
        residency.per_layer_overflow_layers = layers + len(folded)
    elif overflow is None:
        residency.per_layer_overflow_layers = len(folded)
    # Layers that the sender counted but gave no figures for leave every total unknown.
    if overflow is not None or layers:
        folded.append(overflow or NO_STATS)

    residency.per_layer_overflow = total = CacheLayerResidencyStats()
    for name, column in zip(LAYER_FIELDS, zip(*map(astuple, folded), strict=True), strict=True):
        if None not in column:
            setattr(total, name, max(column) if name == "attention_scratch_peak_bytes" else sum(column))
