"""Where an upstream says that it publishes its KV events. Only ports are taken from its answer, never a host."""

import re
from typing import NamedTuple

from ..reports.types import Reason

BIND_FIX = "give it the endpoint tcp://*:PORT in --kv-events-config"
NAME_THE_PORT = "name its port with the label events in a --discovery.file"


class PublisherPorts(NamedTuple):
    """One rank's ports. If its endpoint ``names_a_host``, it probably connects there, and listens on no port."""

    live: int
    replay: int | None
    names_a_host: bool


class NoPublisherError(Exception):
    """An upstream has no KV events that can be followed from outside. The message is the fix."""

    def __init__(self, reason: Reason, fix: str) -> None:
        super().__init__(fix)
        self.reason = reason


def not_on_tcp() -> NoPublisherError:
    return NoPublisherError(
        "disabled", f"The engine publishes its KV events on no TCP port, as with ipc://: {BIND_FIX}."
    )


def tcp_port(endpoint: str | None) -> int | None:
    found = re.fullmatch(r"tcp://.+:([0-9]{1,5})", endpoint or "")
    return int(found[1]) if found and 0 < int(found[1]) < 65536 else None
