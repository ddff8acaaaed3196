"""The blocks that have left the cache, and why. A later miss on one of them takes its cause from here."""

from collections import OrderedDict
from typing import Literal

# "passed" is a block that a sliding window left behind. "bypassed" was computed, but could not be shared.
Loss = Literal["evicted", "cleared", "passed", "bypassed"]

_LEAST_HORIZON = 32768
_HORIZON_IN_CACHES = 8  # The forecast's largest scale.


class Losses:
    """The latest pages that were lost, by key and layer group. ``slots`` is how many pages all tiers hold."""

    def __init__(self, slots: int) -> None:
        self._horizon = max(_LEAST_HORIZON, _HORIZON_IN_CACHES * slots)
        self._losses: OrderedDict[tuple[bytes, int], Loss] = OrderedDict()

    def record(self, key: bytes | None, group: int, loss: Loss) -> None:
        """Remember a loss. A page without a key was private, so no prompt can miss it."""
        if key is None:
            return
        self._losses[key, group] = loss
        self._losses.move_to_end((key, group))
        if len(self._losses) > self._horizon:
            self._losses.popitem(last=False)

    def forget(self, key: bytes, group: int) -> None:
        """The page is in the cache again."""
        self._losses.pop((key, group), None)

    def find(self, key: bytes, group: int) -> Loss | None:
        return self._losses.get((key, group))
