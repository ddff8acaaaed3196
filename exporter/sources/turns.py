"""Sharing the event loop between the event subscribers and everything else."""

import asyncio
import time
from collections.abc import Iterable

# The longest that all subscribers together keep the event loop to themselves.
TIME_SLICE = 0.002


class Turns:
    """Lets one subscriber work at a time, so that more of them cost neither latency nor memory."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._rested = time.monotonic()

    async def run(self, slices: Iterable[None] = ()) -> None:
        """Wait for a turn, and do a piece of work that yields between its slices."""
        async with self._lock:
            await self._rest()
            for _ in slices:
                await self._rest()

    async def _rest(self) -> None:
        if time.monotonic() - self._rested >= TIME_SLICE:
            await asyncio.sleep(0)
            self._rested = time.monotonic()
