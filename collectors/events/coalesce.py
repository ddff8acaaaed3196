"""Coalescing a batch's many small events into a few large steps, which are faster to apply."""

from dataclasses import dataclass, field

from .block_set import BlockSet
from .wire import Cleared, Unreadable

# Work is handed back to the event loop after about this many blocks.
SLICE = 2048


@dataclass(slots=True)
class Change:
    """One step: the removals of several events from one medium, and then their stores."""

    block_set: BlockSet
    removed: list[int] = field(default_factory=list)
    stored: list[int] = field(default_factory=list)
    distinct_stored: set[int] = field(default_factory=set)


class CoalescedBatch:
    """A batch's steps. An event joins its medium's latest step, unless that would change the result."""

    def __init__(self) -> None:
        self.steps: list[Change | Cleared | Unreadable] = []
        self._open: dict[BlockSet, Change] = {}

    def store(self, block_set: BlockSet, keys: list[int]) -> None:
        change = self._open.get(block_set)
        if change is None or len(change.stored) + len(keys) > SLICE:
            change = self._begin(block_set)
        change.stored += keys
        change.distinct_stored.update(keys)

    def remove(self, block_set: BlockSet, keys: list[int]) -> None:
        change = self._open.get(block_set)
        if change is None or len(change.removed) + len(keys) > SLICE or not change.distinct_stored.isdisjoint(keys):
            change = self._begin(block_set)
        change.removed += keys

    def interrupt(self, event: Cleared | Unreadable) -> None:
        self._end(*self._open)
        self.steps.append(event)

    def _begin(self, block_set: BlockSet) -> Change:
        self._end(block_set)
        change = self._open[block_set] = Change(block_set)
        self.steps.append(change)
        return change

    def _end(self, *block_sets: BlockSet) -> None:
        for block_set in block_sets:
            if change := self._open.pop(block_set, None):
                change.distinct_stored.clear()
