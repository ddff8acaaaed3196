"""Where vLLM publishes its KV events, from ``/kv_event_sources``."""

from msgspec import Struct

from ..adapter import Extra, PublisherQuery
from ..publishers import NAME_THE_PORT, NoPublisherError, PublisherPorts, not_on_tcp, tcp_port

_OFF = "It comes from KV events: start vLLM with --kv-events-config."
_TOO_OLD = f"vLLM says where its KV events are from 0.32: upgrade it, or {NAME_THE_PORT}."


class _EventSource(Struct):
    """One rank's configuration. Its ports already have the rank added."""

    enable_kv_cache_events: bool = True
    publisher: str | None = "zmq"
    endpoint: str | None = None
    replay_endpoint: str | None = None


def _read(sources: dict[int, _EventSource]) -> dict[int, PublisherPorts]:
    active = {rank: each for rank, each in sources.items() if each.enable_kv_cache_events and each.publisher == "zmq"}
    if not active:
        raise NoPublisherError("disabled", _OFF)
    # vLLM binds a wildcard, and connects to a host. But for tcp://*:0 it binds, and reports its own address.
    ports = {
        rank: PublisherPorts(port, tcp_port(each.replay_endpoint), "*" not in str(each.endpoint))
        for rank, each in active.items()
        if (port := tcp_port(each.endpoint))
    }
    if not ports:
        raise not_on_tcp()
    return ports


PUBLISHERS = PublisherQuery(Extra(("kv_event_sources",), dict[int, _EventSource], max_age=600), _read, _TOO_OLD)
