"""One medium of one publisher, such as its GPU or its CPU memory: its size, its blocks, and how sure they are."""

from typing import NamedTuple

from ....reports.tiers import Tier
from .block_set import BlockSet
from .tier_counters import TierCounters

# A medium counts as wholly known once the blocks that were seen to enter it fill this share of it.
_NEARLY_FULL = 0.98
# Removals are taken to mean that a medium is full only if the blocks that were seen to enter it fill this share.
_PLAUSIBLY_FULL = 0.1
_TIER_OF_MEDIUM: dict[str, Tier] = {
    "gpu": "device",
    "cpu": "host",
    "cpu_pinned": "host",
    "fs": "disk",
    "disk": "disk",
    "storage": "disk",
    "obj": "remote",
    "external": "remote",
}


def tier_of(medium: str, locality: str | None) -> Tier | None:
    tier = _TIER_OF_MEDIUM.get(medium)
    return "remote" if tier == "disk" and (locality or "").lower() == "remote" else tier


class StatedSize(NamedTuple):
    """A tier's size on the upstream's page. ``entries`` counts what its events count: blocks, or chunks of them."""

    tokens: int | None = None
    entries: int | None = None


class Occupancy(NamedTuple):
    """How many entries a medium holds. It is not ``exact`` if some may date from before the events that were seen."""

    entries: int
    exact: bool


class Medium:
    """One place that events name. An entry is what one hash stands for there: a block, or a chunk of blocks."""

    def __init__(self, tier: Tier | None, from_empty: bool, stated: StatedSize) -> None:
        self.tier = tier
        self.stated = stated
        self.counters = TierCounters()  # In entries.
        self.announced_tokens = 0  # An entry's length, if the events have shown it.
        self.has_removed = False
        self.shares_hashes = False  # Whether it was seen to store a block under the hash that the device uses.
        self.store_only = False  # Whether it has grown past belief without a removal, and is no longer tracked.
        self.begin(from_empty)

    def begin(self, from_empty: bool) -> None:
        """Forget all blocks, either because the medium is now empty or because events were lost."""
        self.contents = BlockSet(from_empty, counts_copies=self.tier == "device")
        self.confirmed = False  # Whether the page has shown that no block is missing from the contents.

    @property
    def entry_tokens(self) -> int:
        """An entry's length, or 0 if that is not known, so that it adds nothing to sums. That 0 is never exported."""
        tokens, entries = self.stated
        return self.announced_tokens or (tokens // entries if tokens and entries else 0)

    @property
    def capacity(self) -> int | None:
        """The size that the page states, in entries."""
        tokens, entries = self.stated
        by_tokens = tokens // self.entry_tokens if tokens and self.entry_tokens else None
        # A hybrid model's capacity in tokens is not its blocks times their length.
        return (entries or by_tokens) if self.tier == "device" else (by_tokens or entries)

    @property
    def size(self) -> int:
        """The capacity, or else the most that the medium was seen to hold, which is the same once it evicts."""
        return self.capacity or self.contents.peak_seen

    @property
    def size_in_tokens(self) -> int:
        return self.size * self.entry_tokens

    def hides_removals(self, third_party_cache: bool) -> bool:
        """Whether it may be dropping blocks without an event, as a lower tier that is not the upstream's own may."""
        return self.store_only or (third_party_cache and self.tier != "device" and not self.has_removed)

    def occupancy(self, evicts_only_when_full: bool, least_turnover: int) -> Occupancy | None:
        """What it holds, or ``None`` while that is unknown. ``least_turnover`` stands in for an unknown capacity."""
        contents, capacity = self.contents, self.capacity
        if contents.from_empty or self.confirmed:
            return Occupancy(contents.seen, exact=True)
        if capacity and evicts_only_when_full:
            # A prefix that stays in use is never stored again. But a medium that evicts has next to no empty space,
            # so when it had grown the most it was full, and its growth since then is known.
            if contents.removed >= capacity and contents.peak_seen >= _PLAUSIBLY_FULL * capacity:
                return Occupancy(max(capacity - contents.peak_growth + contents.growth, 0), exact=False)
        elif contents.removed - contents.removed_older >= max(self.size, least_turnover, 1):
            return Occupancy(contents.seen, exact=False)  # All that is left from before is what stays in use.
        if capacity and contents.peak_seen >= _NEARLY_FULL * capacity:
            return Occupancy(contents.seen, exact=False)
        return None

    def has_evicted_enough_for(self, scale: int) -> bool:
        """Whether every evicted block that a medium ``scale`` times as large would hold was seen to be evicted."""
        contents = self.contents
        if contents.from_empty:
            return True
        # Without a stated capacity, the size is known only once the blocks that were seen to enter begin to leave.
        size_is_known = self.capacity or contents.removed - contents.removed_older >= max(self.size // 2, 1)
        return bool(size_is_known) and contents.removed >= (scale - 1) * self.size
