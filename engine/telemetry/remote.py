"""The engine's figures for the remote tier. How full it is, only the store itself knows."""

from typing import Literal

from ...reports.types import RemoteReport
from .counters import Counters


def count_remote_failure(counters: Counters, operation: Literal["read", "write"]) -> None:
    with counters.lock:
        counters.count(None, failures=1)
        counters.count_total(**{f"remote_failed_{operation}s": 1})


def remote_report(counters: Counters) -> RemoteReport:
    figures = (name for name in RemoteReport.__struct_fields__ if name != "current_bytes")
    return RemoteReport(**{name: counters.totals[f"remote_{name}"] for name in figures})
