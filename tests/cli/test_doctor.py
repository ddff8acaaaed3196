"""``kvgauge doctor``."""

import gzip
import json

import pytest

from tests.support.processes import closed_port
from tests.support.sidecar import SidecarProcess
from tests.support.tools import run
from tests.support.upstream import CAPTURES, FakeUpstream, capture

SGLANG = CAPTURES / "sglang-1.0.1/metrics-5-after-pressure.txt"


def diagnosis(target, *flags):
    result = run("doctor", target, "--json", *flags)
    assert result.returncode == 0, result.stderr
    [found] = json.loads(result.stdout)["sources"]
    return found


def test_it_prints_values_reasons_fixes_and_misleading_figures():
    text = " ".join(run("doctor", SGLANG).stdout.split())
    assert text.startswith("engine: sglang")
    assert "prefix_hits 37% of 9,075 tokens" in text
    assert "forecast absent (disabled). A flag turns it on. It comes from KV events: give the upstream --kv-" in text
    assert "sglang:cache_hit_rate says 0. It covers the last prefill batch only" in text
    assert text.count("Add to SGLang: --kv-events-config '{") == 1


def test_a_page_may_be_gzip_and_may_come_from_standard_input(tmp_path):
    packed = tmp_path / "page.gz"
    packed.write_bytes(gzip.compress(SGLANG.read_bytes()))
    expected = run("doctor", SGLANG).stdout
    assert run("doctor", packed).stdout == expected
    for path in (SGLANG, packed):
        with path.open("rb") as file:
            assert run("doctor", "-", stdin=file).stdout == expected
    packed.write_bytes(packed.read_bytes()[:-8])
    assert "cut short" in run("doctor", packed).stderr
    assert "standard input: it is empty" in run("doctor", "-", input="").stderr


def test_it_finds_a_nims_page_and_names_a_label_in_dispute():
    with FakeUpstream() as upstream:
        upstream.routes["/v1/metrics"] = 'gpu_cache_usage_perc{shard="a"} 0\ngpu_cache_usage_perc{shard="b"} 0.5\n'
        found = diagnosis(upstream.base)
    assert (found["backend"], found["signals"]["usage"]["reason"]) == ("nim", "unreliable")
    assert "label shard" in found["warnings"][0]


def test_an_engine_its_sidecar_and_their_saved_pages_agree(tmp_path):
    with FakeUpstream().show("sglang-1.0.1", "5-after-pressure") as upstream:
        with SidecarProcess(f"--upstream=engine={upstream.url}") as sidecar:
            saved = tmp_path / "sidecar.txt"
            saved.write_text(sidecar.get("/metrics").text)
            direct, through = diagnosis(upstream.base), diagnosis(sidecar.web)
            status_page = sidecar.get("/").text
        assert diagnosis(upstream.url) == direct

    def values(found):
        return {name: (each["value"], each["reason"]) for name, each in found["signals"].items() if name != "gpu"}

    assert values(direct) == values(through) == values(diagnosis(saved)) == values(diagnosis(SGLANG))
    assert values(direct)["prefix_hits"] == (3360 / 9075, None)
    assert direct["prefix_cache_backend"] == through["prefix_cache_backend"] == "radix"
    assert direct["misleading"] == through["misleading"] != []
    assert direct["signals"]["forecast"]["fix"] in status_page
    assert direct["misleading"][0]["why"] in status_page


def test_tensorrt_llms_json_page_is_never_read():
    with FakeUpstream("[]") as upstream:
        upstream.routes["/prometheus/metrics"] = "trtllm_kv_cache_utilization 0.5\n"
        assert diagnosis(upstream.base)["signals"]["usage"]["value"] == 0.5
        assert upstream.asked("/metrics") == []


def test_require_is_a_deployment_check():
    assert run("doctor", SGLANG, "--require", "usage", "--require", "prefix_hits").returncode == 0
    result = run("doctor", SGLANG, "--require", "forecast", "--json")
    assert (result.returncode, len(json.loads(result.stdout)["sources"])) == (1, 1)
    assert "forecast of engine (disabled)" in result.stderr
    with SidecarProcess() as sidecar:
        assert "there is no source" in run("doctor", sidecar.web, "--require", "usage").stderr


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_page_as_people_save_it(tmp_path, encoding):
    saved = tmp_path / "page.txt"
    saved.write_text("\n" + SGLANG.read_text().replace("\n", "\n\n").rstrip(), encoding, newline="\r\n")
    assert diagnosis(saved) == diagnosis(SGLANG)


def test_a_models_name_cannot_steer_the_terminal(tmp_path):
    saved = tmp_path / "page.txt"
    saved.write_text(capture("vllm-0.32.0", "0-fresh").replace('model_name="', 'model_name="\x1b[2J缓存'))
    assert r"model \x1b[2J缓存" in run("doctor", saved).stdout


def test_what_cannot_be_read_is_named(tmp_path):
    (tmp_path / "page.html").write_text("<html>")
    with closed_port() as port:
        for target, message in [
            ("nowhere.txt", "No such file"),
            (tmp_path, "Is a directory"),
            ("page.html", "HTML"),
            (f"user:s3cret@127.0.0.1:{port}", "begin with http://"),
            (f"http://user:s3cret@127.0.0.1:{port}", "connection refused"),
            (f"ftp://127.0.0.1:{port}", "must read like http://"),
        ]:
            result = run("doctor", target, "--json", cwd=tmp_path)
            assert result.returncode == 1
            assert message in result.stderr
            assert "s3cret" not in result.stdout + result.stderr
            assert message in json.loads(result.stdout)["error"]
