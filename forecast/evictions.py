"""What a larger cache would have hit, seen from a cache's evictions and stores alone."""

import math
import operator
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, takewhile

from .sampling import HashSample

SCALES = (2, 4, 8)
# The band of the blocks that even the largest scale would have lost.
_BEYOND = len(SCALES)
# Depths are right to within one part in this many of the cache's capacity.
_RESOLUTION = 256
_LAST_SHARD = 0b1111


@dataclass(slots=True, eq=False)
class _Generation:
    """Blocks that were evicted at about the same time, and so lie at about the same depth."""

    size: int = 0
    band: int = 0


class EvictedBlocks:
    """Evicted blocks, by the smallest of ``SCALES`` at which an LRU cache would still hold them: their band.

    A block's depth is the number of blocks that were evicted after it and have not come back. That is the added
    capacity which would have kept it. Unlike ``LruStack``, this never has to rebuild itself in one long pause.
    """

    def __init__(self) -> None:
        # Each block's generation, the deepest first. One large dict would pause for 100 ms whenever it was resized.
        self._shards: list[dict[int, _Generation]] = [{} for _ in range(_LAST_SHARD + 1)]
        self._bands: list[deque[_Generation]] = [deque() for _ in SCALES]  # Each has its deepest first.
        self._sizes = [0] * (_BEYOND + 1)

    def __len__(self) -> int:
        return sum(self._sizes)

    def __contains__(self, key: int) -> bool:
        return key in self._shards[key & _LAST_SHARD]

    def __iter__(self) -> Iterator[int]:
        return chain(*self._shards)

    def find(self, keys: Iterable[int]) -> list[int]:
        """How many of ``keys`` lie in each band."""
        found, shards = [0] * (_BEYOND + 1), self._shards
        for key in keys:
            if generation := shards[key & _LAST_SHARD].get(key):
                found[generation.band] += 1
        return found[:_BEYOND]

    def take(self, keys: Iterable[int]) -> list[int]:
        """The same as ``find``, for blocks that are cached again and so leave."""
        found, shards = [0] * (_BEYOND + 1), self._shards
        for key in keys:
            if generation := shards[key & _LAST_SHARD].pop(key, None):
                found[generation.band] += 1
                generation.size -= 1
        self._sizes = list(map(operator.sub, self._sizes, found))
        return found[:_BEYOND]

    def push(self, keys: list[int], capacity: float, is_sample: bool = False) -> None:
        """Add blocks in the order of their eviction from a cache of ``capacity`` blocks."""
        # A depth in a sample is uncertain by its square root anyway, and a generation for each block takes memory.
        full = max(int(capacity) // _RESOLUTION, is_sample * math.isqrt(int(capacity)) // 2, 1)
        shards, newest, start = self._shards, self._bands[0], 0
        while start < len(keys):
            if not newest or newest[-1].size >= full:
                newest.append(_Generation())
            generation = newest[-1]
            members = keys[start : start + full - generation.size]
            for key in members:
                if key in (shard := shards[key & _LAST_SHARD]):
                    self.take([key])
                shard[key] = generation
            generation.size += len(members)
            start += len(members)
        self._sizes[0] += len(keys)
        self._sink(capacity)

    def thin(self, sample: HashSample) -> Iterator[None]:
        """Forget the blocks outside ``sample``. It yields between slices of the work."""
        for generation in chain(*self._bands):
            generation.size = 0
        sizes = [0] * (_BEYOND + 1)
        for number in range(len(self._shards)):
            self._shards[number] = yield from sample.thin(self._shards[number])
            for generation in self._shards[number].values():
                generation.size += 1
                sizes[generation.band] += 1
        self._sizes = sizes

    def _sink(self, capacity: float) -> None:
        """Move each generation that now lies wholly past its band into the next."""
        sizes = self._sizes
        for band, (scale, generations) in enumerate(zip(SCALES, self._bands, strict=True)):
            room = (scale - 1) * capacity - sum(sizes[:band])
            while generations and sizes[band] - generations[0].size >= room:
                deepest = generations.popleft()
                deepest.band += 1
                sizes[band] -= deepest.size
                sizes[band + 1] += deepest.size
                if deepest.band < _BEYOND:
                    self._bands[band + 1].append(deepest)
            if len(generations) > 2 * sizes[band] + _RESOLUTION:
                self._bands[band] = deque(generation for generation in generations if generation.size)
        # Finding the start of a dict means stepping over all that was deleted there, so this is done seldom.
        if sizes[_BEYOND] > len(self) // 64:
            for shard in self._shards:
                for key, _ in list(takewhile(lambda entry: entry[1].band == _BEYOND, shard.items())):
                    del shard[key]
            sizes[_BEYOND] = 0
