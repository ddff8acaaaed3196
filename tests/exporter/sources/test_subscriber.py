"""KV events over real ZeroMQ sockets, into a real sidecar."""

import contextlib
import itertools
import random
import threading

import msgspec
import pytest
import zmq

from kvgauge.collectors.wording import percent
from kvgauge.forecast.sampling import SLICE
from tests.support.events import Publisher, batch, recorded, removed, stored, vllm_page
from tests.support.processes import free_port, wait_for
from tests.support.prometheus import lint
from tests.support.sidecar import SidecarProcess
from tests.support.simulated_engine import SimulatedEngine, chats
from tests.support.tools import run
from tests.support.upstream import FakeUpstream, copies

BLOCKS, RESIDENT = "kvcache_tier_blocks", "kvcache_tier_resident_ratio"
STORED, REMOVED = "kvcache_tier_stored_blocks_total", "kvcache_tier_removed_blocks_total"
FORECAST, QUERIES = "kvcache_forecast_hit_tokens_total", "kvcache_forecast_query_tokens_total"


@contextlib.contextmanager
def following(upstream, publisher, *flags, replay=False):
    flags += (f"--events.replay=main={publisher.replay}",) * replay
    with SidecarProcess(f"--upstream=main={upstream.url}", f"--events=main={publisher.endpoint}", *flags) as sidecar:
        publisher.wait_for_subscriber()
        yield sidecar


def after(sidecar, batches):
    """The first scrape whose every figure is from after that many batches."""
    sidecar.wait_until(lambda: sidecar.scrape().value("kvgauge_event_batches_total") == batches)
    return sidecar.scrape()


@pytest.mark.parametrize(
    "folder", copies("vllm-0.32.0-sizing"), ids=["cut", "whole"][: len(copies("vllm-0.32.0-sizing"))]
)
def test_the_smallest_run_forecasts_the_two_larger_ones(folder):
    messages = recorded(folder)
    with (
        FakeUpstream().show(folder, "fresh") as upstream,
        Publisher() as publisher,
        following(upstream, publisher) as sidecar,
    ):
        assert sidecar.scrape().by("scale", FORECAST) == {"2": 0, "4": 0, "8": 0}
        publisher.send(*messages)
        after(sidecar, len(messages))
        upstream.show(folder, "end")
        page = sidecar.scrape()
        sentence = (
            "Of the 29,583 prompt tokens tracked, a cache 2 times as large would have served 66.3%, "
            "against 44.2% now (4 times: 74.2%"
        )
        assert sentence in sidecar.get("/").text
        assert sentence in " ".join(run("doctor", sidecar.web).stdout.split())
    hits = page.by("scale", FORECAST)
    assert (page.value(QUERIES), hits["2"], hits["4"]) == (29583, 19616, 21952)
    assert lint(page.text) == (0, "")


# The batches sent by each idle step, and the true blocks cached then; the blocks stored and removed in all.
# A cache without a limit would have hit 3,840 tokens. SGLang computed one shared prefix twice at once, at any size.
LIVE = {
    "vllm-0.32.0": (
        {"1-after-sequential": (24, 62), "3-after-concurrent": (37, 59), "5-after-pressure": (60, 62)},
        (189, 127),
        3840,
        14,
    ),
    "sglang-1.0.1": (
        {"1-after-sequential": (48, 1991), "3-after-concurrent": (55, 1917), "5-after-pressure": (67, 1686)},
        (6379, 4693),
        3680,
        448,
    ),
}


@pytest.mark.parametrize("folder", LIVE)
def test_concurrent_traffic_with_a_preemption_and_a_reset(folder):
    steps, traffic, forecast, after_reset = LIVE[folder]
    messages = recorded(folder)
    with (
        FakeUpstream().show(folder, "0-fresh") as upstream,
        Publisher() as publisher,
        following(upstream, publisher) as sidecar,
    ):
        sidecar.scrape()
        for step, (batches, blocks) in steps.items():
            upstream.show(folder, step)
            publisher.send(*messages[len(publisher.history) : batches])
            page = after(sidecar, batches)
            assert page.value(BLOCKS) == blocks, step
        assert (page.value(STORED), page.value(REMOVED)) == traffic
        assert (page.value(QUERIES), page.value(FORECAST, scale="8")) == (9075, forecast)
        assert page.value("kvcache_tier_pinned_ratio") == 0 < 0.8 < page.value(RESIDENT)
        publisher.send(*messages[batches:])
        assert after(sidecar, len(messages)).value(BLOCKS) == after_reset


