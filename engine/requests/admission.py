"""Admission, which decides which requests run now and which wait for room."""

import threading
from collections import deque
from dataclasses import dataclass, field

from ..blocks.store import PageStore
from ..interrupts import interruptible
from .handle import check_not_cancelled, wake_when_cancelled


@dataclass(eq=False)
class Reservation:
    """The most pages that one request is expected to hold."""

    rows: int
    tails: int  # The pages that are being written to, and so must stay in memory.
    pages: int
    recent: int = 0  # How many protected recent blocks each of its rows was granted.
    thread: int = field(default_factory=threading.get_ident)


class Admission:
    """A first come, first served queue. A request waits if running it could make any request run out of room."""

    def __init__(self, store: PageStore) -> None:
        self._store = store
        self._changed = threading.Condition()
        self._running: list[Reservation] = []
        self._waiting: deque[Reservation] = deque()

    def enter(self, rows: int, tokens: int) -> Reservation:
        """Wait until ``rows`` sequences of ``tokens`` tokens fit beside those that run, or nothing else runs."""
        layout, counters = self._store.layout, self._store.counters
        reservation = Reservation(rows, tails=rows * len(layout.paged), pages=rows * layout.most_pages(tokens))
        wake_when_cancelled(self._changed)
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
            blocks_beside_tails = self._device_left() // (reservation.tails or 1) - 1
            reservation.recent = max(0, min(self._store.config.protected_recent_blocks, blocks_beside_tails))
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
        return self._store.tiers.device.slots - sum(
            reservation.tails * (1 + reservation.recent) for reservation in self._running
        )

    def _may_run(self, reservation: Reservation) -> bool:
        check_not_cancelled()
        # A thread that has a cache open would be waiting for itself.
        if any(other.thread == reservation.thread for other in self._running):
            return True
        tiers = self._store.tiers
        tails_fit = reservation.tails <= self._device_left() + tiers.host.slots
        pages_fit = reservation.pages + sum(other.pages for other in self._running) <= tiers.total_slots
        return self._waiting[0] is reservation and ((tails_fit and pages_fit) or not self._running)
