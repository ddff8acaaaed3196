"""The docs' examples, run as written but for their ports. The engine's and the chart's are beside their other tests."""

import contextlib
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import bcrypt
import playwright
import pytest

from kvgauge.cli.serve import serve
from tests.support.certificates import Authority
from tests.support.docs import blocks, copy_source, example_file
from tests.support.events import Publisher, batch, stored, vllm_page
from tests.support.fleet import BindingVllm, port_of, scrape_when
from tests.support.processes import free_port
from tests.support.sidecar import SidecarProcess
from tests.support.tools import KVGAUGE, ROOT, data, tool
from tests.support.upstream import FakeUpstream

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
PATH = os.pathsep.join([str(Path(KVGAUGE).parent), os.environ["PATH"]])


def shell(script, **options):
    environment = {**os.environ, "PATH": PATH, "COLUMNS": "120"}
    result = subprocess.run(["bash", "-euc", script], env=environment, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def serve_flags(page, upstream=None):
    """The flags of each ``kvgauge serve`` on a page."""
    script = "".join(blocks(page, "sh")).replace("\\\n", "").replace("http://localhost:8000", upstream or "")
    return [shlex.split(flags, comments=True) for flags in re.findall(r"kvgauge serve (.*)", script)]


def anchors(page):
    text = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in re.findall(r"^#+ (.*)", text, re.M)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_the_readme_lists_the_page(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
    assert page.name == "README.md" or f"({page.relative_to(ROOT)})" in (ROOT / "README.md").read_text()


def test_every_flag_of_serve_is_in_its_manual():
    named = set(re.findall(r"`(--[\w.-]+)`", (ROOT / "docs/serve.md").read_text()))
    assert named - {"--no-collector.layers", "--no-collector.nvml"} == {each.opts[0] for each in serve.params}


def test_the_queries_parse_and_name_real_metrics():
    known = (ROOT / "tests/surface.txt").read_text()
    queries = [query for page in PAGES for query in blocks(page, "promql")]
    assert queries
    for query in queries:
        shell(shlex.join([tool("promtool"), "--experimental", "promql", "format", query]))
        assert all(f"metric {name}{{" in known for name in re.findall(r"kvcache_\w+", query)), query


def test_each_way_to_send_a_report():
    page, node = "docs/reports.md", Path(playwright.__file__).parent / "driver/node"
    [pushing, in_process], [curl], [script] = (blocks(page, language) for language in ("python", "sh", "js"))
    with SidecarProcess() as sidecar:
        for command in (shlex.join([sys.executable, "-c", pushing]), curl, shlex.join([str(node), "-e", script])):
            shell(command.replace("http://127.0.0.1:19841", sidecar.push_url))
        found = sidecar.scrape()
    assert found.by("source", "kvcache_usage_ratio") == {"from-python": 0.42, "from-curl": 0.42, "from-js": 0.42}
    assert found.value("kvgauge_reports_partial_total") == 0
    assert 'kvcache_usage_ratio{source="in-process"} 0.42' in shell(shlex.join([sys.executable, "-c", in_process]))


def test_the_sidecars_manual(tmp_path):
    prometheus, web = blocks("docs/serve.md", "yaml")
    (tmp_path / "prometheus.yml").write_text(prometheus)
    shell(f"{tool('promtool')} check config prometheus.yml", cwd=tmp_path)
    (tmp_path / "web.yml").write_text(web.replace("HASH", bcrypt.hashpw(b"secret", bcrypt.gensalt(4)).decode()))
    (tmp_path / "token").write_text("token\n")
    authority = Authority(tmp_path)
    authority.issue("tls")
    authority.issue("client")
    plain, guarded = serve_flags("docs/serve.md")
    with SidecarProcess(*plain) as sidecar:
        assert sidecar.scrape().by("source", "kvcache_source_up") == {"engine": 0}
    with SidecarProcess(*guarded, cwd=tmp_path) as sidecar:
        assert sidecar.push({"source": "a"}).status == 401
        curl = f"curl -s --cacert ca.crt -u prometheus:secret https://{sidecar.address}/metrics"
        assert "certificate is required" in shell(curl, cwd=tmp_path)
        assert "kvgauge_build_info" in shell(f"{curl} --cert client.crt --key client.key", cwd=tmp_path)


@pytest.mark.parametrize("page", ["README.md", "docs/upstreams.md"])
def test_the_line_for_vllm(page):
    with FakeUpstream().show("vllm-0.32.0", "5-after-pressure") as upstream:
        [flags] = serve_flags(page, upstream.base)
        with SidecarProcess(*flags) as sidecar:
            assert sidecar.scrape().value("kvcache_prefix_query_tokens_total", source="main") == 9075
        for line in re.findall(r"kvgauge doctor .*", "".join(blocks(page, "sh"))):
            assert "39.1% of 9,075 tokens" in shell(line.replace("http://localhost:8000", upstream.base))


def test_the_settings_for_kv_events_fit_each_other():
    config, address = json.loads(blocks("docs/forecast.md", "json")[0]), f"tcp://127.0.0.1:{free_port()}"
    with contextlib.ExitStack() as stack:
        upstream, publisher = (
            stack.enter_context(FakeUpstream(vllm_page())),
            stack.enter_context(Publisher(address, True)),
        )
        [flags] = serve_flags("docs/forecast.md", upstream.base)
        moved = {f"main={config['endpoint']}": f"main={address}"}
        moved[f"main={config['replay_endpoint']}"] = f"main={publisher.replay}"
        assert set(moved) <= set(flags)
        publisher.history.append(batch(0, stored(1, 2)))
        sidecar = stack.enter_context(SidecarProcess(*(moved.get(flag, flag) for flag in flags)))
        publisher.wait_for_subscriber()
        publisher.send(batch(1, stored(3)))
        sidecar.wait_until(lambda: sidecar.scrape().value("kvcache_tier_resident_ratio") == 0.03)


def test_the_file_for_discovery(tmp_path):
    with BindingVllm() as first, BindingVllm() as second, BindingVllm() as old:
        [listed], [flags] = blocks("docs/discovery.md", "yaml"), serve_flags("docs/discovery.md")
        ports = {"8000": first.web.port, "8001": second.web.port, "8002": old.web.port}
        ports |= {"5557": port_of(old.publisher.endpoint), "5657": port_of(old.publisher.replay)}
        listed = re.sub(r"\d{4}", lambda port: str(ports[port[0]]), listed).replace("localhost", "127.0.0.1")
        (tmp_path / "engines.yml").write_text(listed)
        for engine in (first, second, old):
            engine.publisher.history.append(batch(0, stored(1)))
        with SidecarProcess(*flags, cwd=tmp_path) as sidecar:
            expected = dict.fromkeys((first.web.address, second.web.address, "old-vllm"), 1)
            scrape_when(sidecar, lambda page: page.by("source", "kvcache_duplicate_blocks") == expected)


@pytest.mark.parametrize("page", ["docs/upstreams.md", "docs/forecast.md"])
def test_a_transcript_is_what_the_command_prints(page):
    [transcript] = blocks(page, "console")
    command, shown = transcript.removeprefix("$ ").split("\n", 1)
    printed = shell(command, cwd=data("traces") if " size " in command else ROOT)
    assert re.fullmatch(".*".join(map(re.escape, shown.split("...\n"))), printed, re.DOTALL), printed


def test_one_new_file_adds_an_upstream(tmp_path):
    path, source = example_file("docs/upstreams.md", "collectors/adapters")
    (copy_source(tmp_path) / path).write_text(source)
    (tmp_path / "page").write_text("acme:cache_usage 0.5\nacme:prompt_tokens_total 80\nacme:cached_tokens_total 20\n")
    [found] = json.loads(shell(f"{sys.executable} -m kvgauge.cli doctor page --json", cwd=tmp_path))["sources"]
    signals = {name: each["reason"] or each["value"] for name, each in found["signals"].items()}
    assert found["backend"] == "acme"
    assert (signals["usage"], signals["prefix_hits"], signals["capacity"]) == (0.5, 0.25, "unsupported")
