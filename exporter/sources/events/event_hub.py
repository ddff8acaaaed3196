"""What the KV events of all upstreams share: the fleet, the turns on the event loop, and the limit on open files."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Collection, Coroutine, Iterator
from typing import Any

from ....collectors.events.fleet import Fleet
from ....collectors.events.replica import Replica
from ....common.log_throttle import LogThrottle
from .endpoints import Endpoints
from .subscriber import Subscriber
from .turns import Turns

UPKEEP_INTERVAL = 1.0
# A subscriber has a connection and three ZeroMQ sockets, and during a replay one more of each.
DESCRIPTORS_OF_A_SUBSCRIBER = 6
# The rest are kept for pages and scrapes. Without a descriptor to spare, ZeroMQ may even abort the process.
SUBSCRIBERS_SHARE = 0.75

_FOLLOWED_TWICE = "their causes of misses and their duplicates are wrong. Give each engine its own endpoint, once."

log = logging.getLogger("kvgauge.events")


class EventHub:
    """Runs the subscribers of all upstreams, and their one ``Fleet``. Use it only on the event loop's thread."""

    def __init__(self, max_blocks: int, inspect_tokens: bool, descriptors: int) -> None:
        self.fleet = Fleet(max_blocks, inspect_tokens)
        self.throttle = LogThrottle(log)
        self._descriptors = descriptors
        self._turns = Turns()
        self._subscribers: dict[Subscriber, asyncio.Task[None] | None] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._running = False

    def start(self) -> None:
        self._running = True
        self._spawn(self._keep_up())
        for subscriber in self._subscribers:
            self._run(subscriber)

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def subscribe(self, endpoints: Endpoints, replica_of: Callable[[int | None], Replica]) -> Subscriber:
        """Follow a publisher. Raises ``ValueError``, with a message for the user, if that is not possible."""
        if (len(self._subscribers) + 1) * DESCRIPTORS_OF_A_SUBSCRIBER > SUBSCRIBERS_SHARE * self._descriptors:
            raise ValueError(
                f"the limit of {self._descriptors:,} open files is enough for the KV events of only "
                f"{len(self._subscribers):,} ranks; raise it, as with ulimit -Hn"
            )
        subscriber = Subscriber(endpoints, replica_of, self._turns)
        self._subscribers[subscriber] = None
        if self._running:
            self._run(subscriber)
        return subscriber

    def unsubscribe(self, subscriber: Subscriber) -> None:
        if task := self._subscribers.pop(subscriber):
            task.cancel()

    def warnings(self) -> list[str]:
        """One publisher that is followed twice would look like two replicas that hold the same blocks."""
        followed = Counter(each.endpoints.live for each in self._subscribers)
        shared = ", ".join([endpoint for endpoint, count in followed.items() if count > 1][:3])
        return [f"Several sources follow the KV events at {shared}, so {_FOLLOWED_TWICE}"] if shared else []

    def retire(self, replicas: Collection[Replica]) -> None:
        """Take replicas out of the fleet. That waits for a turn, so that it never happens in the middle of a batch."""

        def removals() -> Iterator[None]:
            for replica in replicas:
                self.fleet.remove(replica)
                yield

        if replicas:
            self._spawn(self._in_turn(removals()))

    def _run(self, subscriber: Subscriber) -> None:
        self._subscribers[subscriber] = task = self._spawn(subscriber.run())
        task.add_done_callback(lambda _: subscriber.close())

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _keep_up(self) -> None:
        while True:
            await asyncio.sleep(UPKEEP_INTERVAL)
            await self._in_turn(self.fleet.upkeep())

    async def _in_turn(self, slices: Iterator[None]) -> None:
        try:
            await self._turns.run(slices)
        except Exception as error:
            self.throttle.warning("upkeep", "the upkeep of the replicas failed with %s", type(error).__name__)
