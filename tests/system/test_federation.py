"""The sidecar on a real Prometheus's federation, which has engines of two kinds."""

from urllib.parse import quote

import pytest

from tests.support.processes import wait_for
from tests.support.prometheus import Prometheus, job
from tests.support.sidecar import SidecarProcess
from tests.support.upstream import FakeUpstream, capture


def test_each_engine_of_a_federation_has_its_own_figures(tmp_path):
    pages = capture("vllm-0.32.0", "4-mid-pressure-b"), capture("sglang-1.0.1", "4-mid-pressure-b")
    with FakeUpstream(pages[0]) as vllm, FakeUpstream(pages[1]) as sglang:
        first, second = (each.base.removeprefix("http://") for each in (vllm, sglang))
        jobs = job(first) | {"job_name": "vllm"}, job(second) | {"job_name": "sglang"}
        with Prometheus(tmp_path, *jobs) as prometheus:
            wait_for(lambda: prometheus.values("up") == [1, 1])
            url = f"{prometheus.url}/federate?match[]=" + quote('{job=~"vllm|sglang"}')
            with SidecarProcess(f"--upstream=fleet={url}") as sidecar:
                page = sidecar.scrape()
    assert page.by("dp_rank", "kvcache_usage_ratio") == pytest.approx({f"{first}/0": 60 / 63, second: 1334 / 2048})
    assert page.by("dp_rank", "kvcache_tier_capacity_tokens") == {f"{first}/0": 2016, second: 2048}
    assert page.by("backend", "kvcache_source_info") == {"vllm": 1, "sglang": 1}
