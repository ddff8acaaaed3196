"""Whole flags for the fixes of upstreams. A fix's sentence names a flag, and here it gets its value."""

import ipaddress
import json
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from yarl import URL

from ...collectors.signal import Command
from ...collectors.snapshot import Source
from ..sources.events.endpoints import Endpoints
from ..sources.fetch import without_secrets

TO_SIDECAR = "Add to kvgauge serve"

# The engines that take --kv-events-config, each with its name and the keys that it needs besides the endpoints.
_PUBLISHERS: dict[str, tuple[str, dict[str, object]]] = {
    "vllm": ("vLLM", {"enable_kv_cache_events": True, "publisher": "zmq"}),
    "sglang": ("SGLang", {"publisher": "zmq"}),
}
_SWITCHES = {"--enable-prefix-caching": "vLLM", "--enable-metrics": "SGLang", "--metrics": "llama.cpp"}
# An engine is offered one of these ranges of ports: the first half for its ranks' events, and the second for replay.
# They lie below the ports that Linux and Kubernetes hand out. The count is prime, so 8000, 8100 and 9000 differ in it.
_FIRST_PORT, _RANGES, _RANGE_SIZE = 21000, 127, 64
# A pod has an address of its own, and these are the ports that the chart's NetworkPolicy opens.
_POD_PORT, _USUAL_REPLAY_OFFSET = 5557, 100


@dataclass(frozen=True)
class UpstreamPlace:
    """Where an upstream is, and the ``events`` that flags or labels already name for it."""

    name: str
    url: URL
    events: Sequence[Endpoints] = ()
    token_file: Path | None = None
    ca_file: Path | None = None
    is_discovered: bool = False
    is_pod: bool = False

    @property
    def is_local(self) -> bool:
        try:
            return ipaddress.ip_address(self.url.host or "").is_loopback
        except ValueError:
            return self.url.host == "localhost"


class UpstreamCommands:
    """The commands for some upstreams. Without a running sidecar, ``standalone`` makes its command a whole one."""

    def __init__(self, places: Iterable[UpstreamPlace], standalone: bool = False) -> None:
        self.places = {place.name: place for place in places}
        self._standalone = standalone
        self._ports = _choose_ports(list(self.places.values()))

    def __call__(self, source: Source | None, sentence: str) -> list[Command]:
        if source is None or not (place := self.places.get(source.report.source or "")):
            return []
        commands = [Command(f"Add to {name}", flag) for flag, name in _SWITCHES.items() if f" {flag}" in sentence]
        if source.down and not source.unread:
            commands.append(_doctor(place))
        if source.report.backend in _PUBLISHERS and ("--kv-events-config" in sentence or "--events.replay" in sentence):
            commands += self._events(place, source.report.backend, needs_replay="--events.replay" in sentence)
        return commands

    def _events(self, place: UpstreamPlace, backend: str, needs_replay: bool) -> Iterator[Command]:
        if not place.events:
            ours = self._offer(place)
            flags = [("--events.bind" if ours.bind else "--events", ours.live), ("--events.replay", ours.replay)]
        elif len(place.events) == 1 and not _is_wildcard((ours := place.events[0]).live):
            flags = []
            if needs_replay and not ours.replay and not place.is_discovered:
                ours = Endpoints(ours.live, _replay_beside(ours.live), ours.bind)
                flags = [("--events.replay", ours.replay)]
        else:  # Its ranks are in several places, or the engine needs an address of ours that we do not know.
            return
        engine, config = _PUBLISHERS[backend]
        endpoints = {"endpoint": ours.live if ours.bind else _on_every_address(ours.live)}
        if ours.replay:
            endpoints["replay_endpoint"] = ours.replay if place.is_local else _on_every_address(ours.replay)
        label = f"Add to {engine}"
        if any("*" in endpoint for endpoint in endpoints.values()):
            label += ". The events hold prompts, so let only kvgauge reach these ports"
        yield Command(label, shlex.join(["--kv-events-config", json.dumps(config | endpoints, separators=(",", ":"))]))

        words = [word for flag, endpoint in flags for word in (flag, f"{place.name}={endpoint}")]
        if self._standalone:
            upstream = f"{place.name}={without_secrets(place.url)}"
            yield Command("Then run", shlex.join(["kvgauge", "serve", "--upstream", upstream, *words]))
        elif words and not place.is_discovered:
            yield Command(TO_SIDECAR, shlex.join(words))

    def _offer(self, place: UpstreamPlace) -> Endpoints:
        """Endpoints for an engine that has none. One on this host connects to us, and so opens no port to others."""
        port, replay_offset = self._ports[place.name], _RANGE_SIZE // 2
        if place.is_pod:
            port, replay_offset = _POD_PORT, _USUAL_REPLAY_OFFSET
        host = "127.0.0.1" if place.is_local else place.url.host_subcomponent
        binds = place.is_local and not place.is_discovered
        return Endpoints(f"tcp://{host}:{port}", f"tcp://{host}:{port + replay_offset}", binds)


def _doctor(place: UpstreamPlace) -> Command:
    files = (("--token-file", place.token_file), ("--ca-file", place.ca_file))
    flags = [f"{flag}={file.absolute()}" for flag, file in files if file]
    label = "Try it, after adding the URL's password or query" if place.url.user or place.url.query else "Try it"
    return Command(label, shlex.join(["kvgauge", "doctor", without_secrets(place.url), *flags]))


def _choose_ports(places: Sequence[UpstreamPlace]) -> dict[str, int]:
    """The first port of a free range on each engine's host, for the engines that have no events yet.

    The choice starts from the engine's own port. So it stays the same while others are mended, and engines on one host
    differ even if each has a sidecar of its own.
    """
    hosts = {place.name: None if place.is_local else place.url.host for place in places}
    taken = {
        (hosts[place.name], (port - _FIRST_PORT) // _RANGE_SIZE)
        for place in places
        for port in (place.url.port, *(_port(each) for e in place.events for each in (e.live, e.replay or "")))
        if port
    }
    ports = {}
    for place in places:
        if not place.events:
            host, own = hosts[place.name], place.url.port or 0
            ranges = ((own + step) % _RANGES for step in range(_RANGES))
            chosen = next((each for each in ranges if (host, each) not in taken), own % _RANGES)
            taken.add((host, chosen))
            ports[place.name] = _FIRST_PORT + chosen * _RANGE_SIZE
    return ports


def _port(endpoint: str) -> int | None:
    port = endpoint.rpartition(":")[2]
    return int(port) if endpoint.startswith("tcp://") and port.isdecimal() else None


def _is_wildcard(endpoint: str) -> bool:
    return endpoint.startswith(("tcp://*", "tcp://0.0.0.0", "tcp://[::]"))


def _on_every_address(endpoint: str) -> str:
    return f"tcp://*:{port}" if (port := _port(endpoint)) else endpoint


def _replay_beside(live: str) -> str:
    port = _port(live)
    return f"{live.rpartition(':')[0]}:{port + _USUAL_REPLAY_OFFSET}" if port else f"{live}_replay"
