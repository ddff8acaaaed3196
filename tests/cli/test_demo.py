"""``kvgauge demo``."""

import contextlib
import os
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from kvgauge.cli import main
from kvgauge.cli.demo import fleet
from kvgauge.cli.demo.sidecar import local_sidecar
from tests.support.processes import Process, closed_port
from tests.support.sidecar import SidecarProcess
from tests.support.tools import KVGAUGE, run
from tests.support.web import Scrape, request


@pytest.mark.parametrize("model", [["--tiny"], []], ids=["tiny", "SmolLM2"])
def test_it_uses_every_tier_shows_an_absence_and_cleans_up(model, tmp_path):
    if not model:
        from tests.engine.support import pretrained

        pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    with Process([KVGAUGE, "demo", *model, "--duration=0"], env={**os.environ, "TMPDIR": str(tmp_path)}) as demo:
        address = demo.wait_until(lambda: re.search(r"Status page: http://(127.0.0.1:\d+)/\n", demo.log()), 120)[1]

        def warm():
            page = Scrape(request("GET", f"http://{address}/metrics").text)
            held = page.by("tier", "kvcache_tier_bytes", source="demo")
            hits = page.by("tier", "kvcache_prefix_hit_tokens_total", source="demo")
            return len(held) == 3 and all(held.values()) and any(hits.values()) and page

        page = demo.wait_until(warm, 240)
        if not model:  # A real model is slow, so every tier must be in use within the first chats.
            assert page.value("kvcache_prefix_query_tokens_total", source="demo") < 1000
        assert set(page.by("source", "kvcache_usage_ratio")) == {"demo"}
        assert page.reason("usage", source="demo-without-usage") == "not_reported"
        assert "demo-without-usage" in request("GET", f"http://{address}/").text
        assert list(tmp_path.glob("kvgauge-demo-*"))

        demo.process.send_signal(signal.SIGINT)
        assert demo.process.wait(60) == 0
        assert re.search(r"demo-without-usage +not reported", demo.log())
        assert "Traceback" not in demo.log()
    assert not list(tmp_path.glob("kvgauge-demo-*"))
    with socket.create_server(("127.0.0.1", int(address.rpartition(":")[2]))):
        pass  # Its sidecar has let the port go.


def test_it_ends_by_itself_with_final_reports(monkeypatch):
    monkeypatch.setattr("kvgauge.cli.options.signal", SimpleNamespace(**vars(signal) | {"signal": lambda *_: None}))
    with SidecarProcess() as sidecar:
        arguments = ["demo", "--tiny", "--duration=1s", f"--push={sidecar.push_url}", "--source=mine"]
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert (result.exit_code, "Status page" in result.stdout) == (0, False)
        assert {each["source"]: each["final"] for each in sidecar.reports()} == {
            "mine": True,
            "mine-without-usage": True,
        }


def test_without_a_network_it_says_so_and_names_tiny(tmp_path):
    with closed_port() as port:
        offline = {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{port}"}
        result = run("demo", env={**os.environ, **offline})
    assert result.returncode == 1
    assert "network" in result.stderr
    assert "kvgauge demo --tiny needs no download" in result.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tiny", "--model=gpt2"], "--tiny and --model contradict each other"),
        (["--duration=soon"], "--duration"),
        (["--tiny", "--push=localhost:19841"], "must read like http://127.0.0.1:19841"),
    ],
)
def test_a_bad_flag_names_the_fix(flags, message):
    result = run("demo", *flags)
    assert result.returncode != 0
    assert message in result.stderr


def test_the_fleet_is_played_without_pytorch_and_called_a_recording(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('PyTorch was imported')")
    result = run("demo", "--fleet", env={**os.environ, "PYTHONPATH": str(tmp_path)})
    output = " ".join(result.stdout.split())
    assert (result.returncode, result.stderr) == (0, "")
    assert output.startswith("This is a recording")
    assert "57.4% of the 127,782 prompt tokens tracked missed" in output
    assert re.search(r"15\S* of prompt tokens were cached on another replica", output)


def test_the_fleets_sidecar_stays_up_until_it_is_interrupted():
    with Process([KVGAUGE, "demo", "--fleet", "--duration=0"]) as demo:
        demo.wait_until(lambda: "Ctrl-C stops" in demo.log(), 60)
        address = re.search(r"Status page: (\S+)", demo.log())[1]
        assert "tiny: 3 of 3 replicas" in request("GET", address).text
        demo.process.send_signal(signal.SIGINT)
        assert demo.process.wait(30) == 0
    with pytest.raises(ConnectionError):
        request("GET", address)


def test_the_fleet_waits_for_a_sidecar_that_is_slow_to_read_its_first_pages(monkeypatch, capsys):
    class LateReplica(fleet.RecordedReplica):
        """Its first two answers have no metrics."""

        reads = 0

        @property
        def page(self):
            self.reads += 1
            return self._page if self.reads > 2 else ""

        @page.setter
        def page(self, text):
            self._page = text

    monkeypatch.setattr(fleet, "RecordedReplica", LateReplica)
    fleet.run_fleet("demo", stay=None)
    assert "57.4% of the 127,782 prompt tokens tracked missed" in " ".join(capsys.readouterr().out.split())


def test_demos_that_start_together_each_have_their_own_sidecar():
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:
        started = list(pool.map(lambda name: stack.enter_context(local_sidecar(f"--push.expect={name}")), "ab"))
        for name, (page, _) in zip("ab", started, strict=True):
            assert set(Scrape(request("GET", f"{page}/metrics").text).by("source", "kvcache_source_up")) == {name}


def test_the_fleet_refuses_the_flags_of_the_chat():
    assert "leave out --tiny" in run("demo", "--fleet", "--tiny").stderr
