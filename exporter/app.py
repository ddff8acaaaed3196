"""Putting the sidecar together, and running it until it is told to stop."""

import asyncio
import contextlib
import gc
import logging
import resource
import signal
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ..collectors.diagnosis import FindCommands
from ..collectors.metrics.samples import COLLECTORS
from ..collectors.snapshot import Snapshot, Source
from ..collectors.wording import natural_order
from ..common.nvml import GpuReader
from ..reports import GpuReport
from ..reports.types import Reason
from .commands.pushes import PushCommands
from .commands.sidecar import SidecarCommands
from .http.addresses import address_of, bind, is_local, release
from .http.auth import WebAuth
from .http.listener import Listener
from .routes.metrics import collect_process, own_version
from .routes.push import PushRoutes
from .routes.web import PROBES, WebRoutes
from .settings import Settings
from .sources.pushed import PushedReports
from .sources.single_flight import SingleFlight
from .sources.targets import TargetSet

NVML_WAIT = 0.6
FIRST_READING_WAIT = 1.5
# These look up host names, and read files and NVML. asyncio's default grows with the machine's cores.
HELPER_THREADS = 10

log = logging.getLogger("kvgauge")


class Sidecar:
    """The process behind ``kvgauge serve``: its two listeners and its sources.

    The constructor raises ``ValueError``, with a message for the user, if a setting is wrong or an address is taken.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        upstreams = {name for name, _ in settings.upstream}
        if both := upstreams.intersection(settings.push_expect):
            raise ValueError(f"{min(both)!r} is an --upstream, which is always expected: drop it from --push.expect")
        self._store = PushedReports(settings.push_ttl, settings.push_max_sources, settings.push_expect)
        self._targets = TargetSet(settings, self._store, _raise_descriptor_limit())
        self._push = PushRoutes(self._store, settings.push_max_body_size, self._targets, settings.push_token_file)
        self._auth = WebAuth(settings.web_config_file, open_paths=PROBES)
        self._gpus = GpuReader()
        self._gpu_reading: SingleFlight[dict[str, dict[str, Any]]] = SingleFlight()

        collectors = {
            **COLLECTORS,
            "push": self._push.collect,
            **self._targets.collectors,
            "process": collect_process,
        }
        if not settings.collector_layers:
            del collectors["layers"]
        if not settings.collector_nvml:
            del collectors["nvml"]
        self._web = WebRoutes(self, collectors, settings.web_telemetry_path)

        with contextlib.ExitStack() as bound:
            self._web_sockets = []
            for address in settings.web_listen_address:
                self._web_sockets.append(bind(address, "--web.listen-address"))
                bound.callback(release, self._web_sockets[-1])
            self._push_socket = bind(settings.push_listen_address, "--push.listen-address")
            bound.callback(release, self._push_socket)
            self._bound = bound.pop_all()
        self._push_commands = PushCommands(address_of(self._push_socket), settings.push_token_file)

    async def run(self) -> None:
        """Serve until SIGTERM or SIGINT."""
        gc.freeze()  # Garbage collection stops every thread, so spare it from walking the imported modules.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(HELPER_THREADS, "kvgauge-helper"))
        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        web_app = self._web.application()
        self._auth.protect(web_app)
        with self._bound:
            async with (
                self._targets.running(),
                Listener(web_app, self._auth.tls).serving(self._web_sockets),
                Listener(self._push.application()).serving([self._push_socket]),
                asyncio.TaskGroup() as tasks,
            ):
                history = tasks.create_task(self._web.status.keep_history())
                self._announce()
                await stop.wait()
                stop.clear()
                await self._linger(stop)
                history.cancel()
        log.info("stopped")

    def _announce(self) -> None:
        web, push = ", ".join(map(address_of, self._web_sockets)), address_of(self._push_socket)
        log.info("kvgauge %s serves metrics on %s and takes reports on %s", own_version(), web, push)
        if not is_local(self._push_socket) and self._settings.push_token_file is None:
            log.warning(
                "the push listener on %s is open beyond loopback without a token, so anyone who can reach it can "
                "write or delete metrics: set --push.token-file",
                push,
            )

    async def _linger(self, stop: asyncio.Event) -> None:
        """Wait for one more scrape, the time limit or a second signal."""
        if not (limit := self._settings.web_shutdown_wait):
            return
        log.info("stopping after the next scrape, or in %gs", limit)
        self._store.keep_finals()
        waits = [asyncio.create_task(self._web.metrics.next_scrape()), asyncio.create_task(stop.wait())]
        await asyncio.wait(waits, timeout=limit, return_when=asyncio.FIRST_COMPLETED)
        for wait in waits:
            wait.cancel()

    async def snapshot(self, scrape_timeout: float | None) -> Snapshot:
        gpus, upstreams = await asyncio.gather(self._own_gpus(), self._targets.sources(scrape_timeout))
        return Snapshot(self._with_pushed(upstreams), gpus, self._targets.warnings())

    def latest(self) -> list[Source]:
        return self._with_pushed(self._targets.latest())

    async def latest_snapshot(self) -> Snapshot:
        gpus, _ = await asyncio.gather(self._own_gpus(), self._targets.read_for_the_first_time(FIRST_READING_WAIT))
        return Snapshot(self.latest(), gpus, self._targets.warnings())

    def commands(self) -> FindCommands:
        return SidecarCommands(self._settings, self._push_commands, self._targets.discovered())

    def _with_pushed(self, upstreams: list[Source]) -> list[Source]:
        sources = upstreams + self._store.sources()
        return sorted(sources, key=lambda each: (natural_order(each.report.source), natural_order(each.report.dp_rank)))

    async def _own_gpus(self) -> dict[str, GpuReport] | Reason:
        if not self._settings.collector_nvml:
            return "disabled"
        if self._gpus.lacks_library:
            return "unreachable"
        cards = await self._gpu_reading.get(lambda: asyncio.to_thread(self._gpus.read, NVML_WAIT))
        return {uuid: GpuReport(**figures) for uuid, figures in cards.items()} or "unreachable"


def _raise_descriptor_limit() -> int:
    """Allow as many open files as the system does, and return that number. The usual 1,024 is too few for a fleet."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard == resource.RLIM_INFINITY:  # Only macOS says so, and it refuses that much.
        return soft
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return hard
