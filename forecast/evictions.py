"""What a larger cache would have hit, seen from a cache's evictions and stores alone."""

from bisect import bisect_right
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from .lru_stack import LruStack

SCALES = (2, 4, 8)
_MAX_UNSETTLED = 2048


@dataclass(slots=True)
class _Return:
    """One request's run of evicted blocks that were stored again."""

    shallowest: int
    goes_on: bool
    # The tokens that each scale would have kept, and lastly all of them.
    tokens: list[int]


class EvictedBlocks:
    """Evicted blocks, in order. The depth at which one returns is the added capacity that would have kept it."""

    def __init__(self) -> None:
        self.stack = LruStack()
        self._returns: list[_Return] = []
        self._by_last_block: dict[Hashable, _Return] = {}
        self._settled = [0] * (len(SCALES) + 1)

    def clear(self) -> None:
        """A larger cache would have been emptied too."""
        self.stack = LruStack(self.stack.limit)

    def recomputed(self, chain: Sequence[Hashable], parent: Hashable, block_tokens: int, capacity: int) -> None:
        """A ``chain`` that begins with an evicted block was computed. Call it before its batch changes the stack."""
        depths = self.stack.depths(chain)
        # A prefill in chunks stores one request's blocks in several pieces.
        found = self._by_last_block.pop(parent, None)
        if found is None:
            found = _Return(depths[0], False, [0] * (len(SCALES) + 1))
            self._returns.append(found)
        found.goes_on = len(depths) < len(chain)
        if not found.goes_on:
            self._by_last_block[chain[-1]] = found
        kept = [bisect_right(depths, (scale - 1) * capacity) for scale in SCALES]
        for position, blocks in enumerate((*kept, len(depths))):
            found.tokens[position] += blocks * block_tokens
        if len(self._returns) > _MAX_UNSETTLED:
            self._set_aside(_MAX_UNSETTLED // 2)

    def settle(self, preemptions: int) -> tuple[dict[int, int], int, int]:
        """Since the last call: the missed tokens by scale, all returned tokens, and the preemptions accounted for.

        A preempted request recomputes its own blocks, which no cache would count as hits. Events do not mark it, but it
        is resumed first, and has no new prompt: so it is the shallowest return that ends without a new block.
        """
        self._set_aside(min(preemptions, sum(not found.goes_on for found in self._returns)))
        (*missed, returned), resumed = self._settled, len(self._returns)
        self._returns, self._settled = [], [0] * (len(SCALES) + 1)
        return dict(zip(SCALES, missed, strict=True)), returned, resumed

    def _set_aside(self, keep: int) -> None:
        """Count all returns but the ``keep`` that look most like a resumed request."""
        self._returns.sort(key=lambda found: (found.goes_on, found.shallowest))
        self._settled = _sums([self._settled, *(found.tokens for found in self._returns[keep:])])
        del self._returns[keep:]
        self._by_last_block.clear()


def _sums(rows: Iterable[list[int]]) -> list[int]:
    return [sum(column) for column in zip(*rows, strict=True)]
