"""Where SGLang publishes its KV events, from ``kv_events`` in ``/server_info``."""

from typing import Annotated

import msgspec
from msgspec import UNSET, Meta, Struct

from ..publishers import NAME_THE_PORT, NoPublisherError, PublisherPorts, not_on_tcp
from ._sglang_info import ServerInfo

TOO_OLD = f"This SGLang does not say where its KV events are: upgrade it, or {NAME_THE_PORT}."
_OFF = "It comes from KV events: start SGLang with --kv-events-config."
_WILDCARDS = ("*", "0.0.0.0", "::", "[::]")
_Port = Annotated[int, Meta(ge=1, le=65535)]


class _KvEvents(Struct):
    """The publishers of all ranks. Rank N is at each base port plus N."""

    endpoint_port_base: _Port
    endpoint_host: str = "*"
    replay_endpoint_port_base: _Port | None = None
    dp_size: Annotated[int, Meta(ge=1, le=1024)] = 1


def read_publishers(info: ServerInfo) -> dict[int, PublisherPorts]:
    if info.kv_events is UNSET:
        raise NoPublisherError("unsupported", TOO_OLD)
    if info.kv_events is None:  # SGLang says the same of events that are off, and of those on a local socket.
        is_local = any(scheme in str(info.kv_events_config) for scheme in ("ipc://", "inproc://"))
        raise not_on_tcp() if is_local else NoPublisherError("disabled", _OFF)
    try:
        events = msgspec.convert(info.kv_events, _KvEvents)
    except msgspec.ValidationError:
        raise NoPublisherError(
            "invalid", f"Its kv_events in /server_info has an unknown form: {NAME_THE_PORT}."
        ) from None
    live, replay = events.endpoint_port_base, events.replay_endpoint_port_base
    return {
        rank: PublisherPorts(live + rank, replay and replay + rank, events.endpoint_host not in _WILDCARDS)
        for rank in range(events.dp_size)
        if max(live, replay or 0) + rank < 65536
    }
