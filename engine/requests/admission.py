"""Which requests run now, and which wait for room."""

import threading
from collections import deque
from dataclasses import dataclass, field

from ..blocks.store import Store
from ..interrupts import interruptible


@dataclass(eq=False)
class Claim:
    """What one request may come to hold."""

    rows: int
    tails: int  # pages that must stay in memory
    pages: int
    recent: int = 0  # the protected recent blocks a row that it was granted
    thread: int = field(default_factory=threading.get_ident)


class Admission:
    """First come, first served. A request waits, where running it could make it or another run out of room."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._changed = threading.Condition()
        self._running: list[Claim] = []
        self._waiting: deque[Claim] = deque()

    def enter(self, rows: int, tokens: int) -> Claim:
        """Wait until ``rows`` sequences of ``tokens`` tokens fit beside those that run, or nothing else runs."""
        layout, ledger = self._store.layout, self._store.ledger
        blocks = [
            layout.blocks(min(tokens, (group.window or tokens) + 2 * layout.block_tokens)) for group in layout.groups
        ]
        claim = Claim(rows, tails=rows * len(blocks), pages=rows * sum(blocks))
        with self._changed:
            self._waiting.append(claim)
            try:
                if not self._may_run(claim):
                    ledger.count_total(waiting_seqs=rows)
                    try:
                        with interruptible():
                            self._changed.wait_for(lambda: self._may_run(claim))
                    finally:
                        ledger.count_total(waiting_seqs=-rows)
            finally:
                self._waiting.remove(claim)
                self._changed.notify_all()
            claim.recent = max(
                0, min(self._store.config.protected_recent_blocks, self._device_left() // claim.tails - 1)
            )
            self._running.append(claim)
            ledger.count_total(active_seqs=rows)
        return claim

    def resize(self, claim: Claim, rows: int) -> None:
        with self._changed:
            self._store.ledger.count_total(active_seqs=rows - claim.rows)
            claim.tails, claim.pages = (pages // claim.rows * rows for pages in (claim.tails, claim.pages))
            claim.rows = rows
            self._changed.notify_all()

    def leave(self, claim: Claim) -> None:
        with self._changed:
            self._running.remove(claim)
            self._store.ledger.count_total(active_seqs=-claim.rows)
            self._changed.notify_all()

    def _device_left(self) -> int:
        return self._store.tiers.slots["device"] - sum(claim.tails * (1 + claim.recent) for claim in self._running)

    def _may_run(self, claim: Claim) -> bool:
        # A thread that has a cache open would be waiting for itself.
        if any(other.thread == claim.thread for other in self._running):
            return True
        slots = self._store.tiers.slots
        fits = claim.tails <= self._device_left() + slots["host"] and (
            claim.pages + sum(other.pages for other in self._running) <= sum(slots.values())
        )
        return self._waiting[0] is claim and (fits or not self._running)
