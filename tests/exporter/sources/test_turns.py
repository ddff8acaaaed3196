"""The order in which the batches of several publishers are applied, over real sockets."""

import asyncio
import contextlib
import time

import pytest

from kvgauge.collectors.events.run import PublisherRun
from kvgauge.exporter.sources.events import subscriber, turns
from kvgauge.exporter.sources.events.endpoints import Endpoints
from kvgauge.exporter.sources.events.event_feed import EventFeed
from kvgauge.exporter.sources.events.event_hub import EventHub
from tests.support.events import Publisher, batch, stored


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


@pytest.mark.parametrize("replayed", [False, True])
def test_a_backlog_is_merged_by_timestamp(monkeypatch, replayed):
    # These waits are only upper limits. A busy test machine may need longer ones.
    for module, name in ((turns, "HANDOVER"), (subscriber, "HANDOVER"), (subscriber, "REPLAY_START")):
        monkeypatch.setattr(module, name, 0.5)
    apply, applied = PublisherRun.apply, []

    def noting(run, message):
        applied.append(message.time)
        yield from apply(run, message)

    monkeypatch.setattr(PublisherRun, "apply", noting)
    moments = [[moment for moment in range(1, 301) if moment // 7 % 3 == number] for number in range(3)]

    async def follow(publishers):
        hub = EventHub(1000, False, 1024)
        for number, publisher in enumerate(publishers):
            EventFeed(str(number), hub, [Endpoints(publisher.endpoint, publisher.replay if replayed else None)])
        for publisher, times in zip(publishers, moments, strict=True):
            publisher.wait_for_subscriber()
            batches = [batch(number, stored(moment), time=moment) for number, moment in enumerate(times)]
            publisher.history.extend(batches) if replayed else publisher.send(*batches)
        hub.start()
        await until(lambda: len(applied) == 300)
        await hub.stop()

    with contextlib.ExitStack() as stack:
        asyncio.run(follow([stack.enter_context(Publisher()) for _ in moments]))
    assert applied == list(range(1, 301))


def test_work_that_has_begun_is_finished_and_work_that_waits_is_dropped_when_cancelled():
    done = []

    def slices(name):
        for number in range(3):
            done.append((name, number))
            time.sleep(turns.TIME_SLICE)
            yield

    async def cancel_two():
        shared = turns.Turns()
        tasks = [asyncio.create_task(shared.run(slices(name))) for name in "abc"]
        while not done:
            await asyncio.sleep(0)
        assert done == [("a", 0)]
        tasks[0].cancel(), tasks[1].cancel()
        await tasks[2]

    asyncio.run(cancel_two())
    assert done == [(name, number) for name in "ac" for number in range(3)]


def test_the_fleet_hears_of_a_failed_page_and_of_a_departure_and_has_its_upkeep(monkeypatch):
    async def follow(publisher):
        hub, calls = EventHub(1000, False, 1024), []
        for name in ("page_failed", "remove", "upkeep"):
            monkeypatch.setattr(hub.fleet, name, lambda *_, name=name: calls.append(name) or ())
        feed = EventFeed("a", hub, [Endpoints(publisher.endpoint)])
        hub.start()
        feed.page_failed()
        feed.close()
        await until(lambda: len(calls) >= 3)
        await hub.stop()
        return set(calls)

    with Publisher() as publisher:
        assert asyncio.run(follow(publisher)) == {"page_failed", "remove", "upkeep"}
