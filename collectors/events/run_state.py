"""How far kvgauge has followed one run of a publisher, and what it can therefore be sure of."""

from ...reports.tiers import Tier

# Stands for any number of missed batches above one.
_MANY = 2


class RunState:
    """The position in a publisher's numbered batches, and the tiers whose contents are fully known.

    A run lasts from one start of the upstream to the next. Its batches are numbered from 0.
    """

    def __init__(self) -> None:
        self.next_sequence: int | None = None  # None until a batch has been taken.
        self.last_batch_time = 0.0
        self.restarts = 0
        # Changes whenever events may have been lost or misjudged. The forecast skips the time across a change.
        self.epoch = 0
        # SGLang's batch 0 goes out before anyone can subscribe, and stores nothing, so missing it costs nothing.
        self.first_batch_is_empty = False
        self._counted_up_to = 0  # Batches before this one are in the counters already, and a replay must not add them.
        self._missed_batches = _MANY
        self._recovered: set[Tier | None] = set()
        self._disk_has_older_blocks = False

    @property
    def first_needed_batch(self) -> int:
        """The number of the earliest batch that can hold events."""
        return 1 if self.first_batch_is_empty else 0

    @property
    def followed_from_start(self) -> bool:
        return self._missed_batches <= self.first_needed_batch

    def knows(self, tier: Tier) -> bool:
        """Whether the tracked blocks of ``tier`` are all that it holds."""
        if tier in self._recovered:
            return True
        return self.followed_from_start and not (tier == "disk" and self._disk_has_older_blocks)

    def recover(self, tier: Tier | None) -> None:
        self._recovered.add(tier)

    def forget(self) -> None:
        self._missed_batches = _MANY
        self._recovered.clear()

    def begin(self, had_disk: bool) -> None:
        """A new run starts. The files of a disk tier outlive a restart, and the new run does not announce them."""
        self._counted_up_to, self._disk_has_older_blocks = 0, had_disk

    def is_from_new_run(self, sequence: int, time: float, history: bool) -> bool:
        """Whether a first batch whose number was seen before is a new one, and not a replay of the old one."""
        return sequence < self._counted_up_to and (not history or time > self.last_batch_time)

    def advance(self, sequence: int, time: float, history: bool) -> bool:
        """Move past a batch, and return whether its stores and removals are to be counted."""
        if self.next_sequence is None:
            self._missed_batches = min(sequence, _MANY)
            if history:
                self.epoch += 1
        self.next_sequence, self.last_batch_time = sequence + 1, time
        # A whole history restores the totals from before a sidecar restart. Part of one would read as a burst.
        partial_history = history and self._missed_batches == _MANY
        counted = sequence >= self._counted_up_to and not partial_history
        self._counted_up_to = max(self._counted_up_to, self.next_sequence)
        return counted
