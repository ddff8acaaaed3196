"""Serving an application on a socket, with a bound on how many connections it keeps and for how long."""

import asyncio
import contextlib
import logging
import socket
import ssl
from collections.abc import AsyncIterator, Callable, Coroutine

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from ...common.log_throttle import LogThrottle

MAX_CONNECTIONS = 256
FIRST_REQUEST_TIMEOUT = 10.0
IDLE_TIMEOUT = 120.0

log = logging.getLogger("kvgauge.http")
_throttle = LogThrottle(log)


def _not_the_clients_fault(record: logging.LogRecord) -> bool:
    """A log filter that drops aiohttp's errors about malformed requests. Their senders get a 400."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError))


log.addFilter(_not_the_clients_fault)


class Listener:
    """Serves one aiohttp application on some sockets.

    At the connection limit, the one that has been idle longest is closed, so idle clients cannot lock others out.
    ``tls`` is called for every connection, so that a renewed certificate takes effect.
    """

    def __init__(self, app: web.Application, tls: Callable[[], ssl.SSLContext | None] = lambda: None) -> None:
        app.middlewares.insert(0, self._note_request)
        self._tls = tls
        self._runner = web.AppRunner(
            app,
            access_log=None,
            logger=log,
            auto_decompress=False,
            read_bufsize=64 * 1024,
            keepalive_timeout=IDLE_TIMEOUT,
            lingering_time=2,
            shutdown_timeout=1,
        )
        # By descriptor, least recently used first. Each timer closes its connection unless a request comes first.
        self._connections: dict[int, tuple[socket.socket, asyncio.TimerHandle]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    @contextlib.asynccontextmanager
    async def serving(self, sockets: list[socket.socket]) -> AsyncIterator[None]:
        await self._runner.setup()
        loop = asyncio.get_running_loop()
        for listening in sockets:
            listening.setblocking(False)
            loop.add_reader(listening, self._accept, listening)
        try:
            yield
        finally:
            for listening in sockets:
                loop.remove_reader(listening)
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            await self._runner.cleanup()

    def _accept(self, listening: socket.socket) -> None:
        """Take one connection. The event loop calls this in each of its turns while more are waiting."""
        try:
            connection, _ = listening.accept()
        except BlockingIOError:
            return
        except OSError as error:
            _throttle.warning("accept", "cannot accept a connection: %s", error)
            self._drop_oldest()
            asyncio.get_running_loop().remove_reader(listening)
            self._start(self._accept_again_soon(listening))
            return
        self._connections.pop(connection.fileno(), None)
        if len(self._connections) >= MAX_CONNECTIONS:
            self._drop_oldest(unless_fewer_than=MAX_CONNECTIONS)
        timer = asyncio.get_running_loop().call_later(FIRST_REQUEST_TIMEOUT, _hang_up, connection)
        self._connections[connection.fileno()] = (connection, timer)
        self._start(self._adopt(connection))

    async def _accept_again_soon(self, listening: socket.socket) -> None:
        await asyncio.sleep(0.01)
        asyncio.get_running_loop().add_reader(listening, self._accept, listening)

    def _start(self, work: Coroutine[None, None, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _adopt(self, connection: socket.socket) -> None:
        server = self._runner.server
        assert server is not None
        try:
            await asyncio.get_running_loop().connect_accepted_socket(server, connection, ssl=self._tls())
        except OSError as error:
            log.debug("a connection failed before its first request: %s", error)
            connection.close()

    def _drop_oldest(self, unless_fewer_than: int = 1) -> None:
        self._connections = {number: kept for number, kept in self._connections.items() if kept[0].fileno() != -1}
        if len(self._connections) >= unless_fewer_than:
            _hang_up(self._connections.pop(next(iter(self._connections)))[0])
            _throttle.warning("full", "too many connections are open; closing those that have been idle longest")

    @web.middleware
    async def _note_request(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        used = request.get_extra_info("socket")
        if used is not None and (kept := self._connections.pop(used.fileno(), None)):
            kept[1].cancel()
            self._connections[used.fileno()] = kept
        return await handler(request)


def _hang_up(connection: socket.socket) -> None:
    """Shut a socket down. The transport that owns it then sees the end of the stream, and closes it."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
