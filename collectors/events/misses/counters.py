"""One replica's exported counters of misses."""

from collections import Counter
from collections.abc import Mapping, Set
from typing import get_args

from ....reports import MissReport, PositionHistogram
from ....reports.types import MissCause, PositionBound

_BOUNDS: tuple[PositionBound, ...] = get_args(PositionBound)


class MissCounters:
    """They outlive a restart of the upstream and never fall. The lookups are always the hits plus all the causes."""

    def __init__(self) -> None:
        self.tokens: Counter[MissCause] = Counter()
        self._hits = 0
        self._changes_up_to = dict.fromkeys(_BOUNDS, 0)
        self._changes = 0
        self._sum_of_positions = 0

    @property
    def queries(self) -> int:
        return self._hits + self.tokens.total()

    def add(self, hits: int, missed: Mapping[MissCause, int], changes_by_position: Mapping[int, int]) -> None:
        self._hits += hits
        self.tokens.update(missed)
        for position, changes in changes_by_position.items():
            self._changes += changes
            self._sum_of_positions += changes * position
            for bound in _BOUNDS:
                self._changes_up_to[bound] += changes * (position <= int(bound))

    def report(self, causes: Set[MissCause]) -> MissReport:
        """The counters of those ``causes`` that can be measured."""
        tokens = {cause: self.tokens[cause] for cause in get_args(MissCause) if cause in causes}
        positions = PositionHistogram(
            buckets=dict(self._changes_up_to), count=self._changes, sum=self._sum_of_positions
        )
        return MissReport(
            query_tokens=self.queries,
            tokens=tokens,
            changed_prefix_positions=positions if "changed_prefix" in tokens else None,
        )
