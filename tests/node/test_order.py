"""The order in which the kubelet starts and stops the sidecar and the engine."""

import json
from datetime import datetime

import pytest

from tests.node.pods import CONNECT, PATIENCE, engine, python_engine
from tests.support.kubernetes import EXAMPLE_VALUES

JOB = EXAMPLE_VALUES["job"]


def test_a_jobs_engine_starts_after_the_sidecar_listens_and_the_job_completes_after_a_last_scrape(install):
    pod = install(JOB | {"engine": python_engine("counting", before=f"{CONNECT} && touch /tmp/stop")})
    pod.wait_for_state("kvgauge", "running")
    pod.wait_until(lambda: "stopping after the next scrape" in pod.log("kvgauge"))
    # The Prometheus Operator does not scrape a pod that has succeeded or failed.
    assert pod.status()["phase"] == "Running"
    scraped = pod.metric("kvcache_prefix_query_tokens_total")

    ends = [pod.wait_for_state(name, "terminated") for name in ("engine", "kvgauge")]
    assert [each["exitCode"] for each in ends] == [0, 0]
    engine_ended, sidecar_ended = (datetime.fromisoformat(each["finishedAt"]) for each in ends)
    assert 0 <= (sidecar_ended - engine_ended).total_seconds() < JOB["sidecar"]["shutdownWaitSeconds"]
    pod.kubectl("wait", "--for=condition=Complete", "job/test-kvgauge", f"--timeout={PATIENCE}s")
    assert scraped == int(pod.log("engine"))


def test_without_the_startup_probe_the_engine_does_start_too_early(install):
    pod = install(JOB | {"engine": engine(CONNECT), "sidecar": {"shutdownWaitSeconds": 0}})
    assert pod.wait_for_state("engine", "terminated")["exitCode"] == 1
    assert "Connection refused" in pod.log("engine")


@pytest.mark.parametrize("native", [True, False])
def test_in_a_deleted_pod_only_a_native_sidecar_outlives_the_engine(install, native):
    slow_to_stop = engine(f"trap 'sleep 15; {CONNECT}; exit $?' TERM; sleep infinity & wait")
    pod = install({"engine": slow_to_stop, "sidecar": {"native": native}})
    pod.wait_until(lambda: pod.metric("kvgauge_build_info"))
    pod.wait_for_state("engine", "running")
    # A finalizer keeps the pod's last status for us to read.
    pod.kubectl("patch", "pod", pod.name, "--patch", json.dumps({"metadata": {"finalizers": ["example.com/test"]}}))
    pod.kubectl("scale", "deployment", "test-kvgauge", "--replicas=0")

    exit_codes = {name: pod.wait_for_state(name, "terminated")["exitCode"] for name in ("engine", "kvgauge")}
    assert exit_codes == {"engine": 0 if native else 1, "kvgauge": 0}
