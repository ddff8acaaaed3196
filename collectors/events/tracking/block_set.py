"""The blocks of one medium, as far as an unbroken series of events shows them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import repeat

from ....forecast.evictions import EvictedBlocks
from ....forecast.sampling import HashSample


@dataclass(slots=True)
class BatchChanges:
    """What the current batch has done to a medium. The three numbers cover all blocks, and the lists the sample."""

    stored: int = 0
    removed: int = 0
    announced_again: int = 0
    entered: list[int] = field(default_factory=list)
    left: list[int] = field(default_factory=list)
    store_times: list[float] = field(default_factory=list)  # Of the blocks that left, where their store was seen.
    left_before_last_store: int | None = None


class BlockSet:
    """The sampled blocks that were stored since this set began, and those that were evicted since.

    A set that began ``from_empty`` has all that the medium holds. Any other lacks the blocks that were there before.
    With ``counts_copies``, a block that was stored twice stays until it has been removed twice.
    """

    def __init__(self, from_empty: bool, counts_copies: bool) -> None:
        self.from_empty = from_empty
        self.blocks: dict[int, float] = {}  # The time of each one's store.
        self.evicted = EvictedBlocks()
        self.making_room: list[int] = []  # The latest evictions, whose space no store has taken yet.
        self.changes = BatchChanges()
        self.balance_is_exact = True  # False once the number of stores has had to be estimated.
        # These cover all blocks and not just the sample, and are brought up to date after each batch.
        self.growth = 0  # How many more blocks the medium holds than when this set began.
        self.seen = 0  # How many of its blocks were stored since then.
        self.peak_growth = 0
        self.peak_seen = 0
        self.removed = 0
        self.removed_older = 0  # Those of them that were stored before this set began.

        self._counts_copies = counts_copies
        self._copies: dict[int, int] = {}
        self._doubtful_copies: dict[int, int] = {}
        self._all_copies = 0
        self._all_doubtful = 0
        self._stores_without_effect = 0
        self._balance = 0  # Stores less removals, as the events announced them.
        self._corrections = 0  # How many sampled blocks the balance has been corrected for.

    def __len__(self) -> int:
        return len(self.blocks) + len(self.making_room) + len(self.evicted)

    @property
    def has_doubtful_copies(self) -> bool:
        return self._all_doubtful > 0

    def holds_all(self, keys: list[int]) -> bool:
        return all(map(self.blocks.__contains__, keys))

    def holds_none(self, keys: list[int]) -> bool:
        return self.blocks.keys().isdisjoint(keys)

    def store(self, keys: list[int], time: float) -> None:
        blocks, changes = self.blocks, self.changes
        changes.left_before_last_store = len(changes.left)
        for key in keys:
            if key not in blocks:
                blocks[key] = time
                changes.entered.append(key)
            elif self._counts_copies:
                self._copies[key] = self._copies.get(key, 0) + 1
                self._all_copies += 1
            else:
                self._stores_without_effect += 1

    def store_doubtfully(self, keys: list[int]) -> None:
        """Count second copies that may turn out to be hits, which some requests announce as stores."""
        for key in keys:
            self._doubtful_copies[key] = self._doubtful_copies.get(key, 0) + 1
        self._all_doubtful += len(keys)

    def drop_doubtful_copies(self, weight: int) -> int:
        """Take back those copies, and return how many blocks they stood for."""
        dropped = weight * self._all_doubtful
        self._balance -= dropped
        self._corrections += self._all_doubtful * (weight > 1)
        self._doubtful_copies, self._all_doubtful = {}, 0
        self._recount(weight)
        return dropped

    def remove(self, keys: list[int]) -> None:
        changes, copies = self.changes, self._copies
        if not self._doubtful_copies and (not copies or copies.keys().isdisjoint(keys)):
            changes.left += keys
            changes.store_times += [time for time in map(self.blocks.pop, keys, repeat(None)) if time is not None]
            return
        for key in keys:
            if copies and key in copies:
                self._all_copies -= _take_one(copies, key)
            elif (time := self.blocks.pop(key, None)) is not None:
                changes.left.append(key)
                changes.store_times.append(time)
            elif key in self._doubtful_copies:
                self._all_doubtful -= _take_one(self._doubtful_copies, key)
            else:
                changes.left.append(key)

    def end_batch(self, weight: int) -> None:
        """Add up the batch's changes, given that each sampled block stands for ``weight`` blocks."""
        changes, self.changes = self.changes, BatchChanges()
        unknown = len(changes.left) - len(changes.store_times)
        self.removed += changes.removed
        if not self.from_empty:
            self.removed_older += weight * unknown
        # A set that has every block knows that the removal of any other changed nothing.
        without_effect = self._stores_without_effect, unknown * self.from_empty
        self._balance += changes.stored + changes.announced_again - changes.removed
        self._balance += weight * (without_effect[1] - without_effect[0])
        self._corrections += sum(without_effect) * (weight > 1)
        self._stores_without_effect = 0
        self._recount(weight)

    def _recount(self, weight: int) -> None:
        """Bring the counts up to date: from the balance, which is usually exact, or else from the sample."""
        held = len(self.blocks) + self._all_copies + self._all_doubtful
        by_sample = weight * held - self.removed_older
        noise = math.sqrt((weight - 1) * (weight * (held + 1) + self.removed_older))
        balance_is_better = self.balance_is_exact and self._corrections <= held
        agrees = abs(self._balance - by_sample) <= 5 * noise
        self.growth = self._balance if balance_is_better and agrees else by_sample
        self.seen = max(self.growth + self.removed_older, 0)
        doubtful = weight * self._all_doubtful
        self.peak_growth = max(self.peak_growth, self.growth - doubtful)
        self.peak_seen = max(self.peak_seen, self.seen - doubtful)

    def thin(self, sample: HashSample) -> Iterator[None]:
        """Forget the blocks outside ``sample``. It yields between slices of the work."""
        self.blocks = yield from sample.thin(self.blocks)
        self.making_room = list((yield from sample.thin(dict.fromkeys(self.making_room))))
        self._copies = yield from sample.thin(self._copies)
        self._doubtful_copies = yield from sample.thin(self._doubtful_copies)
        self._all_copies, self._all_doubtful = sum(self._copies.values()), sum(self._doubtful_copies.values())
        yield from self.evicted.thin(sample)


def _take_one(counts: dict[int, int], key: int) -> int:
    if counts[key] == 1:
        del counts[key]
    else:
        counts[key] -= 1
    return 1
