"""Reading a request's body within limits on its size, its time, and the memory that all bodies take together."""

import asyncio
import contextlib
import zlib
from collections.abc import AsyncIterator

from aiohttp import web

from ...common.units import format_size

BODY_TIMEOUT = 10.0
LARGE_BODY = 256 * 1024
LARGE_BODIES_AT_ONCE = 2


class RefusalError(Exception):
    """A request that is not taken: its HTTP status, the reason it is counted under, and what to tell the sender."""

    def __init__(self, status: int, reason: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.reason = reason


class BodyReader:
    """Reads request bodies. Only a few large ones are in memory at a time; small ones never wait."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._turns = asyncio.Semaphore(LARGE_BODIES_AT_ONCE)

    @contextlib.asynccontextmanager
    async def read(self, request: web.Request) -> AsyncIterator[bytes]:
        self._check_size(request.content_length)
        body = bytearray()
        async with contextlib.AsyncExitStack() as turn:
            try:
                async with asyncio.timeout(BODY_TIMEOUT):
                    async for piece in self._pieces(request):
                        if len(body) <= LARGE_BODY < len(body) + len(piece):
                            await turn.enter_async_context(self._turns)
                        body += piece
                        self._check_size(len(body))
            except TimeoutError:
                raise RefusalError(408, "timeout", f"the body did not arrive within {BODY_TIMEOUT:g}s") from None
            except (OSError, web.RequestPayloadError):
                raise RefusalError(400, "invalid", "the body was cut short or badly framed") from None
            yield bytes(body)

    async def _pieces(self, request: web.Request) -> AsyncIterator[bytes]:
        encoding = request.headers.get("Content-Encoding", "").strip().lower()
        if encoding in ("", "identity"):
            async for chunk in request.content.iter_any():
                yield chunk
            return
        if encoding not in ("gzip", "x-gzip", "deflate"):
            raise RefusalError(415, "invalid", "Content-Encoding must be gzip or deflate, or left out")
        inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
        try:
            async for chunk in request.content.iter_any():
                self._check_size(request.content.total_bytes)
                while piece := inflater.decompress(chunk, LARGE_BODY):
                    yield piece
                    chunk = inflater.unconsumed_tail
        except zlib.error:
            raise RefusalError(400, "invalid", f"the body is not {encoding}, as Content-Encoding says") from None
        if not inflater.eof or inflater.unused_data:
            raise RefusalError(400, "invalid", f"the body is not one whole {encoding} stream")

    def _check_size(self, size: int | None) -> None:
        if size is not None and size > self._limit:
            raise RefusalError(
                413,
                "too_large",
                f"the body is over {format_size(self._limit)}; send fewer layer rows, or raise --push.max-body-size",
            )
