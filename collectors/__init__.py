"""Turning reports into metrics, and the pages and events of upstreams into reports."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .registry import ReportCollector

__all__ = ["ReportCollector"]


def __getattr__(name: str) -> object:
    """Import ``ReportCollector`` on first use. The sidecar never needs it, and starts sooner without it."""
    if name != "ReportCollector":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .registry import ReportCollector

    return ReportCollector
