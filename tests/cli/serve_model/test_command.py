"""``kvgauge serve-model`` as a process: how it starts, and how it stops."""

import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from kvgauge.cli.engine_options import ENGINE_FLAGS
from kvgauge.cli.serve_model import TRANSFORMERS_RELEASES, serve_model
from tests.support.docs import blocks
from tests.support.model_server import client_for, said
from tests.support.processes import Process
from tests.support.sidecar import SidecarProcess
from tests.support.tools import KVGAUGE, ROOT, run

PAGE, MODEL = "docs/serve-model.md", "HuggingFaceTB/SmolLM2-135M-Instruct"


def port_of(server):
    """The pattern also checks that it listens on loopback, although nothing told it to."""
    found = server.wait_until(lambda: re.search(r"at http://127\.0\.0\.1:(\d+)/v1", server.log()), timeout=120)
    return int(found[1])


def test_on_sigterm_it_finishes_its_request_and_then_persists_and_sends_its_final_report(folder, tmp_path):
    with SidecarProcess() as sidecar:
        flags = ["--port=0", "--disk-budget=1MiB", f"--disk-path={tmp_path}", "--shutdown-timeout=2m"]
        command = [KVGAUGE, "serve-model", folder, *flags, f"--push={sidecar.push_url}", "--source=mine"]
        # Kubernetes sets this variable for a Service named kvgauge.
        with Process(command, env=os.environ | {"KVGAUGE_PORT": "tcp://127.0.0.1:1"}) as server:
            with client_for(port_of(server)) as client:
                stream = client.chat.completions.create(
                    model=folder,
                    messages=said("Hi"),
                    max_tokens=800,
                    stream=True,
                    stream_options={"include_usage": True},
                )
                server.process.terminate()
                assert list(stream)[-1].usage.completion_tokens == 800
            assert server.process.wait() == 0
            assert not re.search("Traceback|level=(WARN|ERROR)", server.log())
        [report] = sidecar.reports()
    assert (report["source"], report["final"], report["prefix_cache"]["query_tokens"]) == ("mine", True, 2)
    assert report["residency"]["current_disk_bytes"] > 0
    assert len(list(tmp_path.glob("*/*.kv"))) == 3


def test_the_manuals_example_runs_and_sighup_ends_it_cleanly(folder, tmp_path):
    [line] = re.findall(r"kvgauge serve-model .*", "".join(blocks(PAGE, "sh")))
    [code] = blocks(PAGE, "python")
    command = [KVGAUGE, *shlex.split(line.replace(MODEL, folder))[1:], "--port=0"]
    with Process(command, cwd=tmp_path, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)) as server:
        stand_ins = {MODEL: folder, "8000": str(port_of(server)), "* 70": "* 14"}  # as many full blocks
        for real, stand_in in stand_ins.items():
            assert real in code
            code = code.replace(real, stand_in)
        printed = subprocess.check_output([sys.executable, "-c", code], text=True, env={"NO_PROXY": "*"})
        server.process.send_signal(signal.SIGHUP)
        assert server.process.wait() == 0, server.log()
    assert ", then ".join(printed.split()) == re.search(r"print\(.*  # (.*)", code)[1]


def test_every_flag_of_its_own_is_in_the_manual():
    named = set(re.findall(r"`(--[\w-]+)", (ROOT / PAGE).read_text()))
    assert {each.opts[0] for each in serve_model.params if each.name not in ("name", *ENGINE_FLAGS)} <= named


def test_a_port_in_use_is_found_before_the_model_is_loaded():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = run("serve-model", "/no/model", "--port", port)
    assert (result.returncode, f"127.0.0.1:{port} is in use" in result.stderr) == (1, True), result.stderr


def test_a_folder_with_no_model(tmp_path):
    result = run("serve-model", tmp_path, "--port=0")
    assert (result.returncode, "has no config.json" in result.stderr) == (1, True), result.stderr


@pytest.mark.parametrize("version", ["5.24.1", "5.28.0.dev0"])
def test_another_release_of_transformers_is_refused_with_the_fix(version, tmp_path):
    (installed := Path(tmp_path, f"transformers-{version}.dist-info")).mkdir()
    (installed / "METADATA").write_text(f"Name: transformers\nVersion: {version}\n")
    result = run("serve-model", "/no/model", "--port=0", env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert result.returncode == 1
    assert f"5.25 to 5.27, and {version} is installed: pip install 'transformers==5.27.*'" in result.stderr


def test_the_extra_asks_for_the_releases_that_the_command_takes_and_the_image_has_it():
    extra = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["serve-model"]
    oldest, newest = (int(TRANSFORMERS_RELEASES[end].removeprefix("5.")) for end in (0, -1))
    assert f"transformers>=5.{oldest},<5.{newest + 1}" in extra
    assert "'.[serve-model]'" in (ROOT / "Dockerfile").read_text()
