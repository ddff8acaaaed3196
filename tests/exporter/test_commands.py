"""The commands that carry out fixes. Each is given to a real shell, as it would be pasted."""

import contextlib
import html
import json
import os
import re
import shlex
import subprocess
from itertools import pairwise
from pathlib import Path

import pytest
from yarl import URL

from kvgauge.collectors.adapter import EVENTS_FIX
from kvgauge.collectors.snapshot import Source
from kvgauge.exporter.commands.upstreams import UpstreamCommands, UpstreamPlace
from kvgauge.exporter.sources.events.endpoints import Endpoints
from kvgauge.reports import Report
from tests.support.events import vllm_page
from tests.support.fleet import FileSidecar, group, status_of
from tests.support.sidecar import SidecarProcess
from tests.support.tools import KVGAUGE
from tests.support.upstream import FakeUpstream

AWKWARD = "it's a/b $(name)"
LOCAL, REMOTE = URL("http://localhost:8000/metrics"), URL("http://gpu-1:8000/metrics")


def shell(text):
    path = f"{Path(KVGAUGE).parent}:{os.environ['PATH']}"
    return subprocess.run(text, shell=True, capture_output=True, text=True, env={"PATH": path}, timeout=60)


def offered(places, sentence=EVENTS_FIX):
    """For each place, the engine's two endpoints and the sidecar's flags."""
    commands, found = UpstreamCommands(places), []
    for place in places:
        engine, *ours = commands(Source(Report(source=place.name, backend="vllm")), sentence)
        config = json.loads(shlex.split(engine.text)[1])
        found.append((config["endpoint"], config.get("replay_endpoint"), *(each.text for each in ours)))
    return found


@pytest.mark.parametrize(
    ("place", "expected"),
    [
        (
            UpstreamPlace("a", LOCAL),
            ("tcp://127.0.0.1:29064", "tcp://127.0.0.1:29096",
             "--events.bind a=tcp://127.0.0.1:29064 --events.replay a=tcp://127.0.0.1:29096"),
        ),
        (
            UpstreamPlace("a", REMOTE),
            ("tcp://*:29064", "tcp://*:29096", "--events a=tcp://gpu-1:29064 --events.replay a=tcp://gpu-1:29096"),
        ),
        (UpstreamPlace("a", REMOTE, is_discovered=True, is_pod=True), ("tcp://*:5557", "tcp://*:5657")),
        (UpstreamPlace("a", REMOTE, [Endpoints("tcp://gpu-1:7000")]), ("tcp://*:7000", None)),
        (UpstreamPlace("a", LOCAL, [Endpoints("tcp://127.0.0.1:7000", bind=True)]), ("tcp://127.0.0.1:7000", None)),
    ],
)  # fmt: skip
def test_the_engines_flag_and_the_sidecars_name_the_same_sockets(place, expected):
    assert offered([place]) == [expected]


def test_a_missing_replay_socket_is_added_beside_the_events():
    place = UpstreamPlace("a", REMOTE, [Endpoints("tcp://gpu-1:7000")])
    expected = ("tcp://*:7000", "tcp://*:7100", "--events.replay a=tcp://gpu-1:7100")
    assert offered([place], "With --events.replay, it catches up.") == [expected]


def test_engines_on_one_host_get_ports_of_their_own_which_stay_when_another_is_mended():
    places = [UpstreamPlace(str(port), LOCAL.with_port(port)) for port in (8000, 8001, 8127, 30000, 21100)]
    before = offered(places)
    ports = sorted(int(endpoint.rpartition(":")[2]) for each in before for endpoint in each[:2])
    assert min(after - first for first, after in pairwise(ports)) >= 32
    assert not any(0 <= 21100 - port < 32 for port in ports)
    places[0] = UpstreamPlace("8000", LOCAL, [Endpoints(*before[0][:2], bind=True)])
    assert offered(places)[1:] == before[1:]