@pytest.mark.parametrize("replay_topic", [True, False])
def test_a_late_start_and_a_gap_are_made_up_by_replay(replay_topic):
    with FakeUpstream(vllm_page()) as upstream, Publisher(replay_topic=replay_topic) as publisher:
        publisher.send(batch(0, stored(1, 2, 3)), batch(1, removed(3)))
        with following(upstream, publisher, replay=True) as sidecar:
            page = after(sidecar, 2)
            assert (page.value(BLOCKS), page.value(QUERIES), page.value(FORECAST, scale="2")) == (2, 0, 0)
            publisher.history.append(batch(2, stored(4, 5)))
            publisher.send(batch(3, stored(6)))
            page = after(sidecar, 4)
    assert (page.value(BLOCKS), page.value(STORED), page.value("kvgauge_event_gaps_total")) == (5, 3, 0)


@pytest.mark.parametrize("replay", ["none", "too short", "silent"])
def test_a_gap_that_cannot_be_made_up_is_incomplete(replay):
    with FakeUpstream(vllm_page()) as upstream, Publisher() as publisher:
        with following(upstream, publisher, replay=replay != "none") as sidecar:
            publisher.send(batch(0, stored(1)))
            assert after(sidecar, 1).value(BLOCKS) == 1
            if replay == "silent":
                publisher.answers = False
                publisher.history.append(batch(1, stored(2)))
            publisher.send(batch(2, stored(3)))
            page = after(sidecar, 2)
            assert (page.value(BLOCKS), page.value(RESIDENT), page.reason("residency")) == (None, None, "incomplete")
            assert page.value("kvgauge_event_gaps_total") == 1
            advice = sidecar.get("/").text
            assert ("--events.replay" in advice, page.reason("forecast")) == (replay == "none", "incomplete")
            if replay == "silent":
                publisher.answers = True
                sidecar.wait_until(lambda: sidecar.scrape().value(BLOCKS) == 3)


@pytest.mark.parametrize("replay", [False, True])
def test_a_restarted_engine_starts_empty_and_no_counter_falls(replay):
    with FakeUpstream(vllm_page()) as upstream, Publisher() as publisher:
        with following(upstream, publisher, replay=replay) as sidecar:
            publisher.send(batch(0, stored(1, 2)), batch(1, stored(3)))
            after(sidecar, 2)
            publisher.history.clear()
            publisher.send(batch(0, stored(7), time=5000))
            page = after(sidecar, 3)
    assert (page.value(BLOCKS), page.value(STORED)) == (1, 4)


def test_a_new_runs_first_batch_that_comes_by_replay_and_then_live_is_counted_once():
    with FakeUpstream(vllm_page()) as upstream, Publisher() as publisher:
        with following(upstream, publisher, replay=True) as sidecar:
            publisher.send(batch(0, stored(1, 2)), batch(1, stored(3)))
            after(sidecar, 2)
            publisher.history = [batch(0, stored(7), time=5000)]
            upstream.routes["/metrics"] = vllm_page(queries=16)
            after(sidecar, 3)  # The replay socket is asked after a lull.
            publisher.send(publisher.history.pop(), batch(1, stored(8), time=5001))
            sidecar.wait_until(lambda: sidecar.scrape().value(BLOCKS) == 2)
            assert sidecar.scrape().value(STORED) == 5


def test_a_replay_after_a_sidecar_restart_is_no_burst_and_the_forecast_keeps_its_baseline():
    engine, prompts = SimulatedEngine(100), chats(random.Random(0), 50, 8)
    with FakeUpstream() as upstream, Publisher() as publisher:
        publisher.history += map(engine.serve, itertools.islice(prompts, 200))
        upstream.routes["/metrics"], before = engine.page(), engine.truth.copy()
        with following(upstream, publisher, replay=True) as sidecar:
            page = after(sidecar, 200)
            assert (page.value(BLOCKS), page.value(STORED), page.value(QUERIES)) == (100, 0, 0)
            assert page.by("state", "kvgauge_event_ranks") == {"known": 1}
            publisher.send(*map(engine.serve, itertools.islice(prompts, 100)))
            upstream.routes["/metrics"], since = engine.page(), engine.truth - before
            page, said = after(sidecar, 300), " ".join(run("doctor", sidecar.web).stdout.split())
    assert (page.value(STORED), page.value(FORECAST, scale="2")) == (since["stored_blocks"], since["device", 2])
    assert f"against {percent(since['hits'] / since['queries'])} now" in said


