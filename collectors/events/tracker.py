"""One publisher's cache, as its events describe it, and how much of that is known for sure."""

from collections.abc import Iterator
from itertools import filterfalse

from ...forecast.evictions import SCALES, EvictedBlocks
from ...reports.tiers import Tier
from .block_set import BlockSet, TierCounters, tier_of
from .coalesce import SLICE, Change, CoalescedBatch
from .wire import Cleared, Hash, Message, Removed, Stored, Unreadable

MAX_POOLS = 16
# The largest prime below 2^60. An int of 60 bits takes 32 bytes in CPython, and one of 64 bits takes 48.
_MODULUS = 2**60 - 93
_MANY = 2
# What an event costs beyond its blocks, in blocks.
_OVERHEAD = 8


def _keys(hashes: list[Hash], salt: int) -> list[int]:
    return [((each % 2**64 if isinstance(each, int) else int.from_bytes(each)) + salt) % _MODULUS for each in hashes]


class Tracker:
    """The blocks held are always ones that really are cached; ``knows`` says whether they are all of them."""

    def __init__(self, max_blocks: int) -> None:
        self.max_blocks = max_blocks
        self.device = BlockSet("device", counts_copies=True)
        self.pools: dict[tuple[str, str | None, str | None], BlockSet] = {}
        self.traffic: dict[Tier | None, TierCounters] = {"device": TierCounters()}
        self.evicted = EvictedBlocks()
        self.grouped = False
        self.overflowed = False
        self.reloaded_tokens = 0
        self.gaps = 0
        self.malformed = 0
        # Told from the engine's page.
        self.capacity: int | None = None
        self.first_may_be_one = False
        # Changes whenever the events stop describing all that happened since they were last looked at.
        self.epoch = 0
        self.runs = 0
        self.next: int | None = None
        self.time = 0.0
        self._counted_to = 0
        self._missed = _MANY
        self._recovered: set[Tier | None] = set()
        self._disk_outlived_a_run = False

    def __len__(self) -> int:
        return self._resident() + len(self.evicted.stack)

    @property
    def from_origin(self) -> bool:
        """SGLang's batch 0 goes out at start-up, before anyone can have subscribed, and stores nothing."""
        return self._missed <= self.first_may_be_one

    def knows(self, tier: Tier) -> bool:
        return tier in self._recovered or (self.from_origin and not (tier == "disk" and self._disk_outlived_a_run))

    def recover(self, tier: Tier | None) -> None:
        self._recovered.add(tier)
        self.overflowed = False

    def restart(self) -> None:
        """The next batch is of a new run of the engine."""
        self.rewind()
        self.runs += 1
        self._begin_run()

    def rewind(self) -> None:
        """Start afresh. The next batch tells whether it is of a new run; if not, none is counted a second time."""
        self._forget()
        self.next = None

    def apply(self, message: Message, history: bool = False) -> Iterator[None]:
        """Take the next batch, yielding between slices. ``history`` is a replay of the time before tracking began."""
        if self.next is None:
            if message.sequence < self._counted_to and (not history or message.time > self.time):
                self._begin_run()
            self._missed = min(message.sequence, _MANY)
            self.epoch += history
        elif message.sequence != self.next:
            self._lose()
        self.next, self.time = message.sequence + 1, message.time
        # A whole history restores the totals from before a sidecar restart. Part of one would read as a burst.
        counted = message.sequence >= self._counted_to and (not history or self._missed < _MANY)
        self._counted_to = max(self._counted_to, self.next)

        # Depths are those from before the batch, so all of it is weighed before any of it takes effect.
        coalesced = CoalescedBatch()
        yield from self._coalesce(message, coalesced)
        done = 0
        for step in coalesced.steps:
            if self.next is None:  # Between two slices, a page showed that the engine has restarted.
                return
            if isinstance(step, Change):
                self._change(step, message.time, counted)
                done += len(step.removed) + len(step.stored)
            elif isinstance(step, Cleared):
                self._clear()
            else:
                self.malformed += 1
                if step.changed_blocks:
                    self._lose()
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
            pool = self.device if event.medium == "GPU" else self._pool(event)
            if pool is None:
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
                    coalesced.remove(pool, keys)
                    continue
                pool.block_tokens = event.block_size or pool.block_tokens
                coalesced.store(pool, keys)
                if pool is self.device:
                    self._note_returning_blocks(keys, hashes[start - 1] if start else event.parent_block_hash)

    def _note_returning_blocks(self, keys: list[int], parent: Hash | None) -> None:
        computed = uncached = list(filterfalse(self.device.blocks.__contains__, keys))
        for pool in self.pools.values():
            computed = list(filterfalse(pool.blocks.__contains__, computed))
        # A block that came up from a lower tier is among the engine's hits already.
        self.reloaded_tokens += (len(uncached) - len(computed)) * self.device.block_tokens
        if not computed or computed[0] not in self.evicted.stack:
            return
        if self.capacity:
            parent_key = None if parent is None else _keys([parent], 0)[0]
            self.evicted.recomputed(computed, parent_key, self.device.block_tokens, self.capacity)
        else:
            self.epoch += 1

    def _pool(self, event: Stored | Removed) -> BlockSet | None:
        medium = (event.medium or "gpu").lower()
        if medium == "gpu":
            return self.device
        key = (medium, event.locality, event.ownership)
        if key not in self.pools and len(self.pools) < MAX_POOLS:
            pool = self.pools[key] = BlockSet(tier_of(medium, event.locality), counts_copies=False)
            self.traffic.setdefault(pool.tier, TierCounters())
        return self.pools.get(key)

    def _change(self, change: Change, time: float, counted: bool) -> None:
        pool, stack = change.pool, self.evicted.stack
        traffic = self.traffic[pool.tier] if counted else None
        gone = pool.remove(change.removed, time, traffic)
        pool.store(change.stored, time)
        if traffic:
            traffic.removed += len(change.removed)
            traffic.stored += len(change.stored)

        room = self.max_blocks - self._resident()
        if room < 0:
            self.overflowed = True
            self._lose()
            return
        if pool is self.device:
            stack.limit = None
            stack.push_all(gone)
            stack.remove_all(change.stored)
        # One capacity deeper than the largest scale needs: a batch's evictions come before its returns leave the stack.
        stack.resize(min(room, SCALES[-1] * self.capacity) if self.capacity else room)

    def _resident(self) -> int:
        return len(self.device.blocks) + sum(len(pool.blocks) for pool in self.pools.values())

    def _clear(self) -> None:
        """vLLM's clear is its device pool's alone. SGLang's, known by its name for the medium, empties the host too."""
        self.evicted.clear()
        for pool in (self.device, *(pool for key, pool in self.pools.items() if key[0] == "cpu_pinned")):
            pool.clear()
            self.recover(pool.tier)

    def _begin_run(self) -> None:
        self._counted_to, self.overflowed = 0, False
        self._disk_outlived_a_run = "disk" in self.traffic  # Its files stay, and the new run does not announce them.

    def _lose(self) -> None:
        self._forget()
        self.gaps += 1
        self.epoch += 1

    def _forget(self) -> None:
        """Any block may have been removed unseen, so none is kept."""
        self._missed = _MANY
        self._recovered.clear()
        self.evicted.clear()
        for pool in (self.device, *self.pools.values()):
            pool.clear()
