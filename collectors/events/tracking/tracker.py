"""The tracker: one publisher's cache, as its KV events describe it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from ....forecast.evictions import SCALES
from ....forecast.sampling import HashSample
from ....reports.tiers import Tier
from ..wire import Cleared, Event, Message, Removed, Stored, Unreadable
from .block_set import BatchChanges
from .chunk_length import ChunkLength
from .coalesce import StoreStep, coalesce
from .medium import Medium, StatedSize, tier_of
from .returns import settle_returns
from .totals import EventTotals

MAX_MEDIA = 16
# A tier of unknown size that outgrows the device this many times without a removal is taken never to announce one.
_MAX_TIMES_THE_DEVICE = 16
# The kinds of cache in vLLM that keep each block of a request until the request ends.
_WHOLE_CONTEXT_KINDS = (None, "full_attention", "mla_attention", "sink_full_attention")
_RARE = 0.01
# A window ends after this many cache-fuls of stores. Its balance of tokens is slightly off for some kinds of request,
# and over a longer time that could outweigh the preemptions that the balance is there to measure.
_LONGEST_STRETCH = 32
_GROUP_SALT = 0x2545F4914F6CDD1


@dataclass
class StreamFaults:
    """How often a publisher's events were lost or unreadable, over all of its runs."""

    gaps: int = 0
    malformed: int = 0


@dataclass
class StatedTiers:
    """What the upstream's page says about its tiers."""

    sizes: dict[Tier, StatedSize] = field(default_factory=dict)
    # Whether the host tier is the upstream's own, which announces every removal and removes only to make room.
    own_host_tier: bool = False


class BlockWatcher(Protocol):
    """What follows a tracker's blocks, to compare them with other replicas'. It yields between slices of its work."""

    def begin_batch(self, message: Message) -> Iterator[None]: ...

    def stores_seen(self, events: list[Stored]) -> None:
        """The device's stores, before they are sampled."""

    def blocks_changed(self, tracker: "Tracker", changed: Mapping[Medium, BatchChanges]) -> Iterator[None]: ...

    def media_changed(self) -> Iterator[None]:
        """Media may have appeared or been emptied, or the sample thinned."""


