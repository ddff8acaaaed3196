"""``kvgauge serve``: its flags, its start and its end."""

import json
import os
import re
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from kvgauge.cli.serve import serve
from tests.support.processes import wait_for
from tests.support.reports import full_report
from tests.support.sidecar import SidecarProcess
from tests.support.tools import KVGAUGE
from tests.support.web import Scrape


def refused(*flags, web="127.0.0.1:0"):
    command = [KVGAUGE, "serve", "--web.listen-address", web, "--push.listen-address", "127.0.0.1:0", *map(str, flags)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=30)
    assert result.returncode in (1, 2) and "Traceback" not in result.stderr
    return result.stderr


def test_every_flag_has_a_variable():
    for option in serve.params:
        assert option.envvar == "KVGAUGE_" + re.sub("[.-]", "_", option.opts[0][2:]).upper()


def test_variables_work_and_those_that_kubernetes_injects_do_no_harm():
    variables = {
        "KVGAUGE_PUSH_EXPECT": "a b",
        "KVGAUGE_COLLECTOR_LAYERS": "false",
        "KVGAUGE_WEB_TELEMETRY_PATH": "/m",
        "KVGAUGE_LOG_FORMAT": "json",
    }
    for service in ("KVGAUGE", "KVGAUGE_PUSH", "KVGAUGE_WEB"):
        variables |= {f"{service}_PORT": "tcp://127.0.0.1:1", f"{service}_SERVICE_HOST": "127.0.0.1"}
    with SidecarProcess("--no-collector.nvml", env=variables) as sidecar:
        sidecar.push(full_report("a"))
        page = Scrape(sidecar.get("/m").text)
        assert page.by("source", "kvcache_source_up") == {"a": 1, "b": 0}
        assert "kvcache_layer_" not in page.text and "kvcache_gpu_" not in page.text
        assert page.reason("gpu", source="a") == "disabled"
        assert json.loads(sidecar.log().splitlines()[0])["level"] == "INFO"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_it_cleanly_with_a_client_connected(tmp_path, number):
    with SidecarProcess(push=f"unix:{tmp_path}/s") as sidecar, socket.create_connection(sidecar.address.split(":")):
        sidecar.process.send_signal(number)
        assert sidecar.process.wait(15) == 0
        assert [line.split()[1] for line in sidecar.log().splitlines()] == ["level=INFO"] * 2
    assert list(tmp_path.iterdir()) == []


def test_sigterm_ends_it_cleanly_while_it_starts(tmp_path):
    os.mkfifo(token := tmp_path / "token")
    listeners = ["--web.listen-address=127.0.0.1:0", "--push.listen-address=127.0.0.1:0"]
    with subprocess.Popen([KVGAUGE, "serve", *listeners, "--push.token-file", token]) as process, token.open("w"):
        process.terminate()
        assert process.wait(15) == 0


def test_it_never_loads_torch():
    with SidecarProcess() as sidecar:
        sidecar.push(full_report())
        sidecar.scrape(), sidecar.get("/")
        libraries = Path(f"/proc/{sidecar.process.pid}/maps").read_text()
    assert "msgspec" in libraries and "torch" not in libraries


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--push.ttl", "soon"], "500ms, 30s or 5m"),
        (["--push.ttl", "0s"], "longer than 0"),
        (["--push.max-body-size", "big"], "512MiB"),
        (["--push.max-body-size", "0"], "more than 0"),
        (["--push.listen-address", "19841"], "HOST:PORT"),
        (["--push.listen-address", "unix:/no/such/folder/s"], "No such file"),
        (["--push.token-file", "/no/such/file"], "cannot read /no/such/file"),
        (["--web.telemetry-path", "metrics"], "such as /metrics"),
        (["--web.telemetry-path", "/"], "serves something else"),
    ],
)
def test_a_bad_flag_names_the_fix(flags, message):
    assert message in refused(*flags)


def test_an_address_in_use_is_named_and_its_owner_is_undisturbed(tmp_path):
    with SidecarProcess(push=f"unix:{tmp_path}/s") as sidecar:
        assert f"{sidecar.address} is in use" in refused(web=sidecar.address)
        assert "is in use" in refused("--push.listen-address", sidecar.push_url)
        assert (tmp_path / "s").is_socket()


def test_a_stale_socket_is_replaced_and_a_file_is_not(tmp_path):
    with SidecarProcess(push=f"unix:{tmp_path}/s") as killed:
        killed.kill()
    assert (tmp_path / "s").is_socket()
    with SidecarProcess(push=f"unix:{tmp_path}/s"), socket.socket(socket.AF_UNIX) as client:
        client.connect(f"{tmp_path}/s")
    (tmp_path / "notes").write_text("mine")
    assert "not a socket" in refused("--push.listen-address", f"unix:{tmp_path}/notes")
    assert (tmp_path / "notes").read_text() == "mine"


def test_on_sigterm_it_waits_for_one_more_scrape():
    with SidecarProcess("--web.shutdown-wait", "5m") as sidecar:
        sidecar.process.terminate()
        wait_for(lambda: "stopping after the next scrape" in sidecar.log())
        sidecar.push({"source": "job", "final": True, "residency": {"evictions": 7}})
        assert [sidecar.get(path).status for path in ("/-/ready", "/")] == [200, 200]
        assert sidecar.scrape().value("kvcache_evicted_blocks_total") == 7
        assert sidecar.process.wait(15) == 0


@pytest.mark.parametrize(("limit", "signals"), [("200ms", 1), ("5m", 2)])
def test_that_wait_ends_at_its_limit_or_at_a_second_signal(limit, signals):
    with SidecarProcess("--web.shutdown-wait", limit) as sidecar:
        for _ in range(signals):
            sidecar.process.terminate()
            wait_for(lambda: "stopping" in sidecar.log())
        assert sidecar.process.wait(15) == 0
