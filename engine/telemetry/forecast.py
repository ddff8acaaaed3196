"""What a smaller or larger cache would have hit."""

from collections.abc import Sequence
from typing import get_args

from ...forecast.lru_stack import LruStack
from ...reports.types import ForecastReport, Scale
from ..blocks.store import PageStore
from ..config import TIERS

_SCALES: tuple[Scale, ...] = get_args(Scale)


def _capacity(store: PageStore, scale: float) -> int:
    """In blocks. The last request's tail and the spare slots hold no prefix when the next request looks."""
    spare = sum(store.placement.spare_slots(tier, store.chunk_pages, scale) for tier in TIERS[:2])
    return int(scale * sum(store.tiers.slots.values())) - spare - 1


class HitForecast:
    """Replays lookups against one LRU stack of block keys. It fits a model whose layers all keep the whole context."""

    def __init__(self, store: PageStore) -> None:
        self._counters, self._block_tokens = store.counters, store.layout.block_tokens
        self._capacities = {scale: _capacity(store, float(scale)) for scale in _SCALES}
        self._stack = LruStack(limit=max(1, *self._capacities.values()))
        self.used([page.key for page in sorted(store.catalog.pages, key=lambda page: -page.last_used) if page.key])

    def looked_up(self, keys: Sequence[bytes], tokens: int, most: int) -> None:
        """A prompt of ``tokens`` tokens, of which ``most`` at most may come from the cache."""
        depths = self._stack.depths(keys)
        hits = {
            f"forecast_{scale}": min(most, self._block_tokens * sum(depth <= capacity for depth in depths))
            for scale, capacity in self._capacities.items()
        }
        self._counters.count_total(forecast_query_tokens=tokens, **hits)

    def used(self, keys: Sequence[bytes]) -> None:
        self._stack.touch(keys)

    def report(self) -> ForecastReport:
        totals = self._counters.totals
        hits = {scale: totals[f"forecast_{scale}"] for scale in _SCALES}
        return ForecastReport(query_tokens=totals["forecast_query_tokens"], hit_tokens=hits)
