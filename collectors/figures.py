"""Reading figures from a report by path, such as ``tiers.*.capacity_bytes``. A ``*`` stands for every key of a map."""

from typing import Any

from ..reports.layers import RESIDENCY_TIERS
from ..reports.tiers import HIT_TIERS
from ..reports.types import HistogramOf, Report

FieldPath = tuple[str, ...]
# Where a report has the bytes that each tier holds.
TIER_BYTES: dict[str, str] = {
    **{tier: f"residency.current_{tier}_bytes" for tier in RESIDENCY_TIERS},
    "remote": "remote.current_bytes",
}


def split(path: str) -> FieldPath:
    return tuple(path.split("."))


def find(part: Any, path: FieldPath) -> list[tuple[str, Any]]:
    """The reported values at ``path``, each with the key that its ``*`` stood for, or an empty key without one."""
    for position, step in enumerate(path):
        if part is None:
            return []
        if step == "*":
            if rest := path[position + 1 :]:
                return [(key, value) for key, child in part.items() for _, value in find(child, rest)]
            return [(key, child) for key, child in part.items() if child is not None]
        part = part.get(step) if isinstance(part, dict) else getattr(part, step)
    return [] if part is None else [("", part)]


def value(report: Report, path: str) -> float | None:
    return next((number for _, number in find(report, split(path))), None)


def values(report: Report, path: str) -> dict[str, float]:
    """The values at a path that has a ``*``, by key."""
    return dict(find(report, split(path)))


def hit_ratios(report: Report) -> dict[str, float]:
    """Each tier's share of the tokens looked up since the source started. Empty before the first lookup."""
    queries = value(report, "prefix_cache.query_tokens")
    hits = values(report, "prefix_cache.hit_tokens.*")
    return {tier: hits[tier] / queries for tier in HIT_TIERS if tier in hits} if queries else {}


def buckets_of(histogram: HistogramOf[Any, Any]) -> list[tuple[float, int]]:
    """Each upper bound with its count, ending with infinity.

    The result is empty if the histogram is partial or not cumulative, which would make a page invalid OpenMetrics.
    """
    if histogram.count is None or histogram.sum is None:
        return []
    buckets = sorted((float(bound), count) for bound, count in (histogram.buckets or {}).items())
    buckets.append((float("inf"), histogram.count))
    counts = [count for _, count in buckets]
    return buckets if counts == sorted(counts) else []