def test_a_replay_that_loses_replies_and_its_end_is_asked_again():
    with FakeUpstream(vllm_page()) as upstream, Publisher() as publisher:
        publisher.history += [batch(number, stored(number)) for number in range(30)]
        publisher.most_replies = 20
        with following(upstream, publisher, replay=True) as sidecar:
            sidecar.wait_until(lambda: sidecar.scrape().value(BLOCKS) == 30)
            assert "does not answer" not in sidecar.log()


def test_a_backlog_on_many_sockets_takes_little_memory():
    ranks, batches, tokens = 16, 100, msgspec.Raw(msgspec.msgpack.encode(bytes(68 * 1024)))
    with FakeUpstream(vllm_page(ranks=ranks)) as upstream, contextlib.ExitStack() as stack:
        publishers = [stack.enter_context(Publisher()) for _ in range(ranks)]
        flags = [f"--events=main={publisher.endpoint}" for publisher in publishers]
        sidecar = stack.enter_context(SidecarProcess(f"--upstream=main={upstream.url}", *flags))
        for publisher in publishers:
            publisher.wait_for_subscriber()
        sidecar.scrape()
        before = sidecar.memory("VmHWM")
        with sidecar.frozen():
            for rank, publisher in enumerate(publishers):
                publisher.send(*(batch(at, stored(at, token_ids=tokens), rank=rank) for at in range(batches)))
        assert set(after(sidecar, ranks * batches).by("dp_rank", BLOCKS).values()) == {batches}
        assert sidecar.memory("VmHWM") - before < 16 * 2**20  # Of the 106 MiB that were sent.


def test_a_replay_that_has_two_batches_of_one_number_is_not_asked_for_without_end():
    with FakeUpstream(vllm_page()) as upstream, Publisher() as publisher:
        publisher.history += [batch(0, stored(1), time=1), batch(0, stored(2), time=2)]
        with following(upstream, publisher, replay=True) as sidecar:
            sidecar.wait_until(lambda: "has restarted" in sidecar.log())
            publisher.send(batch(0, stored(3, 4, 5), time=3))
            sidecar.wait_until(lambda: sidecar.scrape().value(BLOCKS) == 3)
            assert sidecar.log().count("has restarted") == 1


def test_it_binds_for_an_engine_that_connects():
    endpoint = f"tcp://127.0.0.1:{free_port()}"
    with (
        FakeUpstream(vllm_page()) as upstream,
        SidecarProcess(f"--upstream=main={upstream.url}", f"--events.bind=main={endpoint}") as sidecar,
    ):
        with Publisher(endpoint, connect=True) as publisher:
            publisher.wait_for_subscriber()
            publisher.send(batch(0, stored(1)))
            assert after(sidecar, 1).value(BLOCKS) == 1
        listeners = ["--web.listen-address=127.0.0.1:0", "--push.listen-address=127.0.0.1:0"]
        second = run("serve", *listeners, f"--upstream=main={upstream.url}", f"--events.bind=main={endpoint}")
        assert f"cannot bind {endpoint} for KV events: Address already in use" in second.stderr


@contextlib.contextmanager
def neighbours():
    for _ in range(20):
        with Publisher() as first:
            host, _, port = first.endpoint.rpartition(":")
            try:
                second = Publisher(f"{host}:{int(port) + 1}")
            except zmq.ZMQError:
                continue
            with second:
                yield first, second
                return


@pytest.mark.parametrize("named", [False, True])
def test_each_rank_has_its_own_publisher(named):
    with FakeUpstream(vllm_page(ranks=2)) as upstream, neighbours() as (first, second):
        with following(upstream, first, *[f"--events=main={second.endpoint}"] * named) as sidecar:
            second.wait_for_subscriber()
            first.send(batch(0, stored(1, 2)))
            second.send(batch(0, stored(1, 2, 3), rank=1))
            assert after(sidecar, 2).by("dp_rank", BLOCKS) == {"0": 2, "1": 3}


