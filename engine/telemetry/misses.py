"""The engine's count of prompt tokens that missed, by cause."""

from collections.abc import Mapping

from ...reports.types import MissCause, MissReport
from .counters import Counters

# The engine knows no other replica and keeps no fingerprints of text, so the other causes stay absent.
_MEASURED: tuple[MissCause, ...] = ("bypassed", "evicted", "cleared", "first_seen")


def count_misses(counters: Counters, missed: Mapping[MissCause, int]) -> None:
    """Add these tokens to the misses and to the lookups at once, so that every report adds up."""
    by_cause = {f"miss_{cause}": tokens for cause, tokens in missed.items()}
    counters.count_total(query_tokens=sum(missed.values()), **by_cause)


def miss_report(counters: Counters) -> MissReport:
    totals = counters.totals
    return MissReport(
        query_tokens=totals["query_tokens"], tokens={cause: totals[f"miss_{cause}"] for cause in _MEASURED}
    )
