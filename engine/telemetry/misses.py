"""The engine's count of prompt tokens that missed, by cause."""

import logging
from collections.abc import Mapping

from ...reports.types import MissCause, MissReport
from .counters import Counters

logger = logging.getLogger(__name__)

# The engine knows no other replica and keeps no fingerprints of text, so the other causes stay absent.
_MEASURED: tuple[MissCause, ...] = ("bypassed", "evicted", "cleared", "first_seen")


class MissCounter:
    """Counts missed tokens, and says in the log why a call could not use the cache."""

    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self._explained: set[str] = set()

    def count(self, missed: Mapping[MissCause, int]) -> None:
        """Add these tokens to the misses and to the lookups at once, so that every report adds up."""
        by_cause = {f"miss_{cause}": tokens for cause, tokens in missed.items()}
        self._counters.count_total(query_tokens=sum(missed.values()), **by_cause)

    def explain_bypass(self, reason: str) -> None:
        if reason not in self._explained:
            self._explained.add(reason)
            logger.warning("a prompt bypassed the prefix cache, since %s. This is logged only once", reason)


def miss_report(counters: Counters) -> MissReport:
    totals = counters.totals
    return MissReport(
        query_tokens=totals["query_tokens"], tokens={cause: totals[f"miss_{cause}"] for cause in _MEASURED}
    )
