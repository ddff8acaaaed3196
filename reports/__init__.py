"""The vocabulary that engines and the exporter share. It imports neither torch nor aiohttp."""

from .types import (
    CacheLayerResidencyReport,
    CacheLayerResidencyStats,
    CacheResidencyReport,
    ForecastReport,
    GpuReport,
    PrefixCacheReport,
    Report,
    ScheduleMetrics,
    TierReport,
)

__all__ = [
    "CacheLayerResidencyReport",
    "CacheLayerResidencyStats",
    "CacheResidencyReport",
    "ForecastReport",
    "GpuReport",
    "PrefixCacheReport",
    "Report",
    "ScheduleMetrics",
    "TierReport",
]
