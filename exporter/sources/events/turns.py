"""Sharing the event loop between the event subscribers and everything else, and merging their batches by time."""

import asyncio
import heapq
import itertools
import math
import time
from collections.abc import Iterable

# The longest that one piece of work keeps the event loop to itself.
TIME_SLICE = 0.002
# How long ZeroMQ's own thread may need to hand over a message that has already arrived.
HANDOVER = 0.005
_LULL = 0.1


class Turns:
    """Lets one subscriber work at a time, so that more of them cost neither latency nor memory.

    Replicas are compared in the order in which their batches are applied. So the turn goes to the work with the oldest
    timestamp, and is given out only after the last worker has had the chance to ask again.
    """

    def __init__(self) -> None:
        # A heap of timestamps, each with a future that grants the turn, or else with the timer of a kept place.
        self._queue: list[tuple[float, int, asyncio.Future[None], bool]] = []
        self._order = itertools.count()
        self._taken = False
        self._choosing = False
        self._last_batch = -math.inf

    async def run(self, slices: Iterable[None] = (), timestamp: float = -math.inf) -> None:
        """Wait for a turn, and do a piece of work that yields between its slices. Once begun, it is always finished."""
        if timestamp > -math.inf:
            now = time.monotonic()
            if now - self._last_batch > _LULL and not self._queue:
                self.keep_place(-math.inf, HANDOVER)  # We may have been paused, and older batches be on their way.
            self._last_batch = now
        turn = asyncio.get_running_loop().create_future()
        heapq.heappush(self._queue, (timestamp, next(self._order), turn, False))
        self._choose_soon()
        try:
            await turn
            await _work(slices)
        finally:
            if not turn.cancelled():
                self._taken = False
                self._choose_soon()

    def keep_place(self, timestamp: float, seconds: float) -> asyncio.Future[None]:
        """Hold newer work back for a batch that is about to come, until the time is up or the result is cancelled."""
        loop = asyncio.get_running_loop()
        place = loop.create_future()
        place.add_done_callback(lambda _: self._choose_soon())
        loop.call_later(seconds, place.cancel)
        heapq.heappush(self._queue, (timestamp, next(self._order), place, True))
        return place

    def _choose_soon(self) -> None:
        if self._queue and not (self._taken or self._choosing):
            self._choosing = True
            asyncio.get_running_loop().call_soon(self._choose)

    def _choose(self) -> None:
        self._choosing = False
        while self._queue:
            _, _, turn, is_kept_place = self._queue[0]
            if is_kept_place and not turn.cancelled():
                return
            heapq.heappop(self._queue)
            if not turn.cancelled():
                self._taken = True
                turn.set_result(None)
                return


async def _work(slices: Iterable[None]) -> None:
    remaining, rested = iter(slices), time.monotonic()
    try:
        for _ in remaining:
            if time.monotonic() - rested >= TIME_SLICE:
                await asyncio.sleep(0)
                rested = time.monotonic()
    except asyncio.CancelledError:
        for _ in remaining:  # Half a batch would leave the fleet's shared index inconsistent.
            pass
        raise
