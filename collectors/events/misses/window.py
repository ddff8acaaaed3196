"""Dividing the misses on an upstream's page among the causes that its events show."""

import copy
from collections import Counter
from typing import get_args

from ....reports.types import MissCause
from ..counts import UpstreamCounts
from ..run import PublisherRun
from ..tracking.totals import CauseTotals, EventTotals
from .awaited import AwaitedStores
from .counters import MissCounters

# A window is dropped once this share of a cache-ful has been stored while another replica's blocks were awaited.
_MOST_BLIND = 0.25
_RECOMPUTED: tuple[MissCause, ...] = ("evicted", "other_replica", "cleared")
_CAUSES: tuple[MissCause, ...] = get_args(MissCause)

_Tokens = dict[MissCause, float]


class MissWindow:
    """A stretch of time that began at a page, and in which every replica's events were seen.

    At each page it is measured as a whole, and the counters are moved toward the result. So what one page books under
    the wrong cause, because its events were a moment ahead or behind, the next ones put right.
    """

    def __init__(self, page: UpstreamCounts | None, totals: EventTotals) -> None:
        """Without a ``page``, the window begins where the run did."""
        self._start = self._last = page or UpstreamCounts()
        self._totals = totals
        self._at_start = copy.deepcopy(totals) if page else EventTotals()
        self._positions = self._at_start.causes.positions
        self._hits = 0
        self._booked: Counter[MissCause] = Counter()
        self._awaited = AwaitedStores()

    def is_sound(self, run: PublisherRun) -> bool:
        """Whether the replica's own events are unbroken, and its stores could be compared with the others'."""
        tracker, new, old = run.tracker, self._totals.causes, self._at_start.causes
        is_blind = new.blind_tokens - old.blind_tokens > _MOST_BLIND * tracker.device.size_in_tokens
        return tracker.totals is self._totals and new.uncompared == old.uncompared and not is_blind

    def is_long(self, run: PublisherRun) -> bool:
        return run.tracker.is_long_stretch(self._totals.stored_tokens - self._at_start.stored_tokens)

    def successor(self) -> "MissWindow":
        """The window that begins at the last page. It takes over the lookups that were held back."""
        hits, misses = self._start.hits + self._hits, self._start.misses + self._booked.total()
        return MissWindow(self._last._replace(queries=hits + misses, hits=hits), self._totals)

    def book(self, now: UpstreamCounts, run: PublisherRun, counters: MissCounters) -> None:
        """Move the ``counters`` up to the page ``now``."""
        page = now.since(self._start)
        stored = self._totals.stored_tokens - self._at_start.stored_tokens
        more_unfinished, unbooked = now.unfinished - self._start.unfinished, page.misses - self._booked.total()
        # Misses whose stores have not come would be taken for first_seen. They wait, with their share of the hits.
        held_back = self._awaited.at_page(page._replace(unfinished=now.unfinished), more_unfinished, stored, run)
        room, hits = max(unbooked - held_back, 0), max(page.hits - self._hits, 0)
        hits = hits * room // unbooked if unbooked > 0 else hits
        owed = {cause: max(round(tokens) - self._booked[cause], 0) for cause, tokens in self._causes(now, run).items()}
        if (all_owed := sum(owed.values())) > room:
            owed = {cause: tokens * room // all_owed for cause, tokens in owed.items()}
        owed["first_seen"] = room - sum(owed.values())
        self._booked.update(owed)

        positions = self._totals.causes.positions
        counters.add(hits, owed, positions - self._positions)
        self._hits, self._positions, self._last = self._hits + hits, positions.copy(), now

    def _causes(self, now: UpstreamCounts, run: PublisherRun) -> _Tokens:
        """The missed tokens of every cause but ``first_seen``: the stores, less those that were no misses."""
        page, new, old = now.since(self._start), self._totals, self._at_start
        stored, below = _scaled_to_all_stores(new.causes, old.causes)
        causes = _without_reloads(stored, below, page.reloaded)
        unfinished, block_tokens = now.unfinished - self._start.unfinished, run.tracker.device.entry_tokens
        preempted = page.recomputed_after_preemption(new.stored_tokens - old.stored_tokens, unfinished, block_tokens)
        # A preempted request loses its last blocks first, and those are the least likely to be on another replica.
        for cause in _RECOMPUTED:
            taken = min(preempted, causes[cause])
            causes[cause] -= taken
            preempted -= taken
        return causes | {"changed_prefix": stored["changed_prefix"]}


def _scaled_to_all_stores(new: CauseTotals, old: CauseTotals) -> tuple[_Tokens, _Tokens]:
    """The tokens stored, and those of them that a lower tier held. A sample gives only each cause's share of them."""
    stored, below = new.stored - old.stored, new.below - old.below
    sampled = stored.total() - stored["changed_prefix"]  # Those are among the first_seen too.
    scale = 1 + (new.missed_by_sample - old.missed_by_sample) / sampled if sampled else 1
    return {cause: scale * stored[cause] for cause in _CAUSES}, {cause: scale * below[cause] for cause in _CAUSES}


def _without_reloads(stored: _Tokens, below: _Tokens, reloaded: int) -> _Tokens:
    """The page says how many tokens came from a lower tier, and the events which blocks such a tier held."""
    placed = min(reloaded, all_below := sum(below.values()))
    causes = {cause: stored[cause] - (placed and placed * below[cause] / all_below) for cause in _RECOMPUTED}
    # The others came from a tier whose blocks are not known. It can only have had those that were computed before.
    computed = sum(causes.values())
    kept = max(1 - (reloaded - placed) / computed, 0) if computed > 0 else 0
    return {cause: max(tokens, 0) * kept for cause, tokens in causes.items()}
