"""Judging what state a rank is in, from its latest report and its last minute."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

from ...collectors.signals import SIGNALS
from ...collectors.snapshot import Source
from ...collectors.wording import percent
from .history import RankHistory, usage_of
from .track import HITS, PREEMPTIONS, QUERIES, Track

# The worst comes first.
State = Literal["down", "saturated", "hits fell", "preempting", "check", "unread", "up", "finished"]
STATES: tuple[State, ...] = get_args(State)

# These are the thresholds of the alerts KVCacheSaturated and KVCacheHitRatioCollapsed.
_SATURATED_ABOVE = 0.9
_USUAL_HIT_RATIO_ABOVE = 0.2
_LEAST_RECENT_TOKENS = 3000
_WHY_DOWN = {"stale": "stopped reporting", "not_reported": "has never reported", "unreachable": "cannot be read"}


class Verdict(NamedTuple):
    """A state, and a few words on why."""

    state: State
    note: str = ""


class Figures(NamedTuple):
    """The figures of some ranks together. One that none of them has measured is ``None``."""

    usage: float | None
    waiting: int | None
    preemptions: int | None
    queries: int | None
    hits: int | None
    recent_preemptions: int | None
    recent_queries: int | None
    recent_hits: int | None

    @classmethod
    def of(cls, ranks: Sequence[RankHistory], track: Track) -> "Figures":
        reports = [rank.source.report for rank in ranks]
        return cls(
            max((usage for usage in map(usage_of, reports) if usage is not None), default=None),
            _total([report.schedule.waiting_seqs for report in reports if report.schedule]),
            *(_total([rank.counters.get(name) for rank in ranks]) for name in (PREEMPTIONS, QUERIES, HITS)),
            *map(track.recent, (PREEMPTIONS, QUERIES, HITS)),
        )

    def fall_in_hits(self) -> str | None:
        """How the hit ratio has fallen, if the last minute's is under half of what it was before."""
        if self.queries is None or self.hits is None or self.recent_queries is None or self.recent_hits is None:
            return None
        earlier_queries = self.queries - self.recent_queries
        if min(earlier_queries, self.recent_queries) < _LEAST_RECENT_TOKENS:
            return None
        usual, now = (self.hits - self.recent_hits) / earlier_queries, self.recent_hits / self.recent_queries
        if usual > _USUAL_HIT_RATIO_ABOVE and now < usual / 2:
            return f"from {percent(usual)} to {percent(now)}"
        return None


def judge(rank: RankHistory, figures: Figures) -> Verdict:
    source = rank.source
    if source.unread:
        return Verdict("unread", "kvgauge has no current reading")
    if source.down:
        return Verdict("down", _WHY_DOWN.get(source.down, "its page is of no use"))
    if source.report.final:
        return Verdict("finished")
    counts = ((figures.waiting, "waiting"), (figures.recent_preemptions, "preempted"))
    pressure = ", ".join(f"{count:,} {word}" for count, word in counts if count)
    if pressure and figures.usage is not None and figures.usage > _SATURATED_ABOVE:
        return Verdict("saturated", pressure)
    if fall := figures.fall_in_hits():
        return Verdict("hits fell", fall)
    if figures.recent_preemptions:
        return Verdict("preempting", pressure)
    if fault := "its counters disagree" if rank.contradicts_itself else _fault(source):
        return Verdict("check", fault)
    warnings = len(source.advice.warnings)
    return Verdict("up", f"{warnings} note{'s' * (warnings > 1)}" if warnings else "")


def _fault(source: Source) -> str | None:
    """What is wrong with the source's figures. That one is merely off, or does not exist, is no fault."""
    report = source.report
    if source.advice.is_contested:
        return "two senders use this name"
    if source.advice.left_out:
        return "values were left out"
    for name, reason in (report.absent or {}).items():
        signal = SIGNALS[name]
        if reason in ("invalid", "unreachable") and signal.per_source and not signal.is_present(report):
            return f"{signal.title.lower()}: {reason}"
    return None


def _total(counts: Sequence[int | None]) -> int | None:
    known = [count for count in counts if count is not None]
    return sum(known) if known else None
