"""Letting simultaneous callers share one piece of work."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

_Result = TypeVar("_Result")


class SingleFlight(Generic[_Result]):
    """Whoever asks while the work is under way gets its result. Nothing is kept for a later caller."""

    def __init__(self) -> None:
        self._running: asyncio.Future[_Result] | None = None

    async def get(self, start: Callable[[], Awaitable[_Result]]) -> _Result:
        if self._running is None or self._running.done():
            self._running = asyncio.ensure_future(start())
        return await asyncio.shield(self._running)  # One caller's giving up must not end it for the others.
