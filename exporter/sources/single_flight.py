"""Letting simultaneous callers share one piece of work."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

_Result = TypeVar("_Result")


class SingleFlight(Generic[_Result]):
    """Runs one piece of work at a time, and gives its result to all who ask meanwhile. Nothing is cached."""

    def __init__(self) -> None:
        self._running: asyncio.Future[_Result] | None = None

    async def get(self, start: Callable[[], Awaitable[_Result]]) -> _Result:
        if self._running is None or self._running.done():
            self._running = asyncio.ensure_future(start())
        return await asyncio.shield(self._running)  # If one caller gives up, the work goes on for the others.
