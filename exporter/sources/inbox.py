"""ZeroMQ sockets on the event loop. pyzmq's own asyncio support builds a poller for each wait, which costs too much."""

import asyncio
import functools
from collections.abc import Callable

import zmq

from ...collectors.events.wire import MAX_MESSAGE_BYTES

# ZeroMQ can limit a queue only by its number of messages, so ours is as short as can be. A backlog waits in the
# kernel's buffer, which is limited in bytes, and then at the publisher, which keeps those batches for replay anyway.
QUEUED_MESSAGES = 1
KERNEL_BUFFER_BYTES = 256 * 1024

# pyzmq's constants are enums, whose arithmetic is slow.
_EVENTS, _READABLE, _NO_WAIT = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.NOBLOCK)


@functools.cache
def context() -> zmq.Context[zmq.Socket[bytes]]:
    """The process's context, without ZeroMQ's default limit of 1,023 sockets."""
    made: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
    made.set(zmq.MAX_SOCKETS, made.get(zmq.SOCKET_LIMIT))
    return made


def open_socket(kind: int, endpoint: str) -> zmq.Socket[bytes]:
    """A socket with bounded buffers, that can be connected or bound to ``endpoint``."""
    socket = context().socket(kind)
    socket.linger, socket.rcvhwm, socket.maxmsgsize = 0, QUEUED_MESSAGES, MAX_MESSAGE_BYTES
    socket.rcvbuf = KERNEL_BUFFER_BYTES
    socket.ipv6 = "[" in endpoint
    # A subscriber never sends, so nothing else would show that the publisher's machine has gone.
    socket.tcp_keepalive, socket.tcp_keepalive_idle, socket.tcp_keepalive_intvl, socket.tcp_keepalive_cnt = 1, 30, 10, 3
    return socket


class Inbox:
    """Receives from one socket without blocking, inside ``with``. ``on_message`` replaces waking the waiter."""

    def __init__(self, socket: zmq.Socket[bytes], on_message: Callable[[], None] | None = None) -> None:
        self._socket = socket
        self._descriptor = socket.fileno()
        self._on_message = on_message or self.wake
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[bool] | None = None

    def __enter__(self) -> "Inbox":
        self._loop.add_reader(self._descriptor, self._check)
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.remove_reader(self._descriptor)

    def receive(self) -> list[bytes] | None:
        """The next message's frames, if one is there."""
        if not self._has_message():
            return None
        frames, more = [], True
        while more:
            frame = self._socket.recv(_NO_WAIT, copy=False)
            frames.append(frame.bytes)
            more = frame.more
        return frames

    async def wait(self, timeout: float) -> bool:
        """Wait for a message or for ``wake``, and say whether either came. Call it once ``receive`` has given None."""
        self._waiter = self._loop.create_future()
        timer = self._loop.call_later(timeout, self.wake, False)
        try:
            return await self._waiter or self._has_message()
        finally:
            timer.cancel()

    def wake(self, has_news: bool = True) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(has_news)

    def _check(self) -> None:
        # The descriptor signals a change only once, and stays readable until the socket has been asked about it.
        if self._has_message():
            self._on_message()

    def _has_message(self) -> bool:
        events = self._socket.get(_EVENTS)
        return isinstance(events, int) and events & _READABLE > 0
