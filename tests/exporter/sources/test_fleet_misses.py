"""The causes of misses from a real sidecar, whose replicas each have sockets of their own."""

import contextlib
import re

import msgspec
import pytest

from kvgauge.cli.demo.recording import load_recording
from tests.collectors.events.misses.support import DUPLICATES, MISS_QUERIES, MISSES, causes_of
from tests.collectors.events.misses.test_recorded_causes import points_off
from tests.collectors.events.test_recordings import TRUTH
from tests.support.events import Publisher, recording, vllm_page
from tests.support.fleet import QUICKLY, BindingVllm, FileSidecar, group, scrape_when, status_of
from tests.support.sidecar import SidecarProcess
from tests.support.simulated_fleet import SimulatedFleet
from tests.support.tools import run
from tests.support.upstream import FakeUpstream

FLEET = "vllm-0.32.0-fleet"


def wait_for_lookups(sidecar, tokens, replicas):
    def is_done(page):
        return len(page.find(MISS_QUERIES)) == replicas and causes_of(page)["queries"] == tokens

    return scrape_when(sidecar, is_done)


@contextlib.contextmanager
def recorded_fleet(folder, paused=False):
    """A sidecar that has been sent the whole recording of three replicas at once, even while it was ``paused``."""
    steps = load_recording()
    with contextlib.ExitStack() as stack:
        engines = [stack.enter_context(BindingVllm(step.content)) for step in steps[:3]]
        groups = [group(engine.web, f"r{number}") for number, engine in enumerate(engines)]
        flags = QUICKLY, "--events.inspect-tokens", "--log.level=debug"
        sidecar = stack.enter_context(FileSidecar(folder, *groups, flags=flags))
        for engine in engines:
            engine.publisher.wait_for_subscriber()
        wait_for_lookups(sidecar, 0, 3)
        with sidecar.frozen() if paused else contextlib.nullcontext():
            for step in steps[3:-3]:
                if not isinstance(step.content, str):
                    engines[step.replica].publisher.send(step.content)
            for step in steps[-3:]:
                engines[step.replica].web.routes["/metrics"] = step.content
        sidecar.page = wait_for_lookups(sidecar, TRUTH[FLEET]["prompt_tokens"], 3)
        yield sidecar


@pytest.mark.parametrize("paused", [False, True])
def test_a_backlog_of_three_replicas_gives_the_true_causes(tmp_path, paused):
    with recorded_fleet(tmp_path, paused) as sidecar:
        errors = points_off(causes_of(sidecar.page), FLEET)
        duplicates = TRUTH[FLEET]["duplicate_blocks_at_end"]
        scrape_when(sidecar, lambda page: list(page.by("source", DUPLICATES).values()) == duplicates)
    assert max(abs(errors["other_replica"]), abs(errors["evicted"])) < 1
    assert abs(errors["changed_prefix"]) < 8  # This process's key is random, and a rare one costs some points.


def test_doctor_and_the_status_page_rank_the_causes_with_their_remedies(tmp_path):
    with recorded_fleet(tmp_path) as sidecar:
        [model] = status_of(sidecar)["models"]
        (saved := tmp_path / "saved.txt").write_text(sidecar.get("/metrics").text)
        shown = [sidecar.get("/").text, *(run("doctor", str(each)).stdout for each in (sidecar.web, saved))]
    *largest, evicted, new = model["finding"]["details"]
    changed, elsewhere = sorted(largest, key=lambda detail: "another replica" in detail)
    assert (model["model"], model["replicas"], model["all_replicas"]) == ("tiny", 3, 3)
    assert "typically between tokens 32 and 64: move what changes" in changed
    assert re.fullmatch(r"15\S* of prompt tokens were cached on another replica: prefix-aware routing .*", elsewhere)
    assert ("had been evicted" in evicted, "were new" in new) == (True, True)
    for text in (" ".join(each.split()) for each in shown):
        places = [text.find(detail.partition(":")[0]) for detail in (*largest, evicted)]
        assert -1 < places[0] < places[1] < places[2]


def test_no_token_id_is_logged_or_served(tmp_path):
    with recorded_fleet(tmp_path) as sidecar:
        output = sidecar.log() + "".join(sidecar.get(path).text for path in ("/", "/metrics", "/api/v1/status"))
    batches = (msgspec.msgpack.decode(step.content[2]) for step in load_recording() if isinstance(step.content, list))
    runs = {tuple(event["token_ids"][:5]) for _, events, _ in batches for event in events if event.get("token_ids")}
    numbers = [int(each) for each in re.findall(r"\d+", output)]
    assert len(runs) > 100
    assert runs.isdisjoint(zip(*(numbers[offset:] for offset in range(5)), strict=False))


def test_the_ranks_of_one_upstream_are_compared():
    first, *batches, last = recording(name := "vllm-0.32.0-two-ranks")
    with FakeUpstream(first) as upstream, Publisher() as rank_0, Publisher() as rank_1:
        flags = [f"--events=main={each.endpoint}" for each in (rank_0, rank_1)]
        with SidecarProcess(f"--upstream=main={upstream.url}", *flags) as sidecar:
            for publisher in (rank_0, rank_1):
                publisher.wait_for_subscriber()
            wait_for_lookups(sidecar, 0, 2)
            for frames in batches:
                (rank_0, rank_1)[msgspec.msgpack.decode(frames[2])[2]].send(frames)
            upstream.routes["/metrics"] = last
            page = wait_for_lookups(sidecar, TRUTH[name]["prompt_tokens"], 2)
    assert max(map(abs, points_off(causes_of(page), name).values())) < 1


def test_an_engine_without_events_and_a_publisher_that_is_followed_twice_are_named(tmp_path):
    with BindingVllm(vllm_page(queries=0)) as engine, FakeUpstream(vllm_page()) as plain:
        with FileSidecar(tmp_path, group(engine.web, "a"), group(engine.web, "b"), group(plain, "c")) as sidecar:
            scrape_when(sidecar, lambda page: len(page.find(MISS_QUERIES)) == 2 and page.find(source="c"))
            for text in (sidecar.get("/").text, " ".join(run("doctor", sidecar.web).stdout.split())):
                assert f"Several sources follow the KV events at {engine.publisher.endpoint}" in text
                assert "This leaves out c." in text


def test_what_a_departed_engine_held_is_cleared_on_the_one_that_replaces_it(tmp_path):
    fleet, prompt = SimulatedFleet(), list(range(170))
    old, new = fleet.add(100), fleet.add(100)

    def serve(replica, engine):
        engine.publisher.wait_for_subscriber()
        wait_for_lookups(sidecar, 0, 1)
        engine.publisher.send(*replica.serve(prompt))
        engine.web.routes["/metrics"] = replica.page()
        return wait_for_lookups(sidecar, len(prompt), 1)

    with BindingVllm(old.page()) as before, BindingVllm(new.page()) as after:
        with FileSidecar(tmp_path, group(before.web, "old")) as sidecar:
            serve(old, before)
            sidecar.list(group(after.web, "new"))
            page = serve(new, after)
    assert page.by("cause", MISSES, source="new") == {"evicted": 0, "cleared": 160, "first_seen": 10}
