"""All the upstreams that the sidecar reads, named by a flag or discovered, with their pages and their KV events."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from yarl import URL

from ...collectors.metrics.samples import Collector, Sample
from ...collectors.snapshot import Source
from ..settings import Settings
from .clock import UpstreamClock
from .events.endpoints import Endpoints
from .fetch import UpstreamClient, open_session
from .pushed import PushedReports

# The adapters, the tracker, ZeroMQ and discovery are imported when first used, since few sidecars need them all.
if TYPE_CHECKING:
    from ..discovery.listing import ListedEngine
    from .discovered_set import DiscoveredSet
    from .events.event_feed import EventFeed
    from .events.event_hub import EventHub
    from .target import Target

# The share of the scraper's timeout that is kept back for rendering and sending our own page.
SCRAPE_MARGIN = 0.2


class TargetSet:
    """A ``Target`` for each ``--upstream`` flag, which is read at each scrape, and the discovered ones, which are not.

    ``descriptors`` is the limit on open files. The constructor raises ``ValueError`` if a setting is wrong.
    """

    def __init__(self, settings: Settings, pushed: PushedReports, descriptors: int) -> None:
        settings.check()
        self._settings = settings
        self._descriptors = descriptors
        self._clock = UpstreamClock()
        self._hub: EventHub | None = None
        self._upstreams = {name: self._target(name, url) for name, url in settings.upstream}
        self._discovered: DiscoveredSet | None = None
        # Collectors run on another thread, and replicas may be touched only on this one. So a scrape takes these first.
        self._event_samples: list[Sample] = []
        self._discovery_samples: list[Sample] = []
        self.collectors: dict[str, Collector] = {"events": lambda _: self._event_samples}
        if settings.discovery_file or settings.discovery_kubernetes_selector:
            self._discovered = self._discover(pushed)
            self.collectors["discovery"] = lambda _: self._discovery_samples

    def __contains__(self, name: object) -> bool:
        return name in self._upstreams or (self._discovered is not None and name in self._discovered.targets)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with open_session() as self._session, asyncio.TaskGroup() as group:
            if self._hub:
                self._hub.start()
            tasks = [group.create_task(self._watch(each)) for each in self._upstreams.values()]
            if self._discovered:
                tasks.append(group.create_task(self._discovered.run(self._session)))
            try:
                yield
            finally:
                for task in tasks:
                    task.cancel()
                if self._hub:
                    await self._hub.stop()

    async def sources(self, scrape_timeout: float | None) -> list[Source]:
        wait = scrape_timeout and scrape_timeout * (1 - SCRAPE_MARGIN)
        targets = list(self._upstreams.values())
        read = await asyncio.gather(*(each.sources(self._session, wait) for each in targets))
        if self._discovered:
            targets += self._discovered.targets.values()
            read += [target.latest() for target in self._discovered.targets.values()]
            self._discovery_samples = list(self._discovered.samples())
        self._event_samples = [sample for target in targets if target.feed for sample in target.feed.samples()]
        return [source for sources in read for source in sources]

    def latest(self) -> list[Source]:
        """Every source as it was last read. This asks no upstream."""
        targets = [*self._upstreams.values(), *(self._discovered.targets.values() if self._discovered else ())]
        return [source for target in targets for source in target.latest()]

    async def read_for_the_first_time(self, wait: float) -> None:
        """Bring forward the first reading of each ``--upstream``, and wait for it for at most so many seconds."""
        if unread := [each for each in self._upstreams.values() if not each.has_been_read]:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(wait):
                    await asyncio.gather(*(each.sources(self._session) for each in unread))

    def discovered(self) -> list["ListedEngine"]:
        return [target.engine for target in self._discovered.targets.values()] if self._discovered else []

    def warnings(self) -> list[str]:
        return [warning for part in (self._discovered, self._hub) if part for warning in part.warnings()]

    def _events(self) -> "EventHub":
        from .events.event_hub import EventHub

        if self._hub is None:
            settings = self._settings
            self._hub = EventHub(settings.events_max_blocks, settings.events_inspect_tokens, self._descriptors)
        return self._hub

    def _target(self, name: str, url: URL) -> "Target":
        from .target import Target

        settings = self._settings
        token_file, ca_file = dict(settings.upstream_token_file).get(name), dict(settings.upstream_ca_file).get(name)
        client = UpstreamClient(url, settings.upstream_max_size, token_file, ca_file)
        return Target(name, client, settings.upstream_timeout, self._clock, self._feed(name))

    def _feed(self, name: str) -> "EventFeed | None":
        if not (ranks := named_endpoints(self._settings, name)):
            return None
        from .events.event_feed import EventFeed

        return EventFeed(name, self._events(), ranks)

    def _discover(self, pushed: PushedReports) -> "DiscoveredSet":
        from .discovered import DiscoveredTarget
        from .discovered_set import DiscoveredSet, discoveries_in

        settings, hub = self._settings, self._events()
        reserved = dict.fromkeys(self._upstreams, "an --upstream") | dict.fromkeys(
            settings.push_expect, "--push.expect"
        )
        return DiscoveredSet(
            discoveries_in(settings),
            lambda engine: DiscoveredTarget(engine, settings, self._clock, hub),
            reserved,
            pushed,
        )

    async def _watch(self, target: "Target") -> None:
        """Fetch a page outside a scrape when the events need one, or the status page's history does."""
        while True:
            if (target.feed and target.feed.needs_page) or target.idle_seconds >= self._settings.upstream_interval:
                await target.sources(self._session)
            await asyncio.sleep(min(1, max(self._settings.upstream_interval - target.idle_seconds, 0.05)))


def named_endpoints(settings: Settings, name: str) -> list[Endpoints]:
    """Where the flags say that an upstream's KV events are. Raises ``ValueError`` if they do not fit together."""
    live = [(endpoint, False) for named, endpoint in settings.events if named == name]
    live += [(endpoint, True) for named, endpoint in settings.events_bind if named == name]
    replays = [endpoint for named, endpoint in settings.events_replay if named == name]
    if replays and not live:
        raise ValueError(f"--events.replay {name}=... needs --events or --events.bind for {name} too")
    if len(replays) not in (0, len(live)):
        raise ValueError(f"give {name} one --events.replay for each of its event endpoints, or none")
    return [Endpoints(each, replays[rank] if replays else None, bind) for rank, (each, bind) in enumerate(live)]
