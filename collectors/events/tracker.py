"""The tracker: one publisher's cache, as its KV events describe it."""

from collections.abc import Iterator
from itertools import filterfalse

from ...forecast.evictions import SCALES, EvictedBlocks
from ...reports.tiers import Tier
from .block_set import BlockSet, TierCounters, tier_of
from .coalesce import SLICE, Change, CoalescedBatch
from .run_state import RunState
from .wire import Cleared, Hash, Message, Removed, Stored, Unreadable

MAX_MEDIA = 16
# The largest prime below 2^60. An int of 60 bits takes 32 bytes in CPython, and one of 64 bits takes 48.
_MODULUS = 2**60 - 93
# The fixed work of one event, counted in blocks.
_OVERHEAD = 8


def _keys(hashes: list[Hash], salt: int) -> list[int]:
    return [((each % 2**64 if isinstance(each, int) else int.from_bytes(each)) + salt) % _MODULUS for each in hashes]


class Tracker:
    """Applies one publisher's batches to a set of blocks for each medium, and keeps the evicted blocks in order.

    Every tracked block really is cached. ``run.knows`` says whether the tracked blocks are all that is cached.
    """

    def __init__(self, max_blocks: int) -> None:
        self.max_blocks = max_blocks
        self.run = RunState()
        self.device = BlockSet("device", counts_copies=True)
        self.other_media: dict[tuple[str, str | None, str | None], BlockSet] = {}
        self.tier_counters: dict[Tier | None, TierCounters] = {"device": TierCounters()}
        self.evicted = EvictedBlocks()
        self.capacity: int | None = None  # The device's, in blocks, from the upstream's metrics page.
        self.grouped = False  # Whether events have named several cache groups, as a hybrid model's do.
        self.overflowed = False
        self.reloaded_tokens = 0
        self.gaps = 0
        self.malformed = 0

    def __len__(self) -> int:
        return self._resident() + len(self.evicted.stack)

    def recover(self, tier: Tier | None) -> None:
        """Treat a tier's contents as fully known again."""
        self.run.recover(tier)
        self.overflowed = False

    def restart(self) -> None:
        """The upstream has restarted, so the next batch belongs to a new run."""
        self.rewind()
        self.run.restarts += 1
        self._begin_run()

    def rewind(self) -> None:
        """Forget all blocks and the position. The next batch shows whether it belongs to a new run."""
        self._forget()
        self.run.next_sequence = None

    def apply(self, message: Message, history: bool = False) -> Iterator[None]:
        """Take the next batch, yielding between slices. ``history`` is a replay of the time before tracking began."""
        if self.run.next_sequence is None:
            if self.run.is_from_new_run(message.sequence, message.time, history):
                self._begin_run()
        elif message.sequence != self.run.next_sequence:
            self._note_gap()
        counted = self.run.advance(message.sequence, message.time, history)

        # The forecast needs each block's depth from before the batch, so the whole batch is read before any is applied.
        coalesced = CoalescedBatch()
        yield from self._coalesce(message, coalesced)
        done = 0
        for step in coalesced.steps:
            if self.run.next_sequence is None:  # Between two slices, a page showed that the upstream has restarted.
                return
            if isinstance(step, Change):
                self._change(step, message.time, counted)
                done += len(step.removed) + len(step.stored)
            elif isinstance(step, Cleared):
                self._clear()
            else:
                self.malformed += 1
                if step.changed_blocks:
                    self._note_gap()
            if (done := done + _OVERHEAD) >= SLICE:
                done = 0
                yield

    def _coalesce(self, message: Message, coalesced: CoalescedBatch) -> Iterator[None]:
        done = 0
        for event in message.events():
            if (done := done + _OVERHEAD) >= SLICE:
                done = 0
                yield
            if isinstance(event, (Cleared, Unreadable)):
                coalesced.interrupt(event)
                continue
            block_set = self.device if event.medium == "GPU" else self._block_set(event)
            if block_set is None:
                coalesced.interrupt(Unreadable(changed_blocks=True))
                continue
            salt, hashes = 0, event.block_hashes
            if event.group_idx:  # Hybrid models repeat a hash in each cache group, where it is another block.
                self.grouped, salt = True, event.group_idx * 0x9E3779B97F4A7C15
            for start in range(0, len(hashes), SLICE):
                if start:
                    yield
                keys = _keys(hashes[start : start + SLICE], salt)
                done += len(keys)
                if isinstance(event, Removed):
                    coalesced.remove(block_set, keys)
                    continue
                block_set.block_tokens = event.block_size or block_set.block_tokens
                coalesced.store(block_set, keys)
                if block_set is self.device:
                    self._note_returning_blocks(keys, hashes[start - 1] if start else event.parent_block_hash)

    def _note_returning_blocks(self, keys: list[int], parent: Hash | None) -> None:
        """Tell the forecast about stored blocks that had been evicted and were computed again."""
        computed = uncached = list(filterfalse(self.device.blocks.__contains__, keys))
        for block_set in self.other_media.values():
            computed = list(filterfalse(block_set.blocks.__contains__, computed))
        # A block that came up from a lower tier is among the upstream's own hits already.
        self.reloaded_tokens += (len(uncached) - len(computed)) * self.device.block_tokens
        if not computed or computed[0] not in self.evicted.stack:
            return
        if self.capacity:
            parent_key = None if parent is None else _keys([parent], 0)[0]
            self.evicted.recomputed(computed, parent_key, self.device.block_tokens, self.capacity)
        else:
            self.run.epoch += 1

    def _block_set(self, event: Stored | Removed) -> BlockSet | None:
        medium = (event.medium or "gpu").lower()
        if medium == "gpu":
            return self.device
        key = (medium, event.locality, event.ownership)
        if key not in self.other_media and len(self.other_media) < MAX_MEDIA:
            block_set = self.other_media[key] = BlockSet(tier_of(medium, event.locality), counts_copies=False)
            self.tier_counters.setdefault(block_set.tier, TierCounters())
        return self.other_media.get(key)

    def _change(self, change: Change, time: float, counted: bool) -> None:
        block_set, stack = change.block_set, self.evicted.stack
        tier_counters = self.tier_counters[block_set.tier] if counted else None
        gone = block_set.remove(change.removed, time, tier_counters)
        block_set.store(change.stored, time)
        if tier_counters:
            tier_counters.removed += len(change.removed)
            tier_counters.stored += len(change.stored)

        room = self.max_blocks - self._resident()
        if room < 0:
            self.overflowed = True
            self._note_gap()
            return
        if block_set is self.device:
            stack.limit = None
            stack.push_all(gone)
            stack.remove_all(change.stored)
        # The largest scale needs one capacity less than this. The extra is for a batch's evictions, which enter the
        # stack before its returning blocks leave it.
        stack.resize(min(room, SCALES[-1] * self.capacity) if self.capacity else room)

    def _resident(self) -> int:
        return len(self.device.blocks) + sum(len(block_set.blocks) for block_set in self.other_media.values())

    def _clear(self) -> None:
        """vLLM clears only its device. SGLang clears its host tier too, which it alone calls ``cpu_pinned``."""
        self.evicted.clear()
        for block_set in (
            self.device,
            *(block_set for key, block_set in self.other_media.items() if key[0] == "cpu_pinned"),
        ):
            block_set.clear()
            self.recover(block_set.tier)

    def _begin_run(self) -> None:
        self.overflowed = False
        self.run.begin(had_disk="disk" in self.tier_counters)

    def _note_gap(self) -> None:
        self._forget()
        self.gaps += 1
        self.run.epoch += 1

    def _forget(self) -> None:
        """Drop all blocks, since any of them may have been removed by an event that we did not see."""
        self.run.forget()
        self.evicted.clear()
        for block_set in (self.device, *self.other_media.values()):
            block_set.clear()
