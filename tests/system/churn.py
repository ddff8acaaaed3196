"""The soak's discovered engines, which join, leave, restart and fail in every round."""

import contextlib
import itertools
import random
import re
import time
from collections import Counter

from tests.support.events import Publisher
from tests.support.fleet import event_sources, group, port_of
from tests.support.simulated_fleet import SimulatedFleet, conversations
from tests.support.upstream import FakeUpstream

ENGINES, BLOCKS = 6, 256
PATIENCE = 60
_SOURCE = re.compile(r'source="(engine-\d+)"')
_UP = re.compile(r'\nkvcache_source_up\{source="(engine-\d+)"[^}]*\} (\d+)')
_BLOCKS = re.compile(r'\nkvcache_tier_blocks\{source="(engine-\d+)"[^}]*\} (\d+)')
_FAILURES = (
    lambda request: request.answer(503),
    lambda request: request.answer(200, "vllm:", Content_Length=99),
    lambda request: request.answer(200, "<html>"),
    lambda request: request.rfile.read(1),  # It answers nothing until the sidecar gives up.
)


class _Engine(contextlib.ExitStack):
    """A simulated vLLM with a page and event sockets. After a restart, its sockets have other ports."""

    def __init__(self, replica):
        super().__init__()
        self.replica, self.failure = replica, None
        self.web = self.enter_context(FakeUpstream(self._answer))
        self._sockets = self.enter_context(contextlib.ExitStack())
        self._start()

    def serve(self, prompt, reply):
        self._publisher.send(*self.replica.serve(prompt, reply))
        self._page = self.replica.page()
        self.web.requests.clear()

    def restart(self):
        self._sockets.close()
        self.replica.restart()
        self._start()

    def _start(self):
        self._publisher = self._sockets.enter_context(Publisher())
        live, replay = (f"tcp://*:{port_of(each)}" for each in (self._publisher.endpoint, self._publisher.replay))
        self.web.routes["/kv_event_sources"] = event_sources(live, replays=[replay])
        self._page = self.replica.page()

    def _answer(self, request):
        failure = self.failure
        return failure(request) if failure else request.answer(200, self._page)


class Churn(contextlib.ExitStack):
    """Changes the engines of a ``FileSidecar``, and checks what it makes of them. ``changes`` counts each kind."""

    def __init__(self, sidecar):
        super().__init__()
        self.changes = Counter()
        self._sidecar, self._fleet, self._engines = sidecar, SimulatedFleet(), {}
        self._chance = random.Random(0)
        self._turns = conversations(self._chance)
        self.callback(lambda: [engine.close() for engine in self._engines.values()])
        for _ in range(ENGINES):
            self._join()

    def rounds(self):
        """Yields how long to rest. A round ends when the sidecar has caught up with all of its changes."""
        for failure in itertools.cycle(_FAILURES):
            early, late, restarting, failing = self._chance.sample(sorted(self._engines), 4)
            self._leave(early).close()
            with self._leave(late):  # This one still runs after it has left the file.
                self._join()
                self._join()
                self._sidecar.list(*(group(engine.web, name) for name, engine in self._engines.items()))
                self._engines[restarting].restart()
                self._engines[failing].failure = failure
                self.changes.update(restarts=1, failures=1)
                up = {name: int(name != failing) for name in self._engines}
                yield from self._until(_UP, up, meanwhile=self._serve)
            self._engines[failing].failure = None
            yield from self._until(_BLOCKS, {name: len(each.replica.device) for name, each in self._engines.items()})
            self.changes["rounds"] += 1

    def _join(self):
        """Every third engine has a model of its own, so that groups of replicas come and go too."""
        number = self.changes["joins"]
        replica = self._fleet.add(BLOCKS, model="shared" if number % 3 else f"model-{number}")
        self._engines[f"engine-{number}"] = engine = _Engine(replica)
        engine.serve(*next(self._turns)[1:])
        self.changes["joins"] += 1

    def _leave(self, name):
        self._engines[name].replica.leave()
        self._fleet.lost.clear()
        self.changes["departures"] += 1
        return self._engines.pop(name)

    def _serve(self):
        for engine in self._engines.values():
            for _, prompt, reply in itertools.islice(self._turns, 3):
                engine.serve(prompt, reply)

    def _until(self, series, expected, meanwhile=lambda: None):
        """Wait for a scrape with these values of a series, in which no other engine has any series."""
        deadline = time.monotonic() + PATIENCE
        while True:
            meanwhile()
            yield 0.3
            page = self._sidecar.get("/metrics").text
            found = {name: int(value) for name, value in series.findall(page)}
            departed = set(_SOURCE.findall(page)) - expected.keys()
            if found == expected and not departed:
                return
            assert time.monotonic() < deadline, f"expected {expected}, found {found} and series of {departed}"
