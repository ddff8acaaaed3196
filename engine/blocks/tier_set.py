"""The tiers of one engine."""

import time

import torch

from ...common.units import format_size
from ...reports.tiers import MEMORY_TIERS, STORAGE_TIERS, TIERS, Tier
from ..config import CacheConfig, budgets, has_remote_tier
from ..errors import BudgetError, StorageError
from ..layout.groups import Layout
from ..tiers import storage_backend
from ..tiers.base import Address, TierBackend
from ..tiers.device_copy import DeviceCopier
from ..tiers.memory import MemoryTier
from ..tiers.remote import RemoteTier
from .page import KVPage


class TierSet:
    """Opens the configured tiers, and reaches a page's bytes in whichever has them. It makes no placement decisions.

    Both memory tiers always exist, perhaps with no slots. ``storage`` has only the tiers that have a budget.
    ``remote`` is apart from the ``backends``, because no page has a place in it.
    """

    def __init__(self, config: CacheConfig, layout: Layout, device: torch.device, copier: DeviceCopier) -> None:
        self.layout, self.copier, self.budgets = layout, copier, budgets(config)
        storage_classes = {tier: storage_backend(tier) for tier in STORAGE_TIERS if self.budgets.get(tier)}
        self._require("device", layout.page_bytes * (config.protected_recent_blocks + 1))
        self._require("host", layout.page_bytes)
        for tier, backend in storage_classes.items():
            self._require(tier, backend.slot_bytes(layout))

        self.remote = RemoteTier(config, layout) if has_remote_tier(config) else None
        self.device = MemoryTier("device", self.budgets["device"], layout, device, copier)
        self.host = MemoryTier("host", self.budgets["host"], layout, torch.device("cpu"), copier)
        self.memory = dict(zip(MEMORY_TIERS, (self.device, self.host), strict=True))
        self.storage: dict[Tier, TierBackend] = {
            tier: backend(config, self.budgets[tier], layout) for tier, backend in storage_classes.items()
        }
        self.backends: dict[Tier, TierBackend] = {**self.memory, **self.storage}
        self.total_slots = sum(backend.slots for backend in self.backends.values())

    def _require(self, tier: Tier, bytes_per_group: int) -> None:
        least = bytes_per_group * (len(self.layout.paged) or 1)
        if 0 < self.budgets[tier] < least:
            raise BudgetError(
                f"{tier}_budget is {format_size(self.budgets[tier])}, and this model needs at least {least} bytes "
                f"({format_size(least)}) at {self.layout.block_tokens} tokens a block: raise it, or lower block_tokens"
            )

    def __getitem__(self, tier: Tier) -> TierBackend:
        return self.backends[tier]

    def view(self, page: KVPage) -> torch.Tensor:
        """The blocks of a page that is in memory, as ``[level, token, number]``, without a copy."""
        return self.memory[page.tier].data[:, page.address]

    def read(self, page: KVPage, target: torch.Tensor) -> float:
        """Copy a page from the fastest tier that has it, and return how many seconds that took."""
        began = time.perf_counter()
        self.backends[page.tier].read_page(page.address, target)
        self.copier.drain()
        return time.perf_counter() - began

    def snapshot(self, page: KVPage, key: bytes | None) -> torch.Tensor | None:
        """A copy of a sealed page, made without the store's lock. ``None`` if it no longer has this key, or is lost."""
        blocks = torch.empty(self.layout.depth, *self.layout.block_shape, dtype=self.layout.dtype, device="cpu")
        while page.key == key and (addresses := page.addresses.copy()):
            tier = min(addresses, key=TIERS.index)
            uses = self._uses(tier, address := addresses[tier])
            if page.addresses.get(tier) != address:
                continue
            try:
                if tier in self.memory:
                    self.copier.copy_aside(zip(blocks, self.memory[tier].data[:, address], strict=True))
                else:
                    self.backends[tier].read_page(address, blocks)
            except StorageError:
                break
            # If the slot has changed hands meanwhile, these may be another page's bytes.
            if (self._uses(tier, address), page.key) == (uses, key):
                return blocks
        return None

    def _uses(self, tier: Tier, address: Address) -> int:
        return self.memory[tier].uses[address] if tier in self.memory else 0

    def remove(self, page: KVPage, *tiers: Tier) -> None:
        """Take a page out of those of ``tiers`` that have it. Call this inside ``Catalog.changing``."""
        for tier in tiers:
            if tier in page.addresses:
                self.backends[tier].release(page.addresses.pop(tier))

    def close(self) -> None:
        for backend in filter(None, (*self.backends.values(), self.remote)):
            backend.close()
