"""Hits against capacity for a trace of requests, at every capacity in one pass."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from .lru_stack import LruStack


@dataclass(frozen=True)
class Curve:
    """A trace's hits at every capacity.

    ``sizes`` are the capacities, in blocks, at which hits rise. ``hit_blocks`` and ``hit_tokens`` go with them.
    """

    requests: int
    blocks: int
    distinct_blocks: int
    tokens: int
    sizes: list[int]
    hit_blocks: list[int]
    hit_tokens: list[int]

    def at(self, capacity: int | None) -> tuple[int, int]:
        """Hit blocks and hit tokens in an LRU cache of that many blocks, or without a limit."""
        steps = len(self.sizes) if capacity is None else bisect_right(self.sizes, capacity)
        return (self.hit_blocks[steps - 1], self.hit_tokens[steps - 1]) if steps else (0, 0)

    def smallest_for(self, percent: int) -> int | None:
        """The fewest blocks that get this share of the tokens that any cache could hit; ``None`` if that is none."""
        possible = self.at(None)[1]
        return self.sizes[bisect_left(self.hit_tokens, -(-possible * percent // 100))] if possible else None


def hit_curve(requests: Iterable[tuple[Sequence[Hashable], int]], block_tokens: int) -> Curve:
    """The curve for requests that are each a chain of blocks and a length in tokens. Only leading blocks can hit."""
    stack = LruStack()
    hits: Counter[int] = Counter()
    unfilled: Counter[int] = Counter()
    count = blocks = tokens = 0
    for chain, length in requests:
        depths = stack.depths(chain)
        hits.update(depths)
        for position in range(length // block_tokens, len(depths)):
            unfilled[depths[position]] += min((position + 1) * block_tokens - length, block_tokens)
        stack.touch(chain)
        count, blocks, tokens = count + 1, blocks + len(chain), tokens + length
    sizes = sorted(hits)
    hit_blocks = list(accumulate(hits[size] for size in sizes))
    hit_tokens = list(accumulate(hits[size] * block_tokens - unfilled.get(size, 0) for size in sizes))
    return Curve(count, blocks, len(stack), tokens, sizes, hit_blocks, hit_tokens)
