"""The three tiers' bytes."""

import time
import weakref

import torch

from ...common.units import format_size
from ..config import CacheConfig, Tier, budgets
from ..errors import BudgetError
from ..layout.groups import Layout
from ..tiers.device_copy import DeviceCopier
from ..tiers.disk import DiskTier
from ..tiers.memory import MemoryTier
from .page import KVPage


class TierSet:
    """Owns the memory and the folder. It knows how to reach a page's bytes, and nothing of why they are there."""

    def __init__(self, config: CacheConfig, layout: Layout, device: torch.device, copier: DeviceCopier) -> None:
        self.layout, self.copier, self.budgets = layout, copier, budgets(config)
        self._refuse_below("device", layout.page_bytes * (config.protected_recent_blocks + 1))
        self._refuse_below("host", layout.page_bytes)
        self._refuse_below("disk", DiskTier.file_size(layout))
        self.device = MemoryTier("device", self.budgets["device"], layout, device)
        self.host = MemoryTier("host", self.budgets["host"], layout, torch.device("cpu"))
        unpin = copier.pin(self.host.data) if self.host.slots else None
        self._unpin = unpin and weakref.finalize(self, unpin)
        self.pinned_bytes = self.host.data.nbytes if unpin else 0
        self.disk = (
            DiskTier(config.disk_path, self.budgets["disk"], layout)
            if config.disk_path and config.disk_budget
            else None
        )
        self.slots: dict[Tier, int] = {
            "device": self.device.slots,
            "host": self.host.slots,
            "disk": self.disk.slots if self.disk else 0,
        }

    def _refuse_below(self, tier: Tier, bytes_a_group: int) -> None:
        least = bytes_a_group * len(self.layout.groups)
        if 0 < self.budgets[tier] < least:
            raise BudgetError(
                f"{tier}_budget is {format_size(self.budgets[tier])}, and this model needs at least {least} bytes "
                f"({format_size(least)}) at {self.layout.block_tokens} tokens a block: raise it, or lower block_tokens"
            )

    def slab(self, tier: Tier) -> MemoryTier:
        return self.device if tier == "device" else self.host

    def memory(self, page: KVPage) -> torch.Tensor:
        """The blocks of a page that is in memory: ``[level, token, head, size]``."""
        if page.device is not None:
            return self.device.data[:, page.device]
        assert page.host is not None
        return self.host.data[:, page.host]

    def read(self, page: KVPage, target: torch.Tensor) -> float:
        """Copy a page from wherever it is, and return the seconds that took."""
        began = time.perf_counter()
        if page.in_memory:
            self.copier.copy(zip(target, self.memory(page), strict=True)).synchronize()
        else:
            assert self.disk and page.file
            self.disk.read_page(page.file, target)
        return time.perf_counter() - began

    def free_memory(self, page: KVPage, tier: Tier | None = None) -> None:
        """Take a page out of one memory tier, or out of both."""
        if page.device is not None and tier != "host":
            self.device.give_back(page.device)
            page.device = None
        if page.host is not None and tier != "device":
            self.host.give_back(page.host)
            page.host = None

    def close(self) -> None:
        if self._unpin:
            self._unpin()
        self.device.close()
        self.host.close()
        if self.disk:
            self.disk.close()
