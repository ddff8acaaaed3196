"""ZeroMQ sockets on the event loop. pyzmq's own asyncio support builds a poller for each wait, which costs too much."""

import asyncio
import functools
from collections.abc import Callable

import zmq

from ....collectors.events.wire import MAX_MESSAGE_BYTES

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
        self._is_readable = False  # Asking the socket is a system call, so a yes is kept until it has been used.
        self._deadline = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def __enter__(self) -> "Inbox":
        self._loop.add_reader(self._descriptor, self._check)
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.remove_reader(self._descriptor)
        if self._timer:
            self._timer.cancel()

    def receive(self) -> list[bytes] | None:
        """The next message's frames, if one is there."""
        if not (self._is_readable or self._ask()):
            return None
        frames, more, self._is_readable = [], True, False
        while more:
            frame = self._socket.recv(_NO_WAIT, copy=False)
            frames.append(frame.bytes)
            more = frame.more
        return frames

    async def wait(self, timeout: float) -> bool:
        """Wait for a message or for ``wake``, and say whether either came. Call it once ``receive`` has given None.

        One timer serves many waits, so ``timeout`` must be the same each time.
        """
        self._waiter, self._deadline = self._loop.create_future(), self._loop.time() + timeout
        self._timer = self._timer or self._loop.call_at(self._deadline, self._time_out)
        return await self._waiter or self._ask()

    def wake(self, has_news: bool = True) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(has_news)

    def _time_out(self) -> None:
        is_early = self._loop.time() < self._deadline
        self._timer = self._loop.call_at(self._deadline, self._time_out) if is_early else None
        if not is_early:
            self.wake(False)

    def _check(self) -> None:
        # The descriptor signals a change only once, and stays readable until the socket has been asked about it.
        if self._ask():
            self._on_message()

    def _ask(self) -> bool:
        events = self._socket.get(_EVENTS)
        self._is_readable = isinstance(events, int) and events & _READABLE > 0
        return self._is_readable
