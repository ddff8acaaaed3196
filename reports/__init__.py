"""The report format, and the client that pushes reports to a sidecar. It imports neither torch nor aiohttp."""

from .codec import decode, encode
from .errors import ReportError
from .reporter import Reporter
from .schema import json_schema
from .types import (
    CacheLayerResidencyReport,
    CacheLayerResidencyStats,
    CacheResidencyReport,
    ForecastReport,
    GpuReport,
    Histogram,
    MissReport,
    PositionHistogram,
    PrefixCacheReport,
    RemoteReport,
    Report,
    ScheduleMetrics,
    Summary,
    TierReport,
    TimingReport,
)

__all__ = [
    "CacheLayerResidencyReport",
    "CacheLayerResidencyStats",
    "CacheResidencyReport",
    "ForecastReport",
    "GpuReport",
    "Histogram",
    "MissReport",
    "PositionHistogram",
    "PrefixCacheReport",
    "RemoteReport",
    "Report",
    "ReportError",
    "Reporter",
    "ScheduleMetrics",
    "Summary",
    "TierReport",
    "TimingReport",
    "decode",
    "encode",
    "json_schema",
]
