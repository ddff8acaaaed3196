"""Fetching the JSON that an upstream serves beside its page, as rarely as will do."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterable
from dataclasses import dataclass

import aiohttp
import msgspec

from ...collectors.adapter import Extra
from .clock import UpstreamClock
from .fetch import FetchError, UpstreamClient

RETRY_WAIT = 60.0
FIRST_URGENT_RETRY_WAIT = 1.0

log = logging.getLogger("kvgauge.upstream")


@dataclass
class ExtraAnswer:
    """An extra's last good value, how the last request went, and the request for the next."""

    value: object = None
    failure: str | None = None
    is_missing: bool = False  # The upstream has none of its paths.
    is_new: bool = False  # It came after the page that asked for it had stopped waiting.
    due: float = 0
    retry_wait: float = FIRST_URGENT_RETRY_WAIT
    asking: asyncio.Task[None] | None = None

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self.due and (self.asking is None or self.asking.done())


class Extras:
    """One upstream's extras. After a failure, the ``urgent`` one is asked for again soon, and any other in a minute."""

    def __init__(self, name: str, client: UpstreamClient, timeout: float, clock: UpstreamClock) -> None:
        self._name, self._client, self._timeout, self._clock = name, client, timeout, clock
        self.answers: dict[Extra, ExtraAnswer] = {}
        self.urgent: Extra | None = None

    async def refresh(self, session: aiohttp.ClientSession, extras: Iterable[Extra], wait: float) -> None:
        """Ask for those that are due. One that takes longer than ``wait`` is there the next time."""
        asked = []
        for extra in extras:
            answer = self.answers.setdefault(extra, ExtraAnswer())
            if not extra.max_age:
                answer.value = None
            if answer.is_due:
                answer.asking = asyncio.create_task(self._ask(session, extra, answer))
                asked.append(answer.asking)
        if asked:
            with contextlib.suppress(TimeoutError):
                async with self._clock.timeout(wait):
                    await asyncio.wait(asked)
        for answer in self.answers.values():
            answer.is_new = False

    def expire(self) -> None:
        """The upstream may have come back with other flags."""
        for answer in self.answers.values():
            answer.due, answer.retry_wait = 0, FIRST_URGENT_RETRY_WAIT

    def close(self) -> None:
        for answer in self.answers.values():
            if answer.asking:
                answer.asking.cancel()

    async def _ask(self, session: aiohttp.ClientSession, extra: Extra, answer: ExtraAnswer) -> None:
        status = None
        for path in extra.paths:
            status, failure = None, None
            try:
                async with self._clock.timeout(self._timeout):
                    body = await self._client.get(session, self._client.beside(path))
                answer.value = msgspec.json.decode(body.text, type=extra.type)
            except FetchError as error:
                status, failure = error.status, f"it answers HTTP {error.status}" if error.status else str(error)
            except TimeoutError:
                failure = f"it did not answer within {self._timeout:g}s"
            except (msgspec.DecodeError, ValueError, RecursionError):
                failure = "its answer has an unknown form"
            if failure:
                log.debug("upstream %r has no usable %s: %s", self._name, path, failure)
            answer.failure = failure
            if status != 404:
                break
        answer.is_missing, answer.is_new = status == 404, True
        if not answer.failure:
            wait, answer.retry_wait = extra.max_age, FIRST_URGENT_RETRY_WAIT
        elif extra is self.urgent and not answer.is_missing:
            wait, answer.retry_wait = answer.retry_wait, min(2 * answer.retry_wait, RETRY_WAIT)
        else:
            wait = RETRY_WAIT
        answer.due = time.monotonic() + wait
