"""The engine's forecast: what a smaller or larger cache would have hit."""

from collections.abc import Callable, Sequence
from typing import get_args

from ...forecast.lru_stack import LruStack
from ...reports.types import ForecastReport, Scale
from .counters import Counters

_SCALES: tuple[Scale, ...] = get_args(Scale)


class HitForecast:
    """Replays lookups against one LRU stack of block keys. It is valid only if every layer keeps the whole context.

    ``capacity_at`` gives the number of blocks that a cache of some multiple of today's size would hold.
    """

    def __init__(self, counters: Counters, block_tokens: int, capacity_at: Callable[[float], int]) -> None:
        self._counters, self._block_tokens = counters, block_tokens
        self._capacities = {scale: capacity_at(float(scale)) for scale in _SCALES}
        self._stack = LruStack(limit=max(1, *self._capacities.values()))

    def looked_up(self, keys: Sequence[bytes], tokens: int, max_hit_tokens: int) -> None:
        """Count the lookup of a prompt of ``tokens`` tokens, whose full blocks have these keys."""
        depths = self._stack.depths(keys)
        hits = {
            f"forecast_{scale}": min(max_hit_tokens, self._block_tokens * sum(depth <= capacity for depth in depths))
            for scale, capacity in self._capacities.items()
        }
        self._counters.count_total(forecast_query_tokens=tokens, **hits)

    def used(self, keys: Sequence[bytes]) -> None:
        self._stack.touch(keys)

    def report(self) -> ForecastReport:
        totals = self._counters.totals
        hits = {scale: totals[f"forecast_{scale}"] for scale in _SCALES}
        return ForecastReport(query_tokens=totals["forecast_query_tokens"], hit_tokens=hits)
