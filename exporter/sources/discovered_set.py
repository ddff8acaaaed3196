"""The discovered engines, as a set that follows what discovery lists."""

import asyncio
import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

import aiohttp

from ...collectors.metrics.samples import Sample
from ...collectors.metrics.table import DISCOVERY_SKIPPED, DISCOVERY_SUCCESS, DISCOVERY_TARGETS
from ...collectors.rows import NO_LABELS, Labels
from ..discovery.listing import Discovery, ListedEngine
from ..settings import UpstreamSettings
from .discovered import DiscoveredTarget
from .pushed import PushedReports

MAX_WARNINGS = 10
# About what a first read costs. If a fleet's all began at once, all of its pages would wait in memory together.
FIRST_READS_APART = 0.01
# Multiples of this are spread evenly between 0 and 1, however many there are.
_GOLDEN_RATIO = 0.6180339887498949

log = logging.getLogger("kvgauge.discovery")


def discoveries_in(settings: UpstreamSettings) -> list[Discovery]:
    """Those that the flags ask for. Each loads its own libraries. Raises ``ValueError`` if one is unusable."""
    found: list[Discovery] = []
    if settings.discovery_file:
        from ..discovery.file import FileDiscovery

        found.append(FileDiscovery(settings.discovery_file))
    if selector := settings.discovery_kubernetes_selector:
        from ..discovery.kubernetes import pod_discoveries

        found += pod_discoveries(selector, settings.discovery_kubernetes_namespace, settings.discovery_kubernetes_port)
    return found


class DiscoveredSet:
    """Adds and removes targets as engines come and go. ``reserved`` has the flag that owns each name that is taken."""

    def __init__(
        self,
        discoveries: Sequence[Discovery],
        make_target: Callable[[ListedEngine], DiscoveredTarget],
        reserved: Mapping[str, str],
        pushed: PushedReports,
    ) -> None:
        self._discoveries = discoveries
        self._make_target = make_target
        self._reserved = reserved
        self._pushed = pushed
        self._phases = (number * _GOLDEN_RATIO % 1 for number in itertools.count())
        self._readers: dict[str, asyncio.Task[None]] = {}
        self._followed: Counter[str] = Counter()
        self._skipped: list[tuple[str, str]] = []  # The mechanism, and the reason.
        self.targets: dict[str, DiscoveredTarget] = {}

    async def run(self, session: aiohttp.ClientSession) -> None:
        """Follow the engines until cancelled."""
        changed = asyncio.Event()
        async with asyncio.TaskGroup() as tasks:
            for discovery in self._discoveries:
                discovery.on_change = changed.set
                tasks.create_task(discovery.run())
            while True:
                wanted = self._wanted()
                for name in [name for name, target in self.targets.items() if wanted.get(name) != target.engine]:
                    self._remove(name)
                for number, engine in enumerate([each for name, each in wanted.items() if name not in self.targets]):
                    reading = self._add(engine).run(session, next(self._phases), number * FIRST_READS_APART)
                    self._readers[engine.source] = tasks.create_task(reading)
                await changed.wait()
                changed.clear()

    def warnings(self) -> list[str]:
        skipped = [reason for _, reason in self._skipped[:MAX_WARNINGS]]
        if more := len(self._skipped) - len(skipped):
            skipped.append(f"Discovery has skipped {more:,} more. The log names each.")
        return [discovery.problem for discovery in self._discoveries if discovery.problem] + skipped

    def samples(self) -> Iterator[Sample]:
        skipped = Counter(mechanism for mechanism, _ in self._skipped)
        for mechanism in dict.fromkeys(each.mechanism for each in self._discoveries):
            places, labels = (
                [each for each in self._discoveries if each.mechanism == mechanism],
                Labels(mechanism=mechanism),
            )
            listed, failing = [each.engines is not None for each in places], any(each.problem for each in places)
            if failing or all(listed):
                yield Sample(DISCOVERY_SUCCESS, NO_LABELS, labels, int(not failing))
            if any(listed):
                yield Sample(DISCOVERY_TARGETS, NO_LABELS, labels, self._followed[mechanism])
                yield Sample(DISCOVERY_SKIPPED, NO_LABELS, labels, skipped[mechanism])

    def _wanted(self) -> dict[str, ListedEngine]:
        """The engine for each name. Of several, the one that is already followed keeps it, or else the first."""
        listed = [(discovery, engine) for discovery in self._discoveries for engine in discovery.engines or ()]
        current = {target.engine for target in self.targets.values()}
        wanted: dict[str, ListedEngine] = {}
        followed: Counter[str] = Counter()
        skipped = [(each.mechanism, reason) for each in self._discoveries for reason in each.unusable]
        for discovery, engine in sorted(listed, key=lambda pair: pair[1] not in current):
            name = engine.source
            owner = f"the engine at {_address(wanted[name])}" if name in wanted else self._reserved.get(name)
            if owner:
                clash = f"The engine at {_address(engine)}, in {discovery.place}, is not followed: its name {name!r}"
                skipped.append((discovery.mechanism, f"{clash} belongs to {owner}. Give each a source of its own."))
            else:
                wanted[name] = engine
                followed[discovery.mechanism] += 1
        known = set(self._skipped)
        for entry in skipped:
            if entry not in known:
                log.warning("%s", entry[1])
        self._followed, self._skipped = followed, skipped
        return wanted

    def _add(self, engine: ListedEngine) -> DiscoveredTarget:
        log.info("following %r at %s", engine.source, _address(engine))
        if self._pushed.forget(engine.source):
            log.warning("%r is now a discovered engine, so reports pushed under that name are refused", engine.source)
        self.targets[engine.source] = self._make_target(engine)
        return self.targets[engine.source]

    def _remove(self, name: str) -> None:
        log.info("%r has left", name)
        self._readers.pop(name).cancel()
        self.targets.pop(name).close()


def _address(engine: ListedEngine) -> str:
    return f"{engine.url.host_subcomponent}:{engine.url.port}"
