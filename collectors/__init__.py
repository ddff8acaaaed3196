"""From reports to metric families."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .registry import ReportCollector

__all__ = ["ReportCollector"]


def __getattr__(name: str) -> object:
    """The sidecar has no use for ``ReportCollector``, and is ready sooner without prometheus-client."""
    if name != "ReportCollector":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .registry import ReportCollector

    return ReportCollector
