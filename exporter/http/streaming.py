"""Sending large responses a piece at a time, so that a client that stops reading holds little memory, briefly."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from aiohttp import web
from isal import isal_zlib

ANSWERS_AT_ONCE = 4
WRITE_TIMEOUT = 10.0
# The shorter timeout that applies while other responses are waiting.
CROWDED_WRITE_TIMEOUT = 0.5
_PIECE = 256 * 1024
# After each call the compressor may wait for the interpreter, so calls are few. Much more would not fit a CPU's cache.
_COMPRESSED_AT_ONCE = 96 * 1024


class ResponseStreamer:
    """Builds responses on a worker thread and streams them, so that probes and pushes are served meanwhile."""

    def __init__(self) -> None:
        self._worker = ThreadPoolExecutor(1, "kvgauge-render")
        self._turns = asyncio.Semaphore(ANSWERS_AT_ONCE)
        self._waiting = 0
        self._writes: set[asyncio.Timeout] = set()

    async def send(self, request: web.Request, response: web.StreamResponse, parts: Iterator[bytes]) -> bool:
        """Send the parts, in gzip if the response's headers say so. Returns whether the reader took them all."""
        if request.method == "HEAD":
            return False
        pieces, last = _pieces(parts, response.headers.get("Content-Encoding") == "gzip"), False
        try:
            async with self._turn():
                while not last:
                    piece, last = await asyncio.wrap_future(self._worker.submit(next, pieces))
                    async with self._deadline():
                        await response.prepare(request)
                        await (response.write_eof(piece) if last else response.write(piece))
        except (TimeoutError, ConnectionError):
            pieces.close()
            if request.transport:
                request.transport.abort()
            return False
        return True

    @contextlib.asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        if self._turns.locked():
            soon = asyncio.get_running_loop().time() + CROWDED_WRITE_TIMEOUT
            for write in self._writes:
                if not write.expired() and soon < (write.when() or soon):
                    write.reschedule(soon)
        self._waiting += 1
        try:
            await self._turns.acquire()
        finally:
            self._waiting -= 1
        try:
            yield
        finally:
            self._turns.release()

    @contextlib.asynccontextmanager
    async def _deadline(self) -> AsyncIterator[None]:
        async with asyncio.timeout(CROWDED_WRITE_TIMEOUT if self._waiting else WRITE_TIMEOUT) as write:
            self._writes.add(write)
            try:
                yield
            finally:
                self._writes.remove(write)


def _pieces(parts: Iterable[bytes], gzip: bool) -> Generator[tuple[bytes, bool], None, None]:
    """Each piece of the body, with whether it is the last."""
    if gzip:
        parts = _compressed(part for part, _ in _joined(parts, _COMPRESSED_AT_ONCE))
    return _joined(parts, _PIECE)


def _joined(parts: Iterable[bytes], least: int) -> Generator[tuple[bytes, bool], None, None]:
    """The parts, joined until they have ``least`` bytes, each with whether it is the last."""
    held, size = [], 0
    for part in parts:
        held.append(part)
        size += len(part)
        if size >= least:
            yield b"".join(held), False
            held, size = [], 0
    yield b"".join(held), True


def _compressed(parts: Iterable[bytes]) -> Iterator[bytes]:
    compressor = isal_zlib.compressobj(1, wbits=31)
    yield from map(compressor.compress, parts)
    yield compressor.flush()
