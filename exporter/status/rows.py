"""The rows of the status page's table. They are sent as short arrays, since a fleet has hundreds."""

import hashlib
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from msgspec import Struct

from ...collectors.signals import SIGNALS
from ...collectors.snapshot import Source
from ...collectors.wording import percent
from .history import RankHistory, SourceHistory
from .track import Track
from .triage import STATES, Figures, State, Verdict, judge


class TableRow(Struct, array_like=True):
    """One source or one rank. ``model`` is a place in the page's list of models. table.js reads these in order."""

    key: str
    name: str
    model: int
    ranks: int
    state: State
    note: str
    age: int | None
    cells: list[str]
    usage_graph: str
    hit_graph: str


@dataclass(frozen=True)
class RowSubject:
    """What one row is about: a rank, or all the ranks of a source, each of which is then one of its ``parts``."""

    key: str
    name: str
    sources: Sequence[Source]
    track: Track
    figures: Figures
    verdict: Verdict
    parts: Sequence["RowSubject"] = ()

    def row(self, models: dict[str, int]) -> TableRow:
        """The entry's row. Its model is added to ``models``."""
        names = list(dict.fromkeys(source.report.model for source in self.sources if source.report.model))
        model = ", ".join(names[:3]) + " and others" * (len(names) > 3)
        times = [source.reported_at for source in self.sources if source.reported_at is not None]
        return TableRow(
            self.key,
            self.name,
            models.setdefault(model, len(models)),
            sum("usage" in source.signals for source in self.sources),
            *self.verdict,
            max(int(time.time() - min(times)), 0) if times else None,
            cells(self.figures, self.sources),
            self.track.graph("usage").points,
            self.track.graph("hit_ratio").points,
        )


def source_entry(name: str, history: SourceHistory) -> RowSubject:
    ranks = list(history.ranks.values())
    if len(ranks) == 1:
        return _rank_entry(_key(name), name, ranks[0], history.track)
    parts = trouble_first(
        [
            _rank_entry(_key(name, model, rank), f"rank {rank}" if rank else "no rank", each, each.track)
            for (model, rank), each in history.ranks.items()
            if each.track
        ]
    )
    figures, worst = Figures.of(ranks, history.track), parts[0].verdict
    alike = sum(part.verdict.state == worst.state for part in parts)
    if worst.note:
        which = parts[0].name if alike == 1 else f"{alike} of {len(parts)} ranks"
        worst = Verdict(worst.state, f"{which}: {worst.note}" if worst.state != "up" else "has notes")
    return RowSubject(_key(name), name, [rank.source for rank in ranks], history.track, figures, worst, parts)


def trouble_first(entries: list[RowSubject]) -> list[RowSubject]:
    """The entries by their states. Those in one state keep their order, which is that of their names."""
    return sorted(entries, key=lambda entry: STATES.index(entry.verdict.state))


def cells(figures: Figures, sources: Sequence[Source]) -> list[str]:
    """Usage, waiting, recent preemptions, and the recent and lifetime hit ratios. Where one is absent, its reason."""
    up = [source for source in sources if not source.down]
    if not up:
        return []
    no_hits = _reason(up, "prefix_hits") if figures.queries is None else "measuring"
    no_preemptions = "not reported" if figures.preemptions is None else "measuring"
    return [
        _reason(up, "usage") if figures.usage is None else percent(figures.usage),
        "not reported" if figures.waiting is None else f"{figures.waiting:,}",
        no_preemptions if figures.recent_preemptions is None else f"{figures.recent_preemptions:,}",
        _hit_ratio(figures.recent_hits, figures.recent_queries) or no_hits,
        _hit_ratio(figures.hits, figures.queries) or no_hits,
    ]


def _rank_entry(key: str, name: str, rank: RankHistory, track: Track) -> RowSubject:
    figures = Figures.of([rank], track)
    return RowSubject(key, name, [rank.source], track, figures, judge(rank, figures))


def _hit_ratio(hits: int | None, queries: int | None) -> str | None:
    if hits is None or queries is None:
        return None
    if hits > queries:
        return "unreliable"
    return percent(hits / queries) if queries else "no lookups"


def _reason(sources: Sequence[Source], signal: str) -> str:
    for source in sources:
        if SIGNALS[signal].is_present(source.report):  # It is there, but was not believed.
            return "unreliable"
        if signal in source.signals:
            return dict[str, str]((source.report.absent or {}).items()).get(signal, "not_reported").replace("_", " ")
    return "in another row"


@lru_cache(maxsize=4096)
def _key(*names: str | None) -> str:
    """A short name for a row. The page lists the open rows in its URL, where long names would not fit."""
    return hashlib.blake2b(repr(names).encode(errors="replace"), digest_size=5).hexdigest()
