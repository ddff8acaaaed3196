"""Asking a discovered engine where its KV events are, and following them at its own address only."""

import json
import socket

import pytest
import zmq

from tests.support.events import Publisher, batch, stored, vllm_page
from tests.support.fleet import BindingVllm, FileSidecar, event_sources, group, port_of, scrape_when, status_of
from tests.support.processes import closed_port
from tests.support.upstream import FakeUpstream, capture

BLOCKS, BATCHES = "kvcache_tier_blocks", "kvgauge_event_batches_total"
SGLANG = "sglang:max_total_num_tokens 100\nsglang:page_size 1\nsglang:prompt_tokens_total 9\nsglang:token_usage 0\n"


def with_blocks(sidecar, blocks):
    return scrape_when(sidecar, lambda page: page.value(BLOCKS) == blocks)


def test_every_rank_is_followed_and_replayed_beside_a_routers_subscription(tmp_path):
    with FakeUpstream(vllm_page(ranks=2)) as engine, Publisher() as first, Publisher() as second:
        live, replays = (
            [f"tcp://*:{port_of(getattr(each, name))}" for each in (first, second)] for name in ("endpoint", "replay")
        )
        engine.routes["/kv_event_sources"] = event_sources(*live, replays=replays)
        second.history.append(batch(0, stored(1, 2), rank=1))
        with zmq.Context() as context, context.socket(zmq.SUB) as router:
            router.rcvtimeo = 30_000
            router.subscribe(b"")
            router.connect(first.endpoint)
            first.wait_for_subscriber()
            with FileSidecar(tmp_path, group(engine)) as sidecar:
                first.wait_for_subscriber()
                first.send(batch(0, stored(1)))
                scrape_when(sidecar, lambda page: page.by("dp_rank", BLOCKS) == {"0": 1, "1": 2})
            assert router.recv_multipart() == first.history[0]


@pytest.mark.parametrize("backend", ["vllm", "sglang"])
def test_only_the_port_is_taken_from_the_answer_whatever_host_it_names(tmp_path, backend):
    with Publisher() as publisher, FakeUpstream(vllm_page() if backend == "vllm" else SGLANG) as engine:
        live, replay = port_of(publisher.endpoint), port_of(publisher.replay)
        events = {"endpoint_host": "127.0.0.2", "endpoint_port_base": live, "replay_endpoint_port_base": replay}
        engine.routes["/server_info"] = json.dumps({"kv_events": events})
        engine.routes["/kv_event_sources"] = event_sources(
            f"tcp://127.0.0.2:{live}", replays=[f"tcp://127.0.0.2:{replay}"]
        )
        publisher.history.append(batch(0, stored(1, 2)))
        with socket.create_server(("127.0.0.2", live)) as named, socket.create_server(("127.0.0.2", replay)) as other:
            with FileSidecar(tmp_path, group(engine)) as sidecar:
                with_blocks(sidecar, 2)
            for listener in (named, other):
                listener.setblocking(False)
                with pytest.raises(BlockingIOError):
                    listener.accept()
    assert len(engine.asked("/server_info")) == (backend == "sglang"), "SGLang's scheduler was asked twice"


def test_the_labels_replace_what_the_engine_says(tmp_path):
    with BindingVllm() as unasked, BindingVllm() as asked, Publisher() as named:
        named.history.append(batch(0, stored(1, 2, 3)))
        both = group(unasked.web, "both", events=named.endpoint, events_replay=port_of(named.replay))
        with FileSidecar(tmp_path, both, group(asked.web, "replay", events_replay=named.replay)) as sidecar:
            scrape_when(sidecar, lambda page: page.by("source", BLOCKS) == {"both": 3, "replay": 3})
    assert unasked.web.asked("/kv_event_sources") == []


