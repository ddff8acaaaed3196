"""Exact LRU stack distances (Mattson et al., 1970) in bounded memory."""

from collections.abc import Hashable, Iterable, Sequence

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
        self._deepest = 0
        self._renumber([])

    def __len__(self) -> int:
        return len(self._slots)

    def depth(self, key: Hashable) -> int | None:
        """1 for the key used last; ``None`` for one never used, removed or forgotten."""
        slot = self._slots.get(key)
        return None if slot is None else self._depth_of(slot)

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

        A block hits only if all before it do, so the list never falls.
        """
        needed: list[int] = []
        depth, deepest, below = 0, 0, -1
        for key in chain:
            slot = self._slots.get(key)
            if slot is None:
                break
            # Chains are stored side by side, so most blocks lie just under their parent.
            depth = depth + 1 if slot == below else self._depth_of(slot)
            deepest, below = max(deepest, depth), slot - 1
            needed.append(deepest)
        return needed

    def touch(self, chain: Sequence[Hashable]) -> None:
        """Use a prefix chain, last block first, so that a parent outlives its children."""
        for key in reversed(chain):
            self.push(key)

    def push(self, key: Hashable) -> None:
        """Put ``key`` on top."""
        self.remove(key)
        slot = len(self._keys)
        if not slot % _FANOUT:
            if slot > 2 * len(self._slots) + _FANOUT:
                self._renumber([kept for kept, used in zip(self._keys, self._occupied, strict=True) if used])
                slot = len(self._keys)
            self._groups += [0] * ((slot >> _BITS) + 1 - len(self._groups))
            self._regions += [0] * ((slot >> 2 * _BITS) + 1 - len(self._regions))
        self._slots[key] = slot
        self._keys.append(key)
        self._occupied.append(1)
        self._groups[slot >> _BITS] += 1
        self._regions[slot >> 2 * _BITS] += 1
        if self.limit is not None and len(self._slots) > self.limit:
            self._deepest = self._occupied.find(1, self._deepest)
            self.remove(self._keys[self._deepest])

    def remove(self, key: Hashable) -> None:
        """Take ``key`` out, if it is there."""
        slot = self._slots.pop(key, None)
        if slot is not None:
            self._keys[slot] = None
            self._occupied[slot] = 0
            self._groups[slot >> _BITS] -= 1
            self._regions[slot >> 2 * _BITS] -= 1

    def _renumber(self, keys: list[Hashable]) -> None:
        self._keys = keys
        self._slots.update(zip(keys, range(len(keys)), strict=True))
        self._occupied = bytearray(b"\1" * len(keys))
        self._groups, self._regions = (
            [min(span, len(keys) - start) for start in range(0, len(keys), span)] for span in (_FANOUT, _FANOUT**2)
        )
        self._deepest = 0
