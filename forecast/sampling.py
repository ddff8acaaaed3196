"""Sampling blocks by their hashes, so that a cache of any size can be followed in bounded memory.

The rule has no seed, so every process picks the same blocks. A thinner sample is always a subset of a thicker one.
"""

from collections.abc import Generator, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, TypeVar

# Work is handed back to the caller after about this many blocks.
SLICE = 2048
# An int of 60 bits takes 32 bytes in CPython, and one of 64 bits takes 48.
_KEY_MASK = 2**60 - 1
# 2^60 divided by the golden ratio. It spreads even consecutive numbers evenly, and is odd, so no two keys merge.
_SPREAD = 0x9E3779B97F4A7C1
# The largest prime below 2^60. It folds all the bytes of a long hash into a key.
_PRIME = 2**60 - 93

_Value = TypeVar("_Value")


def slices(keys: list[int]) -> Iterator[list[int]]:
    return (keys[start : start + SLICE] for start in range(0, len(keys), SLICE))


class HashSample:
    """One block in ``weight``, which is a power of two."""

    def __init__(self, weight: int = 1) -> None:
        self.weight = weight
        self._limit = (_KEY_MASK + 1) // weight

    def keys(self, hashes: Sequence[Any], salt: int = 0) -> list[int]:
        """The keys of those ``hashes`` that are in the sample. A hash is bytes, or an int that may be signed."""
        limit = self._limit
        try:
            return [key for each in hashes if (key := (each + salt) * _SPREAD & _KEY_MASK) < limit]
        except TypeError:
            return self.keys([each if type(each) is int else int.from_bytes(each) % _PRIME for each in hashes], salt)

    def within(self, keys: Iterable[int]) -> list[int]:
        """Those keys of a thicker sample that are in this one."""
        return list(filter(self._limit.__gt__, keys))

    def thin(self, entries: dict[int, _Value]) -> Generator[None, None, dict[int, _Value]]:
        """Return the entries that are in this sample, in their order. It yields between slices of the work."""
        limit, remaining = self._limit, iter(entries.items())
        kept: dict[int, _Value] = {}
        for _ in range(0, len(entries), SLICE):
            kept |= {key: value for key, value in islice(remaining, SLICE) if key < limit}
            yield
        return kept
