"""A memory tier: one allocation, cut into slots of one page."""

import torch

from ...common.units import format_size
from ..config import Tier
from ..errors import BudgetError
from ..layout.groups import Layout


class MemoryTier:
    """``data[level, slot]`` is a block. A layer's blocks in neighbouring slots form one tensor, with no copy."""

    def __init__(self, tier: Tier, budget: int, layout: Layout, device: torch.device) -> None:
        self.slots = self.free = budget // layout.page_bytes
        try:
            # A tensor made in inference mode could not be written to outside it.
            with torch.inference_mode(False):
                self.data = torch.empty(
                    layout.depth, self.slots, *layout.block_shape, dtype=layout.dtype, device=device
                )
            self._taken = bytearray(self.slots)
        except (RuntimeError, MemoryError, TypeError):
            raise BudgetError(f"cannot allocate {format_size(budget)} on {device}: lower {tier}_budget") from None

    def take(self, after: int | None = None) -> int:
        """A free slot: the nearest one past ``after``, so that a sequence's pages tend to lie side by side."""
        slot = self._taken.find(0, 0 if after is None else after)
        if slot < 0:
            slot = self._taken.index(0)
        self._taken[slot] = 1
        self.free -= 1
        return slot

    def give_back(self, slot: int) -> None:
        self._taken[slot] = 0
        self.free += 1

    def close(self) -> None:
        self.data = torch.empty(0)