class Tracker:
    """Applies the batches of one run to a ``Medium`` for each place that they name.

    Every tracked block really is cached. When there are more than ``max_blocks``, only a sample of them is tracked.
    """

    def __init__(self, max_blocks: int, faults: StreamFaults, watcher: BlockWatcher, disk_starts_empty: bool) -> None:
        self.max_blocks = max_blocks
        self.disk_starts_empty = disk_starts_empty
        self.sample = HashSample()
        self.stated_tiers = StatedTiers()
        self.device = Medium("device", True, StatedSize())
        self.lower: dict[tuple[str, str | None, str | None], Medium] = {}
        self.totals = EventTotals()
        self.unbroken = True  # Whether every event of the run has been seen.
        self.grouped = False  # Whether events have named several cache groups, as a hybrid model's do.
        self.kind: str | None = None  # The kind of cache that the events name, if they do.
        self.undecided_stores = 0  # Blocks that were announced again, and that may be either hits or second copies.
        self._faults = faults
        self._watcher = watcher
        self._all_stores = 0
        self._hits_among_stores = 0
        self._chunk_length = ChunkLength()

    def __len__(self) -> int:
        return sum(len(medium.contents) for medium in self.media)

    @property
    def media(self) -> list[Medium]:
        return [self.device, *self.lower.values()]

    @property
    def host(self) -> Medium | None:
        return next((medium for medium in self.lower.values() if medium.tier == "host"), None)

    @property
    def keeps_whole_contexts(self) -> bool:
        return self.kind in _WHOLE_CONTEXT_KINDS

    @property
    def is_one_list(self) -> bool:
        """Whether, as far as the events show, the device is one list of blocks that are evicted only to make room."""
        return self.keeps_whole_contexts and not self.grouped

    @property
    def announces_hits(self) -> bool:
        """Whether requests announce the blocks that they hit as stored, so often that it cannot be chance."""
        return self._hits_among_stores > _RARE * self._all_stores

    @property
    def blocks_needed(self) -> int:
        """How many blocks there are to track once the tiers are full, and have evicted enough for every scale."""
        return sum(medium.size * (SCALES[-1] if medium.tier in ("device", "host") else 1) for medium in self.media)

    def is_long_stretch(self, stored_tokens: int) -> bool:
        return stored_tokens >= _LONGEST_STRETCH * self.device.size_in_tokens > 0

    def set_stated_tiers(self, stated_tiers: StatedTiers) -> None:
        self.stated_tiers = stated_tiers
        for medium in self.media:
            medium.stated = self._stated_size(medium.tier)

    def lose_events(self) -> None:
        """Drop all blocks, since any of them may have been removed by an event that was not seen."""
        self.unbroken = False
        self.totals = EventTotals()
        for medium in self.media:
            medium.begin(from_empty=False)

    def decide_repeated_stores(self, are_hits: bool) -> None:
        """Settle what the prompts were that had been announced although they were cached already."""
        if are_hits:
            self._hits_among_stores += self.device.contents.drop_doubtful_copies(self.sample.weight)
        else:
            self.device.counters.stored += self.undecided_stores
        self.undecided_stores = 0

    def apply(self, message: Message, counted: bool = True) -> Iterator[None]:
        """Take the next batch, yielding between slices. Unless it is ``counted``, it moves no exported counter."""
        time = message.time
        yield from self._watcher.begin_batch(message)
        for events in message.event_slices():
            for step in coalesce(events):
                event = step.events[0] if isinstance(step, StoreStep) else step
                if isinstance(event, (Cleared, Unreadable)) or not (medium := self._medium(event)):
                    yield from self._settle(time, counted)
                    self._interrupt(event)
                    yield from self._watcher.media_changed()
                    yield
                elif isinstance(step, StoreStep):
                    self._store(medium, step, time)
                else:
                    medium.contents.changes.removed += len(event.block_hashes)
                    medium.contents.remove(self.sample.keys(event.block_hashes, _salt(event)))
            yield
        yield from self._settle(time, counted)
        yield from self.keep_to_the_limit()

    def count(self, message: Message) -> Iterator[None]:
        """Count the stores and removals of a batch that was applied without being counted."""
        for events in message.event_slices():
            for event in events:
                if isinstance(event, Stored) and (medium := self._medium(event)):
                    medium.counters.stored += len(event.block_hashes)
                elif isinstance(event, Removed) and (medium := self._medium(event)):
                    medium.counters.removed += len(event.block_hashes)
            yield

    def _medium(self, event: Stored | Removed) -> Medium | None:
        if event.medium == "GPU" or (name := (event.medium or "gpu").lower()) == "gpu":
            return self.device
        key = (name, event.locality, event.ownership)
        if key not in self.lower and len(self.lower) < MAX_MEDIA:
            tier = tier_of(name, event.locality)
            from_empty = self.unbroken and (tier != "disk" or self.disk_starts_empty)
            self.lower[key] = Medium(tier, from_empty, self._stated_size(tier))
        return self.lower.get(key)

    def _stated_size(self, tier: Tier | None) -> StatedSize:
        return self.stated_tiers.sizes.get(tier, StatedSize()) if tier else StatedSize()

    def _store(self, medium: Medium, step: StoreStep, time: float) -> None:
        contents, first = medium.contents, step.events[0]
        self._learn_from(medium, step)
        keys = [] if medium.store_only else self.sample.keys(step.hashes, _salt(first))
        self._all_stores += len(step.hashes)
        if medium is not self.device or (contents.holds_none(keys) and not self.announces_hits):
            contents.changes.stored += len(step.hashes)
            contents.store(keys, time)
        else:
            for event in step.events:
                self._store_unless_a_hit(event, time)

    def _store_unless_a_hit(self, event: Stored, time: float) -> None:
        """A request may announce its hits as a store of the prompt's beginning, which then is all cached already."""
        contents, weight, blocks = self.device.contents, self.sample.weight, len(event.block_hashes)
        keys = self.sample.keys(event.block_hashes, _salt(event))
        if event.parent_block_hash is None and self.announces_hits and blocks:
            # A prompt with no block in the sample cannot be judged, so those with one stand in for it.
            blocks = round(blocks / (1 - (1 - 1 / weight) ** blocks)) if keys else 0
            contents.balance_is_exact &= weight == 1
        if event.parent_block_hash is not None or not keys or not contents.holds_all(keys):
            contents.changes.stored += blocks
            contents.store(keys, time)
        elif self.announces_hits:
            self._hits_among_stores += blocks
        else:
            contents.changes.announced_again += blocks
            contents.store_doubtfully(keys)

    def _learn_from(self, medium: Medium, step: StoreStep) -> None:
        """Note what stores show about the kind of cache, and about the length of the medium's entries."""
        first, chunk_length = step.events[0], self._chunk_length
        self.grouped |= bool(first.group_idx)
        medium.announced_tokens = max(medium.announced_tokens, first.block_size or 0)
        if medium is self.device:
            self._watcher.stores_seen(step.events)
            if self.keeps_whole_contexts:
                self.kind = first.kv_cache_spec_kind or self.kind
            if chunk_length.wants_stores and not first.group_idx:
                chunk_length.device_stored(step.events)
        elif not medium.entry_tokens and not first.group_idx:
            # vLLM's offload events give a length of 0. Events that give none are taken to count the device's blocks.
            if first.block_size == 0 and not chunk_length.blocks:
                chunk_length.chunks_stored(step.hashes)
            blocks = 1 if first.block_size is None else chunk_length.blocks
            medium.announced_tokens = (blocks or 0) * self.device.entry_tokens

    def _interrupt(self, event: Event) -> None:
        if isinstance(event, Cleared):
            # vLLM clears only its device. SGLang clears its host tier too, which it alone calls cpu_pinned.
            for medium in (self.device, *(medium for key, medium in self.lower.items() if key[0] == "cpu_pinned")):
                medium.begin(from_empty=True)
            return
        self._faults.malformed += 1
        if not isinstance(event, Unreadable) or event.changed_blocks:
            self._faults.gaps += 1
            self.lose_events()

    def _settle(self, time: float, counted: bool) -> Iterator[None]:
        """Work out what the events since the last call mean for the counts and the forecast."""
        weight, changed = self.sample.weight, []
        for medium in self.media:
            changes = medium.contents.changes
            if not (changes.stored or changes.removed or changes.announced_again):
                continue
            changed.append((medium, changes))
            medium.contents.end_batch(weight)
            if counted:
                medium.counters.stored += changes.stored
                medium.counters.removed += changes.removed
                self.undecided_stores += changes.announced_again
                if changes.store_times:
                    medium.counters.lived(changes.store_times, time, weight)
        yield from self._watcher.blocks_changed(self, dict(changed))
        yield from settle_returns(self.totals, self.device, list(self.lower.values()), dict(changed), weight)
        for medium, changes in changed:
            self._check_belief(medium, changes.removed > 0)

    def _check_belief(self, medium: Medium, removed: bool) -> None:
        """Stop believing a medium that seems to hold more than it can."""
        contents, capacity, device = medium.contents, medium.capacity, self.device
        medium.has_removed |= removed
        if medium is device:
            if capacity and contents.seen > capacity and contents.has_doubtful_copies:
                self.decide_repeated_stores(are_hits=True)
        elif medium.store_only and removed:
            medium.store_only = False
            medium.begin(from_empty=False)
        elif not (medium.has_removed or medium.store_only):
            is_bounded = medium.tier == "host" and self.stated_tiers.own_host_tier
            if not capacity and not is_bounded and (device.capacity or device.has_removed):
                capacity = round(_MAX_TIMES_THE_DEVICE * device.size / (self.blocks_in_entry(medium) or 1))
            if capacity and contents.seen > capacity:
                medium.store_only = True
                medium.begin(from_empty=False)

    def blocks_in_entry(self, medium: Medium) -> float | None:
        """How many of the device's blocks make one of the medium's entries, if that is known."""
        if medium is self.device or not self.device.entry_tokens:
            return 1
        return medium.entry_tokens / self.device.entry_tokens or None

    def keep_to_the_limit(self) -> Iterator[None]:
        """Thin the sample when the blocks outgrow the limit, and at once by as much as a full cache will need."""
        while max(len(self), (self.device.capacity or 0) // self.sample.weight) > self.max_blocks:
            needed = self.blocks_needed
            weight = 2 * self.sample.weight
            while needed > weight * self.max_blocks:
                weight *= 2
            sample = HashSample(weight)
            for medium in self.media:
                yield from medium.contents.thin(sample)
            self.sample = sample
        yield from self._watcher.media_changed()


def _salt(event: Stored | Removed) -> int:
    """Hybrid models repeat a hash in each cache group, where it is another block."""
    return (event.group_idx or 0) * _GROUP_SALT
