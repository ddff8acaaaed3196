"""The top of the status page: the whole fleet in a few figures."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, get_args

from msgspec.structs import replace

from ...collectors.signals import SIGNALS
from ...collectors.signals.miss_causes import added_up
from ...reports import MissReport, Report
from ...reports.types import MissCause
from .history import MISS_QUERIES, FleetHistory
from .rows import RowSubject, cells
from .track import Graph
from .triage import STATES, Figures, State


class LargestCause(NamedTuple):
    """The sentences on the largest cause of misses, the time that they cover, and how many sources measure causes."""

    sentences: list[str]
    is_recent: bool
    sources: int


class FleetSummary(NamedTuple):
    """How many sources are in each state, and the figures of all of them together, as a row's ``cells``.

    ``is_pressure_partial`` if a source that is not down lacks its waiting requests or its preemptions.
    """

    sources: int
    up: int
    states: dict[State, int]
    cells: list[str]
    is_pressure_partial: bool
    hit_graph: Graph
    cause: LargestCause | None


def summarise(history: FleetHistory, entries: Sequence[RowSubject]) -> FleetSummary:
    ranks = [rank for source in history.sources.values() for rank in source.ranks.values()]
    unfinished = Figures.of([rank for rank in ranks if not rank.source.report.final], history.fleet)
    figures = Figures.of(ranks, history.fleet)._replace(waiting=unfinished.waiting)
    states = Counter(entry.verdict.state for entry in entries)
    # A source with one rank down and another saturated is both.
    states["saturated"] = sum(any(each.verdict.state == "saturated" for each in (e, *e.parts)) for e in entries)
    return FleetSummary(
        sources=len(entries),
        up=len(entries) - states["down"] - states["unread"] - states["finished"],
        states={state: states[state] for state in STATES if state != "up"},
        cells=cells(figures, [rank.source for rank in ranks]),
        is_pressure_partial=any(
            None in (each.figures.waiting, each.figures.preemptions) and each.verdict.state != "down"
            for each in entries
        ),
        hit_graph=history.fleet.graph("hit_ratio"),
        cause=_largest_cause(history),
    )


def _largest_cause(history: FleetHistory) -> LargestCause | None:
    """The cause over the last minute, or, if nothing missed in it, since tracking began."""
    measured = [
        (name, rank.source.report.misses)
        for name, source in history.sources.items()
        for rank in source.ranks.values()
        if MISS_QUERIES in rank.counters and rank.source.report.misses
    ]
    if not measured:
        return None
    misses: MissReport = added_up(part for _, part in measured)
    recent = {cause: n for cause in get_args(MissCause) if (n := history.fleet.recent(cause)) is not None}
    queries = history.fleet.recent(MISS_QUERIES)
    if is_recent := queries is not None and 0 < sum(recent.values()) <= queries:
        misses = replace(misses, query_tokens=queries, tokens=recent)
    finding = SIGNALS["miss_causes"].describe(Report(misses=misses))
    sentences = finding.details[:1] or [finding.text[0].upper() + finding.text[1:]]
    # New tokens are listed last, since they have no remedy. If they are the most, that is said too.
    tokens = misses.tokens or {}
    if len(finding.details) > 1 and max(tokens, key=tokens.__getitem__) == "first_seen":
        sentences.append(finding.details[-1])
    return LargestCause(sentences, is_recent, len({name for name, _ in measured}))
