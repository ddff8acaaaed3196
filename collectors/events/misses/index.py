"""The index of which replicas hold each sampled block, and of how each block that none holds was lost."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass, field

from ....forecast.recent import RecentKeys
from ....forecast.sampling import HashSample
from ....reports.types import MissCause

# What the history of losses holds for a block, by value.
_LOSSES: tuple[MissCause, ...] = ("first_seen", "evicted", "cleared")


@dataclass(eq=False, slots=True)
class Holder:
    """One medium of one replica. ``duplicates`` are the sampled blocks of a device that another device holds too."""

    bit: int
    is_device: bool
    duplicates: int = 0


@dataclass(slots=True)
class Origins:
    """Blocks that entered a medium, by where they had been. ``met`` has the bits of all that held any of them."""

    by_cause: dict[MissCause, list[int]] = field(default_factory=dict)
    met: int = 0


class BlockIndex:
    """The blocks of the replicas that can be compared. Each has a mask, with a bit for each of its holders.

    Adding or removing a block twice does no harm. The history of ``losses`` may be shared with other indexes.
    """

    def __init__(self, losses: RecentKeys) -> None:
        self.sample = HashSample()
        self._masks: dict[int, int] = {}
        self._holders: dict[int, Holder] = {}
        self._devices = 0
        self._losses = losses
        self._salt = random.getrandbits(60)

    def add_holder(self, is_device: bool) -> Holder:
        bit = next(bit for place in itertools.count() if (bit := 1 << place) not in self._holders)
        self._devices |= bit * is_device
        return self._holders.setdefault(bit, Holder(bit, is_device))

    def remove_holder(self, holder: Holder) -> None:
        """Free the bit of a holder whose blocks have all left."""
        del self._holders[holder.bit]
        self._devices &= ~holder.bit

    def held_by(self, holder: Holder, keys: list[int]) -> set[int]:
        masks, bit = self._masks, holder.bit
        return {key for key in keys if masks.get(key, 0) & bit}

    def has_seen(self, key: int) -> bool:
        return key in self._masks or self._losses.get([key ^ self._salt]) != [0]

    def enter(self, holder: Holder, keys: list[int], own: int) -> Origins:
        """Add blocks to a holder. ``own`` has the bits of all the holders of its replica."""
        masks, bit, others, met = self._masks, holder.bit, ~own, 0
        elsewhere, evicted, unheld = list[int](), list[int](), list[int]()
        for key in keys:
            mask = masks.get(key)
            if mask is None:
                masks[key] = bit
                unheld.append(key)
                continue
            met |= mask
            # One that only this replica holds has left the device, if only earlier in the same batch.
            (elsewhere if mask & others else evicted).append(key)
            if not mask & bit:
                masks[key] = mask | bit
                self._count_copy(holder, mask, 1)
        found: tuple[list[int], ...] = ([], evicted, [])
        for key, loss in zip(unheld, self._losses.get(map(self._salt.__xor__, unheld)), strict=True):
            found[loss].append(key)
        return Origins({"other_replica": elsewhere, **dict(zip(_LOSSES, found, strict=True))}, met)

    def leave(self, holder: Holder, keys: list[int], cause: MissCause) -> None:
        """Take blocks from a holder. Those that no other holds are lost, to this ``cause``."""
        masks, bit, lost = self._masks, holder.bit, []
        for key in keys:
            mask = masks.pop(key, bit)
            if mask == bit:
                lost.append(key ^ self._salt)
            elif mask & bit:
                masks[key] = mask ^ bit
                self._count_copy(holder, mask ^ bit, -1)
            else:
                masks[key] = mask
        self._losses.put(lost, _LOSSES.index(cause))

    def thin(self, sample: HashSample) -> Iterator[None]:
        """Forget the blocks outside ``sample``. It yields between slices of the work."""
        self._masks = yield from sample.thin(self._masks)
        duplicates = dict.fromkeys(self._holders, 0)
        for number, mask in enumerate(self._masks.values()):
            devices = mask & self._devices
            if devices.bit_count() > 1:
                while devices:
                    duplicates[lowest := devices & -devices] += 1
                    devices ^= lowest
            if number % 2048 == 0:
                yield
        for bit, holder in self._holders.items():
            holder.duplicates = duplicates[bit]
        self.sample = sample

    def _count_copy(self, holder: Holder, other_holders: int, change: int) -> None:
        if holder.is_device and (devices := other_holders & self._devices):
            holder.duplicates += change
            if only_other := self._holders.get(devices):
                only_other.duplicates += change
