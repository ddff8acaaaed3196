"""The KV events of a discovered engine, which says itself where they are."""

from ...collectors.adapter import EVENTS_FIX, PublisherQuery, Reading
from ...collectors.events.wire import MAX_RANK
from ...collectors.publishers import BIND_FIX, NAME_THE_PORT, NoPublisherError, PublisherPorts
from ...reports.types import Reason
from ..discovery.listing import ListedEngine
from .events.endpoints import Endpoints, for_rank
from .events.event_feed import EventFeed, explain_absence
from .events.event_hub import EventHub
from .extras import ExtraAnswer

# A fleet whose event ports are closed should not get ten attempts a second on each.
SLOWEST_RECONNECT = 0.5

_CANNOT_SAY = f"This kind of engine does not say where its KV events are: {NAME_THE_PORT}."
_NOT_YET = "The engine has not yet said where its KV events are."
_RANK_UNLISTED = f"The engine lists no TCP port for this rank's KV events: {BIND_FIX}."
_CONNECTS = (
    "No publisher answers at {}. The engine's endpoint names a host, so it probably connects to one consumer instead "
    f"of binding: {BIND_FIX}, and let that consumer connect to it as well."
)
_BLOCKED = (
    "No publisher answers at {}. Check that no NetworkPolicy or firewall closes that port to kvgauge, and that this "
    "rank runs at that address."
)


class DiscoveredFeed(EventFeed):
    """Follows the ports that an engine names, always at the address under which it was discovered.

    The labels ``events`` and ``events_replay`` replace what the engine says. It is not asked if it has the first.
    """

    def __init__(self, engine: ListedEngine, hub: EventHub) -> None:
        super().__init__(engine.source, hub, ())
        self.asks = engine.events is None
        self._engine = engine
        self._ports: dict[int, PublisherPorts] = {}
        self._absence: tuple[Reason, str] = ("incomplete", _NOT_YET)
        self._connected_at_page: set[int] = set()
        if engine.events:
            self._first_rank = Endpoints(engine.events, engine.events_replay, slowest_reconnect=SLOWEST_RECONNECT)
            self._try(0, self._first_rank)

    @property
    def needs_page(self) -> bool:
        return self._connected() != self._connected_at_page or any(each.needs_page for each in self._replicas.values())

    def lost_a_publisher(self) -> bool:
        """Whether a connection has ended since this was last called, which is at each page."""
        earlier, self._connected_at_page = self._connected_at_page, self._connected()
        return not earlier <= self._connected_at_page

    def learn(self, query: PublisherQuery | None, answer: ExtraAnswer | None) -> None:
        """Follow the publishers in the engine's latest answer, and no others."""
        try:
            ports = _ports_in(query, answer)
            self._absence = ("disabled", _RANK_UNLISTED)
        except NoPublisherError as error:
            ports, self._absence = {}, (error.reason, str(error))
        earlier, self._ports = self._ports, {rank: each for rank, each in ports.items() if 0 <= rank <= MAX_RANK}
        self._drop((earlier.keys() if self._ports else {*earlier, *self._replicas}) - self._ports.keys())
        for rank, each in self._ports.items():
            if rank not in self._subscribers or each != earlier[rank]:
                self._unsubscribe(rank)
                self._try(rank, self._endpoints(rank, each))

    def _connected(self) -> set[int]:
        return {rank for rank, subscriber in self._subscribers.items() if subscriber.connected}

    def _endpoints(self, rank: int, ports: PublisherPorts) -> Endpoints:
        host, named_replay = self._engine.url.host_subcomponent, self._engine.events_replay
        replay = f"tcp://{host}:{ports.replay}" if ports.replay else None
        replay = for_rank(named_replay, rank) if named_replay else replay
        return Endpoints(f"tcp://{host}:{ports.live}", replay, slowest_reconnect=SLOWEST_RECONNECT)

    def _try(self, rank: int, endpoints: Endpoints) -> None:
        try:
            self._subscribe(rank, endpoints)
        except ValueError as error:
            self._refuse(rank, error)

    def _join(self, rank: int, reading: Reading, restarts: int) -> None:
        if self.asks and rank not in self._ports and rank not in self._replicas:
            explain_absence(reading, *self._absence)
            return
        from_events = [signal for signal, (_, fix) in reading.absent.items() if fix == EVENTS_FIX]
        super()._join(rank, reading, restarts)
        if (subscriber := self._subscribers.get(rank)) is None or subscriber.connected:
            return
        # The replica's own advice is about the flags, which a discovered engine does not have.
        names_a_host = rank in self._ports and self._ports[rank].names_a_host
        fix = (_CONNECTS if names_a_host else _BLOCKED).format(subscriber.endpoints.live)
        never_heard = not subscriber.batches
        if never_heard and names_a_host:  # Counters of 0 would promise figures that are unlikely to come.
            reading.forecast = reading.misses = None
        for signal in from_events:
            reason, advice = reading.absent.get(signal, ("unreachable", None))
            if reason == "unreachable" or advice == EVENTS_FIX or (never_heard and reason != "unsupported"):
                reading.absent[signal] = ("unreachable", fix)


def _ports_in(query: PublisherQuery | None, answer: ExtraAnswer | None) -> dict[int, PublisherPorts]:
    if query is None or answer is None:
        raise NoPublisherError("unsupported", _CANNOT_SAY)
    if answer.is_missing:
        raise NoPublisherError("unsupported", query.too_old)
    if answer.value is not None:  # It may be an earlier answer, which is better than none.
        return query.read(answer.value)
    if answer.failure:
        asked = f"kvgauge asked /{query.extra.paths[0]} where the KV events are, but {answer.failure}"
        raise NoPublisherError("unreachable", f"{asked}. It will ask again; or {NAME_THE_PORT}.")
    raise NoPublisherError("incomplete", _NOT_YET)
