"""The headline signals: which values make up each, and why one is absent."""

from fnmatch import fnmatchcase

from .paths import find, split
from .types import Reason, Report, Signal

# A signal is present when each of its groups has a value at one of its paths.
_GROUPS: dict[Signal, list[list[str]]] = {
    "usage": [["schedule.cache_usage"]],
    "capacity": [["tiers.*.capacity_bytes", "tiers.*.capacity_tokens"]],
    "residency": [
        [
            "tiers.*.resident_ratio",
            *(f"residency.current_{tier}_bytes" for tier in ("device", "host", "disk")),
            *(f"residency.{tier}_blocks" for tier in ("device", "host", "disk")),
        ]
    ],
    "prefix_hits": [["prefix_cache.query_tokens"], ["prefix_cache.hit_tokens.*"]],
    "forecast": [["forecast.query_tokens"], ["forecast.hit_tokens.*"]],
    "gpu": [["gpus.*.memory_used_bytes", "gpus.*.memory_total_bytes", "gpus.*.utilization_ratio"]],
}
_PATHS = {signal: [[split(path) for path in group] for group in groups] for signal, groups in _GROUPS.items()}

SIGNALS = tuple(_GROUPS)


def absent_signals(report: Report) -> dict[Signal, Reason]:
    """The signals that ``report`` has no value for, with the sender's reason where it gave one."""
    reasons = report.absent or {}
    return {
        signal: reasons.get(signal, "not_reported")
        for signal, groups in _PATHS.items()
        if not all(any(find(report, path) for path in group) for group in groups)
    }


def signal_of(path: str) -> Signal | None:
    """The signal that the value at ``path`` is part of."""
    for signal, groups in _GROUPS.items():
        if any(fnmatchcase(path, pattern) for group in groups for pattern in group):
            return signal
    return None