def test_an_engine_whose_events_cannot_be_followed_has_absence_with_the_fix(tmp_path):
    with closed_port() as port, zmq.Context() as context, context.socket(zmq.SUB) as consumer:
        consumers_port = consumer.bind_to_random_port("tcp://127.0.0.1")
        fresh, info = vllm_page(queries=0), json.dumps
        cases = {
            "off": (fresh, "{}", "disabled", "start vLLM with --kv-events-config"),
            "old": (fresh, None, "unsupported", "from 0.32"),
            "ipc": (fresh, event_sources("ipc:///run/kv"), "disabled", "as with ipc://"),
            "connects": (fresh, event_sources(f"tcp://127.0.0.1:{port}"), "unreachable", "instead of binding"),
            "to a sidecar": (fresh, event_sources(f"tcp://127.0.0.1:{consumers_port}"), "unreachable", "of binding"),
            "blocked": (vllm_page(), event_sources(f"tcp://*:{port}"), "unreachable", "NetworkPolicy"),
            "garbled": (fresh, "[1]", "unreachable", "unknown form"),
            "guarded": (SGLANG, lambda request: request.answer(401), "unreachable", "HTTP 401"),
            "sglang off": (SGLANG, info({"kv_events": None}), "disabled", "start SGLang with"),
            "sglang ipc": (SGLANG, info({"kv_events": None, "kv_events_config": "ipc://a"}), "disabled", "ipc://"),
            "sglang old": (SGLANG, info({"version": "0.5.9"}), "unsupported", "upgrade it"),
            "sglang odd": (SGLANG, info({"kv_events": {"endpoint_port_base": 0}}), "invalid", "unknown form"),
        }
        with FakeUpstream() as engines:
            for number, (page, answer, _, _) in enumerate(cases.values()):
                engines.routes |= {f"/{number}/{path}": answer for path in ("kv_event_sources", "server_info")}
                engines.routes[f"/{number}/metrics"] = page
            groups = [group(engines, name, __metrics_path__=f"/{at}/metrics") for at, name in enumerate(cases)]
            with FileSidecar(tmp_path, *groups) as sidecar:
                sidecar.wait_until(lambda: all(len(engines.asked(f"/{at}/metrics")) > 2 for at in range(len(cases))))
                found = {each["source"]: each for each in status_of(sidecar)["sources"]}
    for name, (_, _, reason, fix) in cases.items():
        assert found[name]["up"]
        for signal in ("residency", "forecast", "miss_causes"):
            finding = found[name]["signals"][signal]
            assert (finding["reason"], fix in finding["fix"]) == (reason, True), (name, signal, finding)


def test_an_engine_without_such_a_question_is_still_read(tmp_path):
    with (
        FakeUpstream(capture("llamacpp-b9222", "1-after-sequential")) as engine,
        FileSidecar(tmp_path, group(engine)) as sidecar,
    ):
        scrape_when(sidecar, lambda page: page.value("kvcache_source_up"))
    assert {path for path, _ in engine.requests} == {"/metrics"}


def test_a_failed_question_is_asked_again(tmp_path):
    with BindingVllm() as engine:
        answer = engine.web.routes["/kv_event_sources"]
        engine.web.routes["/kv_event_sources"] = lambda request: request.answer(503)
        with FileSidecar(tmp_path, group(engine.web), flags=["--discovery.interval=10000m"]) as sidecar:
            scrape_when(sidecar, lambda page: page.reason("residency") == "unreachable")
            engine.web.routes["/kv_event_sources"] = answer
            engine.publisher.wait_for_subscriber()


@pytest.mark.parametrize("page_shows_it", [True, False])
def test_after_a_restart_the_new_port_is_followed_and_no_counter_falls(tmp_path, page_shows_it):
    with FakeUpstream(vllm_page()) as engine, Publisher() as second:
        with FileSidecar(tmp_path) as sidecar:
            with Publisher() as first:
                engine.routes["/kv_event_sources"] = event_sources(first.endpoint)
                sidecar.list(group(engine))
                first.wait_for_subscriber()
                first.send(batch(0, stored(1, 2)), batch(1, stored(3)))
                with_blocks(sidecar, 3)
                engine.routes["/kv_event_sources"] = event_sources(second.endpoint)
                if page_shows_it:
                    engine.routes["/metrics"] = vllm_page(queries=0)
                    first.wait_for_subscriber(leaving=True)
            second.wait_for_subscriber()
            second.send(batch(0, stored(7), time=5000))
            page = with_blocks(sidecar, 1)
            assert (page.value(BATCHES), page.value("kvcache_tier_stored_blocks_total")) == (3, 4)

            engine.routes["/kv_event_sources"] = "{}"
            engine.routes["/metrics"] = vllm_page(queries=0).partition("vllm:prefix_cache_queries")[0]
            second.wait_for_subscriber(leaving=True)
            scrape_when(sidecar, lambda page: page.reason("residency") == "disabled" and not page.find(BATCHES))
