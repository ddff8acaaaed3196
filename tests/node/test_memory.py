"""The most that the default limits let an engine push, inside the chart's memory limit."""

import gzip
import io
import re
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from kvgauge.common.units import parse_size
from tests.node.pods import python_engine
from tests.support.kubernetes import container, pod_template, render
from tests.support.reports import full_report

# Each is the limit that docs/serve.md gives.
SOURCES, LAYERS, NAME_LENGTH = 256, 128, 256
AS_PROMETHEUS = {"Accept": "application/openmetrics-text;version=1.0.0", "Accept-Encoding": "gzip"}


@pytest.fixture
def values(node, namespace, tmp_path):
    """Those of a pod whose engine pushes that load. It pushes slowly here, so its reports must not expire."""
    report = full_report("worker-NNN", LAYERS, start=10**9) | {"model": "m" * NAME_LENGTH}
    (tmp_path / "report").write_bytes(msgspec.msgpack.encode(report))
    node.kubectl("create", "configmap", "load", "-n", namespace, f"--from-file={tmp_path / 'report'}")
    return {
        "engine": python_engine("crowded", volumeMounts=[{"name": "load", "mountPath": "/load"}]),
        "pod": {"volumes": [{"name": "load", "configMap": {"name": "load"}}]},
        "push": {"expect": []},
        "sidecar": {"extraArgs": ["--push.ttl=1h"], "shutdownWaitSeconds": 1},
    }


def count_layers(page):
    """The layers that have series of their own. The page is too large to parse."""
    numbered = re.compile(rb'kvcache_layer_failures_total{.*layer="\d+"')
    with gzip.open(io.BytesIO(page)) as lines:
        return sum(1 for line in lines if numbered.match(line))


def test_two_scrapers_and_the_status_page_stay_inside_the_limit(node, install, values):
    # A file that the node has cached already would not be charged to the container.
    node.shell("sync; echo 1 >/node/proc/sys/vm/drop_caches")
    pod = install(values)
    pod.wait_for_state("engine", "running")
    pod.wait_until(lambda: "round 1" in pod.log("engine"))

    with ThreadPoolExecutor() as clients:
        asked = [clients.submit(pod.get, path, AS_PROMETHEUS) for path in ("/metrics", "/metrics", "/")]
    assert [each.exception() for each in asked] == [None] * 3, "was the sidecar killed at its memory limit?"
    *pages, status = (each.result() for each in asked)
    assert [count_layers(page.body) for page in pages] == [SOURCES * LAYERS] * 2
    assert status.status == 200

    peak, limit = map(int, pod.in_sidecars_cgroup("cat memory.peak memory.max").split())
    print(f"The sidecar's cgroup peaked at {peak / 2**20:.0f} MiB of {limit / 2**20:.0f} MiB.")
    assert limit == parse_size(container(pod_template(render()), "kvgauge")["resources"]["limits"]["memory"])
    assert peak < limit
    assert [pod.container(name)["restartCount"] for name in ("kvgauge", "engine")] == [0, 0]


def test_the_same_load_does_kill_a_sidecar_with_a_low_limit(install, values):
    values["sidecar"]["resources"] = {"limits": {"memory": "64Mi"}}
    pod = install(values)
    pod.wait_for_state("engine", "running")
    ended = pod.wait_until(lambda: pod.container("kvgauge")["lastState"].get("terminated"))
    assert ended["reason"] == "OOMKilled"
