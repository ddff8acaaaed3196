"""The engine's forecast: what a smaller or larger cache would have hit."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import get_args

from ...forecast.lru_stack import LruStack
from ...reports.tiers import TIERS, Tier
from ...reports.types import ForecastReport, Scale
from .counters import Counters

_SCALES: tuple[Scale, ...] = get_args(Scale)


class HitForecast:
    """Replays lookups against one LRU stack of block keys. It is valid only if every layer keeps the whole context.

    ``capacity_at`` gives the number of blocks that the cache would hold if one of its ``tiers``, or all of them, were
    some multiple of today's size.
    """

    def __init__(
        self,
        counters: Counters,
        block_tokens: int,
        tiers: Sequence[Tier],
        capacity_at: Callable[[float, Tier | None], int],
    ) -> None:
        self._counters, self._block_tokens = counters, block_tokens
        self._tiers = tiers if len(tiers) > 1 else ()  # A single tier alone is the whole cache.
        self._capacities = {
            _counter(tier, scale): capacity_at(float(scale), tier) for tier in (None, *self._tiers) for scale in _SCALES
        }
        self._stack = LruStack(limit=max(1, *self._capacities.values()))

    def looked_up(self, keys: Sequence[bytes], tokens: int, max_hit_tokens: int) -> None:
        """Count the lookup of a prompt of ``tokens`` tokens, whose full blocks have these keys."""
        depths = self._stack.depths(keys)
        hits = {
            counter: min(max_hit_tokens, self._block_tokens * bisect_right(depths, capacity))
            for counter, capacity in self._capacities.items()
        }
        self._counters.count_total(forecast_query_tokens=tokens, **hits)

    def used(self, keys: Sequence[bytes]) -> None:
        self._stack.touch(keys)

    def report(self) -> ForecastReport:
        return ForecastReport(
            query_tokens=self._counters.totals["forecast_query_tokens"],
            hit_tokens=self._hits(None),
            tier_hit_tokens={tier: self._hits(tier) for tier in self._tiers} or None,
            # The forecast is of this engine's own tiers, for which a hit from the remote tier was a miss.
            actual_hit_tokens=sum(self._counters.totals[f"hit_{tier}"] for tier in TIERS if tier != "remote"),
        )

    def _hits(self, tier: Tier | None) -> dict[Scale, int]:
        return {scale: self._counters.totals[_counter(tier, scale)] for scale in _SCALES}


def _counter(tier: Tier | None, scale: Scale) -> str:
    return f"forecast_{tier or 'all'}_{scale}"
