"""The KV events of one upstream: a subscriber and a replica for each of its data-parallel ranks."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from ....collectors.adapter import EVENTS_FIX, Reading
from ....collectors.events.replica import Replica
from ....collectors.events.wire import MAX_RANK
from ....collectors.metrics.samples import Sample
from ....collectors.metrics.table import (
    EVENT_BATCHES,
    EVENT_BLOCKS,
    EVENT_GAPS,
    EVENT_RANKS,
    EVENT_SAMPLE,
    EVENTS_MALFORMED,
)
from ....collectors.rows import NO_LABELS, Labels, Metric
from ....reports.types import Reason
from .endpoints import Endpoints
from .event_hub import EventHub
from .subscriber import Subscriber


class EventFeed:
    """One upstream's events. With one of ``endpoints``, rank N is at its port plus N. Otherwise each rank has its own.

    The constructor raises ``ValueError`` if an endpoint cannot be used.
    """

    def __init__(self, name: str, hub: EventHub, endpoints: Sequence[Endpoints]) -> None:
        self._name = name
        self._hub = hub
        self._labels = Labels(source=name)
        self._first_rank = endpoints[0] if len(endpoints) == 1 else None
        self._subscribers: dict[int, Subscriber] = {}
        self._replicas: dict[int, Replica] = {}
        self._refusals: dict[int, str] = {}
        # What was counted by subscribers and replicas that have gone, so that the source's sums never fall.
        self._earlier: Counter[Metric] = Counter()
        for rank, each in enumerate(endpoints):
            self._subscribe(rank, each)

    @property
    def needs_page(self) -> bool:
        """Whether a page should be read without waiting: it gives the ranks, the capacity and the first counts."""
        replicas = self._replicas.values()
        return not any(replica.joined for replica in replicas) or any(replica.needs_page for replica in replicas)

    def join(self, reading: Reading, restarts: int) -> None:
        """Add what the events show to one rank's reading."""
        label = reading.dp_rank or "0"
        if "forecast" not in reading.elsewhere and re.fullmatch(r"[0-9]{1,4}", label) and int(label) <= MAX_RANK:
            self._join(int(label), reading, restarts)

    def page_failed(self) -> None:
        for replica in self._replicas.values():
            self._hub.fleet.page_failed(replica)

    def close(self) -> None:
        """The upstream has left, and its caches with it."""
        self._drop({*self._subscribers, *self._replicas})

    def samples(self) -> Iterator[Sample]:
        if not (replicas := self._replicas.values()):
            return
        subscribers = self._subscribers.values()
        totals = {
            EVENT_BATCHES: sum(each.batches for each in subscribers),
            EVENTS_MALFORMED: sum(each.malformed for each in subscribers)
            + sum(each.faults.malformed for each in replicas),
            EVENT_GAPS: sum(each.faults.gaps for each in replicas),
            EVENT_BLOCKS: sum(len(each.run.tracker) for each in replicas),
            EVENT_SAMPLE: min(1 / each.run.tracker.sample.weight for each in replicas),
        }
        for metric, total in totals.items():
            yield Sample(metric, self._labels, NO_LABELS, total + self._earlier[metric])
        for state, ranks in Counter(each.run.state for each in replicas).items():
            yield Sample(EVENT_RANKS, self._labels, Labels(state=state), ranks)

    def _join(self, rank: int, reading: Reading, restarts: int) -> None:
        if self._first_rank and rank not in self._subscribers:
            try:
                self._subscribe(rank, self._first_rank.of_rank(rank))
            except ValueError as error:
                self._refuse(rank, error)
        if rank in self._refusals and rank not in self._replicas:
            explain_absence(reading, "unreachable", self._refusals[rank])
        else:
            self._replica(rank).join(reading, restarts)

    def _replica(self, rank: int) -> Replica:
        if rank not in self._replicas:
            self._replicas[rank] = self._hub.fleet.add(self._name)
        return self._replicas[rank]

    def _subscribe(self, rank: int, endpoints: Endpoints) -> None:
        def replica_of(sent: int | None) -> Replica:
            replica = self._replica(rank if sent is None else sent)
            replica.can_replay = endpoints.replay is not None
            return replica

        self._subscribers[rank] = self._hub.subscribe(endpoints, replica_of)
        self._refusals.pop(rank, None)

    def _refuse(self, rank: int, error: ValueError) -> None:
        if rank not in self._refusals:
            self._hub.throttle.warning(
                "refused", "cannot follow the events of rank %d of %r: %s", rank, self._name, error
            )
        self._refusals[rank] = f"kvgauge cannot follow its KV events: {error}."

    def _unsubscribe(self, rank: int) -> None:
        if subscriber := self._subscribers.pop(rank, None):
            self._earlier.update({EVENT_BATCHES: subscriber.batches, EVENTS_MALFORMED: subscriber.malformed})
            self._hub.unsubscribe(subscriber)
        if replica := self._replicas.get(rank):
            replica.connected = replica.run.agreement.busy = False

    def _drop(self, ranks: set[int]) -> None:
        for rank in ranks:
            self._unsubscribe(rank)
        gone = [self._replicas.pop(rank) for rank in ranks & self._replicas.keys()]
        for replica in gone:
            self._earlier.update({EVENT_GAPS: replica.faults.gaps, EVENTS_MALFORMED: replica.faults.malformed})
        self._hub.retire(gone)


def explain_absence(reading: Reading, reason: Reason, fix: str) -> None:
    """Say why the signals that come from KV events are absent, unless the adapter has a reason of its own."""
    for signal, (_, advice) in reading.absent.items():
        if advice == EVENTS_FIX:
            reading.absent[signal] = (reason, fix)
