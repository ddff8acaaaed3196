"""Which requests run now, and which wait for room."""

import threading
from collections import deque
from dataclasses import dataclass, field

from ..blocks.store import PageStore
from ..interrupts import interruptible


@dataclass(eq=False)
class Reservation:
    """What one request may come to hold."""

    rows: int
    tails: int  # pages that must stay in memory
    pages: int
    recent: int = 0  # the protected recent blocks a row that it was granted
    thread: int = field(default_factory=threading.get_ident)


class Admission:
    """First come, first served. A request waits, where running it could make it or another run out of room."""

    def __init__(self, store: PageStore) -> None:
        self._store = store
        self._changed = threading.Condition()
        self._running: list[Reservation] = []
        self._waiting: deque[Reservation] = deque()

    def enter(self, rows: int, tokens: int) -> Reservation:
        """Wait until ``rows`` sequences of ``tokens`` tokens fit beside those that run, or nothing else runs."""
        layout, counters = self._store.layout, self._store.counters
        blocks = [
            layout.blocks(min(tokens, (group.window or tokens) + 2 * layout.block_tokens)) for group in layout.groups
        ]
        reservation = Reservation(rows, tails=rows * len(blocks), pages=rows * sum(blocks))
        with self._changed:
            self._waiting.append(reservation)
            try:
                if not self._may_run(reservation):
                    counters.count_total(waiting_seqs=rows)
                    try:
                        with interruptible():
                            self._changed.wait_for(lambda: self._may_run(reservation))
                    finally:
                        counters.count_total(waiting_seqs=-rows)
            finally:
                self._waiting.remove(reservation)
                self._changed.notify_all()
            reservation.recent = max(
                0, min(self._store.config.protected_recent_blocks, self._device_left() // reservation.tails - 1)
            )
            self._running.append(reservation)
            counters.count_total(active_seqs=rows)
        return reservation

    def resize(self, reservation: Reservation, rows: int) -> None:
        with self._changed:
            self._store.counters.count_total(active_seqs=rows - reservation.rows)
            reservation.tails, reservation.pages = (
                pages // reservation.rows * rows for pages in (reservation.tails, reservation.pages)
            )
            reservation.rows = rows
            self._changed.notify_all()

    def leave(self, reservation: Reservation) -> None:
        with self._changed:
            self._running.remove(reservation)
            self._store.counters.count_total(active_seqs=-reservation.rows)
            self._changed.notify_all()

    def _device_left(self) -> int:
        return self._store.tiers.slots["device"] - sum(
            reservation.tails * (1 + reservation.recent) for reservation in self._running
        )

    def _may_run(self, reservation: Reservation) -> bool:
        # A thread that has a cache open would be waiting for itself.
        if any(other.thread == reservation.thread for other in self._running):
            return True
        slots = self._store.tiers.slots
        fits = reservation.tails <= self._device_left() + slots["host"] and (
            reservation.pages + sum(other.pages for other in self._running) <= sum(slots.values())
        )
        return self._waiting[0] is reservation and (fits or not self._running)
