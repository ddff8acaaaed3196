"""The KV events of each upstream: a subscriber for each data-parallel rank, and one cap on memory for them all."""

import asyncio
import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ...collectors.metrics.samples import Sample
from ...collectors.metrics.table import (
    EVENT_BATCHES,
    EVENT_BLOCKS,
    EVENT_GAPS,
    EVENT_RANKS,
    EVENT_SAMPLE,
    EVENTS_MALFORMED,
)
from ...collectors.rows import NO_LABELS, Labels
from ...collectors.snapshot import Snapshot
from .turns import Turns

# The tracker and ZeroMQ are imported when first used, so that a sidecar without events never loads them.
if TYPE_CHECKING:
    from ...collectors.adapter import Reading
    from ...collectors.events.fleet import Fleet
    from ...collectors.events.replica import Replica
    from .subscriber import Subscriber

log = logging.getLogger("kvgauge.events")


@dataclass
class _Feed:
    """One upstream's events. With one endpoint, rank N is at its port plus N. Otherwise each rank has its own."""

    endpoints: list[tuple[str, bool]]
    replays: list[str]
    subscribers: dict[int, "Subscriber | None"] = field(default_factory=dict)
    replicas: dict[int, "Replica"] = field(default_factory=dict)


class EventFeeds:
    """The event subscribers of all upstreams. The constructor raises ``ValueError`` if an endpoint cannot be used."""

    def __init__(
        self,
        connects: Sequence[tuple[str, str]],
        binds: Sequence[tuple[str, str]],
        replays: Sequence[tuple[str, str]],
        max_blocks: int,
    ) -> None:
        self._max_blocks = max_blocks
        self._turns = Turns()
        self._fleet: Fleet | None = None
        self._tasks: list[asyncio.Task[None]] = []
        self._feeds: dict[str, _Feed] = {}
        for endpoints, bind in ((connects, False), (binds, True)):
            for name, endpoint in endpoints:
                self._feeds.setdefault(name, _Feed([], [])).endpoints.append((endpoint, bind))
        for name, endpoint in replays:
            if name not in self._feeds:
                raise ValueError(f"--events.replay {name}=... needs --events or --events.bind for {name} too")
            self._feeds[name].replays.append(endpoint)
        for name, feed in self._feeds.items():
            if len(feed.replays) not in (0, len(feed.endpoints)):
                raise ValueError(f"give {name} one --events.replay for each of its event endpoints, or none")
            for rank, (endpoint, bind) in enumerate(feed.endpoints):
                self._subscribe(feed, rank, endpoint, bind, feed.replays[rank] if feed.replays else None)

    def __contains__(self, name: str) -> bool:
        return name in self._feeds

    def start(self) -> None:
        for feed in self._feeds.values():
            self._tasks += [asyncio.create_task(each.run()) for each in feed.subscribers.values() if each]

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def needs_page(self, name: str) -> bool:
        replicas = self._feeds[name].replicas.values()
        return not any(replica.joined for replica in replicas) or any(replica.needs_page for replica in replicas)

    def join(self, name: str, reading: "Reading", restarts: int) -> None:
        from ...collectors.events.wire import MAX_RANK

        label = reading.dp_rank or "0"
        if "forecast" in reading.elsewhere or not re.fullmatch(r"[0-9]{1,4}", label) or int(label) > MAX_RANK:
            return
        feed, rank = self._feeds[name], int(label)
        if len(feed.endpoints) == 1 and rank not in feed.subscribers:
            self._follow_rank(feed, rank)
        self._replica(feed, rank).join(reading, restarts)

    def collect(self, _: Snapshot) -> Iterator[Sample]:
        for name, feed in self._feeds.items():
            subscribers = [subscriber for subscriber in list(feed.subscribers.values()) if subscriber]
            replicas = list(feed.replicas.values())
            totals = {
                EVENT_BATCHES: sum(subscriber.batches for subscriber in subscribers),
                EVENTS_MALFORMED: sum(each.malformed for each in subscribers)
                + sum(each.faults.malformed for each in replicas),
                EVENT_GAPS: sum(each.faults.gaps for each in replicas),
                EVENT_BLOCKS: sum(len(each.run.tracker) for each in replicas),
                EVENT_SAMPLE: min(1 / each.run.tracker.sample.weight for each in replicas),
            }
            for metric, total in totals.items():
                yield Sample(metric, Labels(source=name), NO_LABELS, total)
            for state, ranks in Counter(each.run.state for each in replicas).items():
                yield Sample(EVENT_RANKS, Labels(source=name), Labels(state=state), ranks)

    def _replica(self, feed: _Feed, rank: int) -> "Replica":
        from ...collectors.events.fleet import Fleet

        if rank not in feed.replicas:
            self._fleet = self._fleet or Fleet(self._max_blocks)
            feed.replicas[rank] = self._fleet.add(next(name for name, each in self._feeds.items() if each is feed))
        return feed.replicas[rank]

    def _subscribe(self, feed: _Feed, rank: int, endpoint: str, bind: bool, replay: str | None) -> "Subscriber":
        from .subscriber import Subscriber

        def replica_of(sent: int | None) -> "Replica":
            replica = self._replica(feed, rank if sent is None else sent)
            replica.can_replay = replay is not None
            return replica

        feed.subscribers[rank] = subscriber = Subscriber(endpoint, bind, replay, replica_of, self._turns)
        return subscriber

    def _follow_rank(self, feed: _Feed, rank: int) -> None:
        feed.subscribers[rank] = None
        [(base, bind)] = feed.endpoints
        endpoint = _for_rank(base, rank)
        try:
            if endpoint in feed.replays:
                raise ValueError(f"{endpoint} is the replay socket; keep the two ranges of ports apart")
            subscriber = self._subscribe(
                feed, rank, endpoint, bind, _for_rank(feed.replays[0], rank) if feed.replays else None
            )
        except ValueError as error:
            log.warning("cannot follow the events of rank %d: %s", rank, error)
        else:
            self._tasks.append(asyncio.create_task(subscriber.run()))


def _for_rank(endpoint: str, rank: int) -> str:
    host, _, port = endpoint.rpartition(":")
    return f"{host}:{int(port) + rank}" if endpoint.startswith("tcp://") else f"{endpoint}_dp{rank}"
