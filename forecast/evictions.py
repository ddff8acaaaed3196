"""What a larger cache would have hit, seen from a cache's evictions and stores alone."""

from bisect import bisect_right
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from .lru_stack import LruStack

SCALES = (2, 4, 8)
_MAX_UNSETTLED = 2048


@dataclass(slots=True)
class _ReturnedChain:
    """One request's consecutive blocks that had been evicted and were stored again."""

    shallowest: int
    has_new_blocks: bool  # Whether new blocks follow them.
    # The tokens that each scale would have kept, followed by the number of all of its tokens.
    tokens: list[int]


class EvictedBlocks:
    """Evicted blocks, in order. The depth at which one returns is the added capacity that would have kept it."""

    def __init__(self) -> None:
        self.stack = LruStack()
        self._returns: list[_ReturnedChain] = []
        self._by_last_block: dict[Hashable, _ReturnedChain] = {}
        self._settled = [0] * (len(SCALES) + 1)

    def clear(self) -> None:
        """Forget the evicted blocks when the cache is cleared, since a larger cache would have been cleared too."""
        self.stack = LruStack(self.stack.limit)

    def recomputed(self, chain: Sequence[Hashable], parent: Hashable, block_tokens: int, capacity: int) -> None:
        """Note that a ``chain`` starting with an evicted block was computed. Call this before applying its batch."""
        depths = self.stack.depths(chain)
        # A prefill in chunks stores one request's blocks in several pieces.
        found = self._by_last_block.pop(parent, None)
        if found is None:
            found = _ReturnedChain(depths[0], False, [0] * (len(SCALES) + 1))
            self._returns.append(found)
        found.has_new_blocks = len(depths) < len(chain)
        if not found.has_new_blocks:
            self._by_last_block[chain[-1]] = found
        kept = [bisect_right(depths, (scale - 1) * capacity) for scale in SCALES]
        for position, blocks in enumerate((*kept, len(depths))):
            found.tokens[position] += blocks * block_tokens
        if len(self._returns) > _MAX_UNSETTLED:
            self._count_all_but(_MAX_UNSETTLED // 2)

    def settle(self, preemptions: int) -> tuple[dict[int, int], int, int]:
        """Return, since the last call: the tokens missed by scale, all returned tokens, and the preemptions found.

        A preempted request recomputes its own blocks, which no cache would count as hits. Events do not mark it, but it
        is resumed first, and has no new prompt: so it is the shallowest return that ends without a new block.
        """
        self._count_all_but(min(preemptions, sum(not found.has_new_blocks for found in self._returns)))
        (*missed, returned), resumed = self._settled, len(self._returns)
        self._returns, self._settled = [], [0] * (len(SCALES) + 1)
        return dict(zip(SCALES, missed, strict=True)), returned, resumed

    def _count_all_but(self, keep: int) -> None:
        """Count all returns but the ``keep`` that look most like a resumed request."""
        self._returns.sort(key=lambda found: (found.has_new_blocks, found.shallowest))
        self._settled = _sums([self._settled, *(found.tokens for found in self._returns[keep:])])
        del self._returns[keep:]
        self._by_last_block.clear()


def _sums(rows: Iterable[list[int]]) -> list[int]:
    return [sum(column) for column in zip(*rows, strict=True)]
