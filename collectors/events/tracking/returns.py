"""Finding, in each batch, the blocks that had been evicted and came back to the device."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, filterfalse

from ....forecast.sampling import slices
from .block_set import BatchChanges, BlockSet
from .medium import Medium
from .totals import EventTotals


class _Before:
    """What a lower medium held before the batch."""

    def __init__(self, medium: Medium, changes: BatchChanges | None) -> None:
        self._blocks = medium.contents.blocks
        self._entered, self._left = (set(changes.entered), set(changes.left)) if changes else (set(), set())

    def held(self, key: int) -> bool:
        return key in self._left or (key in self._blocks and key not in self._entered)


def settle_returns(
    totals: EventTotals, device: Medium, lower: Sequence[Medium], changed: Mapping[Medium, BatchChanges], weight: int
) -> Iterator[None]:
    """Add a batch's returning blocks to ``totals``, and then its removals to each medium's evicted blocks.

    Depths are those from before the batch, because its evictions make room for its own stores.
    """
    if changes := changed.get(device):
        held_below = {medium: _Before(medium, changed.get(medium)) for medium in lower}
        yield from _count_returns(totals, device, changes, held_below, weight)
        yield from _push(device, _due_evictions(device.contents, changes, weight), weight)
    for medium, changes in changed.items():
        if medium.tier == "host":
            for keys in slices(changes.entered):
                medium.contents.evicted.take(keys)
                if not medium.shares_hashes:
                    medium.shares_hashes = not device.contents.holds_none(keys) or any(
                        device.contents.evicted.find(keys)
                    )
                yield
            yield from _push(medium, changes.left, weight)


def _count_returns(
    totals: EventTotals, device: Medium, changes: BatchChanges, held_below: Mapping[Medium, _Before], weight: int
) -> Iterator[None]:
    contents, tokens = device.contents, device.entry_tokens
    totals.stored_tokens += changes.stored * tokens
    just_evicted = set(filter(contents.blocks.__contains__, chain(contents.making_room, changes.left)))
    for keys in slices(changes.entered):
        computed = keys
        for medium, before in held_below.items():
            below = set(filter(before.held, computed))
            computed = list(filterfalse(below.__contains__, computed))
            found = contents.evicted.find(below)
            found[0] += len(just_evicted & below)
            totals.below_tokens += len(below) * weight * (medium.entry_tokens or tokens)
            _add(totals.returned_below_tokens, found, weight * (medium.entry_tokens or tokens))
        for medium in held_below:
            _add(totals.host_returns, medium.contents.evicted.find(computed), weight)
            if not medium.contents.from_empty:
                found = contents.evicted.find(filter(medium.contents.evicted.__contains__, computed))
                _add(totals.returned_past_host_tokens, found, weight * (medium.entry_tokens or tokens))
        found = contents.evicted.take(keys)
        found[0] += len(just_evicted.intersection(keys)) if just_evicted else 0
        _add(totals.returned_tokens, found, weight * tokens)
        yield


def _due_evictions(contents: BlockSet, changes: BatchChanges, weight: int) -> list[int]:
    """The evictions that now count toward depths. Those that make room for a store in a later batch wait for it.

    SGLang often announces a prefill's evictions one batch before its stores.
    """
    left, before_store = contents.making_room + changes.left, changes.left_before_last_store
    after_last_store = len(left) if before_store is None else len(changes.left) - before_store
    due = len(left) - min(after_last_store, max(contents.peak_growth - contents.growth, 0) // weight)
    contents.making_room = left[due:]
    return left[:due]


def _push(medium: Medium, left: list[int], weight: int) -> Iterator[None]:
    for keys in slices(left):
        gone = list(filterfalse(medium.contents.blocks.__contains__, keys))
        medium.contents.evicted.push(gone, medium.size / weight, is_sample=weight > 1)
        yield


def _add(totals: list[int], found: list[int], factor: int) -> None:
    for band, blocks in enumerate(found):
        totals[band] += blocks * factor