def test_the_sidecar_takes_the_flags_that_it_offers_for_two_engines():
    with contextlib.ExitStack() as stack:
        upstreams = [stack.enter_context(FakeUpstream(vllm_page())) for _ in range(2)]
        flags = [f"--upstream={name}={each.url}" for name, each in zip((AWKWARD, "b"), upstreams, strict=True)]
        with SidecarProcess(*flags, "--no-collector.nvml") as sidecar:
            found = [each["signals"] for each in status_of(sidecar)["sources"]]
        pasted = " ".join(each[signal]["commands"][-1]["text"] for each in found for signal in ("forecast", "gpu"))
        program = ["sh", "-c", f'exec "$@" {pasted}', "sh", KVGAUGE]
        with SidecarProcess(*flags, "--no-collector.nvml", program=program) as sidecar:
            page = sidecar.scrape()
    assert page.by("source", "kvgauge_event_batches_total") == {AWKWARD: 0, "b": 0}
    assert page.reason("gpu", source="b") != "disabled"


def test_a_discovered_engine_needs_only_its_own_flag(tmp_path):
    with FakeUpstream(vllm_page()) as upstream, FileSidecar(tmp_path, group(upstream)) as sidecar:
        upstream.routes["/kv_event_sources"] = "{}"
        sidecar.list(group(upstream, "again"))

        def commands():
            found = [each for each in status_of(sidecar)["sources"] if each["source"] == "again"]
            return found and found[0]["signals"]["forecast"]["commands"]

        [command] = sidecar.wait_until(commands)
    assert json.loads(shlex.split(command["text"])[1])["endpoint"].startswith("tcp://*:")


def test_an_upstream_that_is_down_has_a_next_step_with_its_token_file_and_without_its_password(tmp_path):
    (token := tmp_path / "a token").write_text("sesame\n")
    with FakeUpstream() as upstream:
        flags = f"--upstream=a={upstream.url}", f"--upstream=b=http://me:secret@{upstream.address}/metrics"
        with SidecarProcess(*flags, f"--upstream.token-file=a={token}") as sidecar:
            found, with_password = status_of(sidecar)["sources"]
        flag, doctor = (each["text"] for each in found["commands"])
        assert (flag, "engine is running" in found["next_step"]) == ("--enable-metrics", True)
        assert "secret" not in str(with_password)
        upstream.routes["/metrics"] = vllm_page()
        assert shell(doctor).stdout.startswith("engine: vllm")
        assert upstream.asked("/metrics")[-1]["Authorization"] == "Bearer sesame"


def test_the_example_report_of_an_empty_page_arrives_and_never_reads_down():
    with SidecarProcess("--push.ttl=2s") as sidecar:
        shell(html.unescape(re.search("<code>(curl .*?)</code>", sidecar.get("/").text)[1]))
        assert sidecar.scrape().value("kvgauge_reports_accepted_total") == 1
        sidecar.wait_until(lambda: not status_of(sidecar)["sources"])


@pytest.mark.parametrize("listener", ["127.0.0.1:0", "unix:{}/a b.sock"])
def test_the_curl_commands_list_reports_and_forget_a_source(tmp_path, listener):
    (token := tmp_path / "a token").write_text("sesame\n")
    flags = f"--push.token-file={token}", "--push.expect=awaited", "--push.ttl=1s"
    with SidecarProcess(*flags, push=listener.format(tmp_path)) as sidecar:

        def command_for(name):
            found = [each["commands"] for each in status_of(sidecar)["sources"] if each["source"] == name]
            return found[0] and found[0][0]["text"]

        listing = command_for("awaited")
        assert ("sesame" in listing, shell(listing).stdout) == (False, "[]\n")
        shell(f"{listing} -d {shlex.quote(json.dumps({'source': AWKWARD}))}")
        shell(sidecar.wait_until(lambda: command_for(AWKWARD)))
        assert [each["source"] for each in status_of(sidecar)["sources"]] == ["awaited"]
