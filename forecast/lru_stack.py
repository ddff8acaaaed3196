"""Exact LRU stack distances (Mattson et al., 1970) in bounded memory."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import compress, repeat

_BITS = 8
_FANOUT = 1 << _BITS


class LruStack:
    """Keys in the order of their last use. A key at depth ``d`` is still in an LRU cache of ``d`` keys or more.

    Each use takes the next slot, and a key's depth is the number of occupied slots from its own onwards. Counts for
    every 256 and every 65,536 slots make that three short sums. Past ``limit`` keys, the deepest are forgotten.
    """

    def __init__(self, limit: int | None = None) -> None:
        self.limit = limit
        self._slots: dict[Hashable, int] = {}
        self._keys: list[Hashable] = []
        self._occupied = bytearray()
        self._groups: list[int] = []
        self._regions: list[int] = []
        self._deepest = 0

    def __len__(self) -> int:
        return len(self._slots)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._slots

    def _depth_of(self, slot: int) -> int:
        group = slot >> _BITS
        region = group >> _BITS
        return (
            self._occupied.count(1, slot, (group + 1) << _BITS)
            + sum(self._groups[group + 1 : (region + 1) << _BITS])
            + sum(self._regions[region + 1 :])
        )

    def depths(self, chain: Iterable[Hashable]) -> list[int]:
        """For each leading block of a prefix chain that is known, the smallest cache in which it would hit.

        That is 1 for the key used last. A block hits only if all before it do, so the list never falls.
        """
        needed: list[int] = []
        depth, deepest, previous = 0, 0, -2
        for slot in map(self._slots.get, chain):
            if slot is None:
                break
            # A chain's blocks are used together, so most lie right below their parent.
            depth = depth + 1 if previous - slot == 1 else self._depth_of(slot)
            if depth > deepest:
                deepest = depth
            needed.append(deepest)
            previous = slot
        return needed

    def touch(self, chain: Sequence[Hashable]) -> None:
        """Use a prefix chain, last block first, so that a parent outlives its children."""
        self.push_all(reversed(chain))

    def push_all(self, keys: Iterable[Hashable]) -> None:
        """Put each key on top, in turn."""
        fresh = list(keys)
        if len(set(fresh)) < len(fresh):
            fresh = list(dict.fromkeys(reversed(fresh)))[::-1]
        self._vacate(map(self._slots.get, fresh))  # Their entries stay, since overwriting one is cheaper.
        if len(self._keys) > 1.5 * len(self._slots) + _FANOUT:
            self._renumber()
        self._append(fresh)
        if self.limit is not None:
            self.resize(self.limit)

    def remove_all(self, keys: Iterable[Hashable]) -> None:
        """Take out those of ``keys`` that are there."""
        self._vacate(map(self._slots.pop, keys, repeat(None)))

    def _vacate(self, slots: Iterable[int | None]) -> None:
        held, occupied, groups, regions = self._keys, self._occupied, self._groups, self._regions
        for slot in slots:
            if slot is not None:
                held[slot] = None
                occupied[slot] = 0
                group = slot >> _BITS
                groups[group] -= 1
                regions[group >> _BITS] -= 1

    def resize(self, limit: int | None) -> None:
        """Set the limit, and forget the keys that lie past it."""
        self.limit = limit
        while limit is not None and (excess := len(self._slots) - limit) > 0:
            start = self._occupied.find(1, self._deepest)
            self._deepest = end = start + excess
            self.remove_all(compress(self._keys[start:end], self._occupied[start:end]))

    def _append(self, keys: list[Hashable]) -> None:
        start, end = len(self._keys), len(self._keys) + len(keys)
        self._slots.update(zip(keys, range(start, end), strict=True))
        self._keys += keys
        self._occupied += b"\1" * len(keys)
        if start % _FANOUT and start >> _BITS == (end - 1) >> _BITS:  # Most often they fit in the last group.
            self._groups[-1] += len(keys)
            self._regions[-1] += len(keys)
            return
        for counts, span in ((self._groups, _FANOUT), (self._regions, _FANOUT**2)):
            slot = start
            while slot < end:
                if not slot % span:
                    counts.append(0)
                added = min(end - slot, span - slot % span)
                counts[-1] += added
                slot += added

    def _renumber(self) -> None:
        """Close up the empty slots. The dict is made anew too: left to itself, it would triple its table to do so."""
        self._slots = {}
        keys = list(compress(self._keys, self._occupied))
        self._keys, self._occupied, self._groups, self._regions, self._deepest = [], bytearray(), [], [], 0
        self._append(keys)
