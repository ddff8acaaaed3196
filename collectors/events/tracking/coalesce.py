"""Coalescing many small events into a few large steps, which are faster to apply. vLLM's mostly have one block."""

from collections.abc import Generator, Iterable, Iterator
from typing import NamedTuple

from ..wire import Cleared, Event, Hash, Removed, Stored, Unreadable

# An event with this many blocks is a step by itself.
_LARGE = 64


class StoreStep(NamedTuple):
    """Stores into one place, and all of their hashes. No two of the events share a hash."""

    events: list[Stored]
    hashes: list[Hash]


Step = StoreStep | Removed | Cleared | Unreadable


def coalesce(events: list[Event]) -> Iterator[Step]:
    """Steps that have the same result as ``events``. A removal moves only ahead of the stores of other blocks."""
    start = 0
    while start < len(events):
        first = events[start]
        if isinstance(first, (Cleared, Unreadable)):
            yield first
            start += 1
        elif len(first.block_hashes) >= _LARGE:
            yield StoreStep([first], first.block_hashes) if isinstance(first, Stored) else first
            start += 1
        else:
            start += yield from _merge(first, events[start:])


def _merge(first: Stored | Removed, events: Iterable[Event]) -> Generator[Step, None, int]:
    """Merge the leading events that are in the place of the ``first`` and can be merged. Returns how many they were."""
    medium, group, locality, owner = first.medium, first.group_idx, first.locality, first.ownership
    stores = StoreStep([], [])
    stored_events, stored = stores
    distinct: set[Hash] = set()
    removed: list[Hash] = []
    removals = before_last_store = 0
    # The two branches repeat their tests because CPython reads a field much faster where it meets only one class.
    for event in events:
        if type(event) is Stored:
            hashes = event.block_hashes
            if event.medium != medium or event.group_idx != group or event.locality != locality:
                break
            if event.ownership != owner or len(hashes) >= _LARGE or not distinct.isdisjoint(hashes):
                break
            stored_events.append(event)
            stored += hashes
            distinct.update(hashes)
            before_last_store = len(removed)
        elif type(event) is Removed:
            hashes = event.block_hashes
            if event.medium != medium or event.group_idx != group or event.locality != locality:
                break
            if event.ownership != owner or len(hashes) >= _LARGE or not distinct.isdisjoint(hashes):
                break
            removed += hashes
            removals += 1
        else:
            break
    if before_last_store:
        yield Removed(removed[:before_last_store], medium, group, locality, owner)
    if stored_events:
        yield stores
    if len(removed) > before_last_store:
        yield Removed(removed[before_last_store:], medium, group, locality, owner)
    return len(stored_events) + removals
