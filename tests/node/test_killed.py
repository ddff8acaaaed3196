"""A sidecar that is killed while the engine runs."""

import pytest

from tests.node.pods import python_engine

TOKENS = "kvcache_prefix_query_tokens_total"


@pytest.mark.parametrize("kind", ["Deployment", "Job"])
def test_the_engine_runs_on_and_the_restarted_sidecar_continues_its_counter(install, kind):
    pod = install({"engine": python_engine("counting"), "workload": {"kind": kind}})
    before = pod.wait_until(lambda: pod.metric(TOKENS))
    pod.wait_until(pod.is_ready)
    engine = pod.container("engine")

    pod.in_sidecars_cgroup("kill -KILL $(cat cgroup.procs)")
    pod.wait_until(lambda: pod.container("kvgauge")["restartCount"] == 1)
    assert pod.container("kvgauge")["lastState"]["terminated"]["exitCode"] == 137

    assert pod.wait_until(lambda: pod.metric(TOKENS)) > before
    pod.wait_until(pod.is_ready)
    assert pod.container("engine") == engine  # The same container, start time and count of restarts.
    assert "reports to http://127.0.0.1:19841, and will keep trying" in pod.log("engine")
