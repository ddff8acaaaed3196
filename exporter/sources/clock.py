"""A clock for timing upstreams that leaves out the sidecar's own delays."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

TICK = 0.025


class UpstreamClock:
    """Counts only the time in which the event loop was free to notice an answer.

    A tick adds the same however late it comes, so the clock nearly stands still while the process is overloaded,
    throttled or paused. It ticks only while something is being timed.
    """

    def __init__(self) -> None:
        self.now = 0.0
        self._timing = 0
        self._ticking = False

    @contextlib.asynccontextmanager
    async def timeout(self, seconds: float) -> AsyncIterator[None]:
        """``asyncio.timeout``, by this clock."""
        loop, end = asyncio.get_running_loop(), self.now + seconds
        timer: asyncio.TimerHandle

        def check() -> None:
            nonlocal timer
            if self.now < end:
                timer = loop.call_later(max(end - self.now, TICK), check)
            else:
                limit.reschedule(loop.time())

        async with asyncio.timeout(None) as limit:
            timer = loop.call_later(seconds, check)
            self._timing += 1
            if not self._ticking:
                self._ticking = True
                loop.call_later(TICK, self._tick)
            try:
                yield
            finally:
                timer.cancel()
                self._timing -= 1

    def _tick(self) -> None:
        self.now += TICK
        self._ticking = self._timing > 0
        if self._ticking:
            asyncio.get_running_loop().call_later(TICK, self._tick)
