"""The device and host tiers: one allocation each, cut into slots of one page."""

import weakref
from collections.abc import Iterable

import torch

from ...common.units import format_size
from ...reports.tiers import Tier
from ..errors import BudgetError
from ..layout.groups import Layout
from .base import TierBackend
from .device_copy import Completion, DeviceCopier


class MemoryTier(TierBackend):
    """A tier in memory. An address is a slot number, and ``data[level, slot]`` is a block.

    One layer's blocks in neighbouring slots form a single tensor, which attention reads without a copy.
    """

    def __init__(self, name: Tier, budget: int, layout: Layout, device: torch.device, copier: DeviceCopier) -> None:
        super().__init__(budget, layout)
        self._copier, self._free = copier, self.slots
        try:
            # A tensor made in inference mode could not be written to outside it.
            with torch.inference_mode(False):
                self.data = torch.empty(
                    layout.depth, self.slots, *layout.block_shape, dtype=layout.dtype, device=device
                )
                self.levels = self.data.unbind()
            self._taken = bytearray(self.slots)
        except (RuntimeError, MemoryError, TypeError):
            raise BudgetError(f"cannot allocate {format_size(budget)} on {device}: lower {name}_budget") from None
        self.uses = [0] * self.slots  # How often each slot has been taken, by which a reader without the lock can tell.
        unpin = copier.pin(self.data) if name == "host" and self.slots else None
        self._unpin = weakref.finalize(self, unpin) if unpin else None
        self.pinned_bytes = self.data.nbytes if unpin else 0

    @property
    def free(self) -> int:
        return self._free

    def allocate(self, group: int, key: bytes | None, after: int | None = None) -> int:
        """The nearest free slot past ``after``, so that a sequence's pages tend to lie side by side."""
        slot = self._taken.find(0, after or 0)
        if slot < 0:
            slot = self._taken.index(0)
        self._taken[slot] = 1
        self._free -= 1
        self.uses[slot] += 1
        return slot

    def release(self, address: int) -> None:
        self._taken[address] = 0
        self._free += 1

    def indices(self, numbers: list[int]) -> torch.Tensor:
        """Numbers as a tensor beside this tier's data. The host does not wait for them to arrive."""
        return torch.tensor(numbers, dtype=torch.long, device="cpu").to(
            self.data.device, non_blocking=self.data.is_cuda
        )

    def write(self, address: int, blocks: torch.Tensor) -> Completion:
        return self._copier.copy(zip(self.data[:, address], blocks, strict=True))

    def read(self, address: int, targets: Iterable[tuple[int, torch.Tensor]]) -> None:
        self._copier.copy((target, self.data[level, address]) for level, target in targets).synchronize()

    def close(self) -> None:
        if self._unpin:
            self._unpin()
        self.data, self.levels = torch.empty(0, device="cpu"), ()
