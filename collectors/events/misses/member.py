"""One replica's part in its group: keeping the index true to its tracker, and finding the cause of each store."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from itertools import chain, filterfalse
from typing import TYPE_CHECKING, NamedTuple

from ....forecast.sampling import slices
from ....reports.types import MissCause
from ..run import PublisherRun
from ..tracking.block_set import BatchChanges, BlockSet
from ..tracking.medium import Medium
from ..tracking.totals import CauseTotals
from ..tracking.tracker import Tracker
from ..wire import Message, Stored
from .group import HashFamily, Knowledge, ReplicaGroup
from .index import BlockIndex, Holder
from .inspection import ChangedBlocks, inspect_batch

if TYPE_CHECKING:
    from .comparison import Comparison


class _Indexed(NamedTuple):
    """The block set that a holder stands for in the index."""

    holder: Holder
    contents: BlockSet


class Member:
    """A replica, as the comparison sees it. It is the watcher of each of the replica's trackers.

    A page can move it to another group or run at any moment, even in the middle of a batch. The index follows only
    in ``update_index``, which runs between batches.
    """

    def __init__(self, name: str, comparison: "Comparison", current_run: Callable[[], PublisherRun]) -> None:
        self.name = name
        self.group: ReplicaGroup | None = None
        self.family = HashFamily()
        self.knowledge: Knowledge = "awaited"
        self.bits = 0  # Those of its holders.
        self.has_served = False  # Whether its page shows a lookup.
        self.third_party_cache = False
        self._comparison = comparison
        self._current_run = current_run
        self._present: tuple[ReplicaGroup, Tracker] | None = None  # Where it counts as a member.
        self._in_index: tuple[BlockIndex, Tracker] | None = None
        self._indexed: dict[Medium, _Indexed] = {}
        self._changes: list[ChangedBlocks] = []
        self._stored_blocks = self._inspected_blocks = 0

    @property
    def sampled_duplicates(self) -> int:
        return sum(each.holder.duplicates for each in self._indexed.values())

    @property
    def lacks_tokens(self) -> bool:
        return 2 * self._inspected_blocks < self._stored_blocks

    def refresh(self, is_running: bool = True) -> None:
        """Bring the group up to date with this replica's run. One that is not running holds nothing."""
        run = self._current_run()
        present = (self.group, run.tracker) if self.group and is_running else None
        if present != self._present:
            if self._present:
                self._present[0].remove(self)
            if present:
                present[0].add(self)
            self._present = present
            self._comparison.outdated.add(self)
        self.update_knowledge()

    def update_knowledge(self) -> None:
        state = self._current_run().state
        is_known = state == "known" or (state == "unknown" and not self.has_served)
        self.knowledge = "known" if is_known else "lost" if state == "warming" else "awaited"
        if self._present:
            self._present[0].set_knowledge(self, self.knowledge)

    def update_index(self) -> Iterator[None]:
        """Make the index hold this replica's present blocks, and no others of its own."""
        self._comparison.outdated.discard(self)
        target = (self._present[0].index, self._present[1]) if self._present else None
        if target != self._in_index:
            for medium in list(self._indexed):
                yield from self._withdraw(medium, "cleared")
            self._in_index = target
        yield from self.media_changed()

    def begin_batch(self, message: Message) -> Iterator[None]:
        self.refresh()
        yield from self._comparison.update_indexes()
        self._changes = []
        if self._in_index and (finder := self._comparison.change_finder):
            found = yield from inspect_batch(finder, message, self._in_index[0], self.family.scope)
            self._changes = found.changes
            self._inspected_blocks += found.blocks

    def stores_seen(self, events: list[Stored]) -> None:
        if not self._present:
            return
        self.family.has_stored = True
        # A single block after another is nearly always generated text, which no other replica has.
        landmarks: list[Hashable] = [
            event.block_hashes[0] if event.parent_block_hash is None else event.parent_block_hash
            for event in events
            if len(event.block_hashes) > (event.parent_block_hash is not None)
        ]
        self._present[0].note_landmarks(self, landmarks)

    def blocks_changed(self, tracker: Tracker, changed: Mapping[Medium, BatchChanges]) -> Iterator[None]:
        if not self._in_index or self._in_index[1] is not tracker:
            tracker.totals.causes.uncompared += bool(changed)
            return
        index = self._in_index[0]
        # The device is first, so its stores meet the lower tiers as they were before the batch.
        indexed = [
            (each, changed[medium])
            for medium in tracker.media
            if medium in changed and (each := self._indexed.get(medium)) and each.contents is medium.contents
        ]
        for (holder, _), changes in indexed:
            entered, weight = index.sample.within(changes.entered), index.sample.weight
            if holder.is_device:
                self._stored_blocks += changes.stored
                if weight > 1:
                    unsampled = changes.stored - weight * len(entered)
                    tracker.totals.causes.missed_by_sample += unsampled * tracker.device.entry_tokens
            for keys in slices(entered):
                if holder.is_device:
                    self._find_causes(tracker, index, holder, keys)
                else:
                    index.enter(holder, keys, self.bits)
                yield
        for (holder, contents), changes in indexed:
            for keys in slices(index.sample.within(changes.left)):
                index.leave(holder, list(filterfalse(contents.blocks.__contains__, keys)), "evicted")
                yield

    def media_changed(self) -> Iterator[None]:
        self.update_knowledge()
        if not self._in_index:
            return
        index, tracker = self._in_index
        if tracker.sample.weight > index.sample.weight:
            yield from index.thin(tracker.sample)
        for medium in tracker.media:
            indexed = self._indexed.get(medium)
            if indexed and (indexed.contents is not medium.contents or not tracker.is_one_list):
                # After a gap, a block that comes back here was most likely evicted in it.
                yield from self._withdraw(medium, "cleared" if medium.contents.from_empty else "evicted")
            if medium not in self._indexed and self._can_be_trusted(tracker, medium):
                yield from self._admit(index, medium)

    def _can_be_trusted(self, tracker: Tracker, medium: Medium) -> bool:
        """Whether a medium holds the blocks that it has announced, and holds them for this replica alone."""
        if medium is tracker.device:
            return tracker.is_one_list
        hides_removals = medium.hides_removals(self.third_party_cache)
        return medium.tier in ("host", "disk") and tracker.is_one_list and not hides_removals

    def _admit(self, index: BlockIndex, medium: Medium) -> Iterator[None]:
        contents, holder = medium.contents, index.add_holder(is_device=medium.tier == "device")
        self._indexed[medium] = _Indexed(holder, contents)
        self.bits |= holder.bit
        for keys in slices(index.sample.within(chain(contents.evicted, contents.making_room))):
            index.leave(holder, keys, "evicted")
            yield
        for keys in slices(index.sample.within(contents.blocks)):
            self._met(index.enter(holder, keys, self.bits).met)
            yield

    def _withdraw(self, medium: Medium, cause: MissCause) -> Iterator[None]:
        assert self._in_index
        index, (holder, contents) = self._in_index[0], self._indexed.pop(medium)
        # The set may have been replaced in the middle of a batch, whose removals the index has then not seen.
        for keys in slices(index.sample.within(chain(contents.blocks, contents.changes.left))):
            index.leave(holder, keys, cause)
            yield
        index.remove_holder(holder)
        self.bits &= ~holder.bit

    def _met(self, bits: int) -> None:
        if self._present:
            self.family.has_stored = True
            self._present[0].note_holders(self, bits)

    def _find_causes(self, tracker: Tracker, index: BlockIndex, device: Holder, keys: list[int]) -> None:
        totals, weight = tracker.totals.causes, index.sample.weight
        tokens = weight * tracker.device.entry_tokens
        below = {
            each: index.held_by(holder, keys) for each, (holder, _) in self._indexed.items() if holder is not device
        }
        origins = index.enter(device, keys, self.bits)
        self._met(origins.met)
        for cause, found in origins.by_cause.items():
            totals.stored[cause] += len(found) * tokens
            for medium, held in below.items():
                reloadable = held.intersection(found)
                totals.below[cause] += len(reloadable) * (weight * medium.entry_tokens or tokens)
                found = list(filterfalse(reloadable.__contains__, found))
        if self._changes:
            self._count_changes(totals, set(origins.by_cause["first_seen"]), weight, tokens)

        group = self._present[0] if self._present else None
        if group is None or "lost" in (group.knowledge, self.knowledge):
            totals.uncompared += 1
        else:
            group.sampled_stores += len(keys)
            totals.blind_tokens += len(keys) * tokens * (group.knowledge == "awaited")

    def _count_changes(self, totals: CauseTotals, new: set[int], weight: int, tokens: int) -> None:
        for change in self._changes:
            if not (repeated := new & change.keys):
                continue
            new -= repeated
            totals.stored["changed_prefix"] += len(repeated) * tokens
            if change.position is not None:
                # A run with no block in the sample cannot be judged, so those with one stand in for it.
                totals.positions[_rounded(change.position)] += round(1 / (1 - (1 - 1 / weight) ** change.blocks))
                change.position = None


def _rounded(position: int) -> int:
    """Rounded up to five significant bits, so that there are few positions to count, and each stays in its bucket."""
    unit = 1 << max(position.bit_length() - 5, 0)
    return -(-position // unit) * unit
