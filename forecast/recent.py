"""Two maps of bounded size, which forget what was written longest ago."""

import mmap
from collections.abc import Iterable, Set
from typing import Generic, TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")

_ENTRY_BYTES, _BUCKET_ENTRIES = 4, 8
_BUCKET_BYTES = _ENTRY_BYTES * _BUCKET_ENTRIES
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
            values.append(0 if at % _ENTRY_BYTES else table[at + 3])
        return values

    def put(self, keys: Iterable[int], value: int) -> list[bool]:
        """Give all ``keys`` this value, and return whether each had one."""
        table, buckets, ending, known = self._table, self._buckets, _VALUES[value], []
        for key in keys:
            start = key % buckets * _BUCKET_BYTES
            tag, bucket = (key // buckets & 0xFFFFFF).to_bytes(3), table[start : start + _BUCKET_BYTES]
            at = bucket.find(tag)
            if at % _ENTRY_BYTES:
                known.append(False)
                table[start : start + _BUCKET_BYTES] = tag + ending + bucket[:-_ENTRY_BYTES]
            else:
                known.append(True)
                table[start : start + at + _ENTRY_BYTES] = tag + ending + bucket[:at]
        return known
