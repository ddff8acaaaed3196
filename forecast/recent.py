"""Two maps and a set of bounded size, which forget what was written longest ago."""

import mmap
import operator
import struct
from collections.abc import Iterable, Sequence, Set
from itertools import repeat
from typing import Generic, TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")

ENTRY_BYTES, _BUCKET_ENTRIES = 4, 8
_BUCKET_BYTES = ENTRY_BYTES * _BUCKET_ENTRIES
_VALUES = [bytes([value]) for value in range(256)]


class RecentMap(Generic[_Key, _Value]):
    """Keeps at least the last ``size`` entries that were written, and about twice as many at most."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._newer: dict[_Key, _Value] = {}
        self._older: dict[_Key, _Value] = {}

    def get(self, key: _Key) -> _Value | None:
        return self._newer[key] if key in self._newer else self._older.get(key)

    def pop(self, key: _Key) -> _Value | None:
        return self._newer.pop(key, self._older.pop(key, None))

    def among(self, keys: list[_Key]) -> Set[_Key]:
        return (self._newer.keys() & keys) | (self._older.keys() & keys)

    def update(self, entries: Iterable[tuple[_Key, _Value]]) -> None:
        if len(self._newer) >= self._size:
            self._older, self._newer = self._newer, {}
        self._newer.update(entries)


class RecentKeys:
    """A map from well-mixed integers to values from 1 to 255, in 4 bytes an entry where a dict would take 100.

    A key has a bucket of 8 entries, newest first, and an entry holds 24 bits of the key. So nearly all of the last
    ``entries / 4`` keys are kept, and 95% of the last ``entries / 2``. One unknown key in two million seems known.
    """

    def __init__(self, entries: int) -> None:
        self._buckets = entries // _BUCKET_ENTRIES | 1
        # Unlike a bytearray, this takes memory only as it is written.
        self._table = mmap.mmap(-1, self._buckets * _BUCKET_BYTES, flags=mmap.MAP_PRIVATE)

    def get(self, keys: Iterable[int]) -> list[int]:
        """Each key's value, or 0 if it has none."""
        table, find, buckets, values = self._table, self._table.find, self._buckets, []
        for key in keys:
            start = key % buckets * _BUCKET_BYTES
            at = find((key // buckets & 0xFFFFFF).to_bytes(3), start, start + _BUCKET_BYTES)
            values.append(0 if at % ENTRY_BYTES else table[at + 3])
        return values

    def put(self, keys: Iterable[int], value: int) -> None:
        """Give all ``keys`` this value."""
        table, buckets, ending = self._table, self._buckets, _VALUES[value]
        for key in keys:
            start = key % buckets * _BUCKET_BYTES
            tag, bucket = (key // buckets & 0xFFFFFF).to_bytes(3), table[start : start + _BUCKET_BYTES]
            at = bucket.find(tag)
            if at % ENTRY_BYTES:
                table[start : start + _BUCKET_BYTES] = tag + ending + bucket[:-ENTRY_BYTES]
            else:
                table[start : start + at + ENTRY_BYTES] = tag + ending + bucket[:at]


class RoughSet:
    """A set of well-mixed 64-bit integers, which is faster than ``RecentKeys`` but gives a few wrong answers.

    Each half of a key chooses one of ``size`` bytes, and a byte of the other half is written there. A key is in the
    set while either is left. So 97% of the last ``size / 16`` keys are kept, and 94% of the last ``size / 8``. Once
    the table is full, one unknown key in 128 seems known.
    """

    def __init__(self, size: int) -> None:
        self._table = mmap.mmap(-1, size | 1, flags=mmap.MAP_PRIVATE)

    def add(self, keys: Sequence[int]) -> list[bool]:
        """Add ``keys``, and return whether each was in the set before the call."""
        packed, table = struct.pack(f"{len(keys)}q", *keys), self._table
        halves = memoryview(packed).cast("I")
        places = list(map(operator.mod, [*halves[::2], *halves[1::2]], repeat(len(table))))
        marks = (packed[4::8] + packed[::8]).replace(b"\0", b"\1")  # An unwritten byte is 0.
        found = list(map(operator.eq, map(operator.getitem, repeat(table), places), marks))
        for place, mark in zip(places, marks, strict=True):
            table[place] = mark
        return list(map(operator.or_, found, found[len(keys) :]))
