"""The page, which is the unit that the engine places and moves."""

import itertools
from dataclasses import dataclass, field

from ...reports.tiers import MEMORY_TIERS, STORAGE_TIERS, TIERS, Tier
from ..tiers.base import Address


@dataclass(eq=False, slots=True)
class KVPage:
    """The blocks that hold one stretch of tokens, one block for each layer of a group.

    Until it is full, a page is an open tail: it can be written to, and it stays in memory. From then on it is sealed.
    It is in at most one memory tier, except during a demotion, and it may also have a copy in one storage tier.

    A page is altered only inside ``Catalog.changing``.
    """

    group: int
    index: int  # Its block number within its sequence.
    tokens: int = 0
    sealed: bool = False
    key: bytes | None = None  # None for a page that is private to the requests that hold it.
    addresses: dict[Tier, Address] = field(default_factory=dict)
    copy_unchecked: bool = False  # The stored copy may be bad, so it is written again before the page leaves memory.
    moving_to: Tier | None = None
    ref_count: int = 0  # The sequences that hold it. A page that none holds is idle.
    pins: int = 0  # The requests that have it among their protected recent blocks.
    last_used: int = 0
    resume_point: bool = False  # A later prompt may resume here, so it is kept when the attention window has passed.
    dropped: bool = False  # No longer in the cache, although a running transfer may still hold its slots.
    serial: int = field(default_factory=itertools.count().__next__)

    @property
    def tier(self) -> Tier:
        """The fastest tier that has it."""
        for tier in TIERS:
            if tier in self.addresses:
                return tier
        raise LookupError("the page is in no tier")

    @property
    def address(self) -> Address:
        """Its address in the fastest tier that has it."""
        return self.addresses[self.tier]

    @property
    def device_slot(self) -> int | None:
        return self.addresses.get("device")

    @property
    def on_device(self) -> bool:
        return "device" in self.addresses

    @property
    def in_memory(self) -> bool:
        return not self.addresses.keys().isdisjoint(MEMORY_TIERS)

    @property
    def stored_in(self) -> Tier | None:
        """The storage tier that has a copy of it."""
        return next(filter(self.addresses.__contains__, STORAGE_TIERS), None)

    @property
    def protected(self) -> bool:
        return self.pins > 0 and self.on_device and self.moving_to is None