def test_a_limit_below_the_number_of_ranks_still_works():
    with FakeUpstream(vllm_page(ranks=2)) as upstream, Publisher() as publisher:
        with following(upstream, publisher, "--events.max-blocks=1") as sidecar:
            publisher.send(batch(0, stored(1, 2, 3), rank=1))
            assert after(sidecar, 1).value(BLOCKS) == 3


def test_malformed_messages_are_counted_and_skipped_and_prompts_are_never_shown():
    with FakeUpstream(vllm_page()) as upstream, Publisher() as publisher:
        with following(upstream, publisher, "--log.level=debug") as sidecar:
            publisher.send(
                [b"secret"], [b"", bytes(8), b"\xc1secret"], batch(0, "secret", stored(1, token_ids=[987654321]))
            )
            page = after(sidecar, 1)
            shown = sidecar.log() + sidecar.get("/").text + page.text
    assert (page.value(BLOCKS), page.value("kvgauge_events_malformed_total")) == (1, 3)
    assert "secret" not in shown
    assert "987654321" not in shown


def test_events_that_never_arrive_are_not_an_empty_cache(tmp_path):
    with FakeUpstream(vllm_page()) as upstream:
        with SidecarProcess(f"--upstream=main={upstream.url}", f"--events=main=ipc://{tmp_path}/nobody") as sidecar:
            page = sidecar.scrape()
    assert (page.find(BLOCKS), page.find(RESIDENT), page.reason("residency")) == ([], [], "unreachable")
    assert (page.find(QUERIES), page.find(FORECAST), page.reason("forecast")) == ([], [], "unreachable")


def test_a_page_that_only_looks_like_a_restart_counts_no_block_twice():
    with FakeUpstream(vllm_page()) as upstream, Publisher() as publisher:
        with following(upstream, publisher, replay=True) as sidecar:
            publisher.send(batch(0, stored(1, 2)), batch(1, stored(3)))
            after(sidecar, 2)
            upstream.routes["/metrics"] = vllm_page().partition("vllm:prefix_cache_queries")[0]
            sidecar.scrape()
            upstream.routes["/metrics"] = vllm_page()
            publisher.send(batch(2, stored(4)))
            page = after(sidecar, 5)
    assert (page.value(BLOCKS), page.value(STORED)) == (4, 4)


def test_scrapes_are_answered_during_a_flood_and_the_cap_holds():
    stop = threading.Event()

    def flood():
        for number in itertools.count():
            start = number * 1000
            publisher.send(batch(number, removed(*range(start - 1000, start)), stored(*range(start, start + 1000))))
            publisher.history.clear()
            if stop.wait(0.0005):
                return

    with FakeUpstream(vllm_page(blocks=1000)) as upstream, Publisher() as publisher:
        with following(upstream, publisher, "--events.max-blocks=5000") as sidecar:
            sender = threading.Thread(target=flood)
            sender.start()
            try:
                wait_for(lambda: sidecar.scrape().value("kvgauge_event_batches_total") > 20)
                pages = [sidecar.scrape() for _ in range(10)]
            finally:
                stop.set()
                sender.join()
    assert {page.value("kvcache_source_up") for page in pages} == {1}
    assert pages[0].value("kvgauge_event_batches_total") < pages[-1].value("kvgauge_event_batches_total")
    assert 1000 < max(page.value("kvgauge_event_tracked_blocks") for page in pages) <= 5000 + SLICE
    assert pages[-1].value("kvgauge_event_sample_ratio") == 0.5
    assert (pages[-1].value("kvgauge_event_gaps_total"), list(pages[-1].by("scale", FORECAST))) == (0, ["2", "4", "8"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--events=other=ipc://x"], "there is no --upstream other=URL"),
        (["--events.replay=main=ipc://x"], "needs --events or --events.bind"),
        (["--events=main=localhost:5557"], "is not an endpoint"),
        (["--events=main=tcp://*:5557"], "* is for the upstream's side"),
        (["--events=tcp://127.0.0.1:5557"], "write it as NAME=ENDPOINT"),
    ],
)
def test_a_bad_flag_names_the_fix(flags, message, tmp_path):
    with FakeUpstream() as upstream:
        assert message in run("serve", f"--upstream=main={upstream.url}", *flags, cwd=tmp_path).stderr
