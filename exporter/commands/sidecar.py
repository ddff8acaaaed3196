"""Finding the commands for any fix that a running sidecar gives."""

from collections.abc import Sequence
from functools import cached_property

from ...collectors.signal import Command
from ...collectors.snapshot import Source
from ..discovery.listing import ListedEngine
from ..settings import Settings
from ..sources.events.endpoints import Endpoints
from ..sources.targets import named_endpoints
from .pushes import PushCommands
from .upstreams import TO_SIDECAR, UpstreamCommands, UpstreamPlace

_FIRST_UPSTREAM = Command(
    "For vLLM, SGLang or the like, add to kvgauge serve", "--upstream main=http://localhost:8000/metrics"
)


class SidecarCommands:
    """Gives the commands for a sentence about a source. Without a source, it gives those that bring a first one."""

    def __init__(self, settings: Settings, pushes: PushCommands, discovered: Sequence[ListedEngine]) -> None:
        self._settings, self._pushes, self._discovered = settings, pushes, discovered
        # What a sentence names, and the flag that carries it out. Of a flag that is given twice, the last counts.
        self._upstream_flags = {
            "--events.inspect-tokens": "--events.inspect-tokens",
            "--events.max-blocks": f"--events.max-blocks {2 * settings.events_max_blocks}",
            "--discovery.interval": f"--discovery.interval {2 * settings.discovery_interval:g}s",
        }

    @cached_property
    def _upstreams(self) -> UpstreamCommands:
        settings = self._settings
        tokens, authorities = dict(settings.upstream_token_file), dict(settings.upstream_ca_file)
        named = [
            UpstreamPlace(name, url, named_endpoints(settings, name), tokens.get(name), authorities.get(name))
            for name, url in settings.upstream
        ]
        return UpstreamCommands([*named, *map(_place_of, self._discovered)])

    def __call__(self, source: Source | None, sentence: str) -> list[Command]:
        if source is None:
            return [_FIRST_UPSTREAM, self._pushes.send_example()]
        if "--no-collector.nvml" in sentence:
            return [Command(TO_SIDECAR, "--collector.nvml")]
        name = source.report.source or ""
        if name in self._upstreams.places:
            own = [Command(TO_SIDECAR, flag) for named, flag in self._upstream_flags.items() if named in sentence]
            return self._upstreams(source, sentence) + own
        if source.down:
            return [self._pushes.list_reports() if name in self._settings.push_expect else self._pushes.forget(name)]
        return []


def _place_of(engine: ListedEngine) -> UpstreamPlace:
    events = [Endpoints(engine.events, engine.events_replay)] if engine.events else []
    return UpstreamPlace(engine.source, engine.url, events, is_discovered=True, is_pod=engine.uid is not None)
