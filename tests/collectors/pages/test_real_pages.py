"""Pages as people have them: those of bug reports, and those that other projects keep."""

import json
import re

import pytest

from kvgauge.collectors.upstream import UnknownUpstreamError
from tests.collectors.support import CAPACITY, scrape, warnings_of
from tests.support.sidecar import SidecarProcess
from tests.support.tools import data
from tests.support.upstream import PAGES, FakeUpstream

EXPECTED = json.loads((PAGES / "expected.json").read_text())


@pytest.fixture(scope="module")
def page():
    """One sidecar's scrape of them all. Each page is the source of its file's name."""
    with FakeUpstream() as upstream:
        upstream.routes = {f"/{path.name}": path.read_text() for path in PAGES.glob("*.txt")}
        assert set(upstream.routes) == {f"/{name}" for name in EXPECTED}
        flags = [f"--upstream={name}={upstream.base}/{name}" for name in EXPECTED]
        with SidecarProcess(*flags, "--upstream.timeout=30s") as sidecar:
            return sidecar.scrape()


@pytest.mark.parametrize("source", EXPECTED)
def test_a_page_of_a_bug_report(page, source):
    def evaluate(query):
        how, name = re.match(r"(?:(\w+)\()?(\w+)", query).groups()
        labels = dict(re.findall(r"(\w+)='([^']*)'", query), source=source)
        if not how:
            return page.value(name, **labels)
        found = [each.value for each in page.find(name, **labels)]
        return {"sum": sum, "max": max, "min": min}[how](found) if found else None

    assert page.value("kvcache_source_up", source=source) == 1
    assert {query: evaluate(query) for query in EXPECTED[source]} == EXPECTED[source]


def public(name):
    return scrape(data(f"public/pages/{name}").read_text())


@pytest.mark.parametrize("name", ["llmtop-live.txt", "vllmtop-theo.txt"])
def test_a_real_hybrid_models_capacity_is_absent(name):
    assert (public(name).value(CAPACITY), public(name).reason("capacity")) == (None, "unreliable")


def test_a_real_page_that_cannot_show_its_host_pool_is_read_with_a_warning():
    assert "host pool" in warnings_of(public("llmd-router-trtllm-legacy.prom"))
    assert warnings_of(public("llmd-router-trtllm-v2.prom")) == ""


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("tgi_queue_size", "exports nothing about its KV cache"),
        ("sgl_router_requests_total", "/engine_metrics"),
        ("dynamo_frontend_requests_total", "each worker"),
        ("kvbm_matched_tokens", "KVBM"),
        ("nv_inference_first_response_histogram_ms_count", "TensorRT-LLM backend"),
        ("ray_node_cpu_count", "log_engine_metrics"),
        ("prometheus_tsdb_head_series", "/federate"),
        ("DCGM_FI_DEV_GPU_UTIL", "engine's URL"),
        ("otel_vllm:num_requests_running", "take out the namespace"),
        ("prompt_tokens_total", "--disable-log-stats"),
    ],
)
def test_a_page_that_we_cannot_read_gets_advice_that_fits_it(name, advice):
    with pytest.raises(UnknownUpstreamError, match=advice):
        scrape(f"python_info 1\n{name} 1")


def test_an_unknown_programs_page_gets_no_advice_about_another():
    with pytest.raises(UnknownUpstreamError, match=r"no metric of dynamo, .* vllm; check the port and the path$"):
        scrape("node_load1 1")
