"""Finding out when a request arrived. If the sidecar was paused, that can be long before it is read.

Only this machine's monotonic clock and its kernel are asked, so a sender's clock does not matter.
"""

import asyncio
import contextlib
import select
import socket
import struct
import sys
import time
from collections.abc import AsyncIterator

from aiohttp import web

_TICK = 0.5
# The sidecar counts as having been paused if it did not run for this long.
_PAUSE = 2 * _TICK
# For this long after a pause, a request may be one of those that queued up during it.
_CATCHING_UP = 5.0
# Any request may wait this long on a busy machine.
_USUAL_WAIT = 0.25
# tcpi_last_data_recv in Linux's struct tcp_info: the milliseconds since data last arrived.
_LAST_DATA_RECEIVED = struct.Struct("52xI")


class Arrivals:
    """Dates requests, by the kernel's record of each connection and by the pauses of this process."""

    def __init__(self) -> None:
        self._awake = time.monotonic()
        self._paused = self._resumed = -float("inf")

    async def watch(self, _: web.Application) -> AsyncIterator[None]:
        """Notice pauses for as long as an application runs. This goes in its ``cleanup_ctx``."""
        ticking = asyncio.create_task(self._keep_ticking())
        yield
        ticking.cancel()

    def late_arrival(self, request: web.Request) -> float | None:
        """The monotonic time at which a request's body arrived, or ``None`` if that was just now."""
        now = self._tick()
        connection = request.get_extra_info("socket")
        if connection is not None and (waited := _since_last_data(connection)) > _USUAL_WAIT:
            return now - waited
        # The kernel cannot tell for a Unix socket, or for a body too large to arrive until it was read. A sender that
        # still waits for the answer is alive. One that has left may have done so at any time during the pause.
        if now < self._resumed + _CATCHING_UP and (connection is None or _has_hung_up(connection)):
            return self._paused
        return None

    async def _keep_ticking(self) -> None:
        while True:
            self._tick()
            await asyncio.sleep(_TICK)

    def _tick(self) -> float:
        now = time.monotonic()
        if now - self._awake > _PAUSE:
            self._paused, self._resumed = self._awake, now
        self._awake = now
        return now


def _since_last_data(connection: socket.socket) -> float:
    """The seconds that the kernel knows to have passed since data last arrived."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError, struct.error):
            info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LAST_DATA_RECEIVED.size)
            return float(_LAST_DATA_RECEIVED.unpack(info)[0] / 1000)
    return 0


def _has_hung_up(connection: socket.socket) -> bool:
    if connection.fileno() == -1:
        return True
    poller = select.poll()
    poller.register(connection, getattr(select, "POLLRDHUP", select.POLLHUP))
    return bool(poller.poll(0))
