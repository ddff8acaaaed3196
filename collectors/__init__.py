"""From reports to metric families."""

from .registry import ReportCollector

__all__ = ["ReportCollector"]
