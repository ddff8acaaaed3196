"""Fuzzing targets for KV events: one batch, and the batches of two replicas, live and replayed.

Whatever arrives, the subscriber comes to an end, and the scrape and the status page still come out whole.
"""

import asyncio
import contextlib
from typing import Annotated, Any, Literal

import msgspec

from kvgauge.collectors.events.fleet import Fleet
from kvgauge.collectors.events.wire import MalformedError, decode_message
from kvgauge.collectors.upstream import PageHistory, detect, parse
from kvgauge.exporter.sources.events.endpoints import Endpoints
from kvgauge.exporter.sources.events.subscriber import Subscriber
from tests.fuzz.sidecar_readers import show
from tests.support.events import CLEARED, batch, recorded, removed, stored, vllm_page
from tests.support.upstream import CAPTURES

_PAGES = [detect(parse(vllm_page(blocks=8, queries=queries))) for queries in (0, 1000)]
_MOST_REQUESTS = 1000


@contextlib.contextmanager
def _batches(_folder):
    def read(data):
        """The batch twice, so that it also meets what it stored and removed itself."""
        replica, history = Fleet(max_blocks=64, inspect_tokens=True).add("main"), PageHistory("main")
        replica.connected = True
        for sequence, page in enumerate(_PAGES):
            history.sources(page, {}, 1.0, replica.join)
            try:
                list(replica.run.apply(decode_message([b"", sequence.to_bytes(8), data])))
            except MalformedError:
                return False
        return show(history.sources(_PAGES[-1], {}, 1.0, replica.join))

    seeds = [
        batch(0, stored(1, 2, 3), stored(2, medium="CPU"), removed(3, 2), stored(b"hash", parent=1), CLEARED),
        batch(0, ["BlockStored", [-1, 2], None, [5, 6], 16, None, "GPU"], ["BlockRemoved", [2], "GPU"]),
        *(recorded(path.parent.name)[1] for path in sorted(CAPTURES.glob("*/kv-events.jsonl"))),
    ]
    yield read, [frames[2] for frames in seeds]


class _Arriving(msgspec.Struct, array_like=True):
    """A batch comes live, or only the replay socket keeps it. For a page, the number is its count of lookups."""

    kind: Literal["live", "kept", "page"]
    replica: Literal[0, 1]
    number: Annotated[int, msgspec.Meta(ge=0)]
    payload: Any = None


class _NoTurns:
    """Does each piece of work at once."""

    async def run(self, slices=(), timestamp=None):
        list(slices)


class _PlayedSubscriber(Subscriber):
    """A subscriber without sockets. Its replay socket sends what is in ``kept``, in whatever order that is."""

    def __init__(self, replica):
        super().__init__(Endpoints("live", "replay"), lambda rank: replica, _NoTurns())
        self.replica, self.history, self.kept, self.requests = replica, PageHistory("main"), [], 0
        self._peers, replica.connected = 1, True

    def _open(self):
        pass

    async def _replayed(self, start, keep_place):
        self.requests += 1
        assert self.requests < _MOST_REQUESTS, "it asks for replays without end"
        for frames in self.kept:
            if int.from_bytes(frames[1]) >= start and (message := self._decode(frames)):
                yield message


async def _play(steps):
    fleet = Fleet(max_blocks=64, inspect_tokens=True)
    subscribers = [_PlayedSubscriber(fleet.add(name)) for name in "ab"]
    for step in steps:
        subscriber, frames = (
            subscribers[step.replica],
            [b"", step.number.to_bytes(8), msgspec.msgpack.encode(step.payload)],
        )
        if step.kind == "page":
            page = detect(parse(vllm_page(blocks=4, queries=step.number)))
            show(subscriber.history.sources(page, {}, 1.0, subscriber.replica.join))
        else:
            subscriber.kept.append(frames)
        if step.kind == "live":
            await subscriber._take_live(frames)
        list(fleet.upkeep())


@contextlib.contextmanager
def _streams(_folder):
    def read(data):
        try:
            steps = msgspec.msgpack.decode(data, type=list[_Arriving])
        except (msgspec.DecodeError, ValueError, TypeError, RecursionError):
            return False
        runner.run(_play(steps))
        return True

    def store(*hashes, **more):
        return stored(*hashes, token_ids=list(range(16 * len(hashes))), **more)

    seed = [
        ["page", 0, 0],
        ["page", 1, 0],
        ["kept", 0, 0, [1.0, [store(1, 2)], 0]],
        ["kept", 0, 1, [2.0, [stored(1, medium="CPU")], 0]],
        ["live", 0, 2, [3.0, [store(3, 4, parent=2)], 0]],
        ["live", 1, 0, [4.0, [store(1, 5)], 0]],
        ["kept", 0, 3, [5.0, [removed(4, 3), removed(1, medium="CPU")], 0]],
        ["live", 0, 4, [6.0, [store(3, parent=2)], 0]],
        ["page", 0, 80],
        ["live", 1, 0, [7.0, [CLEARED, store(6)], 0]],
        ["page", 1, 48],
    ]
    with asyncio.Runner() as runner:
        yield read, [msgspec.msgpack.encode(seed)]


TARGETS = {"event-batch": _batches, "event-stream": _streams}
